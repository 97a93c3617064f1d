"""Attention masks. Loss masks are in `jaxlm.data`."""

import dataclasses

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jaxlm.kernels.pointwise import soft_cap

EVERY = slice(None)


def causal_mask(
    queries: Int[Array, "*batch time"], keys: Int[Array, " keys"], window: int | None = None
) -> Bool[Array, "*batch time keys"]:
    """Whether each key (column) stands at or before each query (row), and within the window."""
    distance = queries[..., None] - keys
    return distance >= 0 if window is None else (distance >= 0) & (distance < window)


def document_mask(
    segment_ids: Int[Array, "*batch time"], queries: Int[Array, " queries"] | slice = EVERY
) -> Bool[Array, "*batch queries time"]:
    """Whether query and key are in the same document. Padding is a document of its own."""
    return segment_ids[..., queries, None] == segment_ids[..., None, :]


@struct.dataclass
class Mask:
    """An attention mask, kept as segment ids until a kernel needs the matrix."""

    segment_ids: Int[Array, "batch time"]
    slots: Int[Array, "batch time"] | None = None
    """Where each token goes in the cache, if there is one. Padding goes past the end, which is nowhere."""
    window: int | None = struct.field(pytree_node=False, default=None)
    soft_cap: float | None = struct.field(pytree_node=False, default=None)
    """Scores are squashed to within this of zero."""
    bias: Float[Array, "#batch #heads time keys"] | None = None
    """Added to the scores, as in ALiBi."""
    ring: int | None = struct.field(pytree_node=False, default=None)
    """The slots of a layer with a window, if it has too few for all tokens and so reuses them."""
    filled: Int[Array, "batch time"] | None = None
    """In such a layer, how many slots have been written once each token is."""

    def for_layer(self, window: int | None, soft_cap: float | None) -> "Mask":
        """The mask as one layer reads it. In a ring, token i has slot i % ring."""
        if window is None or self.ring is None or self.slots is None:
            return Mask(self.segment_ids, self.slots, window, soft_cap)
        slots = jnp.where(self.segment_ids != 0, self.slots % self.ring, self.ring)
        filled = jnp.minimum(self.slots + 1, self.ring)
        return Mask(self.segment_ids, slots, window, soft_cap, ring=self.ring, filled=filled)

    def apply(
        self, scores: Float[Array, "batch heads time keys"], queries: Int[Array, " time"] | slice = EVERY
    ) -> Float[Array, "batch heads time keys"]:
        """Scores as the softmax should see them: capped, biased, and lowest where a key is not read."""
        scores = soft_cap(scores, self.soft_cap)
        if self.bias is not None:
            scores += self.bias[:, :, queries]
        return jnp.where(self.dense(scores.shape[3], queries)[:, None], scores, jnp.finfo(scores.dtype).min)

    def up_to(self, end: int | None) -> "Mask":
        """The mask of each sequence's first tokens."""
        bias = None if self.bias is None else self.bias[:, :, :end, :end]
        return dataclasses.replace(self, segment_ids=self.segment_ids[:, :end], bias=bias)

    def distances(self, keys: int) -> Int[Array, "#batch time keys"]:
        """How many tokens each key stands before each query."""
        queries = jnp.arange(keys)[None] if self.slots is None else self.slots
        distances = queries[..., None] - jnp.arange(keys)
        return distances if self.filled is None else distances % keys

    def dense(
        self, keys: int, queries: Int[Array, " time"] | slice = EVERY
    ) -> Bool[Array, "batch time keys"]:
        """The matrix, or the rows of some queries."""
        columns = jnp.arange(keys)
        if self.filled is not None and self.window:
            return (self.distances(keys)[:, queries] < self.window) & (
                columns < self.filled[:, queries, None]
            )
        if self.slots is not None:  # a cache holds one document a sequence, and no padding
            return causal_mask(self.slots[:, queries], columns, self.window)
        return causal_mask(columns[queries], columns, self.window) & document_mask(self.segment_ids, queries)
