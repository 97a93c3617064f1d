"""A training state with its layers' arrays stacked, so that the optimiser compiles once for all layers.

XLA compiles a few kernels for each array that it updates, which for a deep model takes longer than a short
run's steps do. Checkpoints and models always have a subtree for each layer.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import PyTree

from jaxlm.model import Params

STACKED = "stacked_layers"
"""The subtree that stands for `layer_0`, `layer_1` and so on."""
_LAYER = re.compile(r"layer_\d+")


def can_stack(tree: PyTree, layers: int) -> bool:
    """Whether all layers have the same paths, shapes and shardings, wherever the tree has layers."""
    nodes = [node for node in jax.tree.leaves(tree, is_leaf=_has_layers) if _has_layers(node)]
    alike = (node.get(f"layer_{index}") == node.get("layer_0") for node in nodes for index in range(layers))
    return bool(nodes) and all(alike)


def stack_layers(tree: PyTree, stack: Callable[..., Any] = lambda *leaves: jnp.stack(leaves)) -> PyTree:
    """The tree with `stack` applied across its layers. One that is stacked already stays."""

    def stacked(node: Any) -> Any:
        if not _has_layers(node):
            return node
        others = {name: each for name, each in node.items() if not _LAYER.fullmatch(name)}
        layers = [node[f"layer_{index}"] for index in range(len(node) - len(others))]
        return others | {STACKED: jax.tree.map(stack, *layers)}

    return jax.tree.map(stacked, tree, is_leaf=_has_layers)


def stack_shapes(*leaves: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    place = NamedSharding(leaves[0].sharding.mesh, PartitionSpec(None, *leaves[0].sharding.spec))
    return leaves[0].update(shape=(len(leaves), *leaves[0].shape), sharding=place)


def unstack_layers(tree: PyTree) -> PyTree:
    """The inverse of `stack_layers`, under `jit` or outside it. A tree that is not stacked stays."""
    leaves = jax.tree.leaves_with_path(tree)
    count = next((len(leaf) for path, leaf in leaves if jax.tree_util.DictKey(STACKED) in path), 0)

    def unstacked(node: Any) -> Any:
        if not _is_stacked(node):
            return node
        others = {name: each for name, each in node.items() if name != STACKED}
        return others | {f"layer_{index}": each for index, each in enumerate(_layers(node[STACKED], count))}

    return jax.tree.map(unstacked, tree, is_leaf=_is_stacked)


def stacked_paths(paths: frozenset[str]) -> frozenset[str]:
    return frozenset(re.sub(r"^layer_\d+/", f"{STACKED}/", path) for path in paths)


def is_stacked(path: jax.tree_util.KeyPath) -> bool:
    """Whether the parameter at this path has a first axis of layers."""
    return bool(path) and getattr(path[0], "key", None) == STACKED


def _layers(stacked: Params, count: int) -> list[Params]:
    leaves, structure = jax.tree.flatten(stacked)
    rebuild = functools.partial(jax.tree.unflatten, structure)
    if not leaves:  # an optimiser's placeholder for parameters that another one updates
        return [stacked] * count
    if isinstance(leaves[0], jax.core.Tracer):
        return [rebuild(layer) for layer in zip(*map(jnp.unstack, leaves), strict=True)]
    places = tuple(
        NamedSharding(each.sharding.mesh, PartitionSpec(*each.sharding.spec[1:])) for each in leaves
    )
    return [rebuild(_indexer(places)(leaves, index)) for index in range(count)]


@functools.cache
def _indexer(places: tuple[NamedSharding, ...]) -> Callable[..., Any]:
    """One small program, which is called for each layer."""
    return jax.jit(lambda leaves, index: tuple(leaf[index] for leaf in leaves), out_shardings=places)


def _has_layers(node: Any) -> bool:
    return isinstance(node, dict) and any(_LAYER.fullmatch(name) for name in node)


def _is_stacked(node: Any) -> bool:
    return isinstance(node, dict) and STACKED in node
