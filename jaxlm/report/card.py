"""A report card as a page, with its figure, CSV and LaTeX."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from jaxlm.errors import UserError
from jaxlm.report import card_tables as tables
from jaxlm.report.blocks import Block, Details, Heading, Image, Table, Text, facts
from jaxlm.report.figures import COLORS, MUTED, paper_figure, plain, save_figure
from jaxlm.report.page import write_page
from jaxlm.report.replies import measure_name, model_headings, reply_examples
from jaxlm.report.results import Result, Row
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


def claim_folder(folder: Path) -> None:
    """Refuse a folder where the card would replace other files. Call it before scoring, too."""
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
    results, names = list(map(Result.of, card["rows"])), [model["name"] for model in card["models"]]
    _save_figure(results, names[:2], folder / "card")
    for name, table in ("text", tables.text_table(results)), ("tasks", tables.task_table(results)):
        if table.rows:
            cells = [[cell.replace("↑", "+").replace("· ", "– ") for cell in row] for row in table.cells]
            rows = [dict(zip(table.columns, row, strict=True)) for row in cells]
            write_latex(folder / f"card-{name}.tex", rows, labels=table.labels)
    wording = _wording(results)
    if wording:
        sides = zip(names, ("terms", "against_terms"), strict=False)
        terms = [{"model": name} | term for name, key in sides for term in wording.details[key]]
        write_csv(folder / "card-terms.csv", terms)
    write_page(folder / "card.html", tables.card_title(card), _blocks(card, results, folder))


def _blocks(card: Mapping[str, Any], results: Sequence[Result], folder: Path) -> Iterator[Block]:
    models, names = card["models"], [model["name"] for model in card["models"]]
    yield from tables.verdicts(card, results)
    yield Image(folder / "card.png", "Each score with its 95% interval")
    yield Text("Lines are 95% intervals. Each stands alone, so about one in twenty misses.", "note")
    if len(names) > 1 and "ranking" not in card:
        paired = f"The tables give the paired difference, {names[0]} − {names[1]}"
        yield Text(f"{paired}, which may be clear though the lines overlap.", "note")
    for heading, section in tables.card_tables(card, results).items():
        yield Heading(heading)
        yield from section
    yield from reply_examples(results, model_headings(names))
    yield from tables.notes(results, models)

    wording = _wording(results)
    if wording:
        yield Heading("Whose wording?")
        yield Text(
            "The same sentence is scored with each variety's word. In brackets is how much likelier the one "
            f"is. “Better” means nearer to {wording.details['varieties'][0]}."
        )
        yield from tables.term_tables(wording, names)
        dropped = wording.details.get("left_out")
        if dropped:
            rows = [{"Term": term, "Reason": reason} for term, reason in dropped.items()]
            yield Details(f"{len(rows)} terms were left out", [Table(rows, labels=2)])

    yield Heading("Method")
    first = results[0].details
    windows = [first.get("window"), first.get("against_window"), *[None] * len(models)]
    yield Table(
        [
            {"Model": model["name"], "Start token": model["start_token"], "Scored in": first.get("dtype")}
            | {"Parameters": model["parameters"], "Window": window}
            for model, window in zip(models, windows, strict=False)
        ],
        labels=3,
    )
    settings = card["settings"].items()
    yield facts(
        {key: ", ".join(value) if isinstance(value, list | tuple) else value for key, value in settings}
    )


def _wording(results: Sequence[Result]) -> Result | None:
    return next((result for result in results if "terms" in result.details), None)


def _save_figure(results: Sequence[Result], names: Sequence[str], stem: Path) -> None:
    panels: dict[str, list[tuple[str, Result]]] = defaultdict(list)
    for result in (result for result in results if not result.group):
        title, label = _panel_and_label(result)
        panels[title].append((label, result))
    heights = [0.3 * len(each[:MOST_PLOTTED]) + 0.25 for each in panels.values()]
    with paper_figure(7, sum(heights) + 0.6 * len(panels) + 0.4) as figure:
        grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
        for axes, (title, each) in zip(grid[:, 0], panels.items(), strict=True):
            axes.set_title(
                plain(title + f", first {MOST_PLOTTED} of {len(each)}" * (len(each) > MOST_PLOTTED))
            )
            _draw(axes, each[:MOST_PLOTTED])
        marks = [Line2D([], [], color=color, marker="o", markersize=4) for color in COLORS[: len(names)]]
        labels = [plain(_short(name)) for name in names]
        if any(result.chance is not None for result in results):
            marks.append(Line2D([], [], color=MUTED, marker="|", markersize=11, linestyle=""))
            labels.append("chance")
        figure.legend(marks, labels, loc="outside upper center", ncols=3)
        save_figure(figure, stem, list(map(_csv_row, results)))


def _panel_and_label(result: Result) -> tuple[str, str]:
    if result.kind == "replies":
        return "Replies", f"{result.language}, {measure_name(result)}"
    if result.name == "wording":
        return "Preference", ", ".join(filter(None, [result.metric, result.language]))
    metric = (
        result.metric if result.metric.startswith("chrF") else result.metric[0].upper() + result.metric[1:]
    )
    return f"{metric} ({'higher' if result.items.higher_is_better else 'lower'} is better)", result.label


def _draw(axes: Axes, labelled: Sequence[tuple[str, Result]]) -> None:
    for place, (_, result) in enumerate(labelled):
        for index, score in enumerate(result.scores):
            height = place + 0.3 * (index - (len(result.scores) - 1) / 2)
            axes.plot(score.interval or [score.value] * 2, [height] * 2, color=COLORS[index], linewidth=1.3)
            axes.plot(score.value, height, "o", color=COLORS[index], markersize=4)
        if result.chance is not None:
            axes.plot([result.chance] * 2, [place - 0.42, place + 0.42], color=MUTED, linewidth=1)
    axes.set_yticks(range(len(labelled)), [plain(_short(label)) for label, _ in labelled])
    axes.set_ylim(len(labelled) - 0.5, -0.5)
    if labelled[0][1].items.is_share:
        axes.set_xlim(-0.01, 1.01)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="x")


def _short(label: str) -> str:
    return label if len(label) <= 44 else "…" + label[-43:]


def _csv_row(result: Result) -> Row:
    flat: dict[str, Any] = {"task": result.name, "language": result.language, "group": result.group}
    flat |= {"metric": result.metric, "value": result.scores[0].value}
    for key, value in tables.summary(result.details).items():
        if key.endswith("interval"):
            low, high = value or (None, None)
            flat |= {key.replace("interval", "low"): low, key.replace("interval", "high"): high}
        elif not isinstance(value, list | dict) and key not in ("source", "bits_per_byte"):
            flat[key] = value
    return flat
