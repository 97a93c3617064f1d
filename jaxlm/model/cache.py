"""The key-value cache: a value that is passed in and returned, never changed in place."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Int

from jaxlm.errors import UserError
from jaxlm.model.block import Block
from jaxlm.model.config import ModelConfig
from jaxlm.model.parts import empty_cache_of
from jaxlm.model.slots import has_slots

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

    @classmethod
    def empty(cls, config: ModelConfig, batch_size: int, capacity: int) -> Self:
        layers = tuple(
            empty_cache_of(layer, "block", Block, batch_size, capacity) for layer in config.layer_configs
        )
        return cls(layers, jnp.zeros(batch_size, jnp.int32))

    @property
    def capacity(self) -> int:
        pieces = jax.tree.leaves(self.layers, has_slots)
        return next((piece[0].shape[2] for piece in pieces if has_slots(piece)), UNBOUNDED)

    @property
    def rewindable(self) -> bool:
        """Whether tokens can be taken back out. A recurrent state cannot forget them."""
        return all(map(has_slots, jax.tree.leaves(self.layers, has_slots)))

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in jax.tree.leaves(self.layers))

    def slots_for(self, real: Bool[Array, "batch time"]) -> Int[Array, "batch time"]:
        return jnp.where(real, self.lengths[:, None] + jnp.cumsum(real, axis=1) - 1, self.capacity)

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

        Unless it is `rewindable`, a truncated sequence has overflowed, or outside `jit` is an error.
        """
        kept = jnp.clip(jnp.asarray(lengths), 0, self.lengths)
        if not self.rewindable:
            cut = kept < self.lengths
            if not isinstance(cut, jax.core.Tracer) and cut.any():
                raise UserError("A recurrent state cannot be rewound. Feed the tokens to an empty cache.")
            kept = jnp.where(cut, self.capacity + 1, kept)
        return KVCache(self.layers, jnp.where(self.lengths > self.capacity, self.lengths, kept))

    def fork(self, rows: Int[Array, " new_batch"]) -> "KVCache":
        """A cache of the given sequences, which may repeat. One that does not exist has overflowed."""
        rows = jnp.asarray(rows)
        lengths = self.lengths.at[rows].get(mode="fill", fill_value=self.capacity + 1)
        return KVCache(jax.tree.map(lambda array: array[rows], self.layers), lengths)

    def resize(self, capacity: int) -> "KVCache":
        """The same cache with another capacity. A sequence that no longer fits has overflowed."""
        if self.capacity == UNBOUNDED:
            return self
        extra = ((0, 0), (0, 0), (0, max(0, capacity - self.capacity)), (0, 0))

        def resized(piece: Any) -> Any:
            return (
                jax.tree.map(lambda array: jnp.pad(array[:, :, :capacity], extra), piece)
                if has_slots(piece)
                else piece
            )

        layers = jax.tree.map(resized, self.layers, is_leaf=has_slots)
        return KVCache(layers, jnp.where(self.lengths > self.capacity, capacity + 1, self.lengths))


def cache_bytes(config: ModelConfig, capacity: int) -> int:
    """The size of one sequence's cache."""
    cache = jax.eval_shape(lambda: KVCache.empty(config, 1, capacity))
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(cache.layers))


def cache_bytes_per_token(config: ModelConfig) -> int:
    """The bytes that each further token adds. A recurrent state does not grow."""
    return cache_bytes(config, 2) - cache_bytes(config, 1)


def can_rewind(config: ModelConfig) -> bool:
    return jax.eval_shape(lambda: KVCache.empty(config, 1, 1)).rewindable
