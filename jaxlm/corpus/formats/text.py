"""Plain text, cut into documents."""

import io
from collections.abc import Iterable, Iterator
from itertools import groupby

from jaxlm.corpus import streams
from jaxlm.corpus.config import CorpusConfig
from jaxlm.corpus.streams import CorpusFile, too_long
from jaxlm.errors import UserError

PIECE_CHARACTERS = 1 << 22

Numbered = tuple[int, str]


def read_text(file: CorpusFile, config: CorpusConfig) -> Iterator[Numbered]:
    """Each document, with the line that it starts on."""
    limit = config.max_document_characters
    if config.unit != "document":
        return _units(file.lines(config.encoding, limit), file, config)
    return split_text(_join(enumerate(file.pieces(config.encoding), 1), file, limit)[1], file, config)


def split_text(text: str, file: CorpusFile, config: CorpusConfig) -> Iterator[Numbered]:
    if config.unit != "document":
        return _units(enumerate(io.StringIO(text), 1), file, config)
    return iter([(1, text)] if text and not text.isspace() else [])


def read_in_pieces(file: CorpusFile, config: CorpusConfig) -> Iterator[Numbered]:
    """A file of any length, cut where a paragraph ends, or else a line or a word."""
    line, held = 1, ""
    for piece in file.pieces(config.encoding, PIECE_CHARACTERS):
        if len(held) > PIECE_CHARACTERS // 2:
            ends = (held.rfind(mark, len(held) // 2) + len(mark) for mark in ("\n\n", "\n", "。", " "))
            end = next((each for each in ends if each > 2), len(held))
            yield line, held[:end]
            line, held = line + held.count("\n", 0, end), held[end:]
        held += piece
    if held and not held.isspace():
        yield line, held


def _units(lines: Iterable[Numbered], file: CorpusFile, config: CorpusConfig) -> Iterator[Numbered]:
    if config.unit == "lines":
        yield from ((number, line.removesuffix("\n")) for number, line in lines if line.strip())
        return
    for blank, paragraph in groupby(lines, lambda numbered: numbered[1].isspace()):
        if not blank:
            number, text = _join(paragraph, file, config.max_document_characters)
            yield number, text.removesuffix("\n")


def all_lines(file: CorpusFile, config: CorpusConfig) -> list[str]:
    """A file's lines, without line ends or trailing blank lines."""
    lines = file.whole(config.encoding, streams.MAX_BYTES).split("\n")
    while lines and not lines[-1].strip():
        lines.pop()
    if not lines and not file.may_be_empty:
        raise UserError(f"{file.name} is empty. Name a file that holds text.")
    return lines


def count_lines(file: CorpusFile, config: CorpusConfig) -> int:
    """The number of lines, up to the last that holds text."""
    ended = count = 0
    for piece in file.pieces((file.config or config).encoding, 1 << 20):
        if filled := piece.rstrip():
            count = ended + filled.count("\n") + 1
        ended += piece.count("\n")
    return count


def document_ids(file: CorpusFile, config: CorpusConfig, count: int | None = None) -> list[str]:
    """The first column of NTREX's DOCUMENT_IDS.tsv, or of FLORES's metadata_PART.tsv under its header."""
    ids = file.siblings and file.siblings.document_ids
    if not ids:
        return []
    rows = all_lines(ids, config)[ids.path.rpartition("/")[2].lower().startswith("metadata") :]
    count = count_lines(file, config) if count is None else count
    if len(rows) != count:
        raise UserError(
            f"{ids.name} has {len(rows):,} ids for the {count:,} lines of {file.name}. Give one id a line."
        )
    return [row.partition("\t")[0] for row in rows]


def _join(lines: Iterable[Numbered], file: CorpusFile, limit: int) -> Numbered:
    first, length, pieces = 0, 0, []
    for number, line in lines:
        first, length = first or number, length + len(line)
        if length > limit + 1:
            raise too_long(f"{file.name}, line {first}", limit)
        pieces.append(line)
    return first, "".join(pieces)
