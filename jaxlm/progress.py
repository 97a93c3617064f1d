"""Progress bars and remarks. They go to stderr, so that stdout holds results alone."""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from rich import progress
from rich.console import Console
from rich.segment import Segment
from rich.text import Text

T = TypeVar("T")
LOG_EVERY_SECONDS = 15
PLAIN_SIGNS = str.maketrans({"–": "-", "−": "-", "†": "+", "×": "x", "…": "...", "→": "->", "±": "+-"})


def printable(text: str) -> str:
    """The text with control characters spelt out, so that it cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


class Terminal(Console):
    """Whatever is printed stays text: no markup, no control code, and nothing that cannot be encoded."""

    def __init__(self, **options: Any) -> None:
        super().__init__(markup=False, highlight=False, emoji=False, **options)

    def render_str(self, text: str, **options: Any) -> Text:
        """Before the layout, so that columns are as wide as what is shown."""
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
    logged = time.monotonic()

    def advance(amount: int = 1, note: str | None = None) -> None:
        nonlocal logged
        bar.update(task.id, advance=amount, note=task.fields["note"] if note is None else note)
        if bar.disable and time.monotonic() - logged > LOG_EVERY_SECONDS:
            logged = time.monotonic()
            console.print(
                f"{title} {task.completed:,.0f}/{f'{total:,}' if total else '?'} {task.fields['note']}"
            )

    with bar:
        yield advance


def track(items: Iterable[T], title: str, total: int | None = None) -> Iterator[T]:
    with progress_bar(title, total) as advance:
        for item in items:
            yield item
            advance()
