import functools

import jax
import numpy as np
import pytest

from jaxlm.data import shift
from jaxlm.errors import UserError
from jaxlm.kernels import attention, check, fused_attention, timing
from jaxlm.kernels.memory import fits_in_memory
from jaxlm.model import ModelConfig
from jaxlm.model.sharding import MeshConfig, make_mesh
from jaxlm.objectives.dpo import DpoConfig, dpo_loss
from jaxlm.train import OptimizerConfig, TrainConfig, Trainer, tuning

MODEL = ModelConfig(vocab_size=2048, context=64, layers=1, width=16, heads=2)
IDS = np.arange(12 * 65).reshape(12, 65)
BATCH = shift(IDS, 1 + IDS % 65 // 40)


def trainer(micro_batch_size=None, **model):
    config = TrainConfig(batch_size=12, micro_batch_size=micro_batch_size)
    return Trainer(MODEL.model_copy(update=model), OptimizerConfig(), config, make_mesh(MeshConfig()))


def tune(trainer, earlier=None):
    return tuning.tune(trainer, 64, lambda step, part, parts: BATCH, earlier)


@pytest.fixture
def clock(monkeypatch):
    """Two right kernels and a wrong one, whose times the test sets."""
    seconds = {"cudnn": 2, "cudnn_packed": 1, "tokamax": 0, "plain": 3}
    monkeypatch.setitem(check.CANDIDATES, "cpu", list(seconds))
    for name in ("cudnn", "cudnn_packed"):
        monkeypatch.setitem(fused_attention.FUSED, name, attention.plain_attention)
    monkeypatch.setitem(fused_attention.FUSED, "tokamax", lambda queries, *_: queries)
    monkeypatch.setattr(timing, "median_seconds", lambda calls: {name: seconds[name] for name in calls})
    return seconds


@pytest.mark.slow
def test_the_fastest_right_kernel_is_taken_and_kept_on_the_same_machine(clock, capsys):
    first = tune(trainer()).computed_on
    assert first["kernel"] == "cudnn_packed"
    assert "tokamax attention kernel differs" in capsys.readouterr().err

    clock["cudnn"] = 0.5
    resumed = tune(trainer(), first | {"products": "fused"}).computed_on
    assert (resumed["kernel"], resumed["products"]) == ("cudnn_packed", "fused")
    assert tune(trainer(), first | {"device": "another"}).model.kernel == "cudnn"
    named = tune(trainer(kernel="plain", products="separate"), resumed).model
    assert (named.kernel, named.products) == ("plain", "separate")


def test_hosts_go_by_the_slowest_of_them(monkeypatch):
    monkeypatch.setattr(timing, "median_seconds", lambda calls: {"a": 1, "b": 2})
    monkeypatch.setattr(timing.multihost_utils, "process_allgather", lambda mine: np.array([mine, [3, 2]]))
    assert timing.fastest("Things", {"a": list, "b": list}) == "b"


def test_both_forms_of_products_are_timed(capsys):
    chosen = timing.fastest_products(32, 16, [(16, 8, 8), (24, 24)], jax.numpy.dtype("float32"))
    line = capsys.readouterr().err
    assert line.startswith(f"Products: {chosen} ") and "fused" in line and "separate" in line


@pytest.mark.slow
def test_auto_takes_the_most_rows_that_fit_and_learns_what_the_whole_batch_does(monkeypatch):
    whole = tune(trainer("auto"))
    assert whole.micro_batch_size == 12

    @functools.cache
    def needed(rows):
        step = whole.settled("plain", "separate", rows).step
        return tuning.planned_bytes(step.lower(whole.abstract_state, BATCH).compile())

    assert needed(4) < needed(6)
    monkeypatch.setattr(tuning, "device_bytes", lambda: (needed(4) + 1) / tuning.USABLE_MEMORY)
    tight = tune(trainer("auto"))
    assert tight.computed_on["micro_batch_size"] == 4
    assert tune(trainer("auto"), tight.computed_on | {"micro_batch_size": 2}).micro_batch_size == 2
    norms = [each.step(whole.init(), BATCH)[1].gradient_norm for each in (whole, tight)]
    np.testing.assert_allclose(*norms, rtol=1e-5)

    monkeypatch.setattr(tuning, "device_bytes", lambda: 1)
    with pytest.raises(UserError, match=r"Not even one row a device fits in memory\. Set model\.remat=true"):
        tune(trainer("auto"))


@pytest.mark.slow
def test_auto_sizes_a_step_on_preference_pairs_too():
    config, objective = (
        TrainConfig(batch_size=2, micro_batch_size="auto"),
        functools.partial(dpo_loss, DpoConfig()),
    )
    dpo = Trainer(MODEL, OptimizerConfig(), config, make_mesh(MeshConfig()), objective=objective)
    assert tuning.tune(dpo, 64, lambda *_: BATCH, pairs=True).micro_batch_size == 2


def test_running_out_of_memory_is_one_line_that_says_what_to_change():
    def allocate_a_petabyte():
        return jax.numpy.zeros((2**24, 2**24)).block_until_ready()

    assert not fits_in_memory(allocate_a_petabyte)
    said = r'^The CPU ran out of memory\. Lower train\.micro_batch_size from 12 or make it "auto", or .*\.$'
    with pytest.raises(UserError, match=said), tuning.explaining_memory(trainer()):
        allocate_a_petabyte()
    with pytest.raises(ValueError, match="other"), tuning.explaining_memory(trainer()):
        raise ValueError("other")
