"""What the reader of a format is given, and what it gives."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from jaxlm.corpus.config import CorpusConfig
from jaxlm.corpus.streams import CorpusFile
from jaxlm.errors import UserError
from jaxlm.progress import console

# JSON may spell one character as six, so a line may be that much longer than its document.
ESCAPE_LENGTH = 6


@dataclass(frozen=True)
class Reading:
    """How a file is to be read."""

    config: CorpusConfig
    note: Callable[[str], object] = console.print
    """Called with a message about anything that is skipped."""
    names: tuple[str, ...] = ()
    """Columns that the caller asks for."""
    whole: bool = False
    """Whether the text is all held in memory anyway, so that every row can show what a table is."""
    for_cleaning: bool = False
    """Whether cleaning follows. A long text file then comes in pieces, and a label that many files share is
    left for cleaning to check on each document."""

    def of(self, file: CorpusFile) -> Self:
        """With the settings of the file's own entry, if it has any."""
        return replace(self, config=file.config) if file.config else self

    @property
    def longest_line(self) -> int:
        return max(ESCAPE_LENGTH * self.config.max_document_characters, 1 << 20)


class Segment(NamedTuple):
    """A text that may have translations. They share its `key`."""

    text: str
    label: str | None = None
    """Its language, unless that is the file's."""
    key: str | int | None = None
    """A string if some translations may be missing, or a position if every language must have one."""
    document: str | None = None
    fields: dict[str, Any] | None = None
    """The row that it came from."""
    url: str | None = None


class WebPage(NamedTuple):
    """A page of a crawl, whose text is yet to be extracted."""

    html: str
    url: str | None


class Pair(NamedTuple):
    """A text and one translation of it, which may be empty."""

    source: Segment
    target: Segment


class Fault(NamedTuple):
    """A record that is wrong, where those after it can still be read."""

    cause: str


def ignore(note: str) -> None:
    """Discard a note, when looking ahead at what will be read again."""


class NoText(UserError):
    """A file that is in order, but holds something other than a corpus's text."""


Items = Iterator[tuple[int, Any]]
"""Each line's or row's number, with a row as a dict or as JSON, or one of the classes above."""
