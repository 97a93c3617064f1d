"""The decoder's small parts: norms, the MLP and rotary positions."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float, Int

from jaxlm.kernels.pointwise import gelu, standardise
from jaxlm.kernels.products import as_matrix
from jaxlm.model.config import ModelConfig
from jaxlm.model.linear import dense


def norm(config: ModelConfig, name: str) -> nn.Module:
    """The statistics are float32, whatever the dtype."""
    if config.norm == "rms":
        return nn.RMSNorm(config.norm_epsilon, dtype=config.compute_dtype, name=name)
    return LayerNorm(config, name=name)


class LayerNorm(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        normal = standardise(as_matrix(x).astype(jnp.float32), self.config.norm_epsilon)
        y = normal * self.param("scale", nn.initializers.ones, x.shape[-1:])
        if self.config.bias == "all":
            y += self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return y.astype(self.config.compute_dtype).reshape(x.shape)


class MLP(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, x: Float[Array, "batch time width"]) -> Float[Array, "batch time width"]:
        config = self.config
        hidden = dense(config, config.mlp_dim, "up")(as_matrix(x))
        if config.mlp == "swiglu":
            hidden = jax.nn.silu(dense(config, config.mlp_dim, "gate")(as_matrix(x))) * hidden
        else:
            hidden = gelu(hidden) if config.mlp == "gelu" else jax.nn.gelu(hidden, approximate=True)
        return dense(config, config.width, "down", residual=True)(hidden).reshape(x.shape)


def rotary_frequencies(config: ModelConfig) -> Float[np.ndarray, " half_head"]:
    """Radians per position, for each pair of channels."""
    frequencies = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    if scaling := config.rope_scaling:
        turns = scaling.original_context * frequencies / (2 * np.pi)
        kept = np.interp(turns, [scaling.low_frequency_factor, scaling.high_frequency_factor], [0, 1])
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    return frequencies.astype(np.float32)


def apply_rope(
    config: ModelConfig, x: Float[Array, "batch heads time head_size"], positions: Int[Array, "batch time"]
) -> Float[Array, "batch heads time head_size"]:
    """Channel i pairs with channel i + half. Angles are float32: bfloat16 cannot tell 256 from 257."""
    angles = positions[:, None, :, None].astype(jnp.float32) * rotary_frequencies(config)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
