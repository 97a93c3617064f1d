"""The one training loop: steps, validation and checkpoints. It waits for the device only for the last two."""

import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import jax
from jax.sharding import Mesh
from jaxtyping import PyTree

from jaxlm.model import Params
from jaxlm.progress import console, progress_bar
from jaxlm.train.checkpoints import Borrowed, Checkpoints
from jaxlm.train.meter import Diverged, Log, Meter
from jaxlm.train.objective import Shard
from jaxlm.train.stacking import unstack_layers
from jaxlm.train.step import TrainState
from jaxlm.train.stopping import StopRequest
from jaxlm.train.trainer import Trainer, batch_part, batch_shape
from jaxlm.train.validation import Validation, has_overfit
from jaxlm.workers import in_order

BATCHES_AHEAD = 2
PROFILED_STEPS = range(3, 6)
"""Counted from where the run starts or resumes."""


@dataclass(frozen=True)
class Feed:
    """What the steps take, beside the state."""

    read: Callable[[int, Shard, Params | None], PyTree]
    """A shard of a step's batch. Only an on-policy objective gets the weights."""
    frozen: PyTree = None

    def batch(self, trainer: Trainer, step: int, params: Params | None) -> PyTree:
        """The step's batch, on the devices."""
        if trainer.objective.on_policy:  # hosts sample together, so each makes all of it
            return trainer.place(
                functools.partial(batch_part, self.read(step, Shard(), unstack_layers(params)))
            )
        return trainer.place(lambda *shard: self.read(step, Shard(*shard), None))


def train(
    trainer: Trainer,
    state: TrainState,
    feed: Feed,
    *,
    title: str = "Training",
    validation: Validation | None = None,
    checkpoints: Checkpoints | None = None,
    borrowed: Borrowed | None = None,
    log: Log = lambda line: None,
    profile: Path | None = None,
) -> Params:
    """Train from the state's step to the last, or until the model has overfit, and return the weights.

    Checkpoints leave out the `borrowed` weights. Call it inside their `with` block.
    After SIGTERM or Ctrl-C it saves the step, and raises `SystemExit` or `KeyboardInterrupt`.
    """
    config, start, state = trainer.config, int(state.step), trainer.stacked(state)
    selection_losses = list(validation.earlier) if validation else []
    compiled, saved_at, val_loss = set(), time.monotonic(), None

    def validate(step: int) -> float | None:
        """Log the figures, and return the one that ranks checkpoints."""
        nonlocal val_loss
        if validation is None:
            return None
        figures = validation.figures(trainer, state, feed.frozen)
        log({"step": step, **figures})
        val_loss = figures["val_loss"]
        selection_loss = figures.get("selection_loss")
        if selection_loss is not None and step > start:
            selection_losses.append(selection_loss)
        return figures.get("selection_loss", val_loss)

    def batches() -> Iterator[PyTree]:
        steps = range(start, config.steps)
        if trainer.objective.on_policy:
            yield from (feed.batch(trainer, step, state.params) for step in steps)
            return
        with ThreadPoolExecutor(1) as reader:
            ahead = (reader.submit(feed.batch, trainer, step, None) for step in steps)
            yield from in_order(ahead, lambda: BATCHES_AHEAD)

    with (
        StopRequest(cast(Mesh, trainer.mesh)) as stop,
        ExitStack() as profiling,
        progress_bar(title, config.steps, start) as advance,
    ):
        if not (checkpoints and checkpoints.steps):
            validate(start)
        meter = Meter(trainer, log)
        for step, batch in enumerate(batches(), start + 1):
            shapes = tuple(leaf.shape for leaf in jax.tree.leaves(batch))
            if shapes not in compiled:
                with meter.compiling():
                    trainer.lower(batch, feed.frozen).compile()
                compiled.add(shapes)
            if profile and step == min(start + PROFILED_STEPS.start, config.steps):
                with meter.paused():
                    profiling.enter_context(jax.profiler.trace(profile))

            state, metrics = trainer.step(state, batch, feed.frozen)
            interrupted = stop.is_agreed()
            meter.add(step, batch_shape(batch), metrics)
            advance(note=_note(loss=meter.loss, val_loss=val_loss))
            if checkpoints:
                checkpoints.check()

            if profile and step == min(start + PROFILED_STEPS[-1], config.steps):
                with meter.paused():
                    profiling.close()
            is_last = step == config.steps
            validates = step % config.validate_every == 0 or is_last
            permanent = config.keep_every is not None and step % config.keep_every == 0
            is_due = step % config.checkpoint_every == 0
            if not (validates or is_due or permanent or interrupted):
                continue
            with meter.paused(end_line=True):
                if not trainer.is_finite(state):
                    raise Diverged("A weight or the optimiser's state", step)
                ranked_loss = validate(step) if validates else None
                overfit = has_overfit(selection_losses) and not is_last
                if checkpoints:
                    is_best = checkpoints.is_new_best(ranked_loss)
                    may_ship = is_last or overfit or (is_best and bool(selection_losses))
                    # Hosts' clocks differ, and they must save together.
                    is_early = time.monotonic() - saved_at < config.min_checkpoint_seconds
                    is_worth_it = (is_due or is_best) and (not is_early or jax.process_count() > 1)
                    if may_ship or permanent or interrupted or is_worth_it:
                        checkpoints.save(step, unstack_layers(state), ranked_loss, permanent, borrowed)
                        saved_at = time.monotonic()
            if overfit:
                console.print(f"Stopping early at step {step:,}: more steps only raise the held-out loss.")
            if interrupted and checkpoints:
                checkpoints.wait()
                console.print(f"Stopped at step {step:,}, which is saved. The same command resumes the run.")
            if interrupted or overfit:
                break
    return unstack_layers(state.params)


def _note(**losses: float | None) -> str:
    return "  ".join(f"{name} {value:.3f}" for name, value in losses.items() if value is not None)
