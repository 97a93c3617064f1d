"""`metrics.jsonl`, and the trackers that get the same lines."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from jaxlm.errors import UserError
from jaxlm.run.trackers import EVENTS, Line, TensorBoard, Tracker
from jaxlm.storage import Damaged, write_text
from jaxlm.storage.places import Place
from jaxlm.train.hosts import is_first_host

METRICS = "metrics.jsonl"


class Logs:
    """A run's metrics log. Only the first host writes it."""

    def __init__(self, place: Place) -> None:
        self._place, self._board = place, TensorBoard(place)
        self._trackers: Sequence[Tracker] = ()

    def __str__(self) -> str:
        return f"{self._place}/{METRICS}"

    def read(self) -> list[Line]:
        path = self._place.fetch(METRICS)
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []  # a kill may have cut the last
        return [self._parse(line, number) for number, line in enumerate(lines, 1)]

    def last_computed_on(self) -> dict[str, Any] | None:
        found = next((line["computed_on"] for line in reversed(self.read()) if "computed_on" in line), None)
        return found if isinstance(found, dict) else None

    @contextmanager
    def writing(
        self, after: int | None, settings: dict[str, Any], trackers: Sequence[Tracker] = ()
    ) -> Iterator[None]:
        """Start the trackers. Lines `after` the step that a run resumes from are dropped, as they recur."""
        with ExitStack() as started:
            if is_first_host():
                kept = [] if after is None else [line for line in self.read() if line["step"] <= after]
                write_text(self._place.path / METRICS, "".join(json.dumps(line) + "\n" for line in kept))
                for tracker in (self._board, *trackers):
                    tracker.start(str(self._place), settings, kept)
                    started.callback(tracker.finish)
                self._trackers = trackers
                self.publish()
            yield

    def write(self, line: Line) -> None:
        if not is_first_host():
            return
        line = line | {"time": round(time.time(), 3)}
        try:
            with (self._place.path / METRICS).open("a") as metrics:
                metrics.write(json.dumps(line) + "\n")
            self._board.log(line)
        except OSError as error:
            raise UserError(
                f"Cannot write the logs in {self._place.path} ({error}). Free some space, and run again."
            ) from error
        for tracker in self._trackers:
            tracker.log(dict(line))

    def publish(self) -> None:
        self._place.publish(METRICS)
        self._place.publish(EVENTS)

    def _parse(self, text: bytes, number: int) -> Line:
        try:
            line = json.loads(text)
            figures = (value for key, value in line.items() if key != "computed_on" and value is not None)
            if isinstance(line["step"], int) and all(isinstance(value, int | float) for value in figures):
                return line
        except (ValueError, KeyError, AttributeError, RecursionError):
            pass
        raise Damaged(f"Line {number:,} of {self} is not JSON of a step and its figures. Delete that line.")
