"""Stowed weights: a layer's large matrices, kept quantised or offloaded except while that layer runs."""

from typing import Any

import jax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxlm.model.offload import fetched, is_offloaded
from jaxlm.model.params import Params, overlay
from jaxlm.model.quantization import Quantized, dequantize


def can_stow(path: str) -> bool:
    """Whether this is a layer's kernel or its experts. A router is small, and rounding changes its choice."""
    is_matrix = path.endswith(("/kernel", "/expert_gate", "/expert_up", "/expert_down"))
    return path.startswith("layer_") and is_matrix and "/router/" not in path


def is_stowed(leaf: Any) -> bool:
    return isinstance(leaf, Quantized) or is_offloaded(leaf)


def split_stowed(params: Params) -> tuple[Params, Params]:
    """The parameters that are ready for use, and the stowed ones."""
    flat = flatten_dict(params)
    stowed = {path: leaf for path, leaf in flat.items() if is_stowed(leaf)}
    if not stowed:
        return params, {}
    return unflatten_dict({path: flat[path] for path in flat if path not in stowed}), unflatten_dict(stowed)


def with_stowed(params: Params, stowed: Params, x: Array, dtype: DTypeLike) -> tuple[Params, Array]:
    """A layer's whole parameters as plain arrays, and its input `x`."""
    if not stowed:
        return params, x
    # Tied to the input, or XLA could unpack every layer at once, ahead of a loop.
    stowed, x = jax.lax.optimization_barrier((stowed, x))
    ready = {
        path: dequantize(leaf, dtype) if isinstance(leaf, Quantized) else fetched(leaf)
        for path, leaf in flatten_dict(stowed).items()
    }
    return overlay(params, unflatten_dict(ready)), x
