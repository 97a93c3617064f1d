"""One layer's cache: arrays with a slot for each token."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float, Int

from jaxlm.kernels.slots import write_slots

Stored = Float[Array, "batch heads capacity size"]
New = Float[Array, "batch heads time size"]


class Slots(NamedTuple):
    """One array of slots, for a cache of your own."""

    array: Stored

    def write(self, new: New, slots: Int[Array, "batch time"]) -> "Slots":
        return Slots(write_slots(self.array, new, slots))


class LayerCache(NamedTuple):
    keys: Stored
    values: Stored

    def write(self, keys: New, values: New, slots: Int[Array, "batch time"]) -> "LayerCache":
        return LayerCache(write_slots(self.keys, keys, slots), write_slots(self.values, values, slots))


def has_slots(piece: object) -> bool:
    return isinstance(piece, Slots | LayerCache)


def map_slots(function: Callable[[Stored], Stored], cache: Any) -> Any:
    """Apply a function to a cache's arrays of slots. Recurrent state stays as it is."""
    return jax.tree.map(
        lambda piece: jax.tree.map(function, piece) if has_slots(piece) else piece, cache, is_leaf=has_slots
    )
