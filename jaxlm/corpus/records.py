"""The one reader: a file of any format → records. Documents, chats and parallel text are views of them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, groupby, islice
from typing import Any, NamedTuple

from jaxlm.corpus.config import CorpusConfig
from jaxlm.corpus.formats import MARKUP, TABLES, by_content, read_items
from jaxlm.corpus.formats.items import Fault, Items, Pair, Reading, Segment
from jaxlm.corpus.formats.text import last_line, read_text
from jaxlm.corpus.languages import SCRIPT_SAMPLE, language_label, leaves_script_open
from jaxlm.corpus.layouts import SHEETS, as_fields, lay_out
from jaxlm.corpus.names import REFUSED
from jaxlm.corpus.streams import CorpusFile
from jaxlm.errors import UserError
from jaxlm.progress import console
from jaxlm.storage import fingerprint

SCRIPT_WITHIN_RECORDS = 1000
BILINGUAL = ("po", "xliff")
_COUNTED_IN = {"parquet": "row", "csv": "row", "tsv": "row", "xlsx": "row", "subtitles": "cue"}


class Record(NamedTuple):
    value: Any
    """Text, a line of JSON, a table's row, or what is wrong with it, as `kind` says."""
    kind: str
    """`text`, `json`, `row` or `fault`."""
    source: str
    line: int
    language: str | None = None
    group: str | None = None
    article: str | None = None
    """Shared by its translations, and by the other lines of its document."""
    key: tuple[str, str] | None = None
    """Its part of the corpus and its name there, which only its translations share."""
    document: str | None = None
    counted_in: str = "line"
    alignment: str = "row"
    """What its key is: a `line`, a table's `row`, or a `key`, for which translations may be yet to come."""
    script_sample: str = ""
    """Text from the start of its file, for a record too short to show its own script."""

    @property
    def place(self) -> str:
        return f"{self.source}, {self.counted_in} {self.line}"

    @property
    def size(self) -> int:
        """Roughly how many characters it holds."""
        if isinstance(self.value, str):
            return len(self.value)
        return sum(len(str(value)) for value in self.value.values())


def read_records(
    file: CorpusFile, config: CorpusConfig, note: Callable[[str], object] = console.print
) -> Iterator[Record]:
    """A record for each document. `note` is told of all that is passed over."""
    if file.format == "parallel":
        from jaxlm.corpus.parallel import read_articles  # that view stands on this module

        stated = config.language and language_label(config.language)
        return (each._replace(language=stated or each.language) for each in read_articles(file))
    records = (
        each for each in read_lines(file, Reading(config, note)) if each.kind != "text" or each.value.strip()
    )
    return records if config.unit == "lines" else _join_documents(records)


def read_lines(file: CorpusFile, reading: Reading) -> Iterator[Record]:
    """Records as the file has them: lines are not yet joined into documents, and missing cells are blank."""
    file, is_empty = by_content(file, reading), True
    for record in _records(file, reading):
        is_empty = False
        yield record
    if is_empty:
        what = "has no rows of text below its header" if file.format in SHEETS else "is empty"
        if not file.may_be_empty:
            raise UserError(f"{file.name} {what}. Name a file that holds text.")
        reading.note(f"Leaving out {file.name}, which {what}.")


def _records(file: CorpusFile, reading: Reading) -> Iterator[Record]:
    if file.format == MARKUP:
        yield Record(f"this is {REFUSED['.xml']}", "fault", file.name, 1, file.language, file.group)
        return
    items = _texts(file, reading) if file.format == "text" else read_items(file, reading)
    if file.format in TABLES:
        items = lay_out(items, file, reading)
    head = _take_sample(items)
    languages = _languages(head, file, reading)
    sample = "" if file.label or file.format not in TABLES else _sample(item for _, item in head)
    counted_in, group_by = _COUNTED_IN.get(file.format, "line"), reading.config.group_by
    for line, part, item in _keyed(chain(head, items), file, reading):
        if not isinstance(item, Segment):
            yield as_record(item, file, line, languages(None), sample)
            continue
        group = file.group if item.fields is None else _group(item, file, group_by)
        name = item.document or item.key
        article = None if name is None else f"{part}/{name}"
        key = None if item.key is None else (part, item.key)
        alignment = "line" if file.format == "text" else "row" if item.is_cell else "key"
        language = languages(item.label)
        yield Record(
            item.text,
            "text",
            file.name,
            line,
            language,
            group,
            article,
            key,
            item.document,
            counted_in,
            alignment,
        )


def as_record(
    item: Any, file: CorpusFile, line: int, language: str | None = None, sample: str = ""
) -> Record:
    """A row, a line of JSON or a fault."""
    kind = "fault" if isinstance(item, Fault) else "json" if isinstance(item, str) else "row"
    value, counted_in = item.cause if isinstance(item, Fault) else item, _COUNTED_IN.get(file.format, "line")
    return Record(
        value, kind, file.name, line, language, file.group, None, None, None, counted_in, "row", sample
    )


def _take_sample(items: Items) -> list[tuple[int, Any]]:
    """The first items, or fewer if they are long. The rest stay in `items`."""
    head, size = [], 0
    for line, item in islice(items, SCRIPT_WITHIN_RECORDS):
        head.append((line, item))
        if (size := size + len(item.text if isinstance(item, Segment) else str(item))) > 25 * SCRIPT_SAMPLE:
            break
    return head


def _group(segment: Segment, file: CorpusFile, group_by: str) -> str | None:
    value = None if group_by in ("language", "file", "folder") else (segment.fields or {}).get(group_by)
    return file.group if value is None else str(value).encode(errors="replace").decode()


def _languages(
    head: list[tuple[int, Any]], file: CorpusFile, reading: Reading
) -> Callable[[str | None], str | None]:
    """From a segment's label to its language. The start of the file settles an open script, once."""
    segments = [side for _, item in head for side in (item if isinstance(item, Pair) else [item])]
    settled: dict[str | None, str | None] = {}

    def language(label: str | None) -> str | None:
        if label not in settled:
            name = reading.config.language or label or file.label
            if (
                label
                and name == label
                and label.isalpha()
                and (file.language or "")[:3] == language_label(label)[:3]
                and file.format in BILINGUAL
            ):
                name = file.label  # a bare `zh` says less than a file called `zh-TW` does
            own = (each for each in segments if getattr(each, "label", None) == label)
            settled[label] = name and language_label(name, (leaves_script_open(name) and _sample(own)) or "")
        return settled[label]

    return language


def _sample(items: Iterable[Any]) -> str:
    texts, size = [], 0
    for item in items:
        values = [item.text] if isinstance(item, Segment) else (as_fields(item) or {}).values()
        texts.append(
            " ".join(
                str(each)[:SCRIPT_SAMPLE]
                for each in values
                if not str(each).isascii() or isinstance(item, Segment)
            )
        )
        if (size := size + len(texts[-1])) > SCRIPT_SAMPLE:
            break
    return " ".join(texts)[:SCRIPT_SAMPLE]


def _texts(file: CorpusFile, reading: Reading) -> Items:
    """A line's translations are the same line of files that are as long."""
    config, siblings = reading.config, file.siblings
    if siblings and siblings.document_ids:
        documents = _document_ids(file, siblings.document_ids, config)
        for line, text in read_text(file, config.model_copy(update={"unit": "lines"})):
            yield line, Segment(text, None, str(line), documents[line - 1])
        return
    if config.unit == "document":
        is_aligned = siblings is not None and siblings.are_documents
    else:
        is_aligned = reading.whole or _has_twin(file, config)
    for line, text in read_text(file, config):
        yield line, Segment(text, None, str(line) if is_aligned else None)


def _has_twin(file: CorpusFile, config: CorpusConfig) -> bool:
    if (siblings := file.siblings) is None:
        return False

    def length(each: CorpusFile) -> int:
        if each.name not in siblings.learnt:
            siblings.learnt[each.name] = last_line(each, config)
        return siblings.learnt[each.name]

    others = (each for each in siblings.files if each.name != file.name and each.format == "text")
    return any(length(each) == length(file) for each in others)


def _document_ids(file: CorpusFile, ids: CorpusFile, config: CorpusConfig) -> list[str]:
    """The first column of NTREX's DOCUMENT_IDS.tsv, or of FLORES's metadata_PART.tsv under its header."""
    rows = ids.whole(config.encoding, 1 << 28).rstrip().split("\n")
    rows = rows[ids.path.rpartition("/")[2].lower().startswith("metadata") :]
    if len(rows) != (count := last_line(file, config)):
        raise UserError(
            f"{ids.name} has {len(rows):,} ids for the {count:,} lines of {file.name}. Give one id a line."
        )
    return [row.partition("\t")[0] for row in rows]


def _keyed(items: Items, file: CorpusFile, reading: Reading) -> Iterator[tuple[int, str, Any]]:
    """Each item with its part. A pair's key is its source text, which is given once however many share it."""
    uses: Counter[tuple[str, str | None]] = Counter()
    given: set[tuple[str, str | None]] = set()
    for line, item in items:
        if isinstance(item, Segment) and file.format == "subtitles" and reading.config.unit != "lines":
            item = item._replace(document="subtitles")
        if not isinstance(item, Pair):
            yield line, file.part, item
            continue
        source, target = item
        if not uses:
            given = _given_elsewhere(file, source.label, reading)
        key = _pair_key(item, uses)
        if _same_language(source.label, target.label or file.label):
            source = source._replace(text=target.text or source.text)
        elif target.text or target.label or file.label:
            yield line, "", target._replace(key=key)
        if (key, source.label) not in given:
            given.add((key, source.label))
            yield line, "", source._replace(key=key)


def _pair_key(pair: Pair, uses: Counter[tuple[str, str | None]]) -> str:
    """The second time that a text is translated into one language, it is another sentence."""
    name = fingerprint([pair.source.key, pair.source.text])
    uses[name, pair.target.label] += 1
    return f"{name}.{uses[name, pair.target.label]}"


def _same_language(first: str | None, second: str | None) -> bool:
    return bool(first and second) and language_label(str(first)) == language_label(str(second))


def _given_elsewhere(file: CorpusFile, label: str | None, reading: Reading) -> set[tuple[str, str | None]]:
    """Each locale's file repeats the source text. That language's own gives it, or else the first."""
    if (siblings := file.siblings) is None or file.format not in BILINGUAL:
        return set()
    given: set[tuple[str, str | None]] = set()
    for other in sorted(siblings.files, key=lambda each: not _same_language(each.label, label)):
        if other.name == file.name:
            break
        if other.name not in siblings.learnt:
            uses: Counter[tuple[str, str | None]] = Counter()
            pairs = read_items(other, replace(reading, note=len)) if other.format == file.format else ()
            siblings.learnt[other.name] = {(_pair_key(pair, uses), pair.source.label) for _, pair in pairs}
        given |= siblings.learnt[other.name]
    return given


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
