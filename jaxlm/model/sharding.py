"""Where arrays live: one table names each parameter's axes, and one maps those names to the mesh."""

import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from pydantic import PositiveInt

from jaxlm.config import Config
from jaxlm.errors import UserError
from jaxlm.kernels.mesh import AXIS_RULES

AnyMesh = Mesh | AbstractMesh
MESH_AXES = ("data", "fsdp", "tensor")
AUTOMATIC = (AxisType.Auto,) * len(MESH_AXES)

PARAMETER_AXES: dict[str, tuple[str | None, ...]] = {
    "embedding": ("vocab", "width"),
    "head": ("vocab", "width"),
    "position_embedding": (None, "width"),
    "query": ("width", "heads"),
    "key": ("width", "heads"),
    "value": ("width", "heads"),
    "output": ("heads", "width"),
    "gate": ("width", "mlp"),
    "up": ("width", "mlp"),
    "down": ("mlp", "width"),
}


class MeshConfig(Config):
    """How the devices share the work."""

    data: PositiveInt | None = None
    """Copies of the model, each on its part of the batch. All remaining devices if unset."""
    fsdp: PositiveInt = 1
    """Devices that split the batch and also the weights and optimiser state."""
    tensor: PositiveInt = 1
    """Devices that split heads, the MLP and the vocabulary."""

    @classmethod
    def read(cls, text: str) -> Self:
        """From `tensor=4,fsdp=2`."""
        pairs = [part.partition("=") for part in text.replace(" ", "").split(",")]
        if not all(size for _, _, size in pairs):
            raise UserError(f"Cannot read the mesh {text!r}. Write it like tensor=4 or data=2,fsdp=4.")
        return cls.parse({axis: size for axis, _, size in pairs})

    def shape(self, devices: int) -> tuple[int, int, int]:
        return self.data or max(1, devices // (self.fsdp * self.tensor)), self.fsdp, self.tensor


def make_mesh(config: MeshConfig, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """Over the given devices, or all of every host."""
    devices = devices or jax.devices()
    if math.prod(shape := config.shape(len(devices))) != len(devices):
        raise UserError(
            f"The mesh (data × fsdp × tensor = {' × '.join(map(str, shape))}) does not match the "
            f"{len(devices)} device(s) here. Change its sizes."
        )
    # `jax.make_mesh` refuses GPUs on several machines, and an axis that covers part of a TPU slice's side.
    arranged = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return Mesh(arranged, MESH_AXES, axis_types=AUTOMATIC)


def imagined_mesh(config: MeshConfig) -> AbstractMesh:
    """A mesh without devices: enough to work out what each would hold."""
    return AbstractMesh(config.shape(jax.device_count()), MESH_AXES, AUTOMATIC)


def sharding(mesh: AnyMesh, *axes: str | None) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*(axis and AXIS_RULES[axis] for axis in axes)))


def devices_along(mesh: AnyMesh, axis: str) -> int:
    return math.prod(mesh.shape[name] for name in np.atleast_1d(AXIS_RULES[axis]))


def fitted_sharding(mesh: AnyMesh, shape: Sequence[int], axes: Sequence[str | None]) -> NamedSharding:
    """Axes that are not named, or do not divide evenly, stay whole."""
    sized = zip(axes, shape, strict=False)
    return sharding(
        mesh, *(axis if axis and size % devices_along(mesh, axis) == 0 else None for axis, size in sized)
    )


def parameter_shardings(mesh: AnyMesh, tree: Any) -> Any:
    """For parameters, or any state that mirrors them. A matrix that the table lacks is split by rows."""

    def place(path: jax.tree_util.KeyPath, leaf: Any) -> NamedSharding:
        names = [name for key in path if (name := getattr(key, "key", None)) in PARAMETER_AXES]
        axes = PARAMETER_AXES[str(names[-1])] if names and leaf.ndim == 2 else ("width",)
        return fitted_sharding(mesh, leaf.shape, axes if leaf.ndim >= 2 else ())

    return jax.tree.map_with_path(place, tree)


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Pin an activation's leading axes to the current mesh, if there is one.

    Left alone, XLA may split activations as the weights are split, and gather the batch on every device.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.auto_axes != MESH_AXES or mesh.size == 1:
        return x
    return jax.lax.with_sharding_constraint(x, fitted_sharding(mesh, x.shape, axes))
