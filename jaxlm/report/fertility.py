"""A fertility result as a folder: one offline page, figures, CSV, JSON and LaTeX."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from jaxlm.corpus import language_name
from jaxlm.errors import UserError
from jaxlm.fertility import Fertility, Lab
from jaxlm.report import fertility_figures
from jaxlm.report.fertility_findings import caveats, findings, headline, spread_of_languages
from jaxlm.report.figures import inline_png, paper_figure, save_figure
from jaxlm.report.page import write_page
from jaxlm.report.tables import Rows, is_latex_document, write_csv, write_latex, write_latex_document
from jaxlm.storage import read_record, write_record

FORMAT_VERSION = 1
RECORD, PAGE = "fertility.json", "fertility.html"
FILES = (
    *(RECORD, PAGE, "fertility.csv", "summary.csv", "differences.csv", "languages.tex", "summary.tex"),
    "tables.tex",
    *(
        f"{figure}.{kind}"
        for figure in ("premium", "tokens_per_word", "distribution", "chinese", "scripts")
        for kind in ("png", "pdf", "csv")
    ),
)

# The heat map's choices: a field of Row → its title, how to print it, and whether more is worse.
METRICS = {
    "premium": ("Premium", "ratio", True),
    "tokens": ("Tokens", "count", True),
    "tokens_per_word": ("Tokens per word", "ratio", True),
    "tokens_per_character": ("Tokens per character", "ratio", True),
    "tokens_per_byte": ("Tokens per byte", "ratio", True),
    "whole_words": ("Words kept whole", "share", False),
    "split_tokens": ("Tokens that split a character", "share", True),
    "unk_rate": ("UNK rate", "share", True),
    "round_trip_loss": ("Round-trip loss", "share", True),
    "exact_lines": ("Lines that return exactly", "share", False),
    "vocabulary_used": ("Vocabulary in use", "count", False),
    "renyi_efficiency": ("Rényi efficiency", "ratio", False),
    "words_in_context": ("Words that fit the context", "count", False),
    "kv_bytes_per_1k_words": ("KV cache per 1,000 words", "bytes", True),
    "cost_per_1m_words": ("Cost per million words", "ratio", True),
}


def check_report_folder(folder: Path) -> None:
    """Refuse, before any work, a folder where the report would replace what is not an earlier report."""
    folder = folder.expanduser()
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Give --out a folder.")
    if (folder / RECORD).exists():
        read_record(folder / RECORD, "fertility", FORMAT_VERSION)
        if (folder / "tables.tex").exists() and not is_latex_document(folder / "tables.tex"):
            raise UserError(f"The report would replace {folder / 'tables.tex'}. Move it.")
    elif taken := [name for name in FILES if (folder / name).exists()]:
        raise UserError(
            f"The report would replace {folder / taken[0]}. Move it, or give --out another folder."
        )


def write_fertility_report(lab: Lab, folder: Path) -> Path:
    """Returns the page. An earlier report there is replaced, but only once the new one is whole."""
    check_report_folder(folder := Path(folder).expanduser())
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
        _write_files(lab, Path(scratch))
        for name in FILES:
            if Path(scratch, name).exists():
                os.replace(Path(scratch, name), folder / name)
            else:
                (folder / name).unlink(missing_ok=True)
    return folder / PAGE


def _write_files(lab: Lab, folder: Path) -> None:
    result, content = lab.fertility, lab.to_json()
    write_record(folder / RECORD, "fertility", FORMAT_VERSION, content)
    write_csv(folder / "fertility.csv", content["rows"])
    summaries = [
        asdict(each) | {"lossy_languages": " ".join(each.lossy_languages)} for each in result.ranked_summaries
    ]
    write_csv(folder / "summary.csv", summaries)
    if result.differences:
        write_csv(folder / "differences.csv", content["differences"])
    write_latex(folder / "languages.tex", _language_table(result), labels=1)
    write_latex(folder / "summary.tex", _summary_table(result), labels=1)
    write_latex_document(folder / "tables.tex", ["summary.tex", "languages.tex"])

    images = {}
    for name, draw in _figures(lab).items():
        with paper_figure(7.5, 4) as figure:
            save_figure(figure, folder / name, draw(figure, lab))
        images[name] = inline_png(folder / f"{name}.png")

    metrics = {name: about for name, about in METRICS.items() if name != "premium" or result.reference}
    keys = ("tokenizer", "language", "lossy", "premium_low", "premium_high", *metrics)
    write_page(
        folder / PAGE,
        "fertility.html",
        f"What tokenizers cost each language: {result.corpus}",
        lab=lab,
        result=result,
        findings=findings(lab),
        caveats=caveats(lab),
        reference=result.reference and language_name(result.reference),
        summary=_summary_table(result),
        images=images,
        metrics=metrics,
        metric=headline(result)[0],
        languages={code: language_name(code) for code in spread_of_languages(result, len(result.rows))},
        data={
            "rows": [{key: _rounded(row[key]) for key in keys} for row in content["rows"]],
            "differences": [
                {key: _rounded(value) for key, value in row.items()} for row in content["differences"]
            ],
            "examples": {example.language: asdict(example) for example in lab.examples},
        },
    )


def _figures(lab: Lab) -> dict[str, Callable[[Figure, Lab], Rows]]:
    result = lab.fertility
    figures = {headline(result)[0]: fertility_figures.draw_languages}
    if result.reference and len(lab.examples) > fertility_figures.LANGUAGES_SHOWN:
        figures["distribution"] = fertility_figures.draw_distribution
    if lab.chinese:
        figures["chinese"] = fertility_figures.draw_chinese
    return figures | {"scripts": fertility_figures.draw_scripts}


def _language_table(result: Fertility) -> Rows:
    metric, _ = headline(result)
    table: dict[str, dict[str, str]] = {}
    for row in result.rows:
        cell = _with_interval(getattr(row, metric), row.premium_low, row.premium_high) + "†" * row.lossy
        table.setdefault(row.language, {"Language": row.language_name})[row.tokenizer] = cell
    return list(table.values())


def _summary_table(result: Fertility) -> Rows:
    """Fewest tokens first. The first columns compare like with like, even where some lose languages."""
    table, common = [], len(result.common_languages)
    for each in result.ranked_summaries:
        ratio = each.common_token_ratio, each.common_token_ratio_low, each.common_token_ratio_high
        row = {
            "Tokenizer": each.tokenizer,
            f"Tokens in the common {common}": each.common_tokens or "–",
            "Against the fewest": _with_interval(*ratio),
        }
        if result.reference:
            row[f"Premium in the common {common}"] = _with_interval(each.common_mean_premium)
        row |= {"Languages": each.languages, "Lossy": len(each.lossy_languages)}
        if result.reference:
            row |= {
                "Mean premium": _with_interval(
                    each.mean_premium, each.mean_premium_low, each.mean_premium_high
                ),
                "Highest": _with_interval(each.max_premium),
                "Gini": _with_interval(each.gini, each.gini_low, each.gini_high, digits=3),
            }
        table.append(row | {"Vocabulary": each.vocab_size, "In use": each.vocabulary_used})
    return table


def _with_interval(
    value: float | None, low: float | None = None, high: float | None = None, digits: int = 2
) -> str:
    if value is None:
        return "–"
    return f"{value:.{digits}f}" + ("" if low == high else f" ({low:.{digits}f}–{high:.{digits}f})")


def _rounded(value: Any) -> Any:
    return float(f"{value:.6g}") if isinstance(value, float) else value
