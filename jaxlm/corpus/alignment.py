"""Aligning a parallel corpus, by line number or by a shared key."""

from collections import Counter
from collections.abc import Sequence

from jaxlm.corpus.columns import Selection, listed
from jaxlm.corpus.gathering import Column, Gathered
from jaxlm.corpus.pairs import EVERY_PART
from jaxlm.errors import UserError
from jaxlm.languages import UNKNOWN_LANGUAGE

Part = dict[str, Column]
"""One split of a corpus, such as `dev`: its column in each language."""


def looks_parallel(text: Gathered) -> bool:
    """Whether it has text files labelled with several languages, or records that share keys."""
    named = [column for column in text.columns if column.language != UNKNOWN_LANGUAGE]
    if len({column.language for column in named if column.is_by_line or column.are_cues}) > 1:
        return True
    first: dict[object, str] = {}
    keys = ((column, key) for column in named if not column.is_by_line for key in column.keys)
    return any(first.setdefault((each.part, key), each.language) != each.language for each, key in keys)


def align(text: Gathered, selection: Selection) -> tuple[dict[str, list[str]], list[str]]:
    """Each language's lines, and the document of each line."""
    columns = _without_strays(text)
    names = list(dict.fromkeys(column.language for column in columns))
    if not names or UNKNOWN_LANGUAGE in names:
        raise UserError(
            f"{text.name} is not parallel text. Give a folder or archive with a file per language, "
            "a table with a column per language, or a file of translations such as TMX."
        )
    languages = selection.among(
        names if len({each.source for each in columns}) == 1 else sorted(names), text.name
    )
    lines: dict[str, list[str]] = {language: [] for language in languages}
    document_ids: list[str] = []
    total = 0
    for title, part in _parts([column for column in columns if column.language in lines]).items():
        rows, places = _line_up(part, title, languages, text.name)
        total += rows
        if not places:
            continue
        for language in languages:
            lines[language] += [part[language].texts[place] for place in places[language]]
        first = part[languages[0]]
        for place in places[languages[0]]:
            own_name = f"{title}:{place}" if first.is_by_line else str(len(document_ids))
            document_ids.append((first.documents and first.documents[place]) or own_name)
    _report_gaps(text, len(document_ids), total)
    cells = (cell for each in columns if each.language in lines and each.are_cells for cell in each.texts)
    if padded := sum(cell != cell.strip() for cell in cells):
        text.notes.append(f"Spaces at the edge of {padded:,} cell(s) count as text.")
    return lines, document_ids


def _without_strays(text: Gathered) -> list[Column]:
    aligned = [
        each for each in text.columns if (each.keys or each.is_by_line) and each.language != UNKNOWN_LANGUAGE
    ]
    strays = {each.source for each in text.columns} - {each.source for each in aligned}
    if aligned and strays:
        text.notes.append(f"Passed over {listed(sorted(strays))}: it lines up with no other language.")
    return aligned or text.columns


def _parts(columns: Sequence[Column]) -> dict[str, Part]:
    parts: dict[str, Part] = {}
    for column in columns:
        other = parts.setdefault(column.part, {}).setdefault(column.language, column)
        if other is column:
            continue
        if column.part != EVERY_PART:
            raise UserError(
                f"{other.source} and {column.source} are both {column.language}. "
                "Remove one, or add a region as in en-GB."
            )
        other.texts += column.texts
        other.keys += column.keys
        other.documents += column.documents
    return parts


def _line_up(part: Part, title: str, languages: list[str], corpus: str) -> tuple[int, dict[str, list[int]]]:
    """How many texts the part has, and where each language has those that all of them have."""
    lengths = {len(column.texts) for column in part.values()}
    # Subtitles are often timed anew, and two that are not translations are seldom equally long.
    by_place = all(
        not each.keys or each.are_cells or (each.are_cues and len(lengths) == 1) for each in part.values()
    )
    missing = [language for language in languages if language not in part]
    if not by_place:
        found = {language: _places(column) for language, column in part.items()}
        keys = dict.fromkeys(key for own in found.values() for key in own)
        shared = [key for key in keys if all(key in own for own in found.values())]
        return len(keys), {} if missing else {
            name: [own[key] for key in shared] for name, own in found.items()
        }
    if missing:
        raise UserError(
            f"{corpus} has no {listed(missing)} for {title}. Add it, or pick a part, as in {corpus}:dev."
        )
    count = _common_length(part)
    filled = [place for place in range(count) if any(each.texts[place].strip() for each in part.values())]
    for column in part.values():
        _require_filled(column, filled)
    return len(filled), dict.fromkeys(part, filled)


def _places(column: Column) -> dict[object, int]:
    """The place of each key that has text. One that a file repeats is another text each time."""
    uses: Counter[object] = Counter()
    places: dict[object, int] = {}
    for place, (key, text) in enumerate(zip(column.keys, column.texts, strict=False)):
        uses[key] += column.part != EVERY_PART
        if text.strip():
            places.setdefault((key, uses[key]), place)
    return places


def _common_length(part: Part) -> int:
    lengths = [(column.source, len(column.texts)) for column in part.values()]
    [(usual, _)] = Counter(length for _, length in lengths).most_common(1)
    if odd := [f"{name} has {length:,}" for name, length in lengths if length != usual]:
        typical = next(name for name, length in lengths if length == usual)
        raise UserError(
            f"The files do not line up: {typical} has {usual:,} lines, but {listed(odd)}. "
            "Align them, or pass --no-parallel if they are not translations."
        )
    return usual


def _require_filled(column: Column, places: list[int]) -> None:
    """Refuse a missing translation, which would make its language look cheap."""
    if empty := [column.numbers[place] for place in places if not column.texts[place].strip()]:
        where = f"{column.language} in {column.source} is empty in row"
        raise UserError(
            f"{f'{column.source} is empty at line' if column.is_by_line else where} {listed(empty)}, where "
            "other languages have text. Fill or delete it in every language, or leave this one out with "
            "--languages."
        )


def _report_gaps(text: Gathered, kept: int, total: int) -> None:
    """Catalogues are seldom translated in full, so the texts that every language has are compared."""
    if total and (not kept or (kept < total / 2 and any(column.are_cues for column in text.columns))):
        fewest = min(
            (each for each in text.columns if each.texts), key=lambda column: sum(map(bool, column.texts))
        )
        raise UserError(
            f"{total - kept:,} of the {total:,} texts of {text.name} lack a translation into some language. "
            f"{fewest.language} has fewest, from line {fewest.numbers[0]}. "
            "Choose fewer --languages, or pass --no-parallel."
        )
    if kept < total:
        text.notes.append(f"Left out {total - kept:,} of {total:,} texts, which some language lacks.")
