"""Quantised and offloaded weights, against plain loops, Qwix, and the plain weights that they stand for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict
from scipy.stats import norm

from jaxlm.data import shift
from jaxlm.model import ModelConfig, cross_entropy
from jaxlm.model.cache_budget import sequences_at_once
from jaxlm.model.lora import merge_adapters
from jaxlm.model.params import overlay, without
from jaxlm.model.quantization import NF4, Quantized, dequantize, quantize
from jaxlm.model.sharding import MeshConfig, make_mesh
from jaxlm.train import AdaptConfig, OptimizerConfig, TrainConfig, Trainer

SIZES = {"vocab_size": 50, "context": 20, "layers": 2, "width": 16, "heads": 2, "mlp_width": 24}
IDS = np.random.default_rng(0).integers(0, 50, (2, 21), np.int32)
BATCH = shift(IDS, np.ones_like(IDS))


def rounded(weights, levels, block):
    result = np.zeros_like(weights)
    for *stack, row, column in np.ndindex(weights.shape):
        largest = np.abs(weights[(*stack, slice(row - row % block, row - row % block + block), column)]).max()
        choices = levels * largest
        result[(*stack, row, column)] = choices[np.abs(choices - weights[(*stack, row, column)]).argmin()]
    return result


def trainer_for(bits, **fields):
    adapt, train = AdaptConfig(lora_rank=3, lora_alpha=5, frozen_bits=bits), TrainConfig(batch_size=2)
    return Trainer(ModelConfig(**SIZES | fields), OptimizerConfig(), train, make_mesh(MeshConfig()), adapt)


def test_the_levels_are_quantiles_of_a_normal_distribution():
    last = 1 - (1 / 30 + 1 / 32) / 2
    levels = np.concatenate([-norm.ppf(np.linspace(last, 0.5, 8)), norm.ppf(np.linspace(0.5, last, 9))[1:]])
    np.testing.assert_allclose(NF4, levels / levels.max(), atol=1e-6)


@pytest.mark.parametrize(("bits", "levels"), [(4, NF4), (8, np.arange(-127, 128) / 127)])
@pytest.mark.parametrize(("shape", "block"), [((128, 5), 64), ((2, 48, 3), 16)])
def test_each_weight_becomes_its_blocks_nearest_level(bits, levels, shape, block):
    weights = np.random.default_rng(0).standard_t(3, shape).astype(np.float32)
    weights[..., :block, 0] = 0
    packed = quantize(weights, bits)
    assert packed.shape == shape and 8 * packed.codes.nbytes == bits * weights.size
    np.testing.assert_allclose(dequantize(packed), rounded(weights, levels, block), rtol=1e-6)


def test_four_bits_are_qwixs_nf4():
    qwix = pytest.importorskip("qwix", reason="needs the tokamax extra")
    weights = jnp.asarray(np.random.default_rng(0).normal(size=(128, 8)), jnp.float32)
    theirs = qwix.dequantize(qwix.quantize(weights, "nf4", channelwise_axes=[1], tiled_axes={0: 64}))
    np.testing.assert_allclose(dequantize(quantize(weights, 4)), theirs, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bits", "fields"),
    [
        (8, {"layer_loop": "unrolled"}),
        (4, {"layer_loop": "scan", "remat": True, "experts": 3, "experts_per_token": 2}),
    ],
)
def test_a_step_has_the_loss_and_gradient_of_the_rounded_and_merged_model(bits, fields):
    trainer, random = trainer_for(bits, **fields), np.random.default_rng(0)
    shapes = trainer_for(None, **fields).abstract_state
    flat = flatten_dict(jax.tree.map(lambda x: random.normal(0, 0.3, x.shape).astype(x.dtype), shapes.params))
    forms = flatten_dict(trainer.abstract_state.params)
    packed = {path: quantize(flat[path], bits) for path in flat if isinstance(forms[path], Quantized)}
    assert len(packed) == 14 and not any("router" in path for path in packed)
    plain = jax.device_put(unflatten_dict(flat | {path: dequantize(each) for path, each in packed.items()}))

    def merged(adapters):
        params = merge_adapters(overlay(plain, adapters), trainer.adapt)
        return cross_entropy(trainer.model, params, BATCH, jax.random.key(0))[0] / IDS[:, 1:].size

    loss, gradient = jax.jit(jax.value_and_grad(merged))(without(plain, trainer.frozen))
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    _, metrics = trainer.step(zeros._replace(params=unflatten_dict(flat | packed)), BATCH)
    size = np.sqrt(sum(np.square(leaf).sum() for leaf in jax.tree.leaves(gradient)))
    assert float(metrics.loss_sum / metrics.targets) == pytest.approx(float(loss), rel=1e-5)
    assert float(metrics.gradient_norm) == pytest.approx(float(size), rel=1e-4)


def test_quantising_changes_no_count_of_parameters():
    assert trainer_for(4).parameters == trainer_for(None).parameters


def test_fewer_sequences_are_generated_at_once_where_their_cache_would_not_fit():
    config = ModelConfig(**SIZES | {"context": 1024, "dtype": "float32"})
    each = 2 * 2 * 16 * 4 * 256
    assert [sequences_at_once(config, 200, 64, 5 * each * count) for count in (0.5, 10, 99)] == [1, 10, 64]
