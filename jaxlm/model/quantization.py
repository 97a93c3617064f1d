"""Weight-only quantisation in blocks: to 8-bit integers, or to QLoRA's NF4 (Dettmers et al. 2023).

Qwix has both, but its `uint4` takes a whole byte on a CPU, and it cannot be imported with jax 0.12.2.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Integer

from jaxlm.model.offload import fetched

BLOCK = 64
"""Neighbouring inputs of one output, which share a scale."""
NF4 = np.array(
    [
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
    np.float32,
)
"""NormalFloat's levels: quantiles of a normal distribution, from the paper's appendix E."""

Matrices = Float[Array, "*stack inputs features"]


@struct.dataclass
class Quantized:
    """A matrix, or a stack of them, that stands in a tree of parameters where the array did."""

    codes: Integer[Array, "*stack _ features"]
    """With 4 bits, a block's first half is in the bytes' low bits and its second in the high ones."""
    scales: Float[Array, "*stack blocks features"]
    bits: int = struct.field(pytree_node=False)

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, rows, features = self.codes.shape
        return *stack, rows * 8 // self.bits, features

    @property
    def ndim(self) -> int:
        return len(self.shape)


@functools.partial(jax.jit, static_argnums=1)
def quantize(weights: Matrices, bits: int) -> Quantized:
    """Scale each block by its largest magnitude, and round to the nearest level. The inputs must be even."""
    *stack, inputs, features = weights.shape
    blocks = fetched(weights).astype(jnp.float32).reshape(*stack, -1, math.gcd(inputs, BLOCK), features)
    largest = jnp.abs(blocks).max(axis=-2)
    scales = largest / 127 if bits == 8 else largest
    scaled = blocks / jnp.where(scales > 0, scales, 1)[..., None, :]
    if bits == 8:
        codes = jnp.round(scaled).astype(jnp.int8)
    else:
        levels = sum((scaled > edge).astype(jnp.uint8) for edge in (NF4[:-1] + NF4[1:]) / 2)
        low, high = jnp.split(levels, 2, axis=-2)
        codes = low | high << 4
    return Quantized(codes.reshape(*stack, -1, features), scales, bits)


def dequantize(weights: Quantized, dtype: DTypeLike = jnp.float32) -> Matrices:
    *stack, blocks, features = weights.scales.shape
    values = weights.codes.reshape(*stack, blocks, 1, -1, features)
    if weights.bits == 4:
        halves = values >> np.array([0, 4], np.uint8)[:, None, None] & 15
        values = jnp.take(NF4, halves, mode="clip")
    return (values * weights.scales[..., None, None, :]).astype(dtype).reshape(weights.shape)
