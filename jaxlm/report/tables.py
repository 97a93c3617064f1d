"""Tables for spreadsheets and papers, in which users' text stays text."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxlm.storage import write_text

Rows = Sequence[Mapping[str, Any]]

_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a row's closing \\, these two would be read as its options
    "*": "{*}",
    "†": r"\dag{}",
    "–": "--",
    "−": "$-$",
    "±": r"$\pm$",
    "÷": r"$\div$",
}
_DOCUMENT_OPENING = "% Written by jaxlm. Compile with lualatex."
_IN_MAIN_FONT = {"Latn", "Cyrl", "Grek", "Zyyy", "Zinh", "Zzzz"}
_FONTS = {"Tibt": "Noto Serif Tibetan", "Nkoo": "Noto Sans NKo"} | dict.fromkeys(
    ["Hani", "Hira", "Kana", "Hang", "Bopo"], "Noto Serif CJK TC"
)


def write_csv(path: Path, rows: Rows) -> None:
    """Text that would run as a formula gets a leading apostrophe. Beyond ASCII, Excel needs the BOM."""
    columns = _columns(rows)
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(_csv_cell, columns))
    writer.writerows([_csv_cell(row.get(column)) for column in columns] for row in rows)
    text = buffer.getvalue()
    write_text(path, text if text.isascii() else "\ufeff" + text)


def write_latex(path: Path, rows: Rows, digits: int = 2, labels: int | None = None) -> None:
    """A booktabs `tabular`, or a `longtable` if it would not fit a page.

    Text is aligned left and numbers right. Where numbers come as text, `labels` counts the columns of names.
    """
    columns = _columns(rows)
    environment = "longtable" if len(rows) > 45 else "tabular"
    alignment = "".join("l" if rows and isinstance(rows[0].get(column), str) else "r" for column in columns)
    if labels is not None:
        alignment = ("l" * labels).ljust(len(columns), "r")

    def line(cells: Sequence[Any]) -> str:
        return " & ".join(_latex_cell(cell, digits) for cell in cells) + r" \\"

    lines = [
        rf"\begin{{{environment}}}{{{alignment}}}",
        r"\toprule",
        line(columns),
        r"\midrule" + (r"\endhead" if environment == "longtable" else ""),
        *(line([row.get(column) for column in columns]) for row in rows),
        r"\bottomrule",
        rf"\end{{{environment}}}",
    ]
    write_text(path, "\n".join(lines) + "\n")


def write_latex_document(path: Path, tables: Sequence[str]) -> None:
    """A document for LuaLaTeX that shows tables beside it, with a Noto font for each of their scripts."""
    from fontTools.unicodedata import script, script_name

    texts = [(path.parent / name).read_text(encoding="utf-8") for name in tables]
    scripts = sorted(set(map(script, set("".join(texts)))) - _IN_MAIN_FONT)
    fonts = dict.fromkeys(_FONTS.get(each) or f"Noto Sans {script_name(each)}" for each in scripts)
    fallback = ", ".join(f'"{font}:mode=harf;"' for font in fonts)
    lines = [
        _DOCUMENT_OPENING,
        r"\documentclass{article}",
        r"\usepackage[paperwidth=297mm, paperheight=297mm, margin=15mm]{geometry}",
        r"\usepackage{booktabs, fontspec, graphicx, longtable}",
        rf'\directlua{{luaotfload.add_fallback("scripts", {{{fallback}}})}}',
        r"\setmainfont{Noto Serif}[Renderer=HarfBuzz, RawFeature={fallback=scripts}]",
        r"\newcommand{\fitted}[1]{\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{#1}}",
        r"\begin{document}\small",
        *(
            rf"\input{{{name}}}"
            if r"\begin{longtable}" in text
            else rf"\noindent\fitted{{\input{{{name}}}}}\par\bigskip"
            for name, text in zip(tables, texts, strict=True)
        ),
        r"\end{document}",
    ]
    write_text(path, "\n".join(lines) + "\n")


def is_latex_document(path: Path) -> bool:
    """Whether `write_latex_document` wrote it."""
    return path.read_bytes().startswith(_DOCUMENT_OPENING.encode())


def _columns(rows: Rows) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def _csv_cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.7g}"
    if isinstance(value, str) and re.match(r"[\t\r\n]|\s*[=+\-@＝＋－＠]", value):
        return "'" + value
    return value


def _latex_cell(value: Any, digits: int) -> str:
    match value:
        case None:
            return "--"
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.{digits}f}"
    return "".join(
        _LATEX.get(character, character) for character in re.sub(r"[\x00-\x20\x7f-\x9f]+", " ", str(value))
    )
