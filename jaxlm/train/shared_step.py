"""One compiled step for all runs of a shape. The seed and the rates are its arguments, and not constants."""

import copy
from collections.abc import Hashable
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array, Float, UInt32

from jaxlm.config import is_user_code
from jaxlm.data import bucket
from jaxlm.model.sharding import sharding
from jaxlm.train.config import OptimizerConfig
from jaxlm.train.optimizer import make_optimizer, make_schedule
from jaxlm.train.step import StepMetrics, TrainState
from jaxlm.train.trainer import Trainer

SHORTEST_TABLE = 2**14
"""Rates are padded, so that runs of different lengths have one shape."""
SCHEDULE_KEYS = {"learning_rate", "schedule", "warmup_steps", "decay_fraction", "final_fraction"}

Compiled = dict[Hashable, Any]


def sharing_step(trainer: Trainer, compiled: Compiled) -> Trainer:
    """A copy that keeps its step in `compiled`. Trainers that share one must have the same objective."""
    if is_user_code(trainer.optimizer_config.name):  # it may read its rate from the config
        return trainer
    shared: Any = copy.copy(trainer)
    shared.step = _SharedStep(trainer, compiled)
    return shared


def rate_table(config: OptimizerConfig, steps: int) -> Float[np.ndarray, " step"]:
    return np.asarray(make_schedule(config, steps)(np.arange(bucket(steps + 1, SHORTEST_TABLE))))


class _SharedStep:
    """It is called, lowered and compiled as `Trainer.step` is."""

    def __init__(self, trainer: Trainer, compiled: Compiled) -> None:
        self._trainer, self._compiled, config = trainer, compiled, trainer.config
        rates = rate_table(trainer.optimizer_config, config.steps)
        self._arguments = jax.device_put((rates, np.uint32(config.seed)), sharding(trainer.mesh))
        optimizer = trainer.optimizer_config.model_dump_json(exclude=SCHEDULE_KEYS)
        self._key = (
            trainer.model,
            trainer.adapt,
            trainer.mesh,
            trainer.micro_batch_size,
            config.loss,
            optimizer,
            trainer.optimizer_config.interpolation < 1 and config.steps,
        )

    def __call__(self, state: TrainState, batch: Any) -> tuple[TrainState, StepMetrics]:
        return self._executable(state, batch)(state, batch, *self._arguments)

    def lower(self, state: TrainState, batch: Any) -> Self:
        self._executable(state, batch)
        return self

    def compile(self) -> Self:
        return self

    def _executable(self, state: TrainState, batch: Any) -> Any:
        if (key := (self._key, *(leaf.shape for leaf in (*batch, *self._arguments)))) not in self._compiled:
            states, mesh = self._trainer.shardings, self._trainer.mesh
            step = jax.jit(
                self._step,
                in_shardings=(states, sharding(mesh, "batch"), sharding(mesh), sharding(mesh)),
                out_shardings=(states, sharding(mesh)),
                donate_argnums=0,
            )
            self._compiled[key] = step.lower(state, batch, *self._arguments).compile()
        return self._compiled[key]

    def _step(
        self, state: TrainState, batch: Any, rates: Float[Array, " step"], seed: UInt32[Array, ""]
    ) -> tuple[TrainState, StepMetrics]:
        trainer = copy.copy(self._trainer)
        trainer.optimizer = make_optimizer(trainer.optimizer_config, trainer.config.steps, rates.__getitem__)
        trainer.config = trainer.config.model_copy(update={"seed": seed})
        return trainer._step(state, batch)
