"""cuDNN's flash attention, told about documents in each of the ways that it offers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxlm.kernels.arrays import Keys, Queries
from jaxlm.kernels.documents import are_contiguous, offsets_and_lengths, opens_document
from jaxlm.kernels.masks import Mask

GROUPED_OFFSETS_SINCE = (0, 11, 1)
"""An older JAX scales the keys' offsets by the queries' heads, and so silently reads the wrong keys."""


def masked(queries: Queries, keys: Keys, values: Keys, mask: Mask) -> Queries:
    """Documents and the window go in as one matrix for all heads. Tiles above the diagonal are skipped."""
    return _causal(queries, keys, values, mask=mask.dense(keys.shape[2])[:, None])


def causal(queries: Queries, keys: Keys, values: Keys, mask: Mask) -> Queries:
    """No matrix, if every row is one document and then padding, which no real token can read."""
    window = None if mask.window is None else (mask.window - 1, 0)
    opens_later = (opens_document(mask.segment_ids) & (mask.segment_ids != 0))[:, 1:]

    def run(queries: Queries, keys: Keys, values: Keys) -> Queries:
        return _causal(queries, keys, values, local_window_size=window)

    return _or_masked(~opens_later.any(), run, queries, keys, values, mask)


def packed(queries: Queries, keys: Keys, values: Keys, mask: Mask) -> Queries:
    """Each document is a sequence of its own, so no tile between two is computed. Needs Hopper or later."""
    # cuDNN sets memory aside for every document that a row might hold, so that number must stay small.
    most = max(8, queries.shape[2] // 128)
    fits = (opens_document(mask.segment_ids).sum(axis=1) <= most).all() & are_contiguous(mask.segment_ids)
    offsets, lengths = offsets_and_lengths(mask.segment_ids, most)

    def run(queries: Queries, keys: Keys, values: Keys) -> Queries:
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

    return _or_masked(fits, run, queries, keys, values, mask)


def cached(queries: Queries, keys: Keys, values: Keys, mask: Mask) -> Queries:
    """Reads a cache as it lies, and only as far as each row is filled."""
    assert mask.slots is not None
    (batch, _, time, _), capacity = queries.shape, keys.shape[2]
    reads_all_filled = time == 1 and mask.window is None
    return _with_lengths(
        queries,
        keys,
        values,
        "PADDING",
        mask=None if reads_all_filled else mask.dense(capacity)[:, None],
        q_seqlen=jnp.full(batch, time, jnp.int32),
        kv_seqlen=jnp.where(mask.slots < capacity, mask.slots + 1, 1).max(axis=1).astype(jnp.int32),
        qkv_layout="BNTH",
    )


def _or_masked(
    fits: Bool[Array, ""], run: Callable[..., Queries], queries: Queries, keys: Keys, values: Keys, mask: Mask
) -> Queries:
    # Both branches' residuals are kept, whichever runs. The checkpoint keeps the matrix out of them.
    otherwise = jax.checkpoint(lambda queries, keys, values: masked(queries, keys, values, mask))
    return jax.lax.cond(fits, run, otherwise, queries, keys, values)


def _causal(queries: Queries, keys: Keys, values: Keys, **options: Any) -> Queries:
    arrays = (array.swapaxes(1, 2) for array in (queries, keys, values))
    mixed = jax.nn.dot_product_attention(*arrays, is_causal=True, implementation="cudnn", **options)
    return mixed.swapaxes(1, 2)


def _with_lengths(queries: Array, keys: Array, values: Array, mask_type: str, **options: Any) -> Array:
    """Offsets and layouts have no public API. This one's scale is 1 unless it is given."""
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    scale = queries.shape[-1] ** -0.5
    return dot_product_attention(queries, keys, values, scale=scale, mask_type=MaskType[mask_type], **options)
