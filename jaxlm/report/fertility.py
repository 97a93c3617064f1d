"""A fertility result as a folder: one offline page, figures, CSV, JSON and LaTeX."""

import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict
from itertools import zip_longest
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from jaxlm.errors import UserError
from jaxlm.fertility import Lab
from jaxlm.languages import language_name
from jaxlm.report import fertility_figures
from jaxlm.report import fertility_tables as tables
from jaxlm.report.blocks import Block, Details, Heading, Image, Table, Text, Widget
from jaxlm.report.figures import paper_figure, save_figure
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

RANKING_NOTE = (
    "Ranked by tokens for the same content: the text of the common languages, which all the ranked "
    "tokenizers keep whole. Brackets hold 95% intervals."
)
PREMIUM_NOTE = (
    " A premium cannot rank them, since a tokenizer that is bad at the reference has low ones. The mean, the "
    "highest and Gini are over each tokenizer's own languages. Gini is 0 when all take equally many tokens."
)
CHINESE_NOTE = (
    "The part due to script is what converting the characters with OpenCC changes, averaged over both "
    "directions. The rest is due to wording: other words, punctuation and the translators' choices."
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
    """Write the report, and return its page. An earlier one is replaced only once the new one is whole."""
    folder = Path(folder).expanduser()
    check_report_folder(folder)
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
    write_latex(folder / "languages.tex", tables.language_table(result), labels=1)
    write_latex(folder / "summary.tex", tables.summary_table(result), labels=1)
    write_latex_document(folder / "tables.tex", ["summary.tex", "languages.tex"])

    for name, draw in _figures(lab).items():
        with paper_figure(7.5, 4) as figure:
            save_figure(figure, folder / name, draw(figure, lab))
    write_page(folder / PAGE, f"What tokenizers cost each language: {result.corpus}", _blocks(lab, folder))


def _blocks(lab: Lab, folder: Path) -> Iterator[Block]:
    result = lab.fertility
    metric, title = tables.headline(result)
    yield from (*tables.highest_premium(result), *tables.notes(lab))
    yield Image(folder / f"{metric}.png", title)

    yield Heading("Tokenizers")
    yield Table(tables.summary_table(result))
    yield Text(RANKING_NOTE + PREMIUM_NOTE * bool(result.reference), "note")
    if "distribution" in _figures(lab):
        yield Image(folder / "distribution.png", "How many languages each premium covers")
    yield _explorer(lab)

    if lab.chinese:
        yield Heading("Taiwan and mainland Chinese")
        yield Text(CHINESE_NOTE)
        yield Image(folder / "chinese.png", "The gap between the two, split into script and wording")
        yield tables.chinese_table(lab, intervals=True)

    yield Heading("Vocabularies")
    yield Image(folder / "scripts.png", "Each vocabulary's share per script")
    yield from _han_tokens(lab)

    yield Heading("What was measured")
    resampled = f"{result.documents:,} documents" if result.documents else "each language's lines"
    yield Text(
        "Each line is encoded alone, as given, with no special tokens. Intervals are from "
        f"{result.config.resamples:,} paired resamples of {resampled}, with seed {result.config.seed}.",
        "note",
    )
    inputs = [(result.corpus, result.corpus_fingerprint)]
    inputs += [(each.tokenizer, each.fingerprint) for each in result.summaries]
    yield Table([{"Input": name, "Fingerprint": value} for name, value in inputs], labels=2)
    yield from (Text(reason, "note") for reason in lab.unreachable.values())


def _han_tokens(lab: Lab) -> Iterator[Block]:
    yield Table(
        [
            {"Tokenizer": audit.tokenizer, "Han tokens": audit.han}
            | {"Traditional only": audit.traditional_only, "Simplified only": audit.simplified_only}
            for audit in lab.vocabularies
        ]
    )
    for audit in (audit for audit in lab.vocabularies if audit.han):
        longest = zip_longest(
            audit.longest_han, audit.longest_traditional_only, audit.longest_simplified_only
        )
        rows = [
            dict(zip(("All", "Traditional only", "Simplified only"), row, strict=True)) for row in longest
        ]
        yield Details(f"The longest Han tokens of {audit.tokenizer}", [Table(rows, labels=3)])


def _explorer(lab: Lab) -> Widget:
    """The heat map, and the sentence that each tokenizer cuts."""
    result = lab.fertility
    metrics = {name: about for name, about in METRICS.items() if name != "premium" or result.reference}
    keys = ("tokenizer", "language", "lossy", "premium_low", "premium_high", *metrics)
    data = {
        "rows": [{key: _rounded(getattr(row, key)) for key in keys} for row in result.rows],
        "differences": [
            {key: _rounded(value) for key, value in vars(row).items()} for row in result.differences
        ],
        "examples": {example.language: asdict(example) for example in lab.examples},
    }
    values = {
        "result": result,
        "reference": result.reference and language_name(result.reference),
        "metrics": metrics,
        "metric": tables.headline(result)[0],
        "languages": {
            code: language_name(code) for code in tables.representative_languages(result, len(result.rows))
        },
    }
    return Widget("fertility.html", values | {"data": data})


def _figures(lab: Lab) -> dict[str, Callable[[Figure, Lab], Rows]]:
    result = lab.fertility
    figures = {tables.headline(result)[0]: fertility_figures.draw_languages}
    if result.reference and len(lab.examples) > fertility_figures.LANGUAGES_SHOWN:
        figures["distribution"] = fertility_figures.draw_distribution
    if lab.chinese:
        figures["chinese"] = fertility_figures.draw_chinese
    return figures | {"scripts": fertility_figures.draw_scripts}


def _rounded(value: Any) -> Any:
    return float(f"{value:.6g}") if isinstance(value, float) else value
