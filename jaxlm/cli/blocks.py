"""A report's blocks on the terminal."""

import math
from collections.abc import Iterable, Iterator

from rich import table as rich
from rich.cells import cell_len

from jaxlm.cli.output import table
from jaxlm.progress import Terminal
from jaxlm.report.blocks import Block, Heading, Table, Text

STYLES = {"lead": "bold", "note": "dim"}
FOLDED_WIDTH = 14


def show(screen: Terminal, blocks: Iterable[Block]) -> None:
    """Print headings, text and tables."""
    for block in blocks:
        match block:
            case Heading():
                screen.print("\n" + block.text, style="bold")
            case Text():
                screen.print(block.text, style=STYLES.get(block.style))
            case Table() if block.rows:
                for part in _fitted(block, screen.width):
                    screen.print(part, "")


def _fitted(block: Table, width: int) -> Iterator[rich.Table]:
    """Words fold, and never a figure. A table that is still too wide is split, each part with the labels."""
    lines, count = [block.columns, *block.cells], len(block.columns)
    widths = [max(map(cell_len, [*heading.split(), *cells])) for heading, *cells in zip(*lines, strict=True)]
    labels, figures = list(range(count))[: block.labels], list(range(count))[block.labels :]
    for index in labels:
        widths[index] = min(widths[index], FOLDED_WIDTH)

    parts = [labels]
    for pieces in range(1, len(figures) + 1):
        size = math.ceil(len(figures) / pieces)
        parts = [labels + figures[first : first + size] for first in range(0, len(figures), size)]
        if all(sum(widths[index] + 1 for index in part) - 1 <= width for part in parts):
            break
    for part in parts:
        headings, *rows = ([line[index] for index in part] for line in lines)
        drawn = table(headings, rows, block.title, block.labels)
        drawn.collapse_padding = sum(widths[index] + 2 for index in part) + FOLDED_WIDTH > width
        for index, column in list(zip(part, drawn.columns, strict=True))[block.labels :]:
            column.width = widths[index] if drawn.collapse_padding else None
        yield drawn
