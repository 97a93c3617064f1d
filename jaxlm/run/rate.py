"""`learning_rate = "auto"`: short trials from the run's first weights, judged on its held-out text."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxlm.adapt.defaults import usual_rate, with_setting
from jaxlm.errors import UserError
from jaxlm.progress import track
from jaxlm.run.config import RunConfig
from jaxlm.train import OptimizerConfig, Trainer, TrainState
from jaxlm.train.rate_search import search_rate
from jaxlm.train.shared_step import Compiled, sharing_step

RATE_SEARCH = "rate_search"
TRIAL_SHARE, FEWEST_STEPS, MOST_STEPS = 0.1, 10, 300


def with_rate(config: RunConfig, rate: float | None = None) -> RunConfig:
    """With a number in place of "auto": the one that was found, or else where the search begins."""
    if config.optimizer.learning_rate != "auto":
        return config
    first = usual_rate(config) if config.base else OptimizerConfig().learning_rate
    return with_setting(config, "optimizer.learning_rate", rate or first)


def run_trials(
    config: RunConfig,
    make_trainer: Callable[[RunConfig], Trainer],
    first: TrainState,
    read_part: Callable[[int, int, int], Any],
    validation: Callable[[], Iterable[Any]],
    share: float = TRIAL_SHARE,
    compiled: Compiled | None = None,
) -> dict[str, Any]:
    """Each trial has the run's schedule, shrunk to a `share` of its length, and the run's first batches.

    The search begins at the config's rate, if that is a number.
    """
    whole, compiled = config.train.steps, {} if compiled is None else compiled
    steps = min(whole, MOST_STEPS, max(FEWEST_STEPS, round(share * whole)))
    short = with_setting(config, "train.steps", steps)
    short = with_setting(short, "optimizer.warmup_steps", config.optimizer.warmup_steps * steps // whole)

    def loss_at(rate: float) -> float:
        trainer = sharing_step(make_trainer(with_setting(short, "optimizer.learning_rate", rate)), compiled)
        state = jax.tree.map(jnp.copy, first)  # a step donates its state
        for step in track(range(steps), f"Trying a rate of {rate:.2g}", steps):
            state, _ = trainer.step(state, trainer.place(functools.partial(read_part, step)))
        if (loss := trainer.mean_loss(state.params, validation())) is None:
            raise UserError('learning_rate = "auto" needs held-out text. Hold some out, or give a number.')
        return loss if trainer.is_finite(state) else math.inf

    rate, losses = search_rate(loss_at, with_rate(config).optimizer.peak_rate)
    trials = [
        {"learning_rate": rate, "val_loss": loss if math.isfinite(loss) else None}
        for rate, loss in losses.items()
    ]
    return {"learning_rate": rate, "steps": steps, "trials": trials}
