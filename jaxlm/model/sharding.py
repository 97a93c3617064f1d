"""Sharding: one table names each parameter's axes, and one maps those names to the mesh."""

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
from jaxlm.model.config import ModelConfig
from jaxlm.model.parts import part_class
from jaxlm.model.slots import has_slots

AnyMesh = Mesh | AbstractMesh
MESH_AXES = ("data", "fsdp", "tensor")
AUTOMATIC = (AxisType.Auto,) * len(MESH_AXES)

PARAMETER_AXES: dict[str, tuple[str | None, ...]] = {
    "embedding": ("vocab", "width"),
    "head": ("vocab", "width"),
    "per_layer_embedding": ("vocab", "width"),
    "position_embedding": (None, "width"),
    "query": ("width", "heads"),
    "key": ("width", "heads"),
    "value": ("width", "heads"),
    "output": ("heads", "width"),
    "delta_input": ("width", "heads"),
    "delta_gate": ("width", "heads"),
    "delta_output": ("heads", "width"),
    "gate": ("width", "mlp"),
    "up": ("width", "mlp"),
    "down": ("mlp", "width"),
    "expert_gate": ("experts", "width", "mlp"),
    "expert_up": ("experts", "width", "mlp"),
    "expert_down": ("experts", "mlp", "width"),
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
        """Parse `tensor=4,fsdp=2`."""
        pairs = [part.partition("=") for part in text.replace(" ", "").split(",")]
        if not all(size for _, _, size in pairs):
            raise UserError(f"Cannot read the mesh {text!r}. Write it like tensor=4 or data=2,fsdp=4.")
        return cls.parse({axis: size for axis, _, size in pairs})

    def shape(self, devices: int) -> tuple[int, int, int]:
        return self.data or max(1, devices // (self.fsdp * self.tensor)), self.fsdp, self.tensor


def make_mesh(config: MeshConfig, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """A mesh over the given devices, or those of all hosts."""
    devices = devices or jax.devices()
    shape = config.shape(len(devices))
    if math.prod(shape) != len(devices):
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
    """A sharding by logical axes. One that is uneven, or whose devices are taken, is not split."""
    fitted: list[str | None] = []
    taken: set[str] = set()
    for axis, size in zip(axes, shape, strict=False):
        wanted = set(np.atleast_1d(AXIS_RULES[axis])) if axis else set()
        fits = axis and size % devices_along(mesh, axis) == 0 and not wanted & taken
        fitted.append(axis if fits else None)
        taken |= wanted if fits else set()
    return sharding(mesh, *fitted)


def parameter_shardings(mesh: AnyMesh, tree: Any, config: ModelConfig | None = None) -> Any:
    """Shardings for parameters or optimiser state. An unknown matrix is split along its first axis.

    With a config, its parts' own `axes` come before ours.
    """
    declared = _declared_axes(config) if config else {}

    def place(path: jax.tree_util.KeyPath, leaf: Any) -> NamedSharding:
        names = [str(key.key) for key in path if hasattr(key, "key")]
        table = PARAMETER_AXES | next((declared[name] for name in names if name in declared), {})
        fitting = [table[name] for name in names if name in table and len(table[name]) == leaf.ndim]
        return fitted_sharding(mesh, leaf.shape, fitting[-1] if fitting else ("width",) * (leaf.ndim >= 2))

    return jax.tree.map_with_path(place, tree)


def _declared_axes(config: ModelConfig) -> dict[str, dict[str, tuple[str | None, ...]]]:
    """The tables of the user's parts, by the name of the decoder's child that holds them."""
    children = {f"layer_{layer.index}": layer for layer in config.layer_configs}
    tables: dict[str, dict[str, tuple[str | None, ...]]] = {}
    for child, seen in (children | {"positions": config.layer(0), "final_norm": config}).items():
        for role, part in seen.own_parts.items():
            table = getattr(part_class(seen, role)[0], "axes", {})
            unknown = {axis for axes in table.values() for axis in axes} - {None, *AXIS_RULES}
            if unknown:
                raise UserError(
                    f"{part.code} shards by {unknown.pop()!r}. Choose from {', '.join(AXIS_RULES)}."
                )
            tables[child] = tables.get(child, {}) | table
    return tables


def cache_shardings(mesh: AnyMesh, cache: Any) -> Any:
    """Shardings for a cache: by sequence and by head, where those divide."""

    def place(piece: Any) -> Any:
        axes = ("batch", "heads") if has_slots(piece) else ("batch",)
        return jax.tree.map(lambda array: fitted_sharding(mesh, array.shape, axes), piece)

    return type(cache)(jax.tree.map(place, cache.layers, is_leaf=has_slots), sharding(mesh))


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Pin an activation's leading axes to the current mesh, if there is one.

    Left alone, XLA may split activations as the weights are split, and gather the batch on every device.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.auto_axes != MESH_AXES or mesh.size == 1:
        return x
    return jax.lax.with_sharding_constraint(x, fitted_sharding(mesh, x.shape, axes))
