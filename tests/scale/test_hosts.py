"""Two real processes on loopback, with two simulated devices each."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.run.folder import RunFolder
from jaxlm.storage.places import Bucket


def finish(process):
    output, errors = process.communicate(timeout=900)
    return process.returncode, output, errors


def finish_together(hosts):
    """A host whose pipe is full would stop, and the other would wait for it."""
    with ThreadPoolExecutor(len(hosts)) as readers:
        return list(readers.map(finish, hosts))


def parts_read(errors):
    return set(re.findall(r"read part (\d of \d)", errors))


def joining(host, port):
    return "--coordinator", f"127.0.0.1:{port}", "--hosts", 2, "--host", host


@pytest.mark.slow
def test_two_hosts_write_no_object_twice_and_each_reads_only_its_shards(
    bucket, object_storage, gs_bucket, fake_gcs, start, free_port
):
    port = free_port()
    hosts = [
        start("on_two_hosts.py", port, n, gs_bucket, bucket, devices=2, **fake_gcs.variables(f"host{n}"))
        for n in range(2)
    ]
    outcomes = finish_together(hosts)
    assert [code for code, _, _ in outcomes] == [0, 0], "".join(errors for _, _, errors in outcomes)
    on_s3 = [json.loads(output.splitlines()[-1]) for _, output, _ in outcomes]
    on_gs = [{each.key for each in fake_gcs.transfers if each[:2] == (f"host{n}", "write")} for n in range(2)]
    for first, second in on_gs, [set(host["write"]) for host in on_s3]:
        assert first and second and not first & second

    state_bytes = 2 << 20
    shares = [fake_gcs.moved(f"host{n}", "read", "/same/checkpoints/2/") / state_bytes for n in range(2)]
    shares += [
        sum(object_storage.size(key) for key in host["read"] if "/same/checkpoints/2/" in key) / state_bytes
        for host in on_s3
    ]
    print("share of the state that each host read, on gs and on s3:", shares)
    assert shares == pytest.approx([0.5] * 4, abs=0.02)
    assert [Bucket(f"{url}/same").names("checkpoints") for url in (gs_bucket, bucket)] == [["2"], ["2"]]


@pytest.mark.slow
def test_two_hosts_with_no_shared_disk_give_the_result_of_one_process(
    tiny, reference, gs_bucket, fake_gcs, start, free_port, curve, tmp_path
):
    run, port = f"{gs_bucket}/run", free_port()
    arguments = ("run", tiny, "mesh.fsdp=2", "mesh.tensor=2", "--out", run, "--json")
    own = [fake_gcs.variables(f"host{n}") | {"XDG_CACHE_HOME": str(tmp_path / str(n))} for n in range(2)]
    hosts = [start("watched_run.py", *arguments, *joining(n, port), devices=2, **own[n]) for n in range(2)]
    (first_code, output, first_errors), (second_code, silence, second_errors) = finish_together(hosts)
    assert (first_code, second_code, silence) == (0, 0, ""), first_errors + second_errors
    assert (parts_read(first_errors), parts_read(second_errors)) == ({"0 of 2"}, {"1 of 2"})
    assert not list(tmp_path.rglob("tokens.bin"))
    assert all(fake_gcs.moved(f"host{n}", "write", f"/16/params/ocdbt.process_{n}/") for n in range(2))

    result = json.loads(output)
    assert (result["run_dir"], result["computed_on"]["hosts"]) == (run, 2)
    print("largest difference in loss:", np.abs(np.subtract(curve(run), curve(reference["run_dir"]))).max())
    assert curve(run) == pytest.approx(curve(reference["run_dir"]), abs=1e-5)
    assert result["val_loss"] == pytest.approx(reference["val_loss"], abs=1e-5)
    ours, theirs = ([row["bits_per_byte"] for row in each["scores"]] for each in (result, reference))
    assert ours == pytest.approx(theirs, abs=1e-5)
    assert RunFolder(result["run_dir"]).checkpoints().latest_whole() == 16
    assert result["samples"] == reference["samples"]
    weights = [jaxlm.load(folder).params for folder in (run, reference["run_dir"])]
    jax.tree.map(lambda one, other: np.testing.assert_allclose(one, other, atol=1e-4), *weights)


@pytest.mark.slow
def test_two_hosts_fit_an_extension_and_replay_as_one_process_does(
    tiny, reference, start, free_port, curve, tmp_path
):
    base, port = reference["run_dir"], free_port()
    settings = [
        f"base={base}",
        f"corpus.files={tiny.parent}/text.jsonl",
        f"tokenizer.extend={base}/tokenizer",
    ]
    settings += ["prepare.filter=false", "prepare.deduplicate=false", "tokenizer.vocab_size=272"]
    settings += ["adapt.fit_tokens=600", "train.steps=4", "train.log_every=1"]
    settings += ["train.batch_size=4", "train.micro_batch_size=4", "model.dropout=0"]
    arguments = ("run", "adapt", *settings, "mesh.fsdp=2", "--out", tmp_path / "two")
    outcomes = finish_together([start("watched_run.py", *arguments, *joining(n, port)) for n in range(2)])
    assert [code for code, _, _ in outcomes] == [0, 0], "".join(errors for _, _, errors in outcomes)
    jaxlm.run_config("adapt", tmp_path / "one", settings)
    assert curve(tmp_path / "two") == pytest.approx(curve(tmp_path / "one"), rel=0.01)


@pytest.mark.slow
def test_a_signal_to_one_host_saves_a_step_that_moves_from_four_devices_to_one_and_two(
    tiny, reference, start, free_port, curve, tmp_path
):
    arguments, port = ("run", tiny, "mesh.fsdp=2", "--out", "relative"), free_port()
    hosts = [
        start("watched_run.py", *arguments, *joining(n, port), devices=2, cwd=tmp_path, TERMINATE_AT=step)
        for n, step in enumerate(["never", "5"])
    ]
    (first_code, _, first_errors), (second_code, _, second_errors) = finish_together(hosts)
    assert (first_code, second_code) == (143, 143), first_errors + second_errors
    assert parts_read(second_errors) == {"2 of 4", "3 of 4"}
    moved = (tmp_path / "relative").rename(tmp_path / "moved")
    (step,) = RunFolder(moved).checkpoints().steps
    assert f"Stopped at step {step}," in first_errors
    assert len(curve(moved)) == step < 8
    assert {len(leaf.devices()) for leaf in jax.tree.leaves(jaxlm.load(moved).params)} == {1}

    code, _, errors = finish(
        start("watched_run.py", "run", tiny, "evaluate.prompts=[]", "--out", moved, devices=2)
    )
    assert code == 0, errors
    assert curve(moved) == pytest.approx(curve(reference["run_dir"]), abs=1e-5)


@pytest.mark.parametrize(
    "flags", [("--hosts", 2), ("--coordinator", "127.0.0.1:1", "--hosts", 2, "--host", 2)]
)
def test_hosts_join_only_when_told_all_that_they_need(tiny, cli, monkeypatch, flags):
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: pytest.fail("it tried to join"))
    assert "need --cluster, or all of" in cli("run", tiny, *flags)[0]


def test_naming_a_cluster_outside_its_job_is_one_line(tiny, cli, monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: {}["SLURM_JOB_ID"])
    assert "Start inside a slurm job" in cli("run", tiny, "--cluster", "slurm")[0]
