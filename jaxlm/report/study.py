"""A study's page, figure and tables, from its stored results alone."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from jaxlm.report.figures import inline_png
from jaxlm.report.page import is_page, write_page
from jaxlm.report.study_figure import save_study_figure
from jaxlm.report.study_results import StudyResults, spell_flops, spell_text
from jaxlm.report.tables import write_csv, write_latex
from jaxlm.storage import as_damage, read_record, require_own

RESULTS, VERSION = "study.json", 1
FILES = ["study.png", "study.pdf", "study.csv", "study.tex"]
FILES += ["summary.tex", "budget.csv", "budget.tex", "index.html"]

Table = list[dict[str, str]]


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
    """Write `FILES`, and return the findings, followed by any cautions."""
    page = folder / "index.html"
    require_own(folder, FILES, is_page(page) if page.exists() else (folder / RESULTS).exists())
    results = StudyResults(stored)
    findings, cautions = results.findings(), results.cautions()
    summary, budget, table = _summary_table(results), _budget_table(results), _language_table(results)
    save_study_figure(results, folder / "study")
    write_latex(folder / "summary.tex", summary, labels=1)
    write_latex(folder / "budget.tex", budget, labels=1)
    write_latex(folder / "study.tex", _naming_languages_once(table), labels=2)
    write_csv(folder / "budget.csv", stored["arms"])
    write_page(
        page,
        "study.html",
        "What each tokenizer costs each language",
        study=stored,
        findings=findings,
        cautions=cautions,
        held_out_only=results.held_out_only(),
        figure=inline_png(folder / "study.png"),
        summary=summary,
        budget=budget,
        table=table,
    )
    return findings + cautions


def _summary_table(results: StudyResults) -> Table:
    return [
        {
            "Tokenizer": name,
            "Premium": f"{results.mean_cost(name, 'premium'):.2f}",
            "Most ÷ fewest tokens": f"{results.token_gap(name):.2f}",
            "Bits/sentence": f"{results.bits_per_sentence(name):.1f}",
            "Change": _change(results, name, None),
            "Cache, KiB": f"{results.mean_cost(name, 'kv_bytes_per_sentence') / 1024:,.1f}",
            "Decode, ms": f"{results.mean_cost(name, 'decode_seconds_per_sentence') * 1000:,.1f}",
        }
        for name in results.arms
    ]


def _budget_table(results: StudyResults) -> Table:
    return [
        {
            "Tokenizer": name,
            "Entries": f"{arm['vocab_size']:,}",
            "Parameters": f"{arm['parameters']:,}",
            "Without embedding": f"{arm['parameters'] - arm['embedding_parameters']:,}",
            "Steps": f"{arm['steps']:,}",
            "Text": spell_text(arm),
            "Compute": spell_flops(arm),
            "Most epochs": f"{arm['most_epochs']:.2f}",
        }
        for name, arm in results.arms.items()
    ]


def _language_table(results: StudyResults) -> Table:
    def cell(row: Mapping[str, Any], key: str, style: str, scale: float = 1) -> str:
        if row.get(key) is None:
            return "–"
        deviation = row.get(f"{key}_deviation")
        return f"{row[key] * scale:{style}}" + ("" if deviation is None else f" ± {deviation:{style}}")

    return [
        {
            "Language": row["language_name"],
            "Tokenizer": row["tokenizer"],
            "Premium": cell(row, "premium", ".2f"),
            "Held-out bits/B": cell(row, "held_out_bits_per_byte", ".3f"),
            "Parallel bits/B": cell(row, "parallel_bits_per_byte", ".3f"),
            "Bits/sentence": cell(row, "bits_per_sentence", ".1f"),
            "Change": _change(results, row["tokenizer"], row["language"]) if "premium" in row else "–",
            "Cache, KiB": cell(row, "kv_bytes_per_sentence", ",.1f", 1 / 1024),
            "Decode, ms": cell(row, "decode_seconds_per_sentence", ",.1f", 1000),
        }
        for row in results.rows()
    ]


def _change(results: StudyResults, tokenizer: str, language: str | None) -> str:
    if (verdict := results.verdict(tokenizer, language)) == "baseline":
        return "–"
    change = f"{results.change(tokenizer, language)[0]:+.1%}".replace("-", "−")
    return change + {"within noise": "†", "untested": "‡"}.get(verdict, "")


def _naming_languages_once(table: Table) -> Table:
    above = [None, *(row["Language"] for row in table)]
    return [
        row | {"Language": ""} if row["Language"] == last else row
        for row, last in zip(table, above, strict=False)
    ]
