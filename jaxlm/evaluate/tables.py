"""Users' tables of minimal pairs and of multiple-choice questions."""

import string
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxlm.corpus import Row, language_label, read_rows
from jaxlm.errors import UserError
from jaxlm.evaluate.choices import ChoiceTask, Question, after, without_repeats
from jaxlm.evaluate.task import spread
from jaxlm.unicode import well_formed

# Ours, then BLiMP's, then MultiBLiMP's.
GOOD = ("good", "sentence_good", "sen")
BAD = ("bad", "sentence_bad", "wrong_sen")
GROUP = ("group", "UID", "phenomenon", "subject", "category")
LANGUAGE = ("language", "lang")
PASSAGE = ("context", "passage")
LISTED = ("choices", "options")
QUESTION = ("question", "題目", "問題")
ANSWER = ("answer", "answerKey", "correct_answer", "答案", "label")
LETTERS = tuple(string.ascii_uppercase[:10])
NUMBERED = tuple(f"{word}{number}" for word in ("choice", "option") for number in range(11))
LETTERED = tuple(f"{word}_{letter}" for word in ("choice", "option") for letter in LETTERS)


def read_pairs(path: str, limit: int | None = None, encoding: str = "utf-8") -> list[ChoiceTask]:
    """A task for each language. A folder, as BLiMP's is, counts as one table."""
    found = []
    for row in read_rows(path, (*GOOD, *BAD, "context", *GROUP, *LANGUAGE), encoding):
        context = str(row.cells["context"]).replace("\r\n", "\n") if _optional(row, ["context"]) else ""
        texts = tuple(after(context, _required(row, names)) for names in (GOOD, BAD))
        question = Question(context, texts, 0, _optional(row, GROUP), context.strip() or None)
        found.append((_optional(row, LANGUAGE), question))
    return [
        ChoiceTask(path, language, list(map(_tied_by_text, spread(questions, limit))), is_pairs=True)
        for language, questions in _by_language(found).items()
    ]


def read_questions(
    path: str, shots: int = 0, limit: int | None = None, encoding: str = "utf-8"
) -> list[ChoiceTask]:
    """A task for each language. Its first `shots` questions are shown solved, and not asked."""
    columns = (*QUESTION, *PASSAGE, *LISTED, *LETTERS, *NUMBERED, *LETTERED, *ANSWER, *GROUP, *LANGUAGE)
    rows = list(read_rows(path, columns, encoding))
    if "premise" in rows[0].cells:
        raise UserError(f"{path} is laid out as XCOPA is. Give the folder of the whole set, as xcopa:FOLDER.")
    found = []
    choices = [_choices(row) for row in rows]
    for row, options, answer in zip(rows, choices, _answers(rows, choices), strict=True):
        passage = _optional(row, PASSAGE)
        context = "\n".join(filter(None, [passage, _required(row, QUESTION)]))
        texts = tuple(after(context, text) for text in options.values() if text)
        answer -= list(options.values())[:answer].count("")
        found.append(
            (_optional(row, LANGUAGE), Question(context, texts, answer, _optional(row, GROUP), passage))
        )
    tasks = []
    for language, questions in _by_language(found).items():
        if len(questions) <= shots:
            raise UserError(
                f"{path} has {len(questions)} questions, and {shots} shots leave none. Use fewer."
            )
        tasks.append(ChoiceTask(path, language, spread(questions[shots:], limit), questions[:shots]))
    return tasks


def _tied_by_text(pair: Question) -> Question:
    """Cluster the pairs that spoil one good text in several ways: they are not independent."""
    return replace(pair, article=pair.article or pair.choices[0])


def _text(value: Any) -> str:
    """A cell's text, without the stray spaces round it that would change its tokens."""
    return "" if value is None else well_formed(str(value)).replace("\r\n", "\n").strip()


def _optional(row: Row, names: Sequence[str]) -> str | None:
    return next(filter(None, (_text(row.cells.get(name)) for name in names)), None)


def _required(row: Row, names: Sequence[str]) -> str:
    if not any(name in row.cells for name in names):
        found = ", ".join(map(repr, list(row.cells)[:12]))
        raise UserError(f"{row.place} has no column {names[0]!r} among {found}. Name one so.")
    text = _optional(row, names)
    if not text:
        raise UserError(f"{row.place} has nothing under {names[0]!r}. Fill it in, or remove the row.")
    return text


def _choices(row: Row) -> dict[str, str]:
    """A record's choices, by the letter or number of their column. An empty one keeps its place."""
    listed = next((row.cells[name] for name in LISTED if name in row.cells), None)
    if isinstance(listed, dict):  # as in ARC
        listed = listed.get("text")
    if isinstance(listed, list):
        cells = dict(zip(string.ascii_uppercase, listed, strict=False))
    else:
        names = next((each for each in (NUMBERED, LETTERED) if row.cells.keys() & each), LETTERS)
        cells = {name[6:].lstrip("_") or name: row.cells.get(name) for name in names if name in row.cells}
    choices = {name: _text(cell) for name, cell in cells.items()}
    if sum(map(bool, choices.values())) < 2:
        raise UserError(f"{row.place} has fewer than two choices. Put them in columns A, B, C and so on.")
    return choices


def _answers(rows: Sequence[Row], choices: Sequence[dict[str, str]]) -> list[int]:
    """Each answer's index. Letters, numbers from 0 or 1, or texts: one reading must fit the whole table."""
    typed = [_required(row, ANSWER) for row in rows]
    plain = [unicodedata.normalize("NFKC", each).strip("().").upper() for each in typed]
    numbers = [int(each) if each.isdecimal() and len(each) < 3 else -1 for each in plain]
    readings: dict[str, list[int | None]] = {}
    for text, label, number, options in zip(typed, plain, numbers, choices, strict=True):
        names, texts = list(options), list(options.values())
        for reading, index in {
            "letters": LETTERS.index(label) if label in LETTERS and names[0].isdecimal() else -1,
            "column letters": names.index(label) if label in names and label.isalpha() else -1,
            "the answer's text": texts.index(text) if text in texts else -1,
            "numbers from 0": number,
            "numbers from 1": number - 1,
        }.items():
            readings.setdefault(reading, []).append(
                index if 0 <= index < len(texts) and texts[index] else None
            )
    fitting = {tuple(answers): name for name, answers in readings.items() if None not in answers}
    if len(fitting) > 1:
        ways = " or as ".join(fitting.values())
        raise UserError(f"{rows[0].place}: the answers can be read as {ways}. Write them as A, B, C.")
    if not fitting:
        row = max(answers.index(None) for answers in readings.values())
        raise UserError(f"{rows[row].place}: the answer {typed[row]!r:.40} names no choice. Write A, B or C.")
    return [index for index in next(iter(fitting)) if index is not None]


def _by_language(found: Sequence[tuple[str | None, Question]]) -> dict[str | None, list[Question]]:
    languages: dict[str | None, list[Question]] = {}
    for label, question in found:
        languages.setdefault(language_label(label) if label else None, []).append(question)
    languages = {language: without_repeats(each) for language, each in languages.items()}
    # One context for all is a prompt, and ties nothing together.
    return {
        language: [replace(q, article=None) for q in each] if len({q.article for q in each}) == 1 else each
        for language, each in languages.items()
    }
