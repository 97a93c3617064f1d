"""RoPE for contexts longer than the first training's: YaRN (Ministral 3) and LongRoPE (Phi-3)."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxlm.model.part_configs import LongRope, Yarn

Frequencies = Float[np.ndarray, " pairs"]
Positions = Int[Array, "batch time"]


def yarn_frequencies(yarn: Yarn, frequencies: Frequencies, theta: float) -> Frequencies:
    """Keep the fast rotations and slow the slow ones, with a linear ramp over the pairs between."""
    pairs = len(frequencies)

    def pair_with(turns: float) -> float:
        return pairs * np.log(yarn.original_context / (2 * np.pi * turns)) / np.log(theta)

    first = max(np.floor(pair_with(yarn.beta_fast)), 0)
    last = min(np.ceil(pair_with(yarn.beta_slow)), 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)
    return frequencies * (1 - slowed + slowed / yarn.factor)


def query_scales(yarn: Yarn, positions: Positions) -> Float[Array, "batch 1 time 1"]:
    """Attention sharpens with each original context that has passed."""
    passed = jnp.maximum(positions, 0) // yarn.original_context
    return 1 + yarn.query_scaling * jnp.log1p(passed.astype(jnp.float32))[:, None, :, None]


def long_rope_divisors(rope: LongRope, context: int, positions: Positions) -> Float[Array, "... pairs"]:
    """What each frequency is divided by.

    Cached keys cannot change their rotation, so the model's context chooses, as in llama.cpp and vLLM.
    A document that outruns a short context takes the long factors, as in transformers.
    """
    short, long = jnp.array(rope.short_factors), jnp.array(rope.long_factors)
    if context > rope.original_context:
        return long
    is_long = _last_positions(positions) >= rope.original_context
    return jnp.where(is_long[:, None, :, None], long, short)


def _last_positions(positions: Positions) -> Positions:
    """For each token, the position at which its document ends."""
    time = positions.shape[1]
    continues = jnp.roll(positions, -1, axis=1) == positions + 1
    ends = jax.lax.cummin(jnp.where(continues, time - 1, jnp.arange(time)), axis=1, reverse=True)
    return jnp.take_along_axis(positions, ends, axis=1)
