"""Optimisers and learning-rate schedules."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Float

from jaxlm.config import import_object, is_user_code
from jaxlm.model.params import Params
from jaxlm.train.config import OptimizerConfig
from jaxlm.train.stacking import is_stacked

SCHEDULE_KEYS = {"learning_rate", "schedule", "warmup_steps", "decay_fraction", "final_fraction"}
MUON_OWNS = ("kernel", "lora_a", "lora_b")


def learning_rates(config: OptimizerConfig, steps: int, count: int) -> Float[np.ndarray, " count"]:
    """The rates of the first `count` steps of a run of `steps`: a linear warm-up, and then the decay."""
    step, warmup = np.arange(count), config.warmup_steps
    remaining = max(1, steps - warmup)
    if config.schedule == "cosine":
        left = (1 + np.cos(np.pi * np.minimum((step - warmup) / remaining, 1))) / 2
    else:
        decay = min(remaining, max(1, round(config.decay_fraction * steps)))
        left = np.clip((warmup + remaining - step) / decay, 0, 1)
    rise = (step + 1) / (warmup + 1)  # from above 0, so that no step is wasted
    fall = config.final_fraction + (1 - config.final_fraction) * left
    return (config.peak_rate * np.where(step < warmup, rise, fall)).astype(np.float32)


def make_schedule(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """`learning_rates`, as an Optax schedule."""
    rates = learning_rates(config, steps, max(steps, config.warmup_steps) + 2)
    return lambda step: jnp.take(rates, step, mode="clip")


def make_optimizer(
    config: OptimizerConfig, steps: int, schedule: optax.Schedule | None = None
) -> optax.GradientTransformation:
    """Clipping, the optimiser and any interpolation. A `schedule` replaces the config's."""
    build = (
        import_object(config.name)
        if is_user_code(config.name)
        else {"adamw": adamw, "muon": muon}[config.name]
    )
    clip = optax.clip_by_global_norm(config.clip) if config.clip else optax.identity()
    last = [interpolate(config.interpolation, steps)] if config.interpolation < 1 else []
    return optax.chain(clip, build(config, schedule or make_schedule(config, steps)), *last)


class Drift(NamedTuple):
    """The state of `interpolate`."""

    step: jax.Array
    change: optax.Updates
    """How far each parameter has moved from its first value."""


def interpolate(share: float, steps: int) -> optax.GradientTransformation:
    """WiSE-FT (arXiv 2109.01903): the last step lands `share` of the way from the first weights.

    The trained loss is at a minimum, so it rises little. What was forgotten falls with the share's square.
    """

    def update(updates: optax.Updates, state: Any, params: Any = None) -> tuple[optax.Updates, Drift]:
        undone = jnp.where(state.step == steps - 1, 1 - share, 0)
        updates = jax.tree.map(lambda new, old: new - undone * (old + new), updates, state.change)
        return updates, Drift(state.step + 1, optax.tree.add(state.change, updates))

    return optax.GradientTransformation(
        lambda params: Drift(jnp.zeros((), jnp.int32), optax.tree.zeros_like(params)), update
    )


def interpolated(params: Params, state: Any, share: float) -> Params:
    """The weights that `interpolate` would give if the run ended here. `state` is the whole optimiser's."""
    flat, changes = flatten_dict(params), flatten_dict(state[-1].change)
    learnt = {path: flat[path] for path in changes}  # a `jit` would copy the frozen ones
    return unflatten_dict(flat | _drawn_back(learnt, changes, share))


@functools.partial(jax.jit, static_argnums=2)
def _drawn_back(params: Any, changes: Any, share: float) -> Any:
    return jax.tree.map(lambda leaf, change: leaf - (1 - share) * change, params, changes)


def adamw(config: OptimizerConfig, schedule: optax.Schedule) -> optax.GradientTransformation:
    """AdamW, which decays matrices and embeddings, and not norms and biases."""
    return optax.adamw(
        schedule,
        config.beta1,
        config.beta2,
        weight_decay=config.weight_decay,
        mask=lambda params: jax.tree.map_with_path(
            lambda path, leaf: leaf.ndim - is_stacked(path) >= 2, params
        ),
    )


def muon(config: OptimizerConfig, schedule: optax.Schedule) -> optax.GradientTransformation:
    """Muon for the blocks' matrices; AdamW for embeddings, the head, norms and biases.

    Its steps are scaled to AdamW's usual size, so that the two share one rate and one weight decay.
    """

    def owner(path: jax.tree_util.KeyPath, leaf: Any) -> str:
        return "muon" if leaf.ndim == 2 and path[-1].key in MUON_OWNS else "adamw"

    orthogonalised = optax.contrib.muon(
        schedule, beta=config.beta1, weight_decay=config.weight_decay, consistent_rms=0.2
    )
    return optax.partition(
        {"muon": orthogonalised, "adamw": adamw(config, schedule)},
        lambda params: jax.tree.map_with_path(owner, params),
    )
