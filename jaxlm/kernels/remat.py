"""Keeping less for the backward pass, and computing the rest again."""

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


def rematerialised(
    function: Callable[[Any, Any], Array], policy: Callable[..., bool] | None, floats: Any, others: Any
) -> Array:
    """`function(floats, others)` under `jax.checkpoint`. Only the `floats` have gradients."""
    function = jax.checkpoint(function, policy=policy)
    return _fenced(function, floats, others) if jax.default_backend() == "cpu" else function(floats, others)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fenced(function: Callable[[Any, Any], Array], floats: Any, others: Any) -> Array:
    """XLA on CPU drops the checkpoint's barrier and keeps everything. It cannot see into a conditional."""
    return function(floats, others)


def _forward(function: Callable[[Any, Any], Array], floats: Any, others: Any) -> tuple[Array, Any]:
    return jax.vjp(lambda floats: function(floats, others), floats)


def _backward(_: Any, pull_back: Any, cotangent: Array) -> tuple[Any, None]:
    traced = jax.jit(pull_back)

    def not_a_number(cotangent: Array) -> Any:
        return jax.tree.map(
            lambda leaf: jnp.full(leaf.shape, jnp.nan, leaf.dtype), traced.eval_shape(cotangent)
        )

    (gradients,) = jax.lax.cond(jnp.isnan(cotangent).any(), not_a_number, traced, cotangent)
    return gradients, None


_fenced.defvjp(_forward, _backward)
