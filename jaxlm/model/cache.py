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
    """A row's real token i lives in slot i, however the row was padded.

    A row whose length passes the capacity has lost tokens. It stays so, whether it is rewound or resized.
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
        """Slots can be forgotten, but a recurrent state cannot give back what it has read."""
        return all(map(has_slots, jax.tree.leaves(self.layers, has_slots)))

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in jax.tree.leaves(self.layers))

    def slots_for(self, real: Bool[Array, "batch time"]) -> Int[Array, "batch time"]:
        return jnp.where(real, self.lengths[:, None] + jnp.cumsum(real, axis=1) - 1, self.capacity)

    def overflowed(self, context: int) -> Bool[Array, " batch"]:
        """Which rows hold more than they can. Outside `jit`, that is an error."""
        limit = min(self.capacity, context)
        overflowed = self.lengths > limit
        if not isinstance(overflowed, jax.core.Tracer) and overflowed.any():
            raise UserError(
                f"The cache overflows: {self.lengths.max()} tokens do not fit {limit} slots. "
                f"Feed fewer, or resize the cache, up to the model's context of {context}."
            )
        return overflowed

    def refuse_packed(self, segment_ids: Int[Array, "batch time"]) -> Bool[Array, " batch"]:
        """Which rows hold several documents, which a cache cannot keep apart. Outside `jit`, an error."""
        packed = ((segment_ids != 0) & (segment_ids != segment_ids.max(axis=1, keepdims=True))).any(axis=1)
        if not isinstance(packed, jax.core.Tracer) and packed.any():
            raise UserError(
                "A cache holds one document a row. Give each its own row, or leave the cache out."
            )
        return packed

    def rewind(self, lengths: Int[ArrayLike, "#batch"]) -> "KVCache":
        """Forget all after each row's first tokens. Stale slots are masked until they are overwritten.

        Unless it is `rewindable`, a row that is cut counts as overflowed. Outside `jit`, that is an error.
        """
        kept = jnp.clip(jnp.asarray(lengths), 0, self.lengths)
        if not self.rewindable:
            cut = kept < self.lengths
            if not isinstance(cut, jax.core.Tracer) and cut.any():
                raise UserError("A recurrent state cannot be rewound. Feed the tokens to an empty cache.")
            kept = jnp.where(cut, self.capacity + 1, kept)
        return KVCache(self.layers, jnp.where(self.lengths > self.capacity, self.lengths, kept))

    def fork(self, rows: Int[Array, " new_batch"]) -> "KVCache":
        """A cache of the given rows, which may repeat. A row that does not exist counts as overflowed."""
        rows = jnp.asarray(rows)
        lengths = self.lengths.at[rows].get(mode="fill", fill_value=self.capacity + 1)
        return KVCache(jax.tree.map(lambda array: array[rows], self.layers), lengths)

    def resize(self, capacity: int) -> "KVCache":
        """More slots or fewer. A row that no longer fits has overflowed."""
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
    """Of one row."""
    cache = jax.eval_shape(lambda: KVCache.empty(config, 1, capacity))
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(cache.layers))


def cache_bytes_per_token(config: ModelConfig) -> int:
    """What each further token adds. A recurrent state does not grow."""
    return cache_bytes(config, 2) - cache_bytes(config, 1)


def can_rewind(config: ModelConfig) -> bool:
    return jax.eval_shape(lambda: KVCache.empty(config, 1, 1)).rewindable
