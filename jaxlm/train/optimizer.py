"""Optimisers and learning-rate schedules."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxlm.config import import_object, is_user_code
from jaxlm.train.config import OptimizerConfig

MUON_OWNS = ("kernel", "lora_a", "lora_b")


def make_schedule(config: OptimizerConfig, steps: int) -> optax.Schedule:
    peak, warmup = config.peak_rate, config.warmup_steps
    rise = optax.linear_schedule(peak / (warmup + 1), peak, warmup)  # from above 0, so that no step is wasted
    remaining = max(1, steps - warmup)
    if config.schedule == "cosine":
        fall = optax.cosine_decay_schedule(peak, remaining, config.final_fraction)
    else:
        decay = min(remaining, max(1, round(config.decay_fraction * steps)))
        fall = optax.linear_schedule(peak, peak * config.final_fraction, decay, remaining - decay)
    return optax.join_schedules([rise, fall], [warmup])


def make_optimizer(
    config: OptimizerConfig, steps: int, schedule: optax.Schedule | None = None
) -> optax.GradientTransformation:
    """A `schedule` stands in for the config's."""
    build = (
        import_object(config.name)
        if is_user_code(config.name)
        else {"adamw": adamw, "muon": muon}[config.name]
    )
    clip = optax.clip_by_global_norm(config.clip) if config.clip else optax.identity()
    last = [interpolate(config.interpolation, steps)] if config.interpolation < 1 else []
    return optax.chain(clip, build(config, schedule or make_schedule(config, steps)), *last)


class Drift(NamedTuple):
    step: jax.Array
    change: optax.Updates
    """How far each parameter has moved from its first value."""


def interpolate(share: float, steps: int) -> optax.GradientTransformation:
    """The last step lands `share` of the way from the first weights to the trained ones (arXiv 2109.01903).

    The trained loss is at a minimum, so it rises little. What was forgotten falls with the share's square.
    """

    def update(updates: optax.Updates, state: Any, params: Any = None) -> tuple[optax.Updates, Drift]:
        undone = jnp.where(state.step == steps - 1, 1 - share, 0)
        updates = jax.tree.map(lambda new, old: new - undone * (old + new), updates, state.change)
        return updates, Drift(state.step + 1, optax.tree.add(state.change, updates))

    return optax.GradientTransformation(
        lambda params: Drift(jnp.zeros((), jnp.int32), optax.tree.zeros_like(params)), update
    )


def adamw(config: OptimizerConfig, schedule: optax.Schedule) -> optax.GradientTransformation:
    return optax.adamw(
        schedule,
        config.beta1,
        config.beta2,
        weight_decay=config.weight_decay,
        mask=lambda params: jax.tree.map(lambda leaf: leaf.ndim >= 2, params),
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
