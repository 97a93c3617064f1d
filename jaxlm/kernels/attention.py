"""softmax(QKᵀ/√d)·V behind one call, `attend`, which picks its form."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxlm.kernels.fused_attention import FUSED, Keys, Queries, fused_attention
from jaxlm.kernels.masks import Mask
from jaxlm.kernels.products import product_per_head

Weights = Float[Array, "batch heads time keys"]

QUERIES_AT_ONCE = 512
"""In rows of more than twice this length, so that memory grows with the length and not with its square."""


def attend(kernel: str, queries: Queries, keys: Keys, values: Keys, mask: Mask) -> Queries:
    if kernel in FUSED and mask.slots is None:
        return fused_attention(kernel, queries, keys, values, mask)
    return plain_attention(queries, keys, values, mask)


def attention_weights(queries: Queries, keys: Keys, mask: Mask) -> Weights:
    return jax.nn.softmax(_scores(queries, keys, mask.dense(keys.shape[2])))


def weighted_values(weights: Weights, values: Keys) -> Queries:
    batch, heads, time, keys = weights.shape
    grouped = weights.astype(values.dtype).reshape(batch, values.shape[1], -1, keys)
    return product_per_head("bhqk,bhkd->bhqd", grouped, values).reshape(batch, heads, time, -1)


def plain_attention(queries: Queries, keys: Keys, values: Keys, mask: Mask) -> Queries:
    """`weighted_values(attention_weights(...))`, in less time and memory."""

    def read(queries: Queries, allowed: Bool[Array, "batch time keys"]) -> Queries:
        scores = _scores(queries, keys, allowed)
        unnormalised = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
        # Dividing the small result, not the large weights, saves passes over memory both ways.
        return (weighted_values(unnormalised, values) / unnormalised.sum(axis=-1, keepdims=True)).astype(
            values.dtype
        )

    batch, heads, time, head_size = queries.shape
    if time <= 2 * QUERIES_AT_ONCE:
        return read(queries, mask.dense(keys.shape[2]))

    @jax.checkpoint
    def read_block(rows: Int[Array, " block"]) -> Queries:
        return read(queries[:, :, rows], mask.dense(keys.shape[2], rows))

    rows = jnp.pad(jnp.arange(time), (0, -time % QUERIES_AT_ONCE)).reshape(-1, QUERIES_AT_ONCE)
    return jnp.moveaxis(jax.lax.map(read_block, rows), 0, 2).reshape(batch, heads, -1, head_size)[:, :, :time]


def _scores(queries: Queries, keys: Keys, allowed: Bool[Array, "batch time keys"]) -> Weights:
    batch, heads, time, head_size = queries.shape
    # Heads that share keys go side by side, so that keys are never repeated in memory.
    grouped = queries.reshape(batch, keys.shape[1], -1, head_size) * head_size**-0.5
    scores = product_per_head("bhqd,bhkd->bhqk", grouped, keys, jnp.float32)
    return jnp.where(allowed[:, None], scores.reshape(batch, heads, time, -1), jnp.finfo(jnp.float32).min)
