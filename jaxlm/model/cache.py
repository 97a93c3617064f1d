"""The key-value cache: a value that is passed in and returned, never changed in place."""

from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Int

from jaxlm.errors import UserError
from jaxlm.kernels.masks import Mask
from jaxlm.model.block import Block
from jaxlm.model.config import ModelConfig
from jaxlm.model.parts import empty_cache_of
from jaxlm.model.ring import Ring
from jaxlm.model.slots import Stored, has_slots, map_slots

UNBOUNDED = 2**30
"""The capacity of a cache that holds nothing but recurrent state."""


@struct.dataclass
class KVCache:
    """The keys and values of all layers. A sequence's token i is in slot i, however it was padded.

    A sequence longer than the capacity has overflowed, and stays so if it is rewound or resized.
    """

    layers: tuple[Any, ...]
    """What each layer's `empty_cache` gave: a `LayerCache`, unless the layer is a user's."""
    lengths: Int[Array, " batch"]
    ring: Ring | None = None
    """Set if layers with a window keep only their last tokens."""

    @classmethod
    def empty(cls, config: ModelConfig, batch_size: int, capacity: int, rewind: int | None = None) -> Self:
        """With `rewind`, layers with a window keep only that many tokens beyond it, and else all of them."""
        ring = None if rewind is None else Ring.of(config, batch_size, capacity, rewind)
        layers = tuple(
            empty_cache_of(
                layer, "block", Block, batch_size, ring.size if ring and layer.window else capacity
            )
            for layer in config.layer_configs
        )
        return cls(layers, jnp.zeros(batch_size, jnp.int32), ring)

    @property
    def capacity(self) -> int:
        if self.ring:
            return self.ring.capacity
        pieces = jax.tree.leaves(self.layers, has_slots)
        return next((piece[0].shape[2] for piece in pieces if has_slots(piece)), UNBOUNDED)

    @property
    def rewindable(self) -> bool:
        """Whether tokens can be taken back out. A recurrent state cannot forget them."""
        return all(map(has_slots, jax.tree.leaves(self.layers, has_slots)))

    @property
    def shortest(self) -> Int[ArrayLike, "#batch"]:
        """The shortest length that each sequence can be rewound to. Only a recurrent state rules out 0."""
        if not self.rewindable:
            return self.lengths
        return self.ring.shortest if self.ring else 0

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in jax.tree.leaves(self.layers))

    def slots_for(self, real: Bool[Array, "batch time"]) -> Int[Array, "batch time"]:
        return jnp.where(real, self.lengths[:, None] + jnp.cumsum(real, axis=1) - 1, self.capacity)

    def before_pass(self, mask: Mask) -> tuple[Mask, tuple[Any, ...]]:
        """The mask and the layers' caches for a forward pass. A long one gets larger rings while it lasts."""
        if not self.ring:
            return mask, self.layers
        size = self.ring.size_for(mask.segment_ids.shape[1])
        layers = self.ring.laid_out(self.layers, self.lengths, size)
        return replace(mask, ring=size if size < self.capacity else None), layers

    def after_pass(self, layers: tuple[Any, ...], real: Bool[Array, "batch time"]) -> "KVCache":
        return KVCache(layers, self.lengths + real.sum(axis=1))._with_ring(self.ring)

    def _with_ring(self, ring: Ring | None) -> "KVCache":
        if not ring:
            return self
        return KVCache(
            ring.laid_out(self.layers, self.lengths, ring.size), self.lengths, ring.holding(self.lengths)
        )

    def overflowed(self, context: int) -> Bool[Array, " batch"]:
        """Which sequences exceed the capacity or the context. Outside `jit`, that is an error."""
        limit = min(self.capacity, context)
        overflowed = self.lengths > limit
        if not isinstance(overflowed, jax.core.Tracer) and overflowed.any():
            raise UserError(
                f"The cache overflows: {self.lengths.max()} tokens do not fit {limit} slots. "
                f"Feed fewer, or resize the cache, up to the model's context of {context}."
            )
        return overflowed

    def refuse_packed(self, segment_ids: Int[Array, "batch time"]) -> Bool[Array, " batch"]:
        """Which sequences hold several documents, which a cache would mix. Outside `jit`, an error."""
        packed = ((segment_ids != 0) & (segment_ids != segment_ids.max(axis=1, keepdims=True))).any(axis=1)
        if not isinstance(packed, jax.core.Tracer) and packed.any():
            raise UserError(
                "A cache holds one document a sequence. Give each its own, or leave the cache out."
            )
        return packed

    def rewind(self, lengths: Int[ArrayLike, "#batch"]) -> "KVCache":
        """Truncate each sequence to a length. Stale slots are masked until they are overwritten.

        A sequence that is cut below its `shortest` has overflowed, or outside `jit` is an error.
        """
        kept, ring = jnp.clip(jnp.asarray(lengths), 0, self.lengths), self.ring
        if not self.rewindable:
            kept = self._overflow(
                kept,
                kept < self.lengths,
                "A recurrent state cannot be rewound. Feed the tokens to an empty cache.",
            )
        elif ring:
            kept = self._overflow(
                kept,
                (kept > 0) & (kept < ring.shortest),
                f"Layers with a window have kept enough to rewind only {ring.rewind} tokens. "
                "Feed the tokens to an empty cache, or make one with a larger rewind.",
            )
            ring = replace(ring, shortest=jnp.minimum(ring.shortest, kept))
        return KVCache(self.layers, jnp.where(self.lengths > self.capacity, self.lengths, kept), ring)

    def _overflow(
        self, lengths: Int[Array, " batch"], lost: Bool[Array, " batch"], why: str
    ) -> Int[Array, " batch"]:
        if not isinstance(lost, jax.core.Tracer) and lost.any():
            raise UserError(why)
        return jnp.where(lost, self.capacity + 1, lengths)

    def fork(self, rows: Int[Array, " new_batch"]) -> "KVCache":
        """A cache of the given sequences, which may repeat. One that does not exist has overflowed."""
        rows = jnp.asarray(rows)
        lengths = self.lengths.at[rows].get(mode="fill", fill_value=self.capacity + 1)
        layers, ring = jax.tree.map(lambda array: array[rows], (self.layers, self.ring))
        return KVCache(layers, lengths, ring)

    def resize(self, capacity: int, rewind: int | None = None) -> "KVCache":
        """The same cache with another capacity. A sequence that no longer fits has overflowed.

        A cache that was made with a `rewind` may be given another. That brings no dropped token back.
        """
        if self.capacity == UNBOUNDED:
            return self
        extra = ((0, 0), (0, 0), (0, max(0, capacity - self.capacity)), (0, 0))

        def resized(array: Stored) -> Stored:
            return jnp.pad(array[:, :, :capacity], extra)

        ring = self.ring
        if ring:
            ring = replace(ring, capacity=capacity, rewind=ring.rewind if rewind is None else rewind)
        layers = tuple(
            layer if ring and ring.layers[index] else map_slots(resized, layer)
            for index, layer in enumerate(self.layers)
        )
        lengths = jnp.where(self.lengths > self.capacity, capacity + 1, self.lengths)
        return KVCache(layers, lengths)._with_ring(ring)


def cache_bytes(config: ModelConfig, capacity: int, rewind: int | None = None) -> int:
    """The size of one sequence's cache."""
    cache = jax.eval_shape(lambda: KVCache.empty(config, 1, capacity, rewind))
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(cache.layers))


def cache_bytes_per_token(config: ModelConfig) -> int:
    """The bytes that each further token adds, until a window is full. A recurrent state does not grow."""
    return cache_bytes(config, 2) - cache_bytes(config, 1)


def can_rewind(config: ModelConfig) -> bool:
    return jax.eval_shape(lambda: KVCache.empty(config, 1, 1)).rewindable
