"""cuDNN's flash attention, told about documents in each of the ways that it offers."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxlm.kernels.arrays import Keys, Queries
from jaxlm.kernels.documents import offsets_and_lengths
from jaxlm.kernels.masks import Mask

GROUPED_OFFSETS_SINCE = (0, 11, 1)
"""An older JAX scales the keys' offsets by the queries' heads, and so silently reads the wrong keys."""


def masked(queries: Queries, keys: Keys, values: Keys, mask: Mask) -> Queries:
    """Documents and the window go in as one mask matrix. Tiles above the diagonal are skipped."""
    return _causal(queries, keys, values, mask=mask.dense(keys.shape[2])[:, None])


def causal(queries: Queries, keys: Keys, values: Keys, mask: Mask) -> Queries:
    """No matrix. Each sequence must be one document and then padding, which no real token can read."""
    window = None if mask.window is None else (mask.window - 1, 0)
    return _causal(queries, keys, values, local_window_size=window)


def packed(queries: Queries, keys: Keys, values: Keys, mask: Mask) -> Queries:
    """Documents go in as offsets, so no tile between two is computed. Needs Hopper or later.

    A sequence must hold no more than `most_documents`.
    """
    offsets, lengths = offsets_and_lengths(mask.segment_ids, most_documents(queries.shape[2]))
    if jax.__version_info__ < GROUPED_OFFSETS_SINCE:
        keys, values = (each.repeat(queries.shape[1] // each.shape[1], axis=1) for each in (keys, values))
    mixed = _with_lengths(
        queries.swapaxes(1, 2),
        keys.swapaxes(1, 2),
        values.swapaxes(1, 2),
        "PADDING_CAUSAL",
        q_seqlen=lengths,
        kv_seqlen=lengths,
        q_offsets=offsets,
        kv_offsets=offsets,
        sliding_window_length=mask.window,
        qkv_layout="BTNH",  # the only one that offsets are scaled for
    )
    return mixed.swapaxes(1, 2)


def most_documents(length: int) -> int:
    """cuDNN reserves memory for every document that a sequence might hold, so their number stays small."""
    return max(8, length // 128)


def cached(queries: Queries, keys: Keys, values: Keys, mask: Mask) -> Queries:
    """Attention over a cache, without transposing it, and only as far as it is filled."""
    assert mask.slots is not None
    (batch, _, time, _), capacity = queries.shape, keys.shape[2]
    reads_all_filled = time == 1 and mask.window is None
    filled = mask.slots + 1 if mask.filled is None else mask.filled
    return _with_lengths(
        queries,
        keys,
        values,
        "PADDING",
        mask=None if reads_all_filled else mask.dense(capacity)[:, None],
        q_seqlen=jnp.full(batch, time, jnp.int32),
        kv_seqlen=jnp.where(mask.slots < capacity, filled, 1).max(axis=1).astype(jnp.int32),
        qkv_layout="BNTH",
    )


def _causal(queries: Queries, keys: Keys, values: Keys, **options: Any) -> Queries:
    arrays = (array.swapaxes(1, 2) for array in (queries, keys, values))
    mixed = jax.nn.dot_product_attention(*arrays, is_causal=True, implementation="cudnn", **options)
    return mixed.swapaxes(1, 2)


def _with_lengths(queries: Array, keys: Array, values: Array, mask_type: str, **options: Any) -> Array:
    """JAX's private call, since offsets and layouts have no public one. Its default scale is 1."""
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    scale = queries.shape[-1] ** -0.5
    return dot_product_attention(queries, keys, values, scale=scale, mask_type=MaskType[mask_type], **options)
