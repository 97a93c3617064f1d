"""A report card as a page, with its figure, CSV and LaTeX."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from jaxlm.errors import UserError
from jaxlm.report.card_tables import (
    Row,
    label_of,
    notes,
    summary,
    task_cells,
    term_cells,
    text_cells,
    value_of,
)
from jaxlm.report.figures import COLORS, MUTED, inline_png, paper_figure, plain, save_figure
from jaxlm.report.page import write_page
from jaxlm.report.tables import write_csv, write_latex
from jaxlm.storage import read_record, require_own, write_record

VERSION = 1
FILES = (
    "card.json",
    "card.html",
    "card.png",
    "card.pdf",
    "card.csv",
    "card-text.tex",
    "card-tasks.tex",
    "card-terms.csv",
)
MOST_PLOTTED = 40  # rows of a panel
HEADINGS = {"not shown": "No difference shown", "too few": "Too few items"}


def claim_folder(folder: Path) -> None:
    """Called before scoring too, so that a wrong folder costs no work."""
    try:
        is_own = bool(read_record(folder / "card.json", "card", VERSION))
    except UserError:
        is_own = False
    require_own(folder, FILES, is_own)


def write_card(card: Mapping[str, Any], folder: Path) -> None:
    claim_folder(folder)
    write_record(folder / "card.json", "card", VERSION, dict(card))
    for name in FILES[1:]:  # or an earlier card's would pass for this one's
        (folder / name).unlink(missing_ok=True)
    rows, models = card["rows"], card["models"]
    names = [model["name"] for model in models]
    _save_figure(rows, names, folder / "card")
    tables = {"text": text_cells(rows), "tasks": task_cells(rows)}
    for name, cells in tables.items():
        if cells:
            spelt = [
                {key: cell.replace("↑", "+").replace("· ", "– ") for key, cell in row.items()}
                for row in cells
            ]
            write_latex(folder / f"card-{name}.tex", spelt, labels=1 + (name == "tasks"))
    wording = next((row for row in rows if "terms" in row), None)
    leaning = []
    if wording:
        sides = list(zip(names, ("", "against_"), strict=False))
        leaning = [(name, term_cells(wording, prefix)) for name, prefix in sides]
        terms = [{"model": name} | term for name, prefix in sides for term in wording[prefix + "terms"]]
        write_csv(folder / "card-terms.csv", terms)
    write_page(
        folder / "card.html",
        "card.html",
        " against ".join(names),
        models=models,
        settings=card["settings"],
        method=rows[0],
        findings=_findings(rows, names),
        notes=notes(rows, models),
        figure=inline_png(folder / "card.png"),
        wording=wording,
        leaning=leaning,
        **tables,
    )


def _findings(rows: Sequence[Row], names: Sequence[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for row in (row for row in rows if not row.get("group")):
        label = f"{label_of(row)} ({row.get('metric', 'bits per byte')})"
        if "verdict" in row:
            found[HEADINGS.get(row["verdict"], row["verdict"].capitalize())].append(label)
        for name, prefix in zip(names, ("", "against_"), strict=False):
            if (is_above := row.get(prefix + "above_chance")) is not None and (is_above or len(names) == 1):
                heading = "Above chance" if is_above else "Not shown to be above chance"
                found[heading + f", {name}" * (len(names) > 1)].append(label)
    return dict(sorted(found.items()))


def _save_figure(rows: Sequence[Row], names: Sequence[str], stem: Path) -> None:
    panels: dict[str, list[Row]] = defaultdict(list)
    for row in (row for row in rows if not row.get("group")):
        direction = "higher" if row["items"]["higher_is_better"] else "lower"
        title = f"{row.get('metric', 'bits per byte')} ({direction} is better)"
        panels["Preference" if row.get("task") == "wording" else title].append(row)
    panels = {
        title + f", first {MOST_PLOTTED} of {len(each)}" * (len(each) > MOST_PLOTTED): each[:MOST_PLOTTED]
        for title, each in panels.items()
    }
    heights = [0.3 * len(each) + 0.25 for each in panels.values()]
    with paper_figure(7, sum(heights) + 0.6 * len(panels) + 0.4) as figure:
        grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
        for axes, (title, each) in zip(grid[:, 0], panels.items(), strict=True):
            _draw(axes, title, each, len(names))
        marks = [Line2D([], [], color=color, marker="o", markersize=4) for color in COLORS[: len(names)]]
        labels = [plain(_short(name)) for name in names]
        if any(row.get("chance") is not None for row in rows):
            marks.append(Line2D([], [], color=MUTED, marker="|", markersize=11, linestyle=""))
            labels.append("chance")
        figure.legend(marks, labels, loc="outside upper center", ncols=3)
        save_figure(figure, stem, list(map(_flat, rows)))


def _draw(axes: Axes, title: str, rows: Sequence[Row], models: int) -> None:
    for place, row in enumerate(rows):
        points = [(value_of(row), row["interval"])]
        points += [(row["against"], row.get("against_interval"))] if models > 1 else []
        for index, (value, interval) in enumerate(points):
            height = place + 0.3 * (index - (models - 1) / 2)
            axes.plot(interval or [value] * 2, [height] * 2, color=COLORS[index], linewidth=1.3)
            axes.plot(value, height, "o", color=COLORS[index], markersize=4)
        if row.get("chance") is not None:
            axes.plot([row["chance"]] * 2, [place - 0.42, place + 0.42], color=MUTED, linewidth=1)
    labels = [label_of(row) for row in rows]
    if title == "Preference":
        labels = [", ".join(filter(None, [row["metric"], row["language"]])) for row in rows]
    axes.set_yticks(range(len(rows)), [plain(_short(label)) for label in labels])
    axes.set(
        ylim=(len(rows) - 0.5, -0.5),
        title=plain(title[0].upper() + title[1:] if title[:3] != "chr" else title),
    )
    if rows[0]["items"]["is_share"]:
        axes.set_xlim(-0.01, 1.01)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="x")


def _short(label: str) -> str:
    return label if len(label) <= 44 else "…" + label[-43:]


def _flat(row: Row) -> dict[str, Any]:
    flat = {
        "task": row.get("task", row.get("source")),
        "language": None,
        "group": None,
        "metric": "bits per byte",
        "value": value_of(row),
    }
    for key, value in summary(row).items():
        if key.endswith("interval"):
            low, high = value or (None, None)
            flat |= {key.replace("interval", "low"): low, key.replace("interval", "high"): high}
        elif not isinstance(value, list | dict) and key not in ("source", "bits_per_byte"):
            flat[key] = value
    return flat
