"""The linear layer."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from flax.traverse_util import flatten_dict
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxlm.kernels.products import apart, as_matrix, finished, project, project_transposed
from jaxlm.kernels.remat import PROJECTION
from jaxlm.model.config import ModelConfig
from jaxlm.model.randomness import normal_param

Inputs = Float[Array, "... inputs"]
Outputs = Float[Array, "... features"]

LAID_OUT = "laid_out"
"""Stands for `kernel` in the weights that `layout.lay_out` gives."""


class Linear(nn.Module):
    """x·W + b, and + scale·(x·A)·B if `lora_a`, `lora_b` and perhaps `lora_scale` stand beside W."""

    features: int
    use_bias: bool
    std: float
    dtype: DTypeLike

    def __call__(self, x: Inputs) -> Outputs:
        x = x.astype(self.dtype)
        if self.has_variable("params", LAID_OUT):
            return self.add_rest(x, project_transposed(x, self.get_variable("params", LAID_OUT)))
        return self.add_rest(x, project(x, self.kernel(x.shape[-1])))

    @nn.compact
    def kernel(self, inputs: int) -> Float[Array, "inputs features"]:
        return normal_param(self, "kernel", self.std, inputs, self.features).astype(self.dtype)

    @nn.compact
    def add_rest(self, x: Inputs, y: Outputs) -> Outputs:
        if self.has_variable("params", "lora_a"):
            a: Array = self.get_variable("params", "lora_a")
            b: Array = self.get_variable("params", "lora_b")
            b = b * self.get_variable("params", "lora_scale", 1)
            low_rank = checkpoint_name(project(x, a.astype(self.dtype)), PROJECTION)
            y += project(low_rank, b.astype(self.dtype))
        if self.use_bias:
            bias = self.param("bias", nn.initializers.zeros, (self.features,))
            y = (as_matrix(y) + bias.astype(self.dtype)).reshape(y.shape)
        return checkpoint_name(y, PROJECTION)


def has_adapters(params: Mapping[str, Any]) -> bool:
    return any(path[-1] == "lora_a" for path in flatten_dict(params))


def dense(
    config: ModelConfig, features: int, name: str, *, bias: bool = False, residual: bool = False
) -> Linear:
    """A linear layer. One that writes to the `residual` stream starts with smaller weights."""
    use_bias = bias or config.bias == "all"
    return Linear(features, use_bias, init_std(config, residual), config.compute_dtype, name=name)


def dense_group(
    config: ModelConfig, x: Inputs, features: Mapping[str, int], *, bias: bool = False
) -> list[Outputs]:
    """The outputs of several linear layers, by name and size, that read the same input."""
    x = x.astype(config.compute_dtype)
    layers = [dense(config, size, name, bias=bias) for name, size in features.items()]
    if not layers[0].has_variable("params", LAID_OUT):
        return [finished(layer(each)) for layer, each in zip(layers, apart(x, len(layers)), strict=True)]
    joined = finished(project_transposed(x, layers[0].get_variable("params", LAID_OUT)))
    products = jnp.split(joined, list(itertools.accumulate(features.values()))[:-1], axis=-1)
    return [layer.add_rest(x, y) for layer, y in zip(layers, products, strict=True)]


def init_std(config: ModelConfig, residual: bool = False) -> float:
    return config.init_std / math.sqrt(2 * config.layers) if residual else config.init_std
