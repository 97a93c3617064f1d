"""A file of any format → records, from which documents, chats and parallel text are all made."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import chain, groupby, islice
from typing import Any, NamedTuple

from jaxlm.corpus.config import CorpusConfig
from jaxlm.corpus.formats import MARKUP, TABLES, by_content, read_items
from jaxlm.corpus.formats.items import Fault, Items, Reading, Segment, WebPage
from jaxlm.corpus.formats.text import PIECE_CHARACTERS, count_lines, document_ids, read_in_pieces, read_text
from jaxlm.corpus.formats.whole_files import EXTRACTORS
from jaxlm.corpus.headers import LANGUAGE_FIELDS
from jaxlm.corpus.layouts import SHEETS, as_fields, lay_out
from jaxlm.corpus.names import UNREADABLE_MARKUP
from jaxlm.corpus.pairs import EVERY_PART, source_of, unpair
from jaxlm.corpus.streams import CorpusFile
from jaxlm.corpus.subjects import require_written_in
from jaxlm.errors import UserError
from jaxlm.languages import SCRIPT_SAMPLE, language_label, leaves_script_open, require_script
from jaxlm.unicode import excerpt

SCRIPT_WITHIN_RECORDS = 1000
_COUNTED_IN = {
    "parquet": "row",
    "csv": "row",
    "tsv": "row",
    "xlsx": "row",
    "subtitles": "cue",
    "array": "item",
    "warc": "record",
}
_COUNTED_IN |= dict.fromkeys(EXTRACTORS, "")


class Record(NamedTuple):
    """One unit of input, not yet parsed, so that workers can do that."""

    value: Any
    """Text, a line of JSON, a table's row, a web page, or what is wrong with it, as `kind` says."""
    kind: str
    """`text`, `json`, `row`, `html` or `fault`."""
    source: str
    line: int
    language: str | None = None
    group: str | None = None
    article: str | None = None
    """An id that is shared by its translations, and by the other lines of its document."""
    key: tuple[str, str | int] | None = None
    """Its part of the corpus and its name there, which only its translations share."""
    document: str | None = None
    counted_in: str = "line"
    script_sample: str = ""
    """Text from the start of its file, for a record too short to show its own script."""
    has_siblings: bool = False
    """Whether other languages have a file like its own."""
    url: str | None = None
    is_script_open: bool = False
    """Whether its label, such as `zh`, names no script."""
    config: CorpusConfig | None = None
    """How it is parsed, if its file has settings of its own."""

    @property
    def place(self) -> str:
        return f"{self.source}, {self.counted_in} {self.line}" if self.counted_in else self.source

    @property
    def size(self) -> int:
        """Roughly how many characters it holds."""
        if isinstance(self.value, str):
            return len(self.value)
        return sum(len(str(value)) for value in self.value.values())


def read_file(file: CorpusFile, reading: Reading) -> Iterator[Record]:
    """A record for each document."""
    records = (each for each in read_lines(file, reading) if each.kind != "text" or each.value.strip())
    return records if reading.config.unit == "lines" else _join_documents(records)


def read_lines(file: CorpusFile, reading: Reading) -> Iterator[Record]:
    """Records as the file has them: lines are not yet joined into documents, and missing cells are blank."""
    file, is_empty = by_content(file, reading), True
    for record in _records(file, reading):
        is_empty = False
        yield record
    if is_empty:
        what = "has no rows of text below its header" if file.format in SHEETS else "is empty"
        what = "has no text" if file.format in (*EXTRACTORS, "warc") else what
        if not file.may_be_empty:
            raise UserError(f"{file.name} {what}. Name a file that holds text.")
        reading.note(f"Leaving out {file.name}, which {what}.")


def _records(file: CorpusFile, reading: Reading) -> Iterator[Record]:
    if file.format == MARKUP:
        yield as_record(Fault(f"this is {UNREADABLE_MARKUP}"), file, 1, file.language)
        return
    items = unpair(_items(file, reading), file, reading)
    head = _take_sample(items)
    language_of = _label_resolver([item for _, _, item in head], file, reading.config)
    _require_scripts([item for _, _, item in head], file, reading)
    if file.format == "text" and file.label and not reading.config.language:
        require_written_in(file.label, "\n".join(item.text for _, _, item in head), file.name)
    sample = "" if file.label or file.format not in TABLES else _text_of(item for _, _, item in head)
    counted_in, group_by = _COUNTED_IN.get(file.format, "line"), reading.config.group_by
    # Lines of parallel text must keep one label.
    is_open = not reading.whole and leaves_script_open(reading.config.language or file.label or "")
    for line, part, item in chain(head, items):
        if not isinstance(item, Segment):
            yield as_record(item, file, line, language_of(None), sample)._replace(is_script_open=is_open)
            continue
        text, label, key, document, fields, url = item
        group = file.group if fields is None else _group(fields, file, group_by)
        name = document or (source_of(str(key)) if part == EVERY_PART else key)
        article = None if key is None else f"{part}/{name}"
        shared = None if key is None else (part, key)
        language = language_of(label)
        yield Record(
            text,
            "text",
            file.name,
            line,
            language,
            group,
            article,
            shared,
            document,
            counted_in,
            url=url,
            is_script_open=is_open and not label,
        )


def _items(file: CorpusFile, reading: Reading) -> Items:
    if file.format == "text":
        return _texts(file, reading)
    items = read_items(file, reading)
    if file.format == "subtitles" and reading.config.unit == "document":
        spoken = "\n".join(filter(None, (cue.text for _, cue in items)))
        return iter([(1, Segment(spoken, key=1 if _is_one_of_many(file) else None))] if spoken else [])
    return lay_out(items, file, reading) if file.format in TABLES else items


def as_record(
    item: Any, file: CorpusFile, line: int, language: str | None = None, sample: str = ""
) -> Record:
    """A row, a line of JSON, a web page or a fault."""
    kind = "fault" if isinstance(item, Fault) else "json" if isinstance(item, str) else "row"
    value, counted_in = item.cause if isinstance(item, Fault) else item, _COUNTED_IN.get(file.format, "line")
    url = None
    if isinstance(item, WebPage):
        kind, value, url = "html", item.html, item.url
    return Record(
        value,
        kind,
        file.name,
        line,
        language,
        file.group,
        counted_in=counted_in,
        script_sample=sample,
        has_siblings=file.siblings is not None,
        url=url,
        config=file.config,
    )


def _take_sample(items: Iterator[tuple[int, str, Any]]) -> list[tuple[int, str, Any]]:
    """The first items, or fewer if they are long. The rest stay in `items`."""
    head, size = [], 0
    for line, part, item in islice(items, SCRIPT_WITHIN_RECORDS):
        head.append((line, part, item))
        size += len(item.text if isinstance(item, Segment) else str(item))
        if size > 25 * SCRIPT_SAMPLE:
            break
    return head


def _label_resolver(
    head: list[Any], file: CorpusFile, config: CorpusConfig
) -> Callable[[str | None], str | None]:
    """A function from a segment's label to its language. The start of the file shows an unstated script."""

    @cache
    def language_of(label: str | None) -> str | None:
        name = config.language or label or file.label
        if name is None or not leaves_script_open(name):
            return name and language_label(name)
        return language_label(name, _text_of(each for each in head if getattr(each, "label", None) == label))

    return language_of


def _require_scripts(head: list[Any], file: CorpusFile, reading: Reading) -> None:
    """Refuse a label of the file or of a column that the start of its text contradicts."""
    config, texts = reading.config, defaultdict(list)
    for item in head:
        if isinstance(item, Segment):
            texts[config.language or item.label or file.label].append(item.text)
        elif config.language or file.label:
            fields = as_fields(item) or {}
            if config.language or not fields.keys() & LANGUAGE_FIELDS:
                texts[config.language or file.label].append(fields.get(config.text_field, ""))
    for label, own in texts.items():
        is_shared = config.language or (label == file.label and file.shares_label)
        if label and not (is_shared and reading.for_cleaning):
            sample = " ".join(excerpt(text, SCRIPT_SAMPLE) for text in own if isinstance(text, str))
            require_script(
                label, sample, file.name if label in (file.label, config.language) else f"Text in {file.name}"
            )


def _text_of(items: Iterable[Any]) -> str:
    """A sample from which to tell a script. Fields in ASCII are left out, as they are mostly ids and URLs."""
    sample = ""
    for item in items:
        values = (str(value) for value in (as_fields(item) or {}).values())
        texts = [item.text] if isinstance(item, Segment) else (each for each in values if not each.isascii())
        if isinstance(item, WebPage):
            texts = re.findall(r"[^\x00-\x7f]+", item.html)
        sample += " ".join(texts)[:SCRIPT_SAMPLE]
        if len(sample) > SCRIPT_SAMPLE:
            break
    return sample[:SCRIPT_SAMPLE]


def _group(fields: dict[str, Any], file: CorpusFile, group_by: str) -> str | None:
    value = None if group_by in ("language", "file", "folder") else fields.get(group_by)
    return file.group if value is None else str(value).encode(errors="replace").decode()


def _texts(file: CorpusFile, reading: Reading) -> Items:
    """A text file's segments. A line's translations are the same line of its siblings of equal length."""
    config = reading.config
    is_long = file.compression or file.size > PIECE_CHARACTERS
    if reading.for_cleaning and is_long and config.unit == "document" and not file.siblings:
        return ((line, Segment(text)) for line, text in read_in_pieces(file, config))
    if documents := document_ids(file, config):
        lines = read_text(file, config.model_copy(update={"unit": "lines"}))
        return ((line, Segment(text, None, line, documents[line - 1])) for line, text in lines)
    is_aligned = _is_one_of_many(file) if config.unit == "document" else _has_sibling_as_long(file, config)
    return (
        (line, Segment(text, None, line if is_aligned else None)) for line, text in read_text(file, config)
    )


def _is_one_of_many(file: CorpusFile) -> bool:
    return file.siblings is not None and file.siblings.are_documents


def _has_sibling_as_long(file: CorpusFile, config: CorpusConfig) -> bool:
    siblings = file.siblings
    if siblings is None:
        return False

    def length(each: CorpusFile) -> int:
        if each.name not in siblings.cache:
            siblings.cache[each.name] = count_lines(each, config)
        return siblings.cache[each.name]

    return any(length(each) == length(file) for each in siblings.files if each.name != file.name)


def _join_documents(records: Iterable[Record]) -> Iterator[Record]:
    """Consecutive lines of one document become one record in each language."""
    for document, run in groupby(records, lambda record: record.document):
        if document is None:
            yield from run
            continue
        by_language: dict[str | None, list[Record]] = {}
        for record in run:
            by_language.setdefault(record.language, []).append(record)
        for lines in by_language.values():
            yield lines[0]._replace(value="\n".join(line.value for line in lines))
