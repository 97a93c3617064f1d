"""`learning_rate = "auto"`: short trials from the run's first weights, judged on its held-out text."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxlm.adapt.defaults import usual_rate, with_setting
from jaxlm.errors import UserError
from jaxlm.progress import stage
from jaxlm.run.config import RunConfig
from jaxlm.train import OptimizerConfig, Trainer, TrainState
from jaxlm.train.loop import Feed, train
from jaxlm.train.meter import Diverged
from jaxlm.train.rate_search import search_rate
from jaxlm.train.validation import Batches

RATE_SEARCH = "rate_search"
TRIAL_SHARE, FEWEST_STEPS, MOST_STEPS = 0.1, 10, 300


@dataclass(frozen=True)
class RateSearch:
    """How to search."""

    first_rate: float | None = None
    share: float = TRIAL_SHARE
    """Of the run's steps, in each trial."""
    known: dict[str, Any] | None = None
    """The outcome of a like run's search, to take as it is."""


def with_rate(config: RunConfig, rate: float | None = None) -> RunConfig:
    """The config with a number in place of "auto": the one that was found, or where the search begins."""
    if config.optimizer.learning_rate != "auto":
        return config
    first = usual_rate(config) if config.base else OptimizerConfig().learning_rate
    return with_setting(config, "optimizer.learning_rate", rate or first)


@stage("Searching for the rate")
def run_trials(
    trainer: Trainer, first: TrainState, feed: Feed, held_out: Batches, first_rate: float, share: float
) -> dict[str, Any]:
    """Train at several rates. A trial has the run's first batches, and its schedule shrunk to a `share`."""
    whole, optimizer = trainer.config.steps, trainer.optimizer_config
    steps = min(whole, MOST_STEPS, max(FEWEST_STEPS, round(share * whole)))
    short, warmup = trainer.with_settings(steps=steps), optimizer.warmup_steps * steps // whole

    def loss_at(rate: float) -> float:
        settings = optimizer.model_copy(update={"learning_rate": rate, "warmup_steps": warmup})
        trial = replace(short, optimizer_config=settings)
        try:  # on a copy, since a step donates its state
            params = train(trial, jax.tree.map(jnp.copy, first), feed, title=f"Trying a rate of {rate:.2g}")
        except Diverged:
            return math.inf
        loss = trial.mean_loss(params, held_out(), feed.frozen)
        if loss is None:
            raise UserError('learning_rate = "auto" needs held-out text. Hold some out, or give a number.')
        return loss

    rate, losses = search_rate(loss_at, first_rate)
    trials = [
        {"learning_rate": rate, "val_loss": loss if math.isfinite(loss) else None}
        for rate, loss in losses.items()
    ]
    return {"learning_rate": rate, "steps": steps, "trials": trials}
