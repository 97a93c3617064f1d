"""Computing beside frozen weights, against merging the adapters into them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax.traverse_util import flatten_dict

from jaxlm.data import shift
from jaxlm.model import ModelConfig, Part, cross_entropy
from jaxlm.model.lora import merge_adapters
from jaxlm.model.params import overlay, without
from jaxlm.model.sharding import MeshConfig, make_mesh
from jaxlm.objectives import NextToken
from jaxlm.train import AdaptConfig, OptimizerConfig, TrainConfig, Trainer

SIZES = {"vocab_size": 50, "context": 20, "layers": 1, "width": 16, "heads": 2, "mlp_width": 24}
ADAPT = AdaptConfig(lora_rank=3, lora_alpha=5)
IDS = np.random.default_rng(0).integers(0, 50, (2, 21), np.int32)
BATCH = shift(IDS, np.ones_like(IDS))


class FlaxMLP(Part):
    @nn.compact
    def __call__(self, x, real=None):
        return nn.Dense(x.shape[-1], name="only")(x)


def penalised(config, params, batch, key):
    total, count = cross_entropy(config, params, batch, key)
    return total + jnp.square(params["layer_0"]["mlp"]["up"]["kernel"]).sum(), count


def trainer_for(loss=None, **fields):
    objective, mesh = NextToken(function=loss and f"{__name__}:{loss.__name__}"), make_mesh(MeshConfig())
    return Trainer(
        ModelConfig(**SIZES, **fields), OptimizerConfig(), TrainConfig(batch_size=2), mesh, ADAPT, objective
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "fields"),
    [(None, {}), (None, {"parts": {"mlp": {"code": f"{__name__}:FlaxMLP"}}}), (penalised, {})],
    ids=["ours", "own part", "own loss"],
)
def test_the_loss_and_its_gradient_are_those_of_the_merged_model(loss, fields):
    trainer, random = trainer_for(loss, **fields), np.random.default_rng(0)
    shapes = trainer.abstract_state
    params = jax.tree.map(lambda leaf: jax.device_put(random.normal(0, 0.3, leaf.shape)), shapes.params)
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)

    def merged(adapters):
        plain = merge_adapters(overlay(params, adapters), ADAPT)
        return (loss or cross_entropy)(trainer.model, plain, BATCH, None)[0] / IDS[:, 1:].size

    expected, gradient = jax.jit(jax.value_and_grad(merged))(without(params, trainer.frozen))
    _, metrics = trainer.step(zeros._replace(params=params), BATCH)
    norm = np.sqrt(sum(np.square(leaf).sum() for leaf in jax.tree.leaves(gradient)))
    assert float(metrics.loss_sum / metrics.targets) == pytest.approx(float(expected), rel=1e-5)
    assert float(metrics.gradient_norm) == pytest.approx(float(norm), rel=1e-4)


def test_frozen_matrices_are_narrow_and_no_product_has_their_shape():
    trainer = trainer_for(dtype="bfloat16")
    flat = flatten_dict(trainer.abstract_state.params, sep="/")
    matrices = {name for name in trainer.frozen if flat[name].ndim == 2}
    assert {name for name, leaf in flat.items() if leaf.dtype == jnp.bfloat16} == matrices

    program = trainer.lower(BATCH).as_text().splitlines()
    results = {
        line.rpartition("-> tensor<")[2].rpartition("x")[0] for line in program if "dot_general" in line
    }
    assert "40x24" in results
    for rows, columns in (flat[name].shape for name in matrices):
        assert not results & {f"{rows}x{columns}", f"{columns}x{rows}"}
