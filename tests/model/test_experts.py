import functools
import os
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest

from jaxlm.data import shift
from jaxlm.kernels.experts import _sort_into_tiles, plain_experts, routed_experts
from jaxlm.model import ModelConfig, balancing_loss, flops_per_token
from jaxlm.model.sharding import MeshConfig, make_mesh
from jaxlm.train import OptimizerConfig, TrainConfig, Trainer

CONFIG = ModelConfig(vocab_size=32, context=16, layers=1, width=16, experts=4, expert_width=32, init_std=0.3)
assert_close = functools.partial(
    jax.tree.map, functools.partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-4)
)


@pytest.mark.parametrize(("time", "used"), [(1, 5), (43, 5), (43, 2)], ids=["one token", "even", "lopsided"])
def test_routing_gives_what_every_expert_would_and_the_same_gradients(time, used):
    random = np.random.default_rng(0)
    chosen = random.random((2, time, used)).argsort()[..., :2] + (5 - used) // 2
    shapes = (2, time, 6), (2, time, 2), (5, 6, 7), (5, 6, 7), (5, 7, 6)
    x, *rest = (random.normal(0, 0.5, shape).astype("f") for shape in shapes)

    def with_gradients(experts):
        output, backward = jax.vjp(lambda x, *rest: experts(jax.nn.silu, x, chosen, *rest), x, *rest)
        return output, backward(x)

    assert_close(*jax.jit(lambda: (with_gradients(routed_experts), with_gradients(plain_experts)))())


@pytest.mark.parametrize(("choices", "experts"), [(8, 128), (1000, 8), (65536, 128)])
def test_the_rows_computed_follow_the_choices_and_not_the_experts(choices, experts):
    def rows_computed(chosen):
        _, owners, rows = _sort_into_tiles(chosen, experts)
        return np.zeros(len(owners) * rows)

    assert choices <= jax.eval_shape(rows_computed, np.zeros(choices, int)).size <= 1.25 * choices


def test_flops_are_those_of_the_experts_used():
    dense = CONFIG.model_copy(update={"experts": None, "mlp_width": 2 * 32})
    assert flops_per_token(CONFIG, 16) == flops_per_token(dense, 16) + 6 * 16 * 4  # and the router


@pytest.mark.slow
def test_the_balancing_loss_of_a_row_is_that_of_transformers(transformers):
    import torch
    from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

    scores, real = np.random.default_rng(0).normal(size=(1, 9, 4)).astype("f"), np.arange(9)[None] < 7
    expected = load_balancing_loss_func((torch.tensor(scores[0]),), 4, 2, torch.tensor(real))
    found = balancing_loss(jax.nn.softmax(scores), jax.lax.top_k(scores, 2)[1], real)
    np.testing.assert_allclose(found, [expected], rtol=1e-5)


@pytest.mark.slow
def test_sharded_experts_train_as_on_one_device():
    subprocess.run([sys.executable, __file__], env=os.environ | {"JAX_NUM_CPU_DEVICES": "8"}, check=True)


def remember_gradient(config, schedule):
    return optax.trace(decay=0)


def one_step(mesh, micro_batch_size):
    optimizer = OptimizerConfig(name="__main__:remember_gradient", clip=0)
    trainer = Trainer(CONFIG, optimizer, TrainConfig(batch_size=8, micro_batch_size=micro_batch_size), mesh)
    random = np.random.default_rng(0)
    whole = shift(random.integers(0, 32, (8, 17)), np.sort(random.integers(0, 4, (8, 17)))[:, ::-1])
    batch = trainer.place(lambda part, parts: jax.tree.map(lambda rows: np.split(rows, parts)[part], whole))
    return trainer.step(trainer.init(), batch)


if __name__ == "__main__":
    alone, expected = one_step(make_mesh(MeshConfig(), jax.devices()[:1]), None)
    state, metrics = one_step(make_mesh(MeshConfig(fsdp=2, tensor=2)), 4)
    assert metrics.sums["balancing_loss"] > 0
    assert_close((state.optimizer, metrics), (alone.optimizer, expected))
    assert state.params["layer_0"]["mlp"]["expert_up"].addressable_shards[0].data.shape == (2, 16, 16)
