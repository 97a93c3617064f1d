"""Segment ids as the ranges that some kernels take in place of a matrix. A run of padding is a document."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

SegmentIds = Int[Array, "batch time"]


def opens_document(segment_ids: SegmentIds) -> Bool[Array, "batch time"]:
    xp = segment_ids.__array_namespace__()
    return xp.diff(segment_ids, axis=1, prepend=segment_ids[:, :1] - 1) != 0


def are_contiguous(segment_ids: SegmentIds) -> Bool[Array, " batch"]:
    """Whether no document of a sequence resumes after another, or after padding. In a `Batch` none does."""
    xp = segment_ids.__array_namespace__()
    first = xp.sort(xp.where(opens_document(segment_ids), segment_ids, 0), axis=1)
    return ~((first[:, 1:] == first[:, :-1]) & (first[:, 1:] != 0)).any(axis=1)


def document_starts(segment_ids: SegmentIds) -> Int[Array, "batch time"]:
    """Where each token's document begins."""
    index = jnp.arange(segment_ids.shape[1])
    return jax.lax.cummax(jnp.where(opens_document(segment_ids), index, 0), axis=1)


def offsets_and_lengths(
    segment_ids: SegmentIds, most: int
) -> tuple[Int[Array, "batch most+1"], Int[Array, "batch most"]]:
    """Where each sequence's documents start, and their lengths, for up to `most`. The rest is -1."""
    time = segment_ids.shape[1]
    starts = jax.vmap(lambda opens: jnp.nonzero(opens, size=most + 1, fill_value=time)[0])(
        opens_document(segment_ids)
    ).astype(jnp.int32)
    lengths = jnp.diff(starts, axis=1)
    return jnp.where(starts < time, starts, -1), jnp.where(lengths > 0, lengths, -1)
