"""The parts of a report. A result becomes a list of them, which a page and the terminal both show.

Every string is plain text, never markup.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Text:
    text: str
    style: Literal["plain", "lead", "note", "caution"] = "plain"


@dataclass(frozen=True)
class Table:
    """Rows with the same keys, which are the headings. A table without rows is not shown."""

    rows: Sequence[Mapping[str, Any]]
    labels: int = 1
    """How many of the first columns hold words. The others hold figures, aligned right."""
    title: str | None = None
    prose: bool = False
    """Whether cells hold running text, whose line breaks and direction are kept."""

    @property
    def columns(self) -> list[str]:
        return list(self.rows[0]) if self.rows else []

    @property
    def cells(self) -> list[list[str]]:
        return [[_cell(row[column]) for column in self.columns] for row in self.rows]


@dataclass(frozen=True)
class Image:
    """A PNG file, which the page embeds. The terminal leaves it out."""

    path: Path
    description: str


@dataclass(frozen=True)
class Details:
    """Blocks that a page folds away under a summary. The terminal leaves them out."""

    summary: str
    blocks: Sequence["Block"]


@dataclass(frozen=True)
class Widget:
    """A fragment of `templates/` with its own style and script, for what is drawn or interactive."""

    template: str
    values: Mapping[str, Any]


Block = Heading | Text | Table | Image | Details | Widget


def facts(values: Mapping[str, Any], heading: str = "Setting") -> Table:
    """Names and their values, as a table of two columns."""
    return Table([{heading: name, "Value": value} for name, value in values.items()], labels=2)


def signed(value: float, style: str = ".1%") -> str:
    return format(value, "+" + style).replace("-", "−")


def _cell(value: Any) -> str:
    match value:
        case None:
            return "–"
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.3f}"
    return str(value)
