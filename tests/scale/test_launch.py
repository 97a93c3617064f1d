"""The launch scripts, with stand-ins for the schedulers' commands."""

import os
import shlex
import subprocess
from pathlib import Path

import jax
import pytest

from jaxlm.train.hosts import join

LAUNCH = Path(__file__).parents[2] / "scripts" / "launch"


def launch(folder, script, arguments, **commands):
    """Each stand-in notes its arguments in a file of its name, and then does as it is told."""
    for name, body in commands.items():
        (folder / name).write_text(f'#!/bin/bash\nprintf "%s\\0" "$@" >{folder}/{name}.called\n{body}\n')
        (folder / name).chmod(0o755)
    variables = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    variables |= {"SLURM_CPUS_PER_TASK": "8", "SLURM_JOB_NODELIST": "gpu[3-4]"}
    status = subprocess.run([LAUNCH / script, *arguments], env=variables).returncode
    return status, {path.stem: path.read_text().split("\0")[:-1] for path in folder.glob("*.called")}


SCONTROL = """case "$2 $3" in
    "hostnames gpu[3-4]") printf 'gpu3\\ngpu4\\n' ;;
    "node gpu3") printf 'NodeName=gpu3 Arch=x86_64\\n   NodeAddr=127.0.0.3 NodeHostName=three\\n' ;;
esac"""


@pytest.mark.parametrize(("status", "requeued"), [(0, False), (1, False), (143, True)])
def test_slurm_names_the_coordinator_and_requeues_only_a_run_that_was_told_to_stop(
    tmp_path, status, requeued
):
    arguments = ["mine.toml", "note=a b"]
    code, calls = launch(tmp_path, "slurm.sh", arguments, srun=f"exit {status}", scontrol=SCONTROL)
    joining = ["--cluster", "slurm", "--coordinator", "127.0.0.3:61447"]
    assert calls["srun"] == ["--cpus-per-task=8", "jaxlm", "run", *arguments, *joining]
    assert (code, calls["scontrol"] == ["requeue", "7"]) == (status, requeued)


def test_every_tpu_host_gets_the_arguments_as_typed(tiny, tmp_path):
    arguments = ["evaluate.prompts=['a $b']", "--out", "gs://bucket/run"]
    code, calls = launch(
        tmp_path, "tpu.sh", ["slice", "zone", tiny, *arguments], uv='touch "$4/j.whl"', gcloud=""
    )
    assert (code, calls["gcloud"][-2]) == (0, "--worker=all")
    started = shlex.split(calls["gcloud"][-1].strip().splitlines()[-1])
    assert started[2:9] == ["run", "tiny.toml", *arguments, "--cluster", "gcetpu"]


@pytest.mark.parametrize(
    ("given", "detection"),
    [({"coordinator": "127.0.0.1:1", "hosts": 2, "host": 0}, "deactivate"), ({"cluster": "slurm"}, "slurm")],
)
def test_jax_asks_no_cluster_but_the_one_named(monkeypatch, given, detection):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: calls.append(options))
    join(**given)
    assert [options["cluster_detection_method"] for options in calls] == [detection]
