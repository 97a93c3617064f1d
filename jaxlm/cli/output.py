"""Printing, shared by the commands."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer
from rich.table import Table

from jaxlm.progress import Terminal
from jaxlm.progress import printable as printable

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else.")]

stdout = Terminal()


def print_json(value: Any) -> None:
    """JSON has no NaN or infinity, so those become null. What a terminal cannot just show is escaped."""
    strict = json.loads(json.dumps(value), parse_constant=lambda _: None)
    text = json.dumps(strict, ensure_ascii=not stdout.encoding.startswith("utf"))
    print(re.sub("[\x7f-\x9f\ud800-\udfff]", lambda match: f"\\u{ord(match[0]):04x}", text), flush=True)


def table(
    columns: Sequence[str], rows: Iterable[Sequence[Any]], title: str | None = None, labels: int = 1
) -> Table:
    """A table whose first `labels` columns are names and whose others are figures."""
    result = Table(title=title, title_justify="left", box=None, header_style="bold", pad_edge=False)
    for index, column in enumerate(columns):
        result.add_column(column, justify="left" if index < labels else "right", overflow="fold")
    for row in rows:
        result.add_row(*map(_cell, row))
    return result


def _cell(value: Any) -> str:
    match value:
        case None:
            return "–"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.3f}"
    return str(value)
