"""Groups of runs side by side: a table, their curves and a page."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxlm.intervals import Difference
from jaxlm.report.blocks import Block, Image, Table, Text
from jaxlm.report.figures import paper_figure, plain, save_figure
from jaxlm.report.page import is_page, write_page
from jaxlm.report.seeds import Spread
from jaxlm.report.tables import write_csv, write_latex
from jaxlm.storage import require_own

PAGE = "comparison.html"
FILES = (PAGE, "comparison.csv", "comparison.tex", "curves.png", "curves.pdf", "curves.csv")


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed, or the base that some started from."""

    runs: list[str]
    settings: dict[str, Any]
    """Only the settings in which the groups differ."""
    parameters: int | None
    measures: dict[str, Spread]
    curve: dict[int, Spread] = field(default_factory=dict)
    """Validation loss by step."""
    against_base: dict[str, Difference] = field(default_factory=dict)
    base: str | None = None
    """Its name, if this is a base."""

    @property
    def name(self) -> str:
        """The part that its runs' names have in common."""
        if self.base:
            return f"base {self.base}"
        parts = [run.split(",") for run in self.runs]
        return ",".join(part for part in parts[0] if all(part in other for other in parts)) or self.runs[0]


@dataclass(frozen=True)
class Comparison:
    groups: list[Group]
    notes: list[str]
    bases: list[Group] = field(default_factory=list)

    @property
    def columns(self) -> list[Group]:
        return self.bases + self.groups

    def table(self) -> list[list[str]]:
        """A header, then a row for each setting that differs and each measure."""
        columns = self.columns
        rows = [
            ["", *(group.name for group in columns)],
            *([key, *(_cell(group.settings[key]) for group in columns)] for key in columns[0].settings),
            ["seeds", *(_cell(len(group.runs) or None) for group in columns)],
            ["parameters", *(f"{group.parameters:,}" if group.parameters else "–" for group in columns)],
        ]
        for name in dict.fromkeys(name for group in self.groups for name in group.measures):
            rows.append([name, *(_cell(group.measures.get(name)) for group in columns)])
            if any(name in group.against_base for group in columns):
                rows.append(
                    ["  change from base", *(_cell(group.against_base.get(name)) for group in columns)]
                )
        return rows

    def rows(self) -> list[dict[str, Any]]:
        def against_base(found: Difference | None) -> dict[str, Any]:
            values = (found.value, found.interval, found.verdict) if found else (None, None, None)
            return dict(zip(("difference", "difference_interval", "verdict"), values, strict=True))

        return [
            {"group": group.name, **group.settings, "parameters": group.parameters, "measure": name}
            | {"seeds": len(spread.values), "mean": spread.mean, "deviation": spread.deviation}
            | (against_base(group.against_base.get(name)) if self.bases else {})
            for group in self.columns
            for name, spread in group.measures.items()
        ]


def write_comparison(comparison: Comparison, folder: Path) -> None:
    folder = folder.expanduser()
    require_own(folder, FILES, is_page(folder / PAGE))
    header, *body = comparison.table()
    columns = [name if header.count(name) == 1 else f"{name} ({index})" for index, name in enumerate(header)]
    table = [dict(zip(columns, row, strict=True)) for row in body]
    write_csv(folder / "comparison.csv", comparison.rows())
    write_latex(folder / "comparison.tex", table, labels=1)
    names = columns[-len(comparison.groups) :]
    with paper_figure() as figure:
        axes, points = figure.subplots(), []
        for group, name in zip(comparison.groups, names, strict=True):
            steps, spreads = list(group.curve), list(group.curve.values())
            (line,) = axes.plot(steps, [spread.mean for spread in spreads], marker="o", markersize=3)
            lows, highs = ([pick(spread.values) for spread in spreads] for pick in (min, max))
            axes.fill_between(steps, lows, highs, color=line.get_color(), alpha=0.2, linewidth=0)
            points += [
                {"group": name, "step": step, "mean": spread.mean, "lowest": low, "highest": high}
                for step, spread, low, high in zip(steps, spreads, lows, highs, strict=True)
            ]
        axes.set(xlabel="Step", ylabel="Validation loss (nats per token)")
        axes.grid(axis="y")
        axes.legend(axes.lines, map(plain, names))
        save_figure(figure, folder / "curves", points)
    blocks: list[Block] = [
        *map(Text, comparison.notes),
        Table(table),
        Text("Mean ± standard deviation over seeds.", "note"),
        Image(folder / "curves.png", "Validation loss against steps"),
        Text("Lines are means, and bands reach from the lowest seed to the highest.", "note"),
    ]
    write_page(folder / PAGE, "Runs side by side", blocks)


def _cell(value: Any) -> str:
    if isinstance(value, Spread):
        return format(value, ".3f" if value.mean < 100 else ",.0f")
    if isinstance(value, Difference):
        interval = " [{:+.3f}, {:+.3f}]".format(*value.interval) if value.interval else ""
        return f"{value.value:+.3f}{interval}, {value.verdict}"
    return "–" if value is None else str(value)
