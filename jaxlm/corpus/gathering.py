"""A corpus's texts in memory, as a column for each file and language."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from jaxlm.corpus import streams
from jaxlm.corpus.archives import is_archive
from jaxlm.corpus.columns import Selection, listed
from jaxlm.corpus.config import CorpusConfig
from jaxlm.corpus.documents import parse_record
from jaxlm.corpus.files import list_files
from jaxlm.corpus.formats import TABLES, by_content
from jaxlm.corpus.formats.items import Reading
from jaxlm.corpus.formats.text import all_lines, document_ids
from jaxlm.corpus.identifier import Identifier
from jaxlm.corpus.labelling import load_identifier
from jaxlm.corpus.named import NAMED_CORPORA, fetch_corpus, is_named
from jaxlm.corpus.records import read_lines
from jaxlm.corpus.streams import CorpusFile
from jaxlm.corpus.subjects import require_written_in
from jaxlm.corpus.unreadable import listing_unreadable
from jaxlm.errors import UserError
from jaxlm.languages import UNKNOWN_LANGUAGE, language_label, leaves_script_open, require_script


@dataclass
class Column:
    """The texts that one file has in one language."""

    source: str
    language: str
    part: str
    texts: list[str] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    """Each text's line or row."""
    keys: list[str | int] = field(default_factory=list)
    """What each shares with its translations. Without keys, texts line up by their order."""
    documents: list[str | None] = field(default_factory=list)
    is_by_line: bool = False
    are_cues: bool = False
    is_one_text: bool = False
    """Whether its lines are those of one document, and not records of their own."""

    @property
    def are_cells(self) -> bool:
        return bool(self.keys) and isinstance(self.keys[0], int)


@dataclass
class Gathered:
    """A corpus in memory, before it is aligned."""

    name: str
    columns: list[Column]
    notes: list[str]
    is_part: bool
    identifier: Identifier


def gather(corpus: str | Path, selection: Selection, parallel: bool | None, **settings: object) -> Gathered:
    path, part = _locate(corpus)
    config = CorpusConfig.parse({**settings, "files": path, "unit": "lines"})
    listing = list_files(
        config, aligned=parallel is not False and (is_archive(path) or not Path(path).is_file())
    )
    files = [file for file in listing.files if part is None or part in file.part.split("/")]
    if not files:
        parts = dict.fromkeys(file.part for file in listing.files)
        raise UserError(f"{corpus} has no part called {part}. It has {listed(parts)}.")
    notes = [] if isinstance(corpus, str) and is_named(corpus) else listing.notes()
    reading, columns, size = Reading(config, notes.append, selection.names, whole=True), [], 0
    with listing_unreadable(files, reading):
        for file in files:
            for column in _columns(by_content(file, reading), reading, selection):
                columns.append(column)
                size += sum(map(len, column.texts))
                if size > streams.MAX_BYTES:
                    raise streams.too_large(corpus, streams.MAX_BYTES)
    return Gathered(str(corpus), columns, notes, part is not None, load_identifier(config))


def _columns(file: CorpusFile, reading: Reading, selection: Selection) -> Iterable[Column]:
    if file.format == "text":
        return [_column_of_lines(file, reading.config, selection)]
    columns: dict[tuple[str, str], Column] = {}
    size = 0
    for record in read_lines(file, reading):
        text, language = record.value, record.language or UNKNOWN_LANGUAGE
        if record.kind != "text":
            document = parse_record(record, reading.config)
            text, language = document.text, document.language
        size += len(text)
        if size > streams.MAX_BYTES:
            raise streams.too_large(file.name, streams.MAX_BYTES)
        part, key = record.key or (file.part, None)
        column = columns.get((part, language))
        if column is None:
            column = columns[part, language] = Column(
                file.name,
                language,
                part,
                are_cues=file.format == "subtitles",
                is_one_text=file.format not in (*TABLES, "warc"),
            )
        column.texts.append(text)
        column.numbers.append(record.line)
        column.documents.append(record.document)
        column.keys += [] if key is None else [key]
    return columns.values()


def _column_of_lines(file: CorpusFile, config: CorpusConfig, selection: Selection) -> Column:
    """A text file's lines, read whole for speed. An unwanted language is not read."""
    label = config.language or file.label or UNKNOWN_LANGUAGE
    column = Column(file.name, language_label(label), file.part, is_by_line=True, is_one_text=True)
    if leaves_script_open(label) or selection.may_want(column.language):
        column.texts = all_lines(file, config)
        column.numbers = list(range(1, len(column.texts) + 1))
        sample = " ".join(column.texts[:200])
        require_script(label, sample, file.name)
        if not config.language:
            require_written_in(label, "\n".join(column.texts[:1000]), file.name)
        column.language = language_label(label, sample)
        column.documents = [*document_ids(file, config, len(column.texts))]
    return column


def _locate(corpus: str | Path) -> tuple[str, str | None]:
    """Where a corpus is, and the part asked for after a colon. A name wins over a path: write `./sample`."""
    name, _, part = str(corpus).rpartition(":")
    for candidate, chosen in (corpus, None), (name, part):
        if candidate in NAMED_CORPORA:
            return str(fetch_corpus(str(candidate))), chosen
        path = Path(candidate).expanduser()
        if candidate and path.exists():
            return f"./{path}" if is_named(str(path)) else str(path), chosen
    if "://" in str(corpus) or set(str(corpus)) & set("*?["):
        return str(corpus), None
    raise UserError(f"There is no corpus at {corpus}. Give a path, or one of {', '.join(NAMED_CORPORA)}.")
