"""Training metrics and throughput. A step is read one step late, so that the device never waits."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax

from jaxlm.errors import UserError
from jaxlm.model import flops_per_token
from jaxlm.train.step import COUNT, StepMetrics
from jaxlm.train.throughput import peak_memory_bytes
from jaxlm.train.trainer import Trainer

Log = Callable[[dict[str, Any]], None]


class _Step(NamedTuple):
    number: int
    rows: int
    length: int
    metrics: StepMetrics


class Meter:
    """Turns steps into lines of the log. Its clock counts steps alone, and stands still while `paused`."""

    def __init__(self, trainer: Trainer, log: Log) -> None:
        self._trainer, self._log = trainer, log
        self._running: _Step | None = None
        self._finished: list[_Step] = []
        self._since, self._compile_seconds = time.perf_counter(), 0.0
        self._said_once = {"computed_on": trainer.computed_on}
        self.loss: float | None = None

    def add(self, step: int, shape: tuple[int, ...], metrics: StepMetrics) -> None:
        """Take a step that has just been queued, and wait for the one before it."""
        queued = _Step(step, shape[0], shape[1], metrics)
        self._wait()
        self._running = queued

    @contextmanager
    def paused(self, end_line: bool = False) -> Iterator[None]:
        self._wait()
        if end_line and self._finished:
            self._write_line()
        started = time.perf_counter()
        yield
        self._since += time.perf_counter() - started

    @contextmanager
    def compiling(self) -> Iterator[None]:
        with self.paused():
            started = time.perf_counter()
            yield
            self._compile_seconds += time.perf_counter() - started

    def _wait(self) -> None:
        if self._running is None:
            return
        step, self._running = jax.device_get(self._running), None
        if not math.isfinite(step.metrics.loss_sum + step.metrics.gradient_norm):
            raise Diverged("The loss or its gradient", step.number)
        self._finished.append(step)
        if step.number % self._trainer.config.log_every == 0:
            self._write_line()

    def _write_line(self) -> None:
        steps, now = self._finished, time.perf_counter()
        seconds, peak = now - self._since, self._trainer.peak_flops
        total, targets, norms = map(math.fsum, zip(*(step.metrics[:3] for step in steps), strict=True))
        flops = sum(s.rows * s.length * flops_per_token(self._trainer.model, s.length) for s in steps)
        self.loss = total / targets if targets else None
        line = {
            "step": int(steps[-1].number),
            "loss": self.loss,
            "targets": targets,
            "gradient_norm": norms / len(steps),
            "learning_rate": float(self._trainer.rates[steps[-1].number - 1]),
            "seconds": seconds,
            "compile_seconds": self._compile_seconds,
            "tokens_per_second": sum(step.rows * step.length for step in steps) / seconds,
            "mfu": peak and flops / seconds / peak,
            "peak_memory_bytes": peak_memory_bytes(),
        }
        sums = {name: math.fsum(step.metrics.sums[name] for step in steps) for name in steps[0].metrics.sums}
        count = sums.pop(COUNT, targets)
        for name in sums:
            if name in (*line, "time", "val_loss", "selection_loss", "computed_on"):
                raise UserError(f"The logs have their own {name}. Give your metric another name.")
            mean = sums[name] / count if count else math.nan
            line[name] = mean if math.isfinite(mean) else None
        self._log(line | self._said_once)
        self._finished, self._since, self._compile_seconds, self._said_once = [], now, 0.0, {}


class Diverged(UserError):
    """Training has reached a value that is not finite."""

    def __init__(self, what: str, step: int) -> None:
        super().__init__(
            f"{what} is not finite at step {step}. The last checkpoint is intact. "
            "Try a lower optimizer.learning_rate, in a new folder."
        )
