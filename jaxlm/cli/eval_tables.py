"""An evaluation's rows on the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.table import Table

from jaxlm.cli.output import stdout, table
from jaxlm.progress import Terminal

Row = Mapping[str, Any]


def print_card(card: Mapping[str, Any]) -> None:
    from jaxlm.report.card_tables import Cells, notes, task_cells, term_cells, text_cells

    rows, names = card["rows"], [model["name"] for model in card["models"]]
    tables: list[tuple[Cells, int, str | None]] = [(text_cells(rows), 1, None), (task_cells(rows), 2, None)]
    for row in (row for row in rows if "terms" in row):
        sides = zip(names, ("", "against_"), strict=False)
        tables += [(term_cells(row, prefix), 2, f"{name}, in nats") for name, prefix in sides]
    if len(names) > 1:
        stdout.print(" against ".join(names), soft_wrap=True)
    for cells, labels, title in tables:
        if cells:
            stdout.print(_table(cells, labels, title), "")
    for note in notes(rows, card["models"]):
        stdout.print(note)


def print_measured(screen: Terminal, result: Row, before: Row | None) -> None:
    """A run's text, pairs and tasks, beside its base's if it has one."""
    from jaxlm.intervals import beside
    from jaxlm.report.card_tables import notes, task_cells, text_cells

    def rows_of(measured: Row) -> dict[tuple[Any, ...], Row]:
        keys = ("corpus", "source", "task", "language", "metric", "group")
        return {tuple(map(row.get, keys)): row for row in (*measured["scores"], *measured.get("tasks", ()))}

    after, old = rows_of(result), rows_of(before) if before else {}
    paired = bool(before) and after.keys() <= old.keys()
    rows = [beside(row, {**old[key], "trained_on": 0}) if paired else row for key, row in after.items()]
    headings = {"Bits per byte": "After", "Score": "After", "Against": "Before"} if paired else {}
    texts = [
        {"Text": row["corpus"]} | {key: cell for key, cell in cells.items() if key not in ("Tokens", "Loss")}
        for row, cells in zip(result["scores"], text_cells(rows), strict=True)
    ]
    for cells, title in (texts, "Bits per byte" if paired else None), (task_cells(rows), None):
        if cells:
            renamed = [{headings.get(key, key): cell for key, cell in row.items()} for row in cells]
            screen.print("", _table(renamed, 2, title))
    for note in notes(rows):
        screen.print(note)


def _table(cells: Sequence[Mapping[str, str]], labels: int, title: str | None = None) -> Table:
    """On a narrow terminal the names fold, and never a figure."""
    if "Verdict" in cells[0] and "Task" in cells[0]:  # too wide for 80 columns otherwise
        cells, labels = (
            [
                {key: cell for key, cell in row.items() if key not in ("Metric", "Items")}
                | {"Task": f"{row['Task']}: {row['Metric']}".removesuffix("accuracy").rstrip(": ")}
                for row in cells
            ],
            1,
        )
    result = table(list(cells[0]), [list(row.values()) for row in cells], title, labels)
    result.collapse_padding = "Verdict" in cells[0]
    for column in result.columns[labels:]:
        column.no_wrap = True
        if column.header == "Bits per byte" and result.collapse_padding:  # or a language's code folds
            column.header = "Bits/byte"
    return result
