"""A report's blocks on the terminal."""

from collections.abc import Iterable

from jaxlm.cli.output import table
from jaxlm.progress import Terminal
from jaxlm.report.blocks import Block, Heading, Table, Text

STYLES = {"lead": "bold", "note": "dim"}


def show(screen: Terminal, blocks: Iterable[Block]) -> None:
    """Print headings, text and tables. On a narrow terminal the words fold, and never a figure."""
    for block in blocks:
        match block:
            case Heading():
                screen.print("\n" + block.text, style="bold")
            case Text():
                screen.print(block.text, style=STYLES.get(block.style))
            case Table() if block.rows:
                drawn = table(block.columns, block.cells, block.title, block.labels)
                drawn.collapse_padding = len(block.columns) > 6
                for column in drawn.columns[block.labels :]:
                    column.min_width = max(len(str(cell)) for cell in column.cells)
                screen.print(drawn, "")
