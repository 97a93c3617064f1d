"""The products of a mixture of experts, in which a token pays only for the experts that it chose.

Tokens are sorted by expert into tiles, and each tile meets one expert's matrix. No token is dropped.
`jax.lax.ragged_dot` would be shorter, but on CPU it multiplies every row by every expert.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from jaxlm.kernels.mesh import split
from jaxlm.kernels.products import as_matrix, full_precision, project

Hidden = Float[Array, "batch time width"]
Chosen = Int[Array, "batch time k"]
Weights = Float[Array, "batch time k"]
Matrices = Float[Array, "experts _ _"]
Tiles = Float[Array, "tiles rows _"]
Activation = Callable[[Array], Array]

TILES_PER_EXPERT = 4
"""On average. Each expert's last tile is part padding, so at most a quarter more rows are computed."""


def plain_experts(
    activation: Activation,
    x: Hidden,
    chosen: Chosen,
    weights: Weights,
    gate: Matrices,
    up: Matrices,
    down: Matrices,
) -> Hidden:
    """Every expert reads every token, and those that were not chosen get no weight."""
    hidden = activation(jnp.einsum("btd,edm->btem", x, gate)) * jnp.einsum("btd,edm->btem", x, up)
    mixture = (jax.nn.one_hot(chosen, len(up)) * weights[..., None]).sum(axis=2)
    return jnp.einsum("btem,emd,bte->btd", hidden, down, mixture)


def routed_experts(
    activation: Activation,
    x: Hidden,
    chosen: Chosen,
    weights: Weights,
    gate: Matrices,
    up: Matrices,
    down: Matrices,
) -> Hidden:
    """A mixture of gated MLPs. On a mesh, a device takes its own tokens and its slice of the units."""
    run = functools.partial(_on_one_device, activation)
    if jax.sharding.get_abstract_mesh().auto_axes:
        (rows, _), (units, _) = split("batch", len(x)), split("mlp", up.shape[2])
        inward, outward = PartitionSpec(None, None, units), PartitionSpec(None, units)
        places = (*[PartitionSpec(rows)] * 3, inward, inward, outward)
        run = jax.shard_map(run, in_specs=places, out_specs=PartitionSpec(units, rows), check_vma=False)
    return run(x, chosen, weights, gate, up, down).sum(axis=0).astype(x.dtype)


def _on_one_device(
    activation: Activation,
    x: Hidden,
    chosen: Chosen,
    weights: Weights,
    gate: Matrices,
    up: Matrices,
    down: Matrices,
) -> Float[Array, "1 batch time width"]:
    gate, up, down = map(jnp.asarray, (gate, up, down))
    places, tile_experts, rows = _sort_into_tiles(chosen.ravel(), len(up))
    tokens = as_matrix(x).repeat(chosen.shape[2], axis=0)
    empty = jnp.zeros((len(tile_experts) * rows, x.shape[2]), x.dtype)
    tiles = empty.at[places].set(tokens, unique_indices=True).reshape(len(tile_experts), rows, -1)
    hidden = activation(_grouped_matmul(tiles, gate, tile_experts)) * _grouped_matmul(tiles, up, tile_experts)
    outputs = as_matrix(_grouped_matmul(hidden, down, tile_experts))[places].reshape(*chosen.shape, -1)
    return (outputs * weights[..., None]).sum(axis=2)[None]


def _sort_into_tiles(
    chosen: Int[Array, " choices"], experts: int
) -> tuple[Int[Array, " choices"], Int[Array, " tiles"], int]:
    """Each choice's row among all tiles, each tile's expert, and the rows of a tile."""
    rows = max(1, len(chosen) // (experts * TILES_PER_EXPERT))
    rows = 1 << rows.bit_length() - 1
    counts = jnp.bincount(chosen, length=experts)
    padding = -counts % rows
    places = jnp.argsort(jnp.argsort(chosen)) + (jnp.cumsum(padding) - padding)[chosen]
    starts = rows * jnp.arange((len(chosen) + experts * (rows - 1)) // rows)
    tile_experts = jnp.searchsorted(jnp.cumsum(counts + padding), starts, side="right", method="compare_all")
    return places, jnp.minimum(tile_experts, experts - 1), rows


@jax.custom_vjp
def _grouped_matmul(tiles: Tiles, matrices: Matrices, tile_experts: Int[Array, " tiles"]) -> Tiles:
    with full_precision(tiles.dtype):
        return jax.lax.map(lambda each: project(each[0], matrices[each[1]]), (tiles, tile_experts))


def _grouped_matmul_vjp(inputs: Any, cotangents: Tiles) -> tuple[Tiles, Matrices, None]:
    """Adds to one expert's gradient in place. Autodiff would add to all of them for every tile."""
    tiles, matrices, tile_experts = inputs

    def add(total: Matrices, each: tuple[Array, Array, Array]) -> tuple[Matrices, Array]:
        tile, cotangent, expert = each
        gradient = jnp.matmul(tile.T, cotangent, preferred_element_type=jnp.float32)
        total = jax.lax.dynamic_update_index_in_dim(total, total[expert] + gradient, expert, 0)
        return total, cotangent @ matrices[expert].T

    with full_precision(tiles.dtype):
        zeros = jnp.zeros(matrices.shape)
        matrices_grad, tiles_grad = jax.lax.scan(add, zeros, (tiles, cotangents, tile_experts))
    return tiles_grad, matrices_grad.astype(matrices.dtype), None


_grouped_matmul.defvjp(lambda *inputs: (_grouped_matmul(*inputs), inputs), _grouped_matmul_vjp)
