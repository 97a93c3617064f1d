"""softmax(QKᵀ/√d)·V behind one call, `attend`, which picks its form."""

import itertools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxlm.kernels.arrays import Keys, Queries
from jaxlm.kernels.fused_attention import FOR_PROMPTS, FOR_STEPS, FUSED, fused_attention, prompt_attention
from jaxlm.kernels.masks import EVERY, Mask
from jaxlm.kernels.products import FEW_ROWS, product_per_head

Weights = Float[Array, "batch heads time keys"]

QUERIES_AT_ONCE = 512
"""In sequences of over twice this length, so that memory grows with the length and not its square."""
STAIRS, SHORTEST_STAIR = 4, 64
"""A shorter one is read in blocks, each up to its last key. Four skip three eighths of the scores."""
SMALL_CACHE = 1024
"""Slots in all. An H100 decoded fastest from a cache of 512 with plain attention."""


def attend(kernel: str, queries: Queries, keys: Keys, values: Keys, mask: Mask) -> Queries:
    if mask.bias is None and mask.slots is None and kernel in FUSED:
        return fused_attention(kernel, queries, keys, values, mask)
    is_large_cache = mask.slots is not None and len(keys) * keys.shape[2] > SMALL_CACHE
    if mask.bias is None and is_large_cache and kernel in FOR_PROMPTS:
        return cached_attention(kernel, queries, keys, values, mask)
    return plain_attention(queries, keys, values, mask)


def cached_attention(kernel: str, queries: Queries, keys: Keys, values: Keys, mask: Mask) -> Queries:
    is_prompt = 2 * queries.shape[2] >= keys.shape[2]  # the causal triangle is no more than these queries
    if is_prompt and mask.ring is None:  # a ring's keys are out of order
        return prompt_attention(FOR_PROMPTS[kernel], queries, keys, values, mask)
    return FOR_STEPS.get(kernel, plain_attention)(queries, keys, values, mask)


def dot_products(queries: Queries, keys: Keys) -> Weights:
    """QKᵀ in float32. Heads that share keys go side by side, so that keys are never repeated."""
    batch, heads, time, head_size = queries.shape
    grouped = queries.reshape(batch, keys.shape[1], -1, head_size)
    return product_per_head("bhqd,bhkd->bhqk", grouped, keys, jnp.float32).reshape(batch, heads, time, -1)


def weighted_values(weights: Weights, values: Keys) -> Queries:
    batch, heads, time, keys = weights.shape
    grouped = weights.astype(values.dtype).reshape(batch, values.shape[1], -1, keys)
    return product_per_head("bhqk,bhkd->bhqd", grouped, values).reshape(batch, heads, time, -1)


def plain_attention(queries: Queries, keys: Keys, values: Keys, mask: Mask) -> Queries:
    """The model's `weighted_values(attention_weights(...))`, in less time and memory."""
    batch, heads, time, head_size = queries.shape

    def read(rows: Int[Array, " block"] | slice, end: int | None = None) -> Queries:
        products = dot_products(queries[:, :, rows] * head_size**-0.5, keys[:, :, :end])
        scores = mask.up_to(end).apply(products, rows)
        if time <= FEW_ROWS and jax.default_backend() != "cpu":  # one launch fewer in a decode step
            return weighted_values(jax.nn.softmax(scores), values[:, :, :end])
        unnormalised = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
        # Dividing the small result, not the large weights, saves passes over memory both ways.
        mixed = weighted_values(unnormalised, values[:, :, :end]) / unnormalised.sum(axis=-1, keepdims=True)
        return mixed.astype(values.dtype)

    if time <= 2 * QUERIES_AT_ONCE:
        if mask.slots is not None or time < STAIRS * SHORTEST_STAIR:
            return read(EVERY)
        edges = itertools.pairwise(time * stair // STAIRS for stair in range(STAIRS + 1))
        return jnp.concatenate([read(slice(start, end), end) for start, end in edges], axis=2)
    rows = jnp.pad(jnp.arange(time), (0, -time % QUERIES_AT_ONCE)).reshape(-1, QUERIES_AT_ONCE)
    blocks = jnp.moveaxis(jax.lax.map(jax.checkpoint(read), rows), 0, 2)
    return blocks.reshape(batch, heads, rows.size, -1)[:, :, :time]
