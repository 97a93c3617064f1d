"""Rematerialisation (gradient checkpointing): keep less for the backward pass, and recompute the rest."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

PROJECTION = "projection"
"""The `checkpoint_name` of a linear layer's results."""
_is_projection = jax.checkpoint_policies.save_only_these_names(PROJECTION)


def keep_products(primitive: Any, *inputs: Any, **options: Any) -> bool:
    """A policy that repeats only norms, activations and softmax, which take much memory and little time."""
    is_per_head = primitive is jax.lax.dot_general_p and any(options["dimension_numbers"][1])
    return is_per_head or _is_projection(primitive, *inputs, **options)


def lean(function: Callable[..., Array], x: Array, *others: Array | None) -> Array:
    """`function(x, *others)`, which on an accelerator keeps only its inputs for the backward pass.

    Autodiff would keep a norm's or an activation's float32 intermediates, which are cheaper to redo.
    """
    if jax.default_backend() == "cpu":
        return function(x, *others)
    return jax.checkpoint(function)(x, *others)


def rematerialised(
    function: Callable[[Any, Any], Any],
    policy: Callable[..., bool] | None,
    floats: Any,
    others: Any,
    in_scan: bool,
) -> Any:
    """`function(floats, others)` under `jax.checkpoint`. Only the `floats` have gradients."""
    function = jax.checkpoint(function, policy=policy, prevent_cse=not in_scan)
    if jax.default_backend() == "cpu" and not in_scan:
        return _behind_conditional(function, floats, others)
    return function(floats, others)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _behind_conditional(function: Callable[[Any, Any], Any], floats: Any, others: Any) -> Any:
    """XLA on CPU drops the checkpoint's barrier and keeps everything. It cannot see into a conditional."""
    return function(floats, others)


def _forward(function: Callable[[Any, Any], Any], floats: Any, others: Any) -> tuple[Any, Any]:
    return jax.vjp(lambda floats: function(floats, others), floats)


def _backward(_: Any, pullback: Any, cotangent: Any) -> tuple[Any, None]:
    traced = jax.jit(pullback)

    def all_nan(cotangent: Any) -> Any:
        return jax.tree.map(
            lambda leaf: jnp.full(leaf.shape, jnp.nan, leaf.dtype), traced.eval_shape(cotangent)
        )

    is_nan = jnp.isnan(jax.tree.leaves(cotangent)[0]).any()
    (gradients,) = jax.lax.cond(is_nan, all_nan, traced, cotangent)
    return gradients, None


_behind_conditional.defvjp(_forward, _backward)
