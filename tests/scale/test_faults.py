import math
import os
import resource
import shutil
import signal
import threading
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jaxlm
from jaxlm.data.mixture import Mixture
from jaxlm.run.folder import RunFolder
from jaxlm.train import OptimizerConfig, Trainer, TrainState, init_state, make_optimizer
from jaxlm.train.checkpoints import Checkpoints
from scripts import kill_and_resume

STATE = TrainState(jax.numpy.array(0), {"weights": jax.numpy.arange(4.0)}, (), jax.numpy.array(False))


def same_weights(first, second):
    return jax.tree.all(jax.tree.map(np.array_equal, jaxlm.load(first).params, jaxlm.load(second).params))


@pytest.fixture
def when_reading(monkeypatch):
    """`when_reading(step, act)` calls `act(batch)` once, as that step's batch is read."""
    read_part, acts = Mixture.part, {}

    def part(mixture, step, *where):
        batch = read_part(mixture, step, *where)
        return acts.pop(step, lambda batch: None)(batch) or batch

    monkeypatch.setattr(Mixture, "part", part)
    return acts.__setitem__


@pytest.mark.slow
def test_kills_at_any_moment_end_in_the_same_bits(tiny, compilations, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", compilations)
    found = kill_and_resume.compare([str(tiny), "evaluate.prompts=[]"], kills=2, seed=0)
    assert found["same_bits"] and found["same_losses"]
    assert found["during_a_save"] >= 1


def test_ctrl_c_saves_the_step_that_it_stops_at(tiny, reference, when_reading, curve, tmp_path):
    handler = signal.getsignal(signal.SIGINT)  # a background job starts with it ignored
    when_reading(5, lambda batch: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        jaxlm.run_config(tiny, tmp_path)
    (step,) = Checkpoints(tmp_path).steps
    assert step < 8
    assert curve(tmp_path) == curve(reference["run_dir"])[:step]
    assert signal.getsignal(signal.SIGINT) == handler


@pytest.mark.slow
def test_a_loss_that_is_not_finite_stops_the_run_with_the_last_checkpoint_intact(
    tiny, reference, when_reading, curve, tmp_path
):
    when_reading(10, lambda batch: batch._replace(weights=batch.weights * math.nan))
    with pytest.raises(jaxlm.UserError, match="not finite at step 11"):
        jaxlm.run_config(tiny, tmp_path)
    assert Checkpoints(tmp_path).steps == [8]
    assert same_weights(tmp_path, f"{reference['run_dir']}/checkpoints/8")
    assert curve(tmp_path) == curve(reference["run_dir"])[:10]


def overflow(config, schedule):
    return optax.scale(math.inf)


@pytest.mark.slow
def test_weights_that_overflow_on_a_finite_loss_are_never_saved(tiny, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    with pytest.raises(jaxlm.UserError, match=r"A weight .* not finite at step 1\."):
        jaxlm.run_config(tiny, tmp_path, ["optimizer.name=test_faults:overflow", "train.checkpoint_every=1"])
    assert Checkpoints(tmp_path).steps == []


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Orbax's abandoned writes
@pytest.mark.slow
def test_a_disk_that_takes_no_more_fails_the_run_and_loses_no_earlier_checkpoint(
    tiny, reference, when_reading, tmp_path
):
    run = Path(shutil.copytree(reference["run_dir"], tmp_path / "run"))
    for name in ("12", "16"):
        shutil.rmtree(run / "checkpoints" / name)
    (run / "result.json").unlink()
    limits, room_for_logs = resource.getrlimit(resource.RLIMIT_FSIZE), 12_000
    when_reading(15, lambda batch: resource.setrlimit(resource.RLIMIT_FSIZE, (room_for_logs, limits[1])))
    try:
        with pytest.raises(jaxlm.UserError, match=r"Cannot write checkpoint .*16"):
            jaxlm.run_config(tiny, run, ["train.keep_last=1"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Checkpoints(run).steps == [4, 8]
    assert same_weights(run, f"{reference['run_dir']}/checkpoints/8")


def test_the_latest_the_best_and_the_permanent_checkpoints_stay_across_restarts(tmp_path):
    for step, val_loss in enumerate([3.0, 2.0, None, 1.0, 1.5, None, 1.0, 4.0], 1):
        with Checkpoints(tmp_path, keep_last=1) as checkpoints:
            checkpoints.save(step, STATE, val_loss, permanent=step == 3)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["3", "4", "8"]
    assert Checkpoints(tmp_path).best.step == 4


def test_a_checkpoint_in_another_folder_replaces_the_last_whatever_its_step(tmp_path):
    for step, scale in (8, 1), (4, 2), (4, 3):
        with Checkpoints(tmp_path, keep_last=1, folder="model") as model:
            model.save(step, STATE._replace(params={"weights": STATE.params["weights"] * scale}))
    assert (os.listdir(tmp_path), os.listdir(tmp_path / "model")) == (["model"], ["4"])
    model = Checkpoints(tmp_path, folder="model")
    assert model.latest_whole() == 4
    np.testing.assert_array_equal(model.restore_params(4, STATE.params)["weights"], [0, 3, 6, 9])


def test_muons_state_with_its_empty_branches_is_restored(tmp_path):
    params = {"up": {"kernel": np.ones((2, 4)), "bias": np.ones(4)}}
    empty = init_state(params, make_optimizer(OptimizerConfig(name="muon"), steps=1))
    state = jax.tree.map(jax.numpy.ones_like, empty)
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, state)
    jax.tree.map(np.testing.assert_array_equal, Checkpoints(tmp_path).restore(1, empty), state)


def test_saving_returns_before_the_step_counts_and_older_ones_stay_until_it_does(tmp_path):
    may_commit = threading.Event()
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, STATE)
    with Checkpoints(tmp_path, keep_last=1, before_commit=may_commit.wait) as checkpoints:
        checkpoints.save(2, STATE)
        meanwhile = Checkpoints(tmp_path).steps
        may_commit.set()
    assert (meanwhile, Checkpoints(tmp_path).steps) == ([1], [2])
    read = Checkpoints(tmp_path).restore_params(2, jax.tree.map(jax.numpy.zeros_like, STATE.params))
    np.testing.assert_array_equal(read["weights"], [0, 1, 2, 3])


@pytest.mark.slow
def test_a_new_best_is_saved_between_checkpoints_and_loads_by_that_name(
    tiny, reference, tmp_path, monkeypatch
):
    val_losses = iter([5.0, 2.0, 3.0, 4.0, 2.5])
    monkeypatch.setattr(Trainer, "validate", lambda *_: {"loss": next(val_losses)})
    overrides = ["train.validate_every=4", "train.checkpoint_every=100", "train.early_stopping=false"]
    result = jaxlm.run_config(tiny, tmp_path, overrides)
    assert (result["best_step"], result["best_val_loss"], Checkpoints(tmp_path).steps) == (4, 2.0, [4, 16])
    assert same_weights(tmp_path / "checkpoints/best", f"{reference['run_dir']}/checkpoints/4")


def test_two_runs_cannot_take_one_folder(tiny, tmp_path):
    with RunFolder(tmp_path).claimed(), pytest.raises(jaxlm.UserError, match="Another run is using"):
        jaxlm.run_config(tiny, tmp_path)
