"""Experiment trackers, which get each line of `metrics.jsonl`: TensorBoard, and any of the user's own."""

import io
import time
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from jaxlm.config import import_object
from jaxlm.errors import UserError
from jaxlm.storage.places import Place

EVENTS = "tensorboard"

Line = dict[str, Any]


class Tracker(Protocol):
    """An experiment tracker, called on the first host. A subclass may leave out what it does not need."""

    def start(self, run: str, settings: dict[str, Any], earlier: Sequence[Line]) -> None:
        """Training begins in the folder `run`, or resumes after the `earlier` lines."""

    def log(self, line: Line) -> None:
        """A line has `step`, `time` and some figures."""

    def finish(self) -> None:
        """Training has ended, stopped or failed."""


def import_tracker(name: str) -> Tracker:
    tracker = import_object(name)()
    if missing := [method for method in ("start", "log", "finish") if not hasattr(tracker, method)]:
        raise UserError(f"The tracker {name} has no {missing[0]}(). Add it, or subclass jaxlm.Tracker.")
    return tracker


class TensorBoard(Tracker):
    def __init__(self, place: Place) -> None:
        self._place = place
        self._events = place.path / EVENTS / f"events.out.tfevents.{time.time_ns()}.jaxlm"

    def start(self, run: str, settings: dict[str, Any], earlier: Sequence[Line]) -> None:
        for name in self._place.names(EVENTS):
            self._place.remove(f"{EVENTS}/{name}")
        self._events.parent.mkdir(exist_ok=True)
        self._events.write_bytes(_as_events(earlier))

    def log(self, line: Line) -> None:
        with self._events.open("ab") as events:
            events.write(_as_events([line]))

    def finish(self) -> None:
        """Its events are published with each checkpoint."""


def _as_events(lines: Iterable[Line]) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event  # slow to import, and loading a model needs none
    from tensorboard.summary.writer.record_writer import RecordWriter

    stream = io.BytesIO()
    for line in lines:
        figures = [
            {"tag": name, "simple_value": value}
            for name, value in line.items()
            if name not in ("step", "time") and isinstance(value, int | float)
        ]
        event = Event(step=line["step"], wall_time=line.get("time"), summary={"value": figures})
        RecordWriter(stream).write(event.SerializeToString())
    return stream.getvalue()
