"""Weight offloading: arrays that stay in the host's memory, and visit the device while they are used."""

import jax
from jax.sharding import NamedSharding, Sharding
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array


def on_host(place: NamedSharding) -> NamedSharding:
    """The same split, in the hosts' memory. JAX's types show that only for a sharding on a mesh."""
    return place.with_memory_kind("pinned_host")


def is_offloaded(leaf: ArrayLike | jax.ShapeDtypeStruct) -> bool:
    return jax.typeof(leaf).memory_space == jax.memory.Space.Host


def fetched(leaf: Array) -> Array:
    """The array in the device's memory, under `jit` or outside it."""
    return jax.device_put(leaf, jax.memory.Space.Device) if is_offloaded(leaf) else leaf


def moved(leaf: Array, dtype: DTypeLike, place: Sharding) -> Array:
    """The array in this dtype and place. It waits, so that a device holds one passing array at a time."""
    cast = leaf if leaf.dtype == dtype else fetched(leaf).astype(dtype)
    return jax.device_put(cast, place).block_until_ready()
