"""How a table is laid out: a record in each row, or translations by column, by pair or by language."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from jaxlm.corpus.columns import listed
from jaxlm.corpus.fields import Fields, first_filled
from jaxlm.corpus.formats.items import Items, NoText, Pair, Reading, Segment
from jaxlm.corpus.formats.json_files import as_object
from jaxlm.corpus.formats.sheets import MAX_COLUMNS
from jaxlm.corpus.headers import content_fields, role_of
from jaxlm.corpus.names import pair_in_name, split_name
from jaxlm.corpus.streams import MAX_BYTES, CorpusFile, too_large
from jaxlm.errors import UserError
from jaxlm.languages import find_among, find_language, is_plainly_language, language_label
from jaxlm.unicode import well_formed

HEAD_CHARACTERS = 1 << 22
"""How much of a table shows its layout, where it is not held whole."""
SHEETS = ("csv", "tsv", "xlsx")

_METADATA = re.compile(
    r"|.*[ _]id|key|index|notes?|comments?|remarks?|domain|topic|category|label|title|date|split|author|"
    r"status|context|description|source|lang|language|speaker|translator|genre|type|tags?|file(name)?|unnamed.*",
    re.IGNORECASE,
)
_IDENTIFIER = re.compile(r"[\W\d]*|(?=.*[\d_])[!-~]*|[a-z]\w*(\.\w+)+")

Cells = dict[str, str]
Layout = Callable[[int, Cells], Iterable[Segment | Pair]]


def lay_out(items: Items, file: CorpusFile, reading: Reading) -> Items:
    """Records pass through, and the rows of a table of translations become segments or pairs."""
    first = next(items, None)
    if first is None:
        return
    items = chain([first], items)
    fields = as_fields(first[1])
    if isinstance(first[1], Segment) or (not reading.whole and _is_plain_record(fields, file, reading)):
        yield from items
        return
    head, is_all = _take_head(items, file, reading)
    rows = [fields for _, item in head if (fields := as_fields(item))]
    layout, document_column = _find_layout(rows, is_all, file, reading)
    document = None
    for index, (number, item) in enumerate(chain(head, items)):
        fields = as_fields(item) if layout else None
        if layout is None or fields is None:
            yield number, item
            continue
        cells = _cells(fields)
        # A spreadsheet's merged cell is saved in its first row alone.
        document = cells.get(document_column or "", "").strip() or document
        for each in layout(index, cells):
            if isinstance(each, Pair):
                yield number, Pair(*(side._replace(document=document, fields=fields) for side in each))
            else:
                yield number, each._replace(document=document, fields=fields)


def as_fields(item: Any) -> Fields | None:
    return as_object(item) if isinstance(item, str) else item if isinstance(item, dict) else None


def _is_plain_record(fields: Fields | None, file: CorpusFile, reading: Reading) -> bool:
    """Whether the first record shows a table of documents, and not one of translations."""
    if not fields or not content_fields(reading.config) & fields.keys():
        return False
    roles = set(map(role_of, fields))
    return not (("language" in roles and "key" in roles and not file.label) or "source_language" in roles)


def _take_head(items: Items, file: CorpusFile, reading: Reading) -> tuple[list[tuple[int, Any]], bool]:
    head, size = [], 0
    for number, item in items:
        head.append((number, item))
        size += len(item) if isinstance(item, str) else sum(len(str(each)) for each in _values(item))
        if size > (MAX_BYTES if reading.whole else HEAD_CHARACTERS):
            if reading.whole:
                raise too_large(file.name, MAX_BYTES)
            return head, False
    return head, True


def _values(item: Any) -> Iterable[Any]:
    return item.values() if isinstance(item, dict) else item


def _cells(fields: Fields) -> Cells:
    """Cells as text. Hugging Face data sets nest their languages under `translation`."""
    if isinstance(fields.get("translation"), dict):
        fields = fields | fields["translation"]
    return {
        well_formed(name): well_formed(str(value))
        for name, value in fields.items()
        if not isinstance(value, dict | list | bool | None)
    }


def _find_layout(
    rows: list[Fields], is_all: bool, file: CorpusFile, reading: Reading
) -> tuple[Layout | None, str | None]:
    """The layout of a table of translations, or None for records; and the column of document ids."""
    table = list(map(_cells, rows))
    names = list(dict.fromkeys(chain.from_iterable(table)))
    roles = {role: name for name in reversed(names) if (role := role_of(name))}
    content = content_fields(reading.config) & set(chain.from_iterable(rows))
    is_named = bool(content) and content_fields(reading.config).isdisjoint(["text"])
    layout = None
    if not is_named:
        layout = _pairs(names, roles, file, reading)
    layout = layout or _by_language(table, roles, content, is_all, file, reading)
    if not layout and not is_named and len(names) <= MAX_COLUMNS and (reading.whole or not content):
        layout = _by_column(table, names, bool(content), file, reading)
    if not layout and not content and file.format in SHEETS and rows:
        raise NoText(
            f"{file.name} has no header row of languages, and no column {reading.config.text_field!r} among "
            f"{names[:12]!r:.300}. Head each column with a language, such as en or zh-TW, or set text_field."
        )
    return layout, roles.get("document")


def _pairs(names: list[str], roles: dict[str, str], file: CorpusFile, reading: Reading) -> Layout | None:
    """A row for each sentence pair. Its languages are in columns of their own, or in the file's name."""
    plain = [name for name in names if role_of(name) == "text"]
    source = roles.get("source") or (plain.pop(0) if plain and "source_language" in roles else None)
    target = roles.get("target") or (plain[-1] if plain else None)
    in_name = pair_in_name(split_name(file.path)[0]) if "target" in roles else None
    is_stated = {"source_language", "target_language"} <= roles.keys() or "language_pair" in roles
    if not source or not target or not (is_stated or in_name):
        return None

    def layout(index: int, cells: Cells) -> Iterator[Pair]:
        stated = [
            cells.get(roles.get(role, ""), "").strip() for role in ("source_language", "target_language")
        ]
        labels = (
            stated if all(stated) else pair_in_name(cells.get(roles.get("language_pair", ""), "")) or in_name
        )
        source_label, target_label = labels or ("und", "und")
        yield Pair(Segment(cells.get(source, ""), source_label), Segment(cells.get(target, ""), target_label))

    _note_columns(
        names, [source, target, *(name for name in names if "lang" in str(role_of(name)))], file, reading
    )
    return layout


def _by_language(
    table: list[Cells],
    roles: dict[str, str],
    content: set[str],
    is_all: bool,
    file: CorpusFile,
    reading: Reading,
) -> Layout | None:
    """A row for each sentence and language, where translations share an id."""
    text = reading.config.text_field if content else roles.get("text")
    if not text or not any(text in cells for cells in table) or "messages" in content:
        return None
    language, key = roles.get("language", ""), roles.get("key", "")
    languages_of: dict[str, set[str]] = {}
    for cells in table:
        languages_of.setdefault(cells.get(key, ""), set()).add(cells.get(language, ""))
    is_shared = any(len(each) > 1 for name, each in languages_of.items() if name)
    is_keyed = bool(language and key) and (
        is_shared or (not is_all and (file.format in SHEETS or not content))
    )
    if not is_keyed and (content or not language):
        return None

    def layout(index: int, cells: Cells) -> Iterator[Segment]:
        label, script = cells.get(language, "").strip(), first_filled(cells, "language_script", "iso_15924")
        label = f"{label}_{cells[script]}" if script and label.isalpha() else label
        shared = f"{cells.get(roles.get('document', ''), '')}/{cells.get(key, '')}" if is_keyed else None
        yield Segment(cells.get(text, ""), label or None, shared)

    return layout


def _by_column(
    table: list[Cells], names: list[str], has_content: bool, file: CorpusFile, reading: Reading
) -> Layout | None:
    """A column for each language. One under another name is a variety of the user's own, if it is full."""
    cells = {name: [row.get(name, "") for row in table] for name in names}
    labels = {name: language_label(name, " ".join(cells[name][:200])) for name in names}
    asked = [name for name in names if any(find_among(each, [labels[name]]) for each in reading.names)]
    sentences = max((len(set(cells[name])) for name in names if find_language(name)), default=0)
    columns = [name for name in names if name in asked or _holds_text(name, cells[name], sentences)]
    languages = [name for name in columns if name in asked or find_language(name)]
    # Neither `question` with `answer` nor `text` with `summary` is a pair of translations.
    is_parallel = len(languages) > has_content
    if not reading.whole:
        is_parallel = any(
            is_plainly_language(name) and name.lower() not in ("id", "no") for name in languages
        )
    is_loose = reading.whole and file.format not in SHEETS and "text" not in names and "messages" not in names
    if not columns or not (is_parallel or (is_loose and not has_content)):
        return None
    for index, name in enumerate(columns):
        if other := next((each for each in columns[:index] if labels[each] == labels[name]), None):
            raise UserError(
                f"Columns {other} and {name} of {file.name} are both {labels[name]}. "
                "Remove one, or add a region as in en-GB."
            )
    _note_columns(names, columns, file, reading)
    own = [name for name in columns if name not in languages]
    if is_parallel and own:
        reading.note(f"Took {listed(own)} for translations too. If that is wrong, choose --languages.")
    return partial(_row_of_translations, {name: labels[name] for name in columns}, is_parallel)


def _row_of_translations(labels: Cells, is_parallel: bool, index: int, cells: Cells) -> Iterator[Segment]:
    key = index if is_parallel else None
    return (Segment(cells.get(name, ""), label, key) for name, label in labels.items())


def _holds_text(name: str, cells: list[str], sentences: int) -> bool:
    """Whether a column holds text. `id` is Indonesian and `no` Norwegian, unless they are numbers.

    An unknown name needs a full column that varies as the `sentences` do, or it is some category.
    """
    if role_of(name) == "document" or all(_IDENTIFIER.fullmatch(cell.strip()[:200]) for cell in cells):
        return False
    if find_language(name) and all(is_plainly_language(cell) for cell in cells[:100]):
        return False  # the first row of a long table that has no header
    if name.lower() in ("id", "no") and not any(" " in cell.strip() for cell in cells):
        return False
    varied = all(map(str.strip, cells)) and len(set(cells)) > sentences / 2
    return name == "text" or bool(find_language(name)) or (varied and not _METADATA.fullmatch(name))


def _note_columns(names: list[str], used: list[str], file: CorpusFile, reading: Reading) -> None:
    others = [name for name in names if name not in used and role_of(name) != "document"]
    if others := [name for name in others if not name.startswith("unnamed ")]:
        reading.note(f"Passed over the columns {listed(others)} of {file.name}.")
