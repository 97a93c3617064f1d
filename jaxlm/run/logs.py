"""`metrics.jsonl`, and the same figures as TensorBoard events."""

import io
import json
import time
from collections.abc import Iterable
from typing import Any

from jaxlm.errors import UserError
from jaxlm.storage import write_text
from jaxlm.storage.places import Place
from jaxlm.train.hosts import is_first_host

METRICS, EVENTS = "metrics.jsonl", "tensorboard"

Line = dict[str, Any]


class Logs:
    """Only the first host writes."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._events = place.path / EVENTS / f"events.out.tfevents.{time.time_ns()}.jaxlm"

    def read(self) -> list[Line]:
        path = self._place.fetch(METRICS)
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []  # a kill may have cut the last
        try:
            return [json.loads(line) for line in lines]
        except ValueError as error:
            raise UserError(
                f"{self._place}/{METRICS} has a line that is not JSON. Delete that line."
            ) from error

    def rewind(self, step: int | None) -> None:
        """Forget what was logged after the checkpoint that a run resumes from, since it will be again."""
        if not is_first_host():
            return
        kept = [] if step is None else [line for line in self.read() if line["step"] <= step]
        write_text(self._place.path / METRICS, "".join(json.dumps(line) + "\n" for line in kept))
        for name in self._place.names(EVENTS):
            self._place.remove(f"{EVENTS}/{name}")
        self._events.parent.mkdir(exist_ok=True)
        self._events.write_bytes(_as_events(kept))
        self.publish()

    def write(self, line: Line) -> None:
        if not is_first_host():
            return
        line = line | {"time": round(time.time(), 3)}
        try:
            with (self._place.path / METRICS).open("a") as metrics, self._events.open("ab") as events:
                metrics.write(json.dumps(line) + "\n")
                events.write(_as_events([line]))
        except OSError as error:
            raise UserError(
                f"Cannot write the logs in {self._place.path} ({error}). Free some space, and run again."
            ) from error

    def publish(self) -> None:
        self._place.publish(METRICS)
        self._place.publish(EVENTS)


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
