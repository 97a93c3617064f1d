"""Writing tokens into a cache's array without copying it."""

import jax
from jaxtyping import Array, Float, Int


def write_slots(
    stored: Float[Array, "batch heads capacity size"],
    new: Float[Array, "batch heads time size"],
    slots: Int[Array, "batch time"],
) -> Float[Array, "batch heads capacity size"]:
    """A token whose slot lies past the end is dropped."""
    if slots.size == 1:  # XLA rewrites a scatter of one, and then copies the whole cache at every step
        new, slots = new.repeat(2, axis=2), slots.repeat(2, axis=1)
    # A scatter can drop padding; dynamic_update_slice would clamp it onto live slots.
    put = jax.vmap(lambda row, new, slots: row.at[:, slots].set(new.astype(row.dtype), mode="drop"))
    return put(stored, new, slots)
