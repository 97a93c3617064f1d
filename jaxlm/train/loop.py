"""The training loop: steps, validation and checkpoints. It waits for the device only to do the last two."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

import jax
from jax.sharding import Mesh

from jaxlm.data import Batch
from jaxlm.progress import console, progress_bar
from jaxlm.train.checkpoints import Checkpoints
from jaxlm.train.meter import Log, Meter, not_finite
from jaxlm.train.step import TrainState
from jaxlm.train.stopping import StopRequest
from jaxlm.train.trainer import Trainer
from jaxlm.workers import in_order

BATCHES_AHEAD = 2
PROFILED_STEPS = range(3, 6)
"""Counted from where the run starts or resumes."""


def train(
    trainer: Trainer,
    state: TrainState,
    read_part: Callable[[int, int, int], Batch],
    validation: Callable[[], Iterable[Batch]],
    checkpoints: Checkpoints,
    log: Log,
    profile: Path | None = None,
) -> TrainState:
    """Train from the state's step to the last. `read_part(step, part, parts)` is as `Mixture.part`.

    After SIGTERM or Ctrl-C it saves the step, and raises `SystemExit` or `KeyboardInterrupt`.
    """
    config, start = trainer.config, int(state.step)
    compiled: dict[tuple[int, ...], Any] = {}

    def validate(step: int) -> float | None:
        figures = trainer.validate(state.params, validation())
        if not math.isfinite(figures["val_loss"] or 0):
            raise not_finite("The validation loss", step)
        log({"step": step, **figures})
        return figures["val_loss"]

    def read(index: int) -> Batch:
        return trainer.place(functools.partial(read_part, index))

    with (
        StopRequest(cast(Mesh, trainer.mesh)) as stop,
        checkpoints,
        ExitStack() as profiling,
        progress_bar("Training", config.steps, start) as advance,
    ):
        val_loss = None if checkpoints.steps else validate(start)
        meter = Meter(trainer, log)
        for step, batch in enumerate(_prefetched(read, range(start, config.steps)), start + 1):
            if (shape := batch.inputs.shape) not in compiled:
                with meter.compiling():
                    compiled[shape] = trainer.step.lower(state, batch).compile()
            if profile and step == min(start + PROFILED_STEPS.start, config.steps):
                with meter.paused():
                    profiling.enter_context(jax.profiler.trace(profile))

            state, metrics = compiled[shape](state, batch)
            stops = stop.is_agreed()
            meter.add(step, shape, metrics)
            advance(note=_note(loss=meter.loss, val_loss=val_loss))
            checkpoints.check()

            if profile and step == min(start + PROFILED_STEPS[-1], config.steps):
                with meter.paused():
                    profiling.close()
            validates = step % config.validate_every == 0 or step == config.steps
            permanent = config.keep_every is not None and step % config.keep_every == 0
            saves = step % config.checkpoint_every == 0 or step == config.steps or permanent or stops
            if validates or saves:
                with meter.paused(end_line=True):
                    if not trainer.is_finite(state):
                        raise not_finite("A weight or the optimiser's state", step)
                    val_loss = (measured := validate(step) if validates else None) or val_loss
                    if saves or checkpoints.is_new_best(measured):
                        checkpoints.save(step, state, measured, permanent)
            if stops:
                checkpoints.wait()
                console.print(f"Stopped at step {step:,}, which is saved. The same command resumes the run.")
                break
    return state


def _prefetched(read: Callable[[int], Batch], indices: Iterable[int]) -> Iterator[Batch]:
    with ThreadPoolExecutor(1) as reader:
        yield from in_order((reader.submit(read, index) for index in indices), lambda: BATCHES_AHEAD)


def _note(**losses: float | None) -> str:
    return "  ".join(f"{name} {value:.3f}" for name, value in losses.items() if value is not None)
