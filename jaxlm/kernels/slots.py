"""Writing tokens into a cache's array without copying it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def write_slots(
    stored: Float[Array, "batch heads capacity size"],
    new: Float[Array, "batch heads time size"],
    slots: Int[Array, "batch time"],
) -> Float[Array, "batch heads capacity size"]:
    """A token whose slot lies past the end is dropped."""
    new = new.astype(stored.dtype)
    if jax.default_backend() == "cpu":
        if slots.size == 1:  # XLA rewrites a scatter of one, and then copies the whole cache at every step
            new, slots = new.repeat(2, axis=2), slots.repeat(2, axis=1)
    elif slots.size == 1:  # a slice is faster, but is clamped, so a dropped token writes back what is there
        slot = slots[0, 0]
        new = jnp.where(slot < stored.shape[2], new, jax.lax.dynamic_slice_in_dim(stored, slot, 1, axis=2))
        return jax.lax.dynamic_update_slice_in_dim(stored, new, slot, axis=2)
    put = jax.vmap(lambda row, new, slots: row.at[:, slots].set(new, mode="drop"))
    return put(stored, new, slots)
