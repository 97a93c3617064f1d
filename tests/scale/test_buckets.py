"""Run folders and token stores on a stand-in for object storage."""

import os
import signal
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.data.mixture import Mixture
from jaxlm.run.folder import RunFolder
from jaxlm.storage import lease
from jaxlm.storage.places import Bucket


@pytest.fixture
def quick_beats(monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(lease, "SILENT_BEATS", 10)


@pytest.fixture
def store(reference):
    (folder,) = Path(reference["run_dir"]).glob("prepared/store-*")
    return folder


@pytest.mark.slow
def test_a_run_in_a_bucket_stops_and_resumes_to_the_bits_of_one_on_a_disk(
    tiny, reference, store, any_bucket, curve, monkeypatch
):
    bucket, object_storage = any_bucket
    monkeypatch.setattr("jaxlm.storage.places.HELD_BYTES", 0)
    object_storage.put(f"{store}/", f"{bucket}/tokens", recursive=True)
    run, overrides = f"{bucket}/run", ["corpus=", f"store={bucket}/tokens", "train.keep_last=1"]
    read_part = Mixture.part

    def part(mixture, step, *where):
        if step == 5:
            os.kill(os.getpid(), signal.SIGTERM)
        return read_part(mixture, step, *where)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(Mixture, "part", part)
        jaxlm.run_config(tiny, run, overrides)
    object_storage.pipe(f"{run}/checkpoints/12/params/_METADATA", b"half written")
    result = jaxlm.run_config(
        tiny, run, [*overrides, "train.checkpoint_every=100", "train.validate_every=100"]
    )

    assert (result["run_dir"], result["val_loss"]) == (run, reference["val_loss"])
    assert curve(run) == curve(reference["run_dir"])
    loaded = [jaxlm.load(model).params for model in (f"{run}/checkpoints/best", reference["run_dir"])]
    jax.tree.map(np.testing.assert_array_equal, *loaded)
    place = Bucket(run)
    assert {"config.toml", "loss.png", "result.json", "tokenizer"} < set(place.names())
    assert (place.names("checkpoints"), len(place.names("tensorboard"))) == (["16"], 1)
    with pytest.raises(jaxlm.UserError, match=f"{run} holds another run"):
        jaxlm.run_config(tiny, run, [*overrides, "train.seed=1"])


def test_a_live_run_keeps_others_out_until_it_ends(bucket, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(lease, "SILENT_BEATS", 1000)
    with RunFolder(bucket).claimed(), pytest.raises(jaxlm.UserError, match="Another run is using"):
        RunFolder(bucket).claimed().__enter__()
    with RunFolder(bucket).claimed():
        assert Bucket(bucket).exists(".lease/2")


def test_a_silent_run_blocks_no_restart_and_cannot_write_when_it_wakes(bucket, quick_beats, monkeypatch):
    monkeypatch.setattr(lease.Lease, "_beat", lambda self: None)
    silent, restarted = RunFolder(bucket), RunFolder(bucket)
    with silent.claimed(), restarted.claimed():
        restarted.write_result({"by": "the restart"})
        with pytest.raises(jaxlm.UserError, match="Another run took over"):
            silent.write_result({"by": "the silent one"})
        with pytest.raises(jaxlm.UserError, match="Another run took over"):
            silent.checkpoints().save(1, None)
    assert RunFolder(bucket).read_result() == {"by": "the restart"}


def test_of_two_that_find_the_folder_free_at_once_only_one_takes_it(any_bucket, monkeypatch):
    bucket, object_storage = any_bucket
    monkeypatch.setattr(object_storage, "find", lambda folder: [])
    first, second = (lease.Lease(object_storage, f"{bucket}/.lease") for _ in range(2))
    assert (first.take(), second.take()) == (True, False)
    first.release()


def test_a_wrong_address_is_one_line(tiny, bucket, object_storage, cli):
    object_storage.pipe(f"{bucket}/photos/cat.jpg", b"...")
    assert "is not a run, but holds cat.jpg" in cli("run", tiny, "--out", f"{bucket}/photos")[0]
    assert f"Cannot use {bucket}-missing/run" in cli("run", tiny, "--out", f"{bucket}-missing/run")[0]
    assert "Cannot use s4://run" in cli("run", tiny, "--out", "s4://run")[0]
    assert "holds no run" in cli("generate", f"{bucket}/photos", "The")[0]
