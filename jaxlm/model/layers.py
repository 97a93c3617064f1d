"""The decoder's small parts: norms, the MLP and positions."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Bool, Float, Int

from jaxlm.kernels.pointwise import gelu, standardise
from jaxlm.kernels.products import as_matrix as as_matrix
from jaxlm.kernels.remat import lean
from jaxlm.model.config import ModelConfig
from jaxlm.model.linear import dense, dense_group
from jaxlm.model.long_context import long_rope_divisors, yarn_frequencies
from jaxlm.model.parts import Part, make_part

Hidden = Float[Array, "batch time width"]
Heads = Float[Array, "batch heads time head_size"]
Ids = Int[Array, "batch time"]

gelu_tanh = functools.partial(jax.nn.gelu, approximate=True)
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "swiglu": jax.nn.silu,
    "geglu": gelu_tanh,
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
}


class Norm(Part):
    """RMSNorm or LayerNorm, as the config says. The statistics are float32, whatever the dtype."""

    @nn.compact
    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        return layer_norm(self, x) if self.config.norm == "layer" else rms_norm(self, x)


def unit_rms(x: Float[Array, "... width"], epsilon: float) -> Float[Array, "... width"]:
    """RMSNorm without weights, in float32."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + epsilon)


def rms_norm(part: Part, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
    config = part.config
    offset = 1 if config.norm == "offset_rms" else 0

    def normalise(x: Array, scale: Array) -> Array:
        scale = offset + scale.astype(jnp.float32)
        return (unit_rms(x, config.norm_epsilon) * scale).astype(config.compute_dtype)

    return lean(normalise, x, part.param("scale", nn.initializers.constant(1 - offset), x.shape[-1:]))


def layer_norm(part: Part, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
    config = part.config

    def normalise(x: Array, scale: Array, bias: Array | None) -> Array:
        y = standardise(x.astype(jnp.float32), config.norm_epsilon) * scale
        return (y if bias is None else y + bias).astype(config.compute_dtype)

    scale = part.param("scale", nn.initializers.ones, x.shape[-1:])
    bias = part.param("bias", nn.initializers.zeros, x.shape[-1:]) if config.bias == "all" else None
    return lean(normalise, as_matrix(x), scale, bias).reshape(x.shape)


def norm(config: ModelConfig, name: str) -> Norm:
    return make_part(config, "norm", Norm, name)


class MLP(Part):
    @nn.compact
    def __call__(self, x: Hidden, real: Bool[Array, "batch time"] | None = None) -> Hidden:
        """The feed-forward layer. `real` is false at padding, for an MLP that keeps statistics."""
        config, activation = self.config, ACTIVATIONS[self.config.mlp]
        if config.is_gated:
            up, gate = dense_group(config, x, {"up": config.mlp_dim, "gate": config.mlp_dim})
            hidden = lean(lambda gate, up: activation(gate) * up, gate, up)
        else:
            hidden = lean(activation, dense(config, config.mlp_dim, "up")(x))
        return dense(config, config.width, "down", residual=True)(hidden)


class Positions(Part):
    """A position encoding, in the embeddings, the queries and keys, or the scores. This one is none."""

    def embed(self, x: Hidden, positions: Ids) -> Hidden:
        """Add positions to the embeddings, before the first layer."""
        return x

    def rotate(self, x: Heads, positions: Ids) -> Heads:
        """Encode positions in the queries, or in the keys before they are cached."""
        return x

    def bias(
        self, distances: Int[Array, "#batch time keys"]
    ) -> Float[Array, "#batch #heads time keys"] | None:
        """An attention bias, as in ALiBi, given how far each key stands before each query."""
        return None


class Rotary(Positions):
    def rotate(self, x: Heads, positions: Ids) -> Heads:
        left_out = self.config.rope_layers is not None and self.config.positions == "none"
        return x if left_out else apply_rope(self.config, x, positions)


def rotary_frequencies(config: ModelConfig, size: int | None = None) -> Float[np.ndarray, " half_head"]:
    """Radians per position, for each pair of channels."""
    size = size or config.rope_dim
    frequencies = config.rope_theta ** -(np.arange(0, size, 2) / size) / config.rope_factor
    frequencies[int(config.rope_frequency_share * len(frequencies)) :] = 0
    scaling = config.rope_scaling
    if scaling:
        turns = scaling.original_context * frequencies / (2 * np.pi)
        kept = np.interp(turns, [scaling.low_frequency_factor, scaling.high_frequency_factor], [0, 1])
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    if config.yarn:
        frequencies = yarn_frequencies(config.yarn, frequencies, config.rope_theta)
    return frequencies.astype(np.float32)


def apply_rope(config: ModelConfig, x: Heads, positions: Ids) -> Heads:
    """Rotary position embedding (RoPE). Angles are float32: bfloat16 cannot tell 256 from 257."""
    if config.rope_share == 1:
        return _rotated(config, x, positions)
    size = int(x.shape[-1] * config.rope_share)
    return jnp.concatenate([_rotated(config, x[..., :size], positions), x[..., size:]], axis=-1)


def _rotated(config: ModelConfig, x: Heads, positions: Ids) -> Heads:
    angles = positions[:, None, :, None].astype(jnp.float32) * rotary_frequencies(config, x.shape[-1])
    if config.long_rope:
        angles /= long_rope_divisors(config.long_rope, config.context, positions)
    cos, sin, wide = jnp.cos(angles), jnp.sin(angles), x.astype(jnp.float32)
    if scaling := config.yarn or config.long_rope:
        cos, sin = cos * scaling.attention_factor, sin * scaling.attention_factor
    first, second = (
        (wide[..., ::2], wide[..., 1::2]) if config.rope_interleaved else jnp.split(wide, 2, axis=-1)
    )
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
