"""The ring buffer of sliding-window layers: token i is in slot i % size, until a later one takes it."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Int

from jaxlm.errors import UserError
from jaxlm.model.config import ModelConfig
from jaxlm.model.slots import Stored, map_slots

Lengths = Int[Array, " batch"]


@struct.dataclass
class Ring:
    """Which layers of a cache keep only their last tokens, and what they have dropped."""

    shortest: Lengths
    """The shortest length at which a sequence still has its whole window."""
    layers: tuple[bool, ...] = struct.field(pytree_node=False)
    window: int = struct.field(pytree_node=False)
    rewind: int = struct.field(pytree_node=False)
    """The tokens that are kept beyond the window."""
    capacity: int = struct.field(pytree_node=False)
    """The whole cache's, which no array shows if every layer has a window."""

    def __post_init__(self) -> None:
        if self.rewind < 0:
            raise UserError(f"A cache cannot be rewound by {self.rewind} tokens. Make rewind 0 or more.")

    @classmethod
    def of(cls, config: ModelConfig, batch_size: int, capacity: int, rewind: int) -> "Ring | None":
        """None if no layer has a window, or if a user's part might read beyond it."""
        layers = tuple(bool(layer.window) for layer in config.layer_configs)
        if not config.window or not any(layers) or config.own_parts.keys() & {"attention", "block"}:
            return None
        return cls(jnp.zeros(batch_size, jnp.int32), layers, config.window, rewind, capacity)

    @property
    def size(self) -> int:
        return self.size_for(1)

    def size_for(self, time: int) -> int:
        """The slots of a pass. It writes before it reads, and must not overwrite its first token's window."""
        spare = self.rewind if time <= self.rewind + 1 else time
        return min(self.capacity, self.window + spare)

    def holding(self, lengths: Lengths) -> "Ring":
        """The ring once its sequences have reached these lengths."""
        shortest = jnp.where(lengths > self.size, lengths - self.rewind, 0)
        return replace(self, shortest=jnp.maximum(self.shortest, shortest))

    def laid_out(self, layers: tuple[Any, ...], lengths: Lengths, size: int) -> tuple[Any, ...]:
        """The layers' caches, with each sequence's last tokens moved to rings of this size."""

        def moved(array: Stored) -> Stored:
            old = array.shape[2]
            if old == size:
                return array
            last = lengths[:, None] - 1
            tokens = last - (last - jnp.arange(size)) % size
            sources = jnp.where(tokens >= 0, tokens % old, old)
            return jax.vmap(lambda row, at: row.at[:, at].get(mode="fill", fill_value=0))(array, sources)

        pairs = zip(layers, self.layers, strict=True)
        return tuple(map_slots(moved, layer) if is_ring else layer for layer, is_ring in pairs)
