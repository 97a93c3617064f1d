"""The one table from logical axes to the mesh, for parameters and for kernels that split their own work."""

import math

import jax

AXIS_RULES: dict[str, str | tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "width": "fsdp",
    "experts": "fsdp",
    "heads": "tensor",
    "mlp": "tensor",
    "vocab": "tensor",
}


def split(axis: str, size: int) -> tuple[tuple[str, ...], int]:
    """The axes of the current mesh that share a logical one, and their devices. None if it is uneven."""
    mesh, rule = jax.sharding.get_abstract_mesh(), AXIS_RULES[axis]
    names = tuple(name for name in ((rule,) if isinstance(rule, str) else rule) if name in mesh.auto_axes)
    devices = math.prod(mesh.shape[name] for name in names)
    return (names, devices) if size % devices == 0 else ((), 1)
