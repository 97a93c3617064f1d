"""A state with stacked layers trains as one with a subtree for each layer."""

import jax
import numpy as np
import pytest

from jaxlm.adapt.extension import OPTIMIZER
from jaxlm.data import shift
from jaxlm.model import ModelConfig
from jaxlm.model.sharding import MeshConfig, make_mesh
from jaxlm.train import AdaptConfig, OptimizerConfig, TrainConfig, Trainer
from jaxlm.train.stacking import STACKED, unstack_layers

IDS = np.random.default_rng(0).integers(0, 50, (2, 9))
ADAMW = OptimizerConfig(learning_rate=0.01, warmup_steps=0, weight_decay=5, interpolation=0.7)


def trainer(layer_loop, optimizer=ADAMW, **adapt):
    model = ModelConfig(vocab_size=50, layers=3, width=8, heads=2, layer_loop=layer_loop, init_std=0.3)
    config = TrainConfig(batch_size=2, steps=2)
    return Trainer(model, optimizer, config, make_mesh(MeshConfig()), AdaptConfig(**adapt))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{}, {"lora_rank": 2}, {"optimizer": OPTIMIZER}], ids=["adamw", "lora", "extension"]
)
def test_two_steps_give_the_same_state(settings):
    states = []
    for each in trainer("unrolled", **settings), trainer("scan", **settings):
        state, _ = each.step(each.init(), shift(IDS, np.ones_like(IDS)))
        assert (STACKED in state.params) == (each.model.layer_loop == "scan")
        state, _ = each.step(unstack_layers(state), shift(IDS[::-1], np.ones_like(IDS)))  # as after a restore
        states.append(unstack_layers(state))
    jax.tree.map(lambda *both: np.testing.assert_allclose(*both, atol=2e-5), *states)


def test_layers_that_differ_and_optimisers_that_need_matrices_are_not_stacked():
    assert trainer("scan").stacks and trainer("scan", freeze="mlp").stacks
    assert not trainer("scan", freeze="layer_0").stacks and not trainer("scan", freeze="layer_2/mlp").stacks
    assert not trainer("scan", lora_rank=1, lora_targets="layer_1").stacks
    assert not trainer("scan", OptimizerConfig(name="muon")).stacks
