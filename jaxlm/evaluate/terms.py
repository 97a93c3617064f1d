"""Pairs of words that two varieties of a language use for one thing: OpenCC's, or the user's own."""

import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import opencc
import regex

from jaxlm.corpus import read_rows
from jaxlm.errors import UserError
from jaxlm.fertility.chinese import opencc_converter
from jaxlm.languages import find_language

TRADITIONAL, SIMPLIFIED = "zho_Hant", "zho_Hans"
_CHINESE_COLUMNS = {
    **dict.fromkeys(["taiwan", "tw", "台灣", "臺灣", "台湾", "traditional"], TRADITIONAL),
    **dict.fromkeys(
        ["mainland", "mainland china", "china", "cn", "大陸", "大陆", "中國", "中国"], SIMPLIFIED
    ),
    "simplified": SIMPLIFIED,
}
_DEFINITIONS = ("definition_traditional", "definition_simplified")  # as in SC-TC-Bench


class Term(NamedTuple):
    words: tuple[str, str]
    """The first variety's and the second's, each in its own script."""
    definitions: tuple[str, str] = ("", "")
    """Written on each side. They stand in for sentences where there is no corpus."""


@dataclass(frozen=True)
class TermList:
    names: tuple[str, str]
    languages: tuple[str | None, str | None]
    """The label of each variety's own text, if its name gives one."""
    terms: Sequence[Term]
    left_out: dict[Term, str]

    @property
    def has_two_scripts(self) -> bool:
        return set(self.languages) == {TRADITIONAL, SIMPLIFIED}

    def in_script(self, text: str, written: int, script: int) -> str:
        """Text of side `written` in the script of side `script`. Its words stay."""
        if written == script or not self.has_two_scripts:
            return text
        return opencc_converter("s2tw" if self.languages[script] == TRADITIONAL else "tw2s")(text)


def opencc_terms() -> TermList:
    """OpenCC's Taiwan phrases, less those whose mainland word the table itself allows in Taiwan."""
    package = Path(opencc.__file__).parent / "clib"
    # The tables are binary, and only this program of OpenCC's lists them.
    with TemporaryDirectory() as folder:
        source, listing = package / "share/opencc/TWPhrases.ocd2", Path(folder) / "phrases.txt"
        command = [package / "bin/opencc_dict", "-i", source, "-o", listing, "-f", "ocd2", "-t", "text"]
        try:
            subprocess.run(list(map(str, command)), check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise UserError("This build of OpenCC cannot list its phrases. Give a table of terms.") from error
        entries = sorted(line.split() for line in listing.read_text("utf-8").splitlines())
    right_in_taiwan = {word for _, *words in entries for word in words}
    terms, left_out = [], {}
    for mainland, taiwan, *_ in entries:
        term = Term((opencc_converter("t2tw")(taiwan), opencc_converter("t2s")(mainland)))
        if mainland not in right_in_taiwan:
            terms.append(term)
        elif mainland != taiwan:
            left_out[term] = f"Taiwan also writes {mainland}"
    return TermList(("Taiwan", "mainland"), (TRADITIONAL, SIMPLIFIED), terms, left_out)


def read_terms(path: str, varieties: Sequence[str] = (), encoding: str = "utf-8") -> TermList:
    """Of alternatives such as `影本/複印品`, the first is taken."""
    known_columns = (*(varieties or _CHINESE_COLUMNS), "definition", *_DEFINITIONS)
    rows = list(read_rows(path, known_columns, encoding))
    columns = [name for name in rows[0].cells if name not in ("definition", *_DEFINITIONS)]
    if not varieties:
        named = columns if len(columns) == 2 else [name for name in columns if _language(name)]
        varieties = sorted(named, key=lambda name: _language(name) != TRADITIONAL)
    if len(varieties) != 2 or not set(varieties) <= set(columns):
        raise UserError(
            f"{path} has the columns {', '.join(columns[:12])}. Name two of them as the varieties."
        )
    first, second = varieties
    languages = _language(first), _language(second)
    if None in languages or len({str(each)[:3] for each in languages}) > 1:  # UK is not Ukrainian here
        languages = None, None

    terms, left_out = [], {}
    for row in rows:
        cells = {name: str(cell or "").strip() for name, cell in row.cells.items()}
        one, other = (regex.split("[/／]", cells.get(name, ""))[0].strip() for name in varieties)
        if set(languages) == {TRADITIONAL, SIMPLIFIED}:  # in Taiwan, mainland words are listed as 視頻
            one, other = (
                opencc_converter("t2s")(word) if each == SIMPLIFIED else word
                for word, each in zip((one, other), languages, strict=True)
            )
        own = [
            cells.get(_DEFINITIONS[each == SIMPLIFIED]) or cells.get("definition", "") for each in languages
        ]
        term = Term((one, other), (own[0], own[1]))
        if one and other:
            terms.append(term)
        else:
            left_out[term] = f"a word is missing in {row.place}"
    names = [name.title() if name in _CHINESE_COLUMNS else name for name in varieties]
    return TermList((names[0], names[1]), languages, list({t.words: t for t in terms}.values()), left_out)


def _language(column: str) -> str | None:
    return _CHINESE_COLUMNS.get(column.casefold()) or (
        None if column.lower() == "id" else find_language(column)
    )
