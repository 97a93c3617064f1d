"""A study's page, figures and tables, from its stored results alone."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxlm.intervals import MARGIN
from jaxlm.report import study_tables as tables
from jaxlm.report.blocks import Block, Heading, Image, Table, Text, facts
from jaxlm.report.page import is_page, write_page
from jaxlm.report.study_figure import save_size_figure, save_study_figure
from jaxlm.report.study_results import StudyResults
from jaxlm.report.study_summary import cautions, conclusion
from jaxlm.report.study_tasks import TaskResults, compare_tasks
from jaxlm.report.tables import write_csv, write_latex
from jaxlm.storage import as_damage, read_record, require_own

RESULTS, PAGE, VERSION = "study.json", "index.html", 2
OPTIONAL_FILES = [f"study-sizes.{kind}" for kind in ("png", "pdf", "csv", "tex")]
OPTIONAL_FILES += ["study-tasks.csv", "study-tasks.tex", "study-power.tex"]
FILES = ["study.png", "study.pdf", "study.csv", "study.tex", "summary.tex", "budget.csv"]
FILES += ["budget.tex", *OPTIONAL_FILES, PAGE]


def rebuild_study_report(results: Path, out: Path | None) -> tuple[list[Block], Path]:
    """Write the report of a `study.json` or its folder. Returns its summary and its page."""
    results = results.expanduser()
    path = results / RESULTS if results.is_dir() else results
    folder = out.expanduser() if out else path.parent
    with as_damage(path):
        stored = read_record(path, "study", VERSION)
        write_study_report(stored, folder)
        return study_summary(StudyResults(stored)), folder / PAGE


def write_study_report(stored: Mapping[str, Any], folder: Path) -> list[str]:
    """Write those of `FILES` that the study has results for. Returns the conclusions, then any cautions."""
    page = folder / PAGE
    require_own(folder, FILES, is_page(page) if page.exists() else (folder / RESULTS).exists())
    results = StudyResults(stored)
    tasks = {panel.size: compare_tasks(panel) for panel in results.sizes}
    main_tasks = tasks[results.main.size]
    shown = {
        "summary": Table(tables.summary_table(results)),
        "study": Table(tables.language_table(results), labels=2),
        "study-sizes": Table(tables.size_table(results), labels=2),
        "study-tasks": Table(tables.task_table(main_tasks), labels=3),
        "study-power": Table(tables.power_table(results), labels=2),
        "budget": Table(tables.budget_table(results), labels=3),
    }
    for name in OPTIONAL_FILES:  # or an earlier report's would pass for this one's
        (folder / name).unlink(missing_ok=True)
    for name, table in shown.items():
        if table.rows:
            rows = tables.without_repeats(table.rows, table.columns[0])
            write_latex(folder / f"{name}.tex", rows, labels=table.labels)
    save_study_figure(results, folder / "study")
    if results.trends:
        save_size_figure(results, folder / "study-sizes")
    task_rows = [row for each in tasks.values() for row in each.rows]
    if task_rows:
        write_csv(folder / "study-tasks.csv", task_rows)
    write_csv(folder / "budget.csv", list(map(_budget_row, stored["arms"])))
    title = f"Ways to adapt {stored['base']}" if stored["base"] else "What each tokenizer costs each language"
    write_page(page, title, [*study_summary(results), *_sections(results, main_tasks, shown, folder)])
    return [*map(conclusion, results.budgets), *cautions(results, main_tasks)]


def study_summary(results: StudyResults) -> list[Block]:
    """The cautions, the conclusion at each budget, and each arm's means."""
    return [
        *(Text(caution, "caution") for caution in cautions(results, compare_tasks(results.main))),
        *(Text(conclusion(panel), "lead") for panel in results.budgets),
        Table(tables.summary_table(results)),
        Text(f"Means over the languages, for one sentence. {_key(results)}", "note"),
    ]


def _sections(
    results: StudyResults, tasks: TaskResults, shown: Mapping[str, Table], folder: Path
) -> Iterator[Block]:
    budget = results.main.budget
    yield Image(folder / "study.png", "Premium, cache, decode time and bits for each language")
    yield Text(
        "Further left is cheaper (a–c) or better (d–f). Bars on a change are 95% intervals. "
        "Other bars are one standard deviation over seeds.",
        "note",
    )

    yield Heading("By language")
    yield shown["study"]
    yield Text(f"Bits are at equal {budget}, ± their standard deviation over seeds.", "note")
    names = results.held_out_only()
    if names:
        yield Text(f"Scored on held-out text only, and left out of the averages: {', '.join(names)}.", "note")

    if results.trends:
        yield Heading("By size")
        yield Image(folder / "study-sizes.png", "The change from the baseline at each model size")
        yield shown["study-sizes"]
        yield Text(
            f"At equal {budget}, by the baseline's parameters. “Per doubling” is the slope of the change "
            "against their logarithm, in percentage points, from the seeds that all sizes have.",
            "note",
        )

    if tasks.rows or tasks.at_chance:
        yield Heading("Tasks and pairs")
        yield shown["study-tasks"]
        yield Text(
            f"At the main size and equal {budget}, in the metric's own points. “Word order” is the share of "
            "sentences that are likelier than themselves with two neighbouring words swapped.",
            "note",
        )
    if tasks.at_chance:
        yield Text(f"Left out, since no model is shown to beat chance: {', '.join(tasks.at_chance)}.", "note")

    if shown["study-power"].rows:
        yield Heading("Statistical power")
        yield shown["study-power"]
        yield Text(
            "A margin is half a 95% interval. “Detectable” is the smallest true change that would be found "
            "80% of the time, at the strictest level of Holm's correction.",
            "note",
        )

    yield Heading("What each model was given")
    yield shown["budget"]
    yield Heading("Method")
    yield facts(_method(results), "Part")


def _key(results: StudyResults) -> str:
    change = f"A change is in bits per sentence against {results.baseline}"
    if len(results.main.seeds) == 1:
        return f"{change}; ‡ marks one that is untested, for want of seeds."
    return (
        f"{change}, ± half its 95% interval; † marks one that is not shown after Holm's correction, "
        f"and = one that is unchanged within {MARGIN:.0%}."
    )


def _method(results: StudyResults) -> dict[str, str]:
    stored, parallel = results.stored, results.stored["parallel"]
    method = {
        f"Size {size['name']}": "Depth {layers}, width {width}, {heads} head(s), context {context}.".format(
            **size
        )
        for size in stored["sizes"]
    }
    method["Learning rates"] = (
        "Searched for each arm and size, on held-out text."
        if stored["rate_searched"]
        else "Not all were searched for, so they may suit one arm better than another."
    )
    other = results.other_budget
    if other:
        method[f"Equal {other.budget}"] = (
            f"As much as {results.baseline} spends. A shorter run branches from the longer, "
            "so the two budgets are not independent evidence."
        )
    method["Test text"] = (
        "{sentences:,} sentences in {documents:,} documents of {name} ({fingerprint}).".format(**parallel)
        + " Whether the base was trained on them is unknown." * bool(stored["base"])
    )
    if (removed := parallel.get("removed")) and any(removed.values()):
        method["Decontamination"] = (
            "{documents:,} document(s) left out of training, {trimmed:,} trimmed.".format(**removed)
        )
    return method | {
        "Seeds": f"{len(results.main.seeds)}. They change the first weights and the order of the text.",
        "Intervals": "Paired by seed and by document, with the variance of both. Each is 95% alone, so it "
        "may miss zero though its change is not shown.",
        "Cache": f"Keys and values in {stored['sizes'][0]['dtype']}.",
        "Decode time": f"At batch 1 on {stored['device']}, as the median of three rounds.",
        "Limits": "A ranking at these sizes and budgets need not hold at others.",
    }


def _budget_row(arm: Mapping[str, Any]) -> dict[str, Any]:
    row = {key: value for key, value in arm.items() if key != "rate_trials"}
    return row | {"learning_rates": " ".join(map(str, arm["learning_rates"]))}
