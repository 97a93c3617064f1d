"""JSON Lines, arrays of records, and the messages of a locale."""

import json
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from jaxlm.corpus.columns import listed
from jaxlm.corpus.formats.items import Fault, Items, NoText, Reading, Segment
from jaxlm.corpus.formats.markup import has_icu_choice, without_markup
from jaxlm.corpus.headers import content_fields
from jaxlm.corpus.names import split_name
from jaxlm.corpus.streams import CorpusFile
from jaxlm.errors import UserError
from jaxlm.languages import is_plainly_language
from jaxlm.unicode import well_formed

MAX_OBJECT_CHARACTERS = 1 << 28
MAX_DEPTH = 64
MOST_FIELDS = 20
"""In a locale's file, an object with more is no record, though one of its keys is `text`."""
STREAMED_FROM_CHARACTERS = 1 << 25


def read_json(file: CorpusFile, reading: Reading) -> Items:
    """JSON Lines or one object. Lines stay unparsed, so that one reader can keep many workers busy."""
    if _is_called_lines(file):
        return _lines(file, reading)
    lines = (line for _, line in _lines(file, reading))
    first, second = next(lines, ""), next(lines, "")
    if not first or (second and (is_object(first) or (second[0] == "{" and is_object(second)))):
        return _lines(file, reading)
    return _object(file, reading)


def is_object(text: str) -> bool:
    return as_object(text) is not None


def as_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _lines(file: CorpusFile, reading: Reading) -> Items:
    for number, line in file.lines(reading.config.encoding, reading.longest_line):
        line = line.removeprefix("\ufeff")
        if line and not line.isspace():  # `cat` leaves BOMs inside a file
            yield number, line


def is_array(file: CorpusFile, reading: Reading) -> bool:
    head = file.head(reading.config.encoding, 1000).lstrip()
    return bool(re.match(r"\[\s*\{" if _is_called_lines(file) else r"\[", head))


def _is_called_lines(file: CorpusFile) -> bool:
    return split_name(file.path)[1] in (".jsonl", ".ndjson")


def read_array(file: CorpusFile, reading: Reading) -> Items:
    for index, value in enumerate(_elements(file, reading)):
        if isinstance(value, str):
            yield index + 1, Segment(well_formed(value), key=index)
        else:
            yield (
                index + 1,
                value if isinstance(value, dict) else Fault("not a JSON object or a string. Mend it"),
            )


def _elements(file: CorpusFile, reading: Reading) -> Iterator[Any]:
    """A large array is streamed. A small one may also hold NaN, which pandas writes and ijson refuses."""
    import ijson

    text = file.head(reading.config.encoding, STREAMED_FROM_CHARACTERS)
    if len(text) < STREAMED_FROM_CHARACTERS - 1:
        yield from _loads(text, file)
        return
    pieces, number = file.pieces(reading.config.encoding), 0
    stream = SimpleNamespace(read=lambda size: next(pieces, "").encode() if size else b"")
    try:
        for number, value in enumerate(ijson.items(stream, "item", use_float=True), 1):  # noqa: B007
            yield value
    except (ijson.JSONError, ValueError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UserError(
            f"{file.name}, item {number + 1}: not JSON ({cause}). Mend it, or save it as JSON Lines."
        ) from error


def _loads(text: str, file: CorpusFile) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line, cause = getattr(error, "lineno", 1), getattr(error, "msg", "nested too deeply")
        raise UserError(
            f"{file.name}, line {line}: not JSON ({cause}). Mend it, or fetch it again."
        ) from error


def _object(file: CorpusFile, reading: Reading) -> Items:
    """One record, records under a key, or messages: of the file's language, or under each language's name."""
    text = file.whole(reading.config.encoding, MAX_OBJECT_CHARACTERS)
    top = _loads(text, file)
    if not isinstance(top, dict):
        raise NoText(f"{file.name} holds no JSON object or array. Write one record on each line.")
    language = top.get("@@locale") if isinstance(top.get("@@locale"), str) else None
    is_locale = language or file.label or reading.config.language
    named = top.keys() & {*content_fields(reading.config), *reading.names}
    is_one_line = "\n" not in text.strip() and len(top) <= MOST_FIELDS
    is_record = named and (is_one_line or not file.label or isinstance(top.get("messages"), list))
    nested = [each for each in top.values() if isinstance(each, dict | list) and each]
    has_rows = len(nested) == 1 and isinstance(nested[0], list) and isinstance(nested[0][0], dict)
    if is_record and not isinstance(top.get("messages"), dict):
        yield 1, text
    elif has_rows and not (is_locale and len(top) - 1 > len(nested[0])):  # a locale may have one list too
        if others := [name for name, value in top.items() if value is not nested[0]]:
            reading.note(f"Passed over the keys {listed(others)} of {file.name}.")
        yield from ((number, json.dumps(row)) for number, row in enumerate(nested[0], 1))
    elif top and len(nested) == len(top) and all(map(is_plainly_language, top)):
        for label, messages in top.items():
            yield from _messages(messages, label, file, reading)
    elif is_locale:
        yield from _messages(top, language, file, reading)
    elif nested and all(isinstance(each, dict) and any(map(is_plainly_language, each)) for each in nested):
        yield from enumerate(nested, 1)
    elif not nested and sum(map(is_plainly_language, top)) > 1:
        yield 1, text
    else:
        raise NoText(
            f"{file.name}, line 1: no field {reading.config.text_field!r} among {list(top)[:12]!r:.300}. "
            "Name yours with text_field; if these are a locale's messages, name the file like th.json."
        )


def _messages(tree: Any, label: str | None, file: CorpusFile, reading: Reading) -> Items:
    choices = 0
    if isinstance(tree, dict) and len(tree) == 1 and is_plainly_language(next(iter(tree))):
        [tree] = tree.values()
    for number, (key, message) in enumerate(_leaves(tree, (), file), 1):
        if has_icu_choice(message):
            choices += 1
        else:
            yield number, Segment(without_markup(well_formed(message)), label, well_formed(".".join(key)))
    if choices:
        reading.note(f"Passed over {choices:,} message(s) of {file.name} in ICU's plural or select syntax.")


def _leaves(tree: Any, key: tuple[str, ...], file: CorpusFile) -> Iterator[tuple[tuple[str, ...], str]]:
    if len(key) > MAX_DEPTH:
        raise UserError(f"{file.name} is nested more than {MAX_DEPTH} deep. Flatten it.")
    if isinstance(tree, str):
        yield key, tree
    elif isinstance(tree, dict) and key and (name := _message_field(tree)):
        yield key, tree[name]
    elif isinstance(tree, dict | list):
        for step, branch in (tree if isinstance(tree, dict) else dict(enumerate(tree))).items():
            if not str(step).startswith(("@", "$", "_comment")):  # notes for translators
                yield from _leaves(branch, (*key, str(step)), file)


def _message_field(entry: dict[str, Any]) -> str | None:
    """The key of the message, where browser extensions and FormatJS keep a description beside it."""
    names = entry.keys() - {"description", "placeholders"}
    return next(
        (name for name in ("message", "defaultMessage") if names == {name} and isinstance(entry[name], str)),
        None,
    )
