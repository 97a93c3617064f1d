import functools

import jax
import numpy as np
import pytest

from jaxlm.data import shift
from jaxlm.errors import UserError
from jaxlm.model import ModelConfig
from jaxlm.model.sharding import MeshConfig, make_mesh
from jaxlm.train import OptimizerConfig, TrainConfig, Trainer, tuning

MODEL = ModelConfig(vocab_size=2048, context=64, layers=1, width=16, heads=2)
IDS = np.arange(12 * 65).reshape(12, 65)
BATCH = shift(IDS, 1 + IDS % 65 // 40)


def trainer(micro_batch_size=None, **model):
    config = TrainConfig(batch_size=12, micro_batch_size=micro_batch_size)
    return Trainer(MODEL.model_copy(update=model), OptimizerConfig(), config, make_mesh(MeshConfig()))


def tune(trainer, earlier=None):
    return tuning.tune(trainer, BATCH, None, earlier)


def test_a_short_run_scans_its_layers_and_a_resumed_one_keeps_its_choice():
    short = trainer(layers=30).with_settings(steps=10)
    first = tune(short).computed_on
    assert first["layer_loop"] == "scan"
    long = short.with_settings(steps=10**7)
    assert tune(long).model.layer_loop == "unrolled"
    assert tune(long, first).model.layer_loop == "scan"
    assert tune(long, first | {"device": "another"}).model.layer_loop == "unrolled"
    assert tune(trainer(layers=30, layer_loop="unrolled"), first).model.layer_loop == "unrolled"


def test_other_rates_seeds_and_lengths_share_the_compiled_step(caplog):
    first = trainer()
    state, _ = first.step(first.init(), BATCH)
    optimizer = OptimizerConfig(learning_rate=0.5, warmup_steps=0)
    other = Trainer(MODEL, optimizer, TrainConfig(batch_size=12, steps=7, seed=3), first.mesh)
    before = np.array(state.params["embedding"])
    with jax.log_compiles():
        state, _ = other.step(state, BATCH)
    assert "Compiling" not in caplog.text
    assert np.abs(state.params["embedding"] - before).max() > 0.1


@pytest.mark.slow
def test_auto_takes_the_most_rows_that_fit_and_learns_what_the_whole_batch_does(monkeypatch):
    whole = tune(trainer("auto"))
    assert whole.micro_batch_size == 12

    @functools.cache
    def needed(rows):
        return tuning.planned_bytes(whole.with_settings(micro_batch_size=rows).lower(BATCH).compile())

    assert needed(4) < needed(6)
    monkeypatch.setattr(tuning, "device_bytes", lambda: (needed(4) + 1) / tuning.USABLE_MEMORY)
    tight = tune(trainer("auto"))
    assert tight.computed_on["micro_batch_size"] == 4
    assert tune(trainer("auto"), tight.computed_on | {"micro_batch_size": 2}).micro_batch_size == 2
    norms = [each.step(whole.init(), BATCH)[1].gradient_norm for each in (whole, tight)]
    np.testing.assert_allclose(*norms, rtol=1e-5)

    monkeypatch.setattr(tuning, "device_bytes", lambda: 1)
    with pytest.raises(
        UserError, match=r"Not even one sequence a device fits in memory\. Set model\.remat=true"
    ):
        tune(trainer("auto"))


def test_running_out_of_memory_is_one_line_that_says_what_to_change():
    def allocate_a_petabyte():
        return jax.numpy.zeros((2**24, 2**24)).block_until_ready()

    said = r'^The CPU ran out of memory\. Lower train\.micro_batch_size from 12 or make it "auto", or .*\.$'
    with pytest.raises(UserError, match=said), tuning.explaining_memory(trainer()):
        allocate_a_petabyte()
    with pytest.raises(ValueError, match="other"), tuning.explaining_memory(trainer()):
        raise ValueError("other")
