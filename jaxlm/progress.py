"""Progress bars, stages and remarks. They go to stderr, so that stdout holds results alone."""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from rich import progress
from rich.console import Console
from rich.segment import Segment
from rich.text import Text

T = TypeVar("T")
LOG_EVERY_SECONDS = 15
PACE_PRIOR_SECONDS = 120
"""Counted as work that went as forecast, so that one short stage cannot swing the time left."""
PLAIN_SIGNS = str.maketrans({"–": "-", "−": "-", "†": "+", "×": "x", "…": "...", "→": "->", "±": "+-"})


def printable(text: str) -> str:
    """Escape control characters, so that the text cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


class Terminal(Console):
    """A console that prints text literally: no markup, control code or unencodable character."""

    def __init__(self, **options: Any) -> None:
        super().__init__(markup=False, highlight=False, emoji=False, **options)

    def render_str(self, text: str, **options: Any) -> Text:
        """Escape before the layout, so that columns are as wide as what is shown."""
        return super().render_str(self._shown(text), **options)

    def render(self, *arguments: Any, **options: Any) -> Iterator[Segment]:
        for segment in super().render(*arguments, **options):
            yield segment if segment.control else segment._replace(text=self._shown(segment.text))

    def _shown(self, text: str) -> str:
        if text.isascii():
            return printable(text)
        if not self.encoding.startswith("utf"):
            text = text.translate(PLAIN_SIGNS)
        return printable(text).encode(self.encoding, "backslashreplace").decode(self.encoding)


console = Terminal(stderr=True, soft_wrap=True)


@contextmanager
def progress_bar(title: str, total: int | None = None, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `advance(amount=1, note=None)`. A log file gets a line now and then in place of the bar."""
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[note]}", markup=False),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    bar.add_task(title, total=total, completed=done, note="")
    (task,) = bar.tasks
    started = logged = time.monotonic()

    def advance(amount: int = 1, note: str | None = None) -> None:
        nonlocal logged
        bar.update(task.id, advance=amount, note=task.fields["note"] if note is None else note)
        if bar.disable and time.monotonic() - logged > LOG_EVERY_SECONDS:
            logged = time.monotonic()
            line = f"{title} {task.completed:,.0f}/{f'{total:,}' if total else '?'}"
            if total and task.completed > done:
                # Rich's estimate forgets steps after 30 s, so slow ones have only the overall rate.
                overall = (logged - started) * (total - task.completed) / (task.completed - done)
                line += f", {duration(task.time_remaining or overall)} left"
            console.print(f"{line}  {task.fields['note']}".rstrip())

    with bar:
        yield advance


def track(items: Iterable[T], title: str, total: int | None = None) -> Iterator[T]:
    with progress_bar(title, total) as advance:
        for item in items:
            yield item
            advance()


def duration(seconds: float) -> str:
    """A length of time in the one unit that suits it, such as `40 s`, `3 min` or `2.5 h`."""
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    if seconds < 100 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 48 * 3600 else f"{seconds / 86400:,.1f} days"


@dataclass
class Timeline:
    """The stages of one piece of work, by name."""

    seconds: dict[str, float] = field(default_factory=dict)
    """What each finished stage took, less the stages inside it."""
    expected: dict[str, float] = field(default_factory=dict)
    """A forecast of the same, in the order of the stages. Without one, no time left is shown."""
    started: float = field(default_factory=time.monotonic)

    def left(self, name: str) -> float | None:
        """Seconds from the start of a stage to the end of the work, at the pace of the stages so far."""
        if name not in self.expected:
            return None
        names = list(self.expected)
        ahead = [later for later in names[names.index(name) :] if later not in self.seconds]
        finished = self.expected.keys() & self.seconds.keys()
        took = sum(self.seconds[each] for each in finished) + PACE_PRIOR_SECONDS
        forecast = sum(self.expected[each] for each in finished) + PACE_PRIOR_SECONDS
        return sum(self.expected[each] for each in ahead) * took / forecast


_timeline: ContextVar[Timeline | None] = ContextVar("timeline", default=None)


@contextmanager
def timeline() -> Iterator[Timeline]:
    """Announce and time every `stage` that starts inside the block."""
    stages = Timeline()
    token = _timeline.set(stages)
    try:
        yield stages
    finally:
        _timeline.reset(token)


@contextmanager
def stage(name: str) -> Iterator[None]:
    """One stage of the enclosing `timeline`, as a block or a decorator. Outside one it does nothing."""
    stages = _timeline.get()
    if stages is None:
        yield
        return
    start, counted = time.monotonic(), sum(stages.seconds.values())
    minutes, seconds = divmod(round(start - stages.started), 60)
    left = stages.left(name)
    console.print(f"[{minutes}:{seconds:02}] {name}" + (f" (about {duration(left)} to go)" if left else ""))
    yield
    inner = sum(stages.seconds.values()) - counted
    stages.seconds[name] = stages.seconds.get(name, 0) + time.monotonic() - start - inner
