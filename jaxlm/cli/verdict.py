"""A run's verdict against its base, for the terminal."""

from collections.abc import Mapping
from typing import Any

from jaxlm.cli.output import table
from jaxlm.progress import Terminal
from jaxlm.report.verdict import METHOD, findings, verdict_table

QUALITY = ("Language", "Text", "Before", "After", "Change", "95% interval")
COST = ("Language", "Text", "Tokens", "Decode time")


def show_verdict(screen: Terminal, result: Mapping[str, Any]) -> None:
    first, *rest = findings(result)
    screen.print("\n" + first, style="bold")
    for line in rest:
        screen.print(line)
    if rows := verdict_table(result["verdict"]):
        for columns in QUALITY, COST:  # together they are too wide for a terminal
            screen.print("", table(columns, [[row[name] for name in columns] for row in rows], labels=2))
        screen.print(METHOD)
