"""A run's verdict against its base, for the terminal."""

from collections.abc import Mapping
from typing import Any

from rich.console import Console

from jaxlm.cli.output import printable, table
from jaxlm.report.verdict import METHOD, findings, verdict_table

QUALITY = ("Language", "Text", "Before", "After", "Change", "95% interval")
COST = ("Language", "Text", "Tokens", "Decode time")


def show_verdict(screen: Console, result: Mapping[str, Any]) -> None:
    first, *rest = findings(result)
    screen.print("\n" + printable(first), style="bold")
    for line in rest:
        screen.print(printable(line))
    if rows := verdict_table(result["verdict"]):
        for columns in QUALITY, COST:  # together they are too wide for a terminal
            screen.print("", table(columns, [[row[name] for name in columns] for row in rows], labels=2))
        screen.print(METHOD)
