"""Files → records. JSON stays unparsed here, so that one reader can keep many workers busy."""

import codecs
import io
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import Any, NamedTuple

from jaxlm.corpus.chats import CHAT_FIELDS, CONTENT_FIELDS
from jaxlm.corpus.config import CorpusConfig
from jaxlm.corpus.files import CorpusFile
from jaxlm.corpus.parallel import load_parallel
from jaxlm.errors import UserError
from jaxlm.progress import console

LANGUAGE_FIELDS = ("lang", "language", "language_script", "metadata")
PARQUET_ROWS = 256
# JSON may spell one character as six, so a line may be that much longer than its document.
JSON_ESCAPE_LENGTH = 6

Numbered = tuple[int, Any]


class Record(NamedTuple):
    value: Any
    """Text, a line of JSON or a table's row, as `format` says."""
    format: str
    source: str
    line: int
    language: str | None = None
    group: str | None = None
    article: str | None = None

    @property
    def has_fields(self) -> bool:
        return self.format in ("json", "parquet")

    @property
    def place(self) -> str:
        return f"{self.source}, {'row' if self.format == 'parquet' else 'line'} {self.line}"

    @property
    def size(self) -> int:
        """Roughly how many characters it holds."""
        if isinstance(self.value, str):
            return len(self.value)
        return sum(len(str(value)) for value in self.value.values())


def read_records(file: CorpusFile, config: CorpusConfig) -> Iterator[Record]:
    if file.format == "parallel":
        yield from _articles(file)
        return
    read = {"text": _texts, "json": _json_lines, "parquet": _parquet_rows}[file.format]
    line = None
    for line, value in read(file, config):
        yield Record(value, file.format, file.name, line, file.language, file.group)
    if line is None:
        if not file.may_be_empty:
            raise UserError(f"{file.name} is empty. Name a file that holds text.")
        console.print(f"Leaving out {file.name!r}, which is empty.")


def too_long(place: str, config: CorpusConfig) -> UserError:
    return UserError(
        f"{place}: a document of more than {config.max_document_characters:,} characters. "
        "Cut it up, read a text file by lines or paragraphs (unit), or raise max_document_characters."
    )


def _lines(file: CorpusFile, config: CorpusConfig, limit: int) -> Iterator[Numbered]:
    """Lines end at LF, CRLF or CR, and never at U+2028 or the like."""
    encoding = "utf-8-sig" if codecs.lookup(config.encoding).name == "utf-8" else config.encoding
    number = 1
    with file.open() as stream:
        text = io.TextIOWrapper(stream, encoding)
        try:
            while line := text.readline(limit + 1):
                if len(line) > limit and not line.endswith("\n"):
                    raise too_long(f"{file.name}, line {number}", config)
                if number == 1 and line.count("\0") > len(line) / 4:  # UTF-16 or binary, yet valid UTF-8
                    raise UnicodeError
                yield number, line
                number += 1
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                number += error.object.count(b"\n", 0, error.start)
            raise UserError(
                f"{file.name}, line {number}: not {config.encoding} text. Text is UTF-8 unless you name "
                "an encoding, such as cp950 for Big5 or utf-16."
            ) from error


def _texts(file: CorpusFile, config: CorpusConfig) -> Iterator[Numbered]:
    lines = _lines(file, config, config.max_document_characters)
    if config.unit == "lines":
        yield from ((number, line.removesuffix("\n")) for number, line in lines if not line.isspace())
    elif config.unit == "paragraphs":
        for blank, paragraph in groupby(lines, lambda numbered: numbered[1].isspace()):
            if not blank:
                number, text = _join(paragraph, file, config)
                yield number, text.removesuffix("\n")
    elif (text := _join(lines, file, config)[1]) and not text.isspace():
        yield 1, text


def _join(lines: Iterable[Numbered], file: CorpusFile, config: CorpusConfig) -> Numbered:
    first, length, pieces = 0, 0, []
    for number, line in lines:
        first, length = first or number, length + len(line)
        if length > config.max_document_characters + 1:
            raise too_long(f"{file.name}, line {first}", config)
        pieces.append(line)
    return first, "".join(pieces)


def _json_lines(file: CorpusFile, config: CorpusConfig) -> Iterator[Numbered]:
    limit = max(JSON_ESCAPE_LENGTH * config.max_document_characters, 1 << 20)
    for number, line in _lines(file, config, limit):
        if (line := line.removeprefix("\ufeff")) and not line.isspace():  # `cat` leaves BOMs inside a file
            yield number, line


def _parquet_rows(file: CorpusFile, config: CorpusConfig) -> Iterator[Numbered]:
    import pyarrow
    import pyarrow.parquet

    content = _columns(config.text_field, config.prompt_field, config.response_field, *CONTENT_FIELDS)
    wanted = content | _columns(config.group_by, *LANGUAGE_FIELDS, *CHAT_FIELDS)
    with file.open() as stream:
        try:
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            columns = table.schema_arrow.names
            if content.intersection(columns):  # otherwise read them all, for the error to list
                columns = [name for name in columns if name in wanted]
            batches = table.iter_batches(PARQUET_ROWS, columns=columns, use_threads=False)
            yield from enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1)
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise UserError(
                f"Cannot read {file.name} as Parquet ({error}). Check that it is whole."
            ) from error


def _columns(*fields: str) -> set[str]:
    names = [name for field in fields for name in (field, *field.split("+"))]
    return {column for name in names for column in (name, name.partition(".")[0])}


def _articles(file: CorpusFile) -> Iterator[Record]:
    corpus = load_parallel(file.name)
    first_lines: dict[str, int] = {}
    for number, article in enumerate(corpus.document_ids, 1):
        first_lines.setdefault(article, number)
    for language in corpus.lines:
        for (article, line), text in zip(first_lines.items(), corpus.documents(language), strict=True):
            yield Record(text, "parallel", file.name, line, language, file.group, f"{file.name}/{article}")
