"""One training step, as a pure function."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxlm.errors import UserError
from jaxlm.model import Params
from jaxlm.model.params import overlay, without

Scalar = Float[Array, ""]
Metrics = dict[str, Scalar]
COUNT = "count"
"""A metric of this name is what the others are divided by, in place of the loss's count."""
LossResult = tuple[Scalar, Scalar] | tuple[Scalar, Scalar, Metrics]
"""A sum, a count to divide it by, and perhaps named sums to log."""
Loss = Callable[[Params, Any, PRNGKeyArray | None], LossResult]
"""From the weights, a batch and the key for dropout, which is None in validation."""


class TrainState(NamedTuple):
    step: Int[Array, ""]
    params: Params
    optimizer: optax.OptState
    diverged: Bool[Array, ""]
    """Set for good by a non-finite step, so that the host need not look after every one."""


class StepMetrics(NamedTuple):
    loss_sum: Scalar
    targets: Scalar
    gradient_norm: Scalar
    sums: Metrics
    """The loss's own metrics, to be divided by `targets`."""


def init_state(
    params: Params, optimizer: optax.GradientTransformation, frozen: frozenset[str] = frozenset()
) -> TrainState:
    """The state before the first step. Master weights are float32, as bfloat16 would lose small updates."""
    params = jax.tree.map(lambda leaf: leaf if _is_codes(leaf) else jnp.array(leaf, jnp.float32), params)
    return TrainState(
        jnp.zeros((), jnp.int32), params, optimizer.init(without(params, frozen)), jnp.zeros((), bool)
    )


def _is_codes(leaf: Any) -> bool:
    """Whether it is the bytes of a quantised matrix."""
    return jnp.result_type(leaf) in (jnp.int8, jnp.uint8)


def measure(
    loss: Loss, params: Params, batch: PyTree, key: PRNGKeyArray | None
) -> tuple[Scalar, tuple[Scalar, Metrics]]:
    """Call a loss, and give its result as `jax.grad` wants it: the sum, then the count and metrics."""
    total, count, *rest = loss(params, batch, key)
    given: dict[str, Any] = dict(*rest)
    metrics = {name: jnp.asarray(value, jnp.float32) for name, value in given.items()}
    if wrong := [name for name, value in metrics.items() if value.shape]:
        raise UserError(f"The metric {wrong[0]} is an array. Sum it: it is divided by the loss's count.")
    return total, (count, metrics)


def gradients(
    loss: Loss, params: Params, batch: PyTree, key: PRNGKeyArray, micro_batches: int = 1
) -> tuple[Params, Scalar, Scalar, Metrics]:
    """The mean loss's gradient, and the summed loss, count and metrics. It divides once, at the end."""
    differentiate = jax.value_and_grad(functools.partial(measure, loss), has_aux=True)
    if micro_batches == 1:
        (total, (count, metrics)), summed = differentiate(params, batch, key)
    else:

        def add(summed: Params, part: tuple[PyTree, PRNGKeyArray]) -> tuple[Params, Any]:
            measured, gradient = differentiate(params, *part)
            return optax.tree.add(summed, gradient), measured

        # Every n-th row, not a block of rows, so that each micro-batch stays spread over all devices.
        parts = jax.tree.map(
            lambda rows: rows.reshape(-1, micro_batches, *rows.shape[1:]).swapaxes(0, 1), batch
        )
        keys = jax.random.split(key, micro_batches)
        summed, measured = jax.lax.scan(add, optax.tree.zeros_like(params), (parts, keys))
        total, (count, metrics) = jax.tree.map(jnp.sum, measured)
    return optax.tree.scale(1 / jnp.where(count > 0, count, 1), summed), total, count, metrics


def train_step(
    loss: Loss,
    optimizer: optax.GradientTransformation,
    state: TrainState,
    batch: PyTree,
    seed: int | Array = 0,
    micro_batches: int = 1,
    frozen: frozenset[str] = frozenset(),
) -> tuple[TrainState, StepMetrics]:
    """One update of the weights. A batch with no target, or anything non-finite, changes nothing."""

    def loss_of_trainable(params: Params, batch: PyTree, key: PRNGKeyArray | None) -> Any:
        return loss(overlay(state.params, params), batch, key)

    key, trainable = jax.random.fold_in(jax.random.key(seed), state.step), without(state.params, frozen)
    grads, total, count, sums = gradients(loss_of_trainable, trainable, batch, key, micro_batches)
    norm = optax.tree.norm(grads)
    updates, moments = optimizer.update(grads, state.optimizer, trainable)
    diverged = state.diverged | ~jnp.isfinite(total + norm)
    new = (optax.apply_updates(trainable, updates), moments)
    trainable, moments = optax.tree.where((count > 0) & ~diverged, new, (trainable, state.optimizer))
    state = TrainState(state.step + 1, overlay(state.params, trainable), moments, diverged)
    return state, StepMetrics(total, count, norm, sums)
