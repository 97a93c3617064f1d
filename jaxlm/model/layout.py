"""The layers' kernels as decoding reads them fastest: cast, joined and transposed.

This is a second copy of them, which never leaves generation. A model's `params` stay as they are.
"""

import functools
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array

from jaxlm.kernels.decoding import decode_forms
from jaxlm.kernels.memory import device_bytes
from jaxlm.model.config import ModelConfig
from jaxlm.model.linear import LAID_OUT
from jaxlm.model.params import Params
from jaxlm.model.stowing import is_stowed

GROUPS = {"attention": (("query", "key", "value"), ("output",)), "mlp": (("up", "gate"), ("down",))}
"""Linear layers that read one input, in the order in which `dense_group` is given them."""
LARGEST_SHARE = 1 / 3
"""Of a device's memory. A larger model is not copied, unless its config asks."""

Path = tuple[str, ...]

_copies: dict[tuple[Any, ...], list[Array]] = {}


def lay_out(config: ModelConfig, params: Params) -> Params:
    """The same model, for decoding. Weights that are laid out already stay.

    Outside `jit` the copy is made once, and kept for as long as the kernels that it was made from.
    """
    flat, groups = flatten_dict(params), _kernel_groups(config, params)
    if not groups:
        return params
    kernels = [[flat.pop(path) for path in group] for group in groups]
    joined = _joined_once(kernels, config.compute_dtype)
    return unflatten_dict(
        flat | {(*group[0][:-1], LAID_OUT): each for group, each in zip(groups, joined, strict=True)}
    )


def _joined_once(kernels: list[list[Array]], dtype: jnp.dtype) -> list[Array]:
    leaves = jax.tree.leaves(kernels)
    if any(isinstance(leaf, jax.core.Tracer | np.ndarray) for leaf in leaves):  # NumPy's may change in place
        return _joined(kernels, dtype)
    key = (dtype, *map(id, leaves))
    if key not in _copies:
        with jax.ensure_compile_time_eval():  # a `jit` may have closed over them, and no tracer may be kept
            _copies[key] = _joined(kernels, dtype)
        for leaf in leaves:
            weakref.finalize(leaf, _copies.pop, key, None)
    return _copies[key]


@functools.partial(jax.jit, static_argnums=1)
def _joined(kernels: list[list[Array]], dtype: jnp.dtype) -> list[Array]:
    return [jnp.concatenate([kernel.astype(dtype).T for kernel in group]) for group in kernels]


def _kernel_groups(config: ModelConfig, params: Params) -> list[list[Path]]:
    """The kernels to join, if any. A user's part may read its kernels in any way, so its layer stays."""
    flat = flatten_dict(params)
    if any(map(is_stowed, flat.values())):  # there is no room for a copy
        return []
    fits = (
        sum(jnp.size(leaf) * jax.typeof(leaf).dtype.itemsize for leaf in flat.values())
        <= LARGEST_SHARE * device_bytes()
    )
    is_split = jax.typeof(params["embedding"]).sharding.mesh.size > 1
    pays = decode_forms().lays_out_weights and config.layer_loop != "scan" and fits and not is_split
    if not (pays if config.products == "auto" else config.products == "fused"):
        return []
    groups = (
        [(f"layer_{layer.index}", part, name, "kernel") for name in names]
        for layer in config.layer_configs
        if not layer.user_code
        for part in GROUPS
        for names in GROUPS[part]
    )
    return [[path for path in group if path in flat] for group in groups if group[0] in flat]
