"""A study's page, figures and tables, from its stored results alone."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from jaxlm.report import study_tables as tables
from jaxlm.report.figures import inline_png
from jaxlm.report.page import is_page, write_page
from jaxlm.report.study_figure import save_size_figure, save_study_figure
from jaxlm.report.study_findings import cautions, findings
from jaxlm.report.study_results import StudyResults
from jaxlm.report.study_tasks import compare_tasks
from jaxlm.report.tables import write_csv, write_latex
from jaxlm.storage import as_damage, read_record, require_own

RESULTS, VERSION = "study.json", 2
OPTIONAL_FILES = [f"study-sizes.{kind}" for kind in ("png", "pdf", "csv", "tex")]
OPTIONAL_FILES += ["study-tasks.csv", "study-tasks.tex", "study-power.tex"]
FILES = ["study.png", "study.pdf", "study.csv", "study.tex", "summary.tex", "budget.csv"]
FILES += ["budget.tex", *OPTIONAL_FILES, "index.html"]


def rebuild_study_report(results: Path, out: Path | None) -> tuple[list[str], Path]:
    """From a `study.json` or its folder: the findings and the page."""
    results = results.expanduser()
    path = results / RESULTS if results.is_dir() else results
    folder = out.expanduser() if out else path.parent
    with as_damage(path):
        try:
            return write_study_report(read_record(path, "study", VERSION), folder), folder / "index.html"
        except jinja2.UndefinedError as error:
            raise ValueError(error) from error


def write_study_report(stored: Mapping[str, Any], folder: Path) -> list[str]:
    """Write those of `FILES` that the study has results for, and return the findings, then any cautions."""
    page = folder / "index.html"
    require_own(folder, FILES, is_page(page) if page.exists() else (folder / RESULTS).exists())
    results = StudyResults(stored)
    tasks = [compare_tasks(panel) for panel in results.sizes]
    main_tasks = tasks[results.sizes.index(results.main)]
    found, warnings = findings(results, main_tasks), cautions(results)
    shown = {
        "summary": (tables.summary_table(results), 1),
        "study": (tables.language_table(results), 2),
        "study-sizes": (tables.size_table(results), 2),
        "study-tasks": (tables.task_table(main_tasks), 3),
        "study-power": (tables.power_table(results), 2),
        "budget": (tables.budget_table(results), 3),
    }
    for name in OPTIONAL_FILES:  # or an earlier report's would pass for this one's
        (folder / name).unlink(missing_ok=True)
    for name, (table, labels) in shown.items():
        if table:
            write_latex(
                folder / f"{name}.tex", tables.naming_once(table, next(iter(table[0]))), labels=labels
            )
    save_study_figure(results, folder / "study")
    if results.trends:
        save_size_figure(results, folder / "study-sizes")
    if task_rows := [row for each in tasks for row in each.rows]:
        write_csv(folder / "study-tasks.csv", task_rows)
    write_csv(folder / "budget.csv", list(map(_budget_row, stored["arms"])))
    write_page(
        page,
        "study.html",
        f"Ways to adapt {stored['base']}" if stored["base"] else "What each tokenizer costs each language",
        study=stored,
        results=results,
        findings=found,
        cautions=warnings,
        at_chance=main_tasks.at_chance,
        figure=inline_png(folder / "study.png"),
        size_figure=results.trends and inline_png(folder / "study-sizes.png"),
        tables={name.removeprefix("study-"): each for name, each in shown.items()},
    )
    return found + warnings


def _budget_row(arm: Mapping[str, Any]) -> dict[str, Any]:
    row = {key: value for key, value in arm.items() if key != "rate_trials"}
    return row | {"learning_rates": " ".join(map(str, arm["learning_rates"]))}
