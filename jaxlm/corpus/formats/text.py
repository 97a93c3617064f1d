"""Plain text, cut into documents."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from jaxlm.corpus.config import CorpusConfig
from jaxlm.corpus.streams import CorpusFile, too_long

Numbered = tuple[int, str]


def read_text(file: CorpusFile, config: CorpusConfig) -> Iterator[Numbered]:
    lines = file.lines(config.encoding, config.max_document_characters)
    if config.unit == "lines":
        yield from ((number, line.removesuffix("\n")) for number, line in lines if not line.isspace())
    elif config.unit == "paragraphs":
        for blank, paragraph in groupby(lines, lambda numbered: numbered[1].isspace()):
            if not blank:
                number, text = _join(paragraph, file, config.max_document_characters)
                yield number, text.removesuffix("\n")
    elif (text := _join(lines, file, config.max_document_characters)[1]) and not text.isspace():
        yield 1, text


def last_line(file: CorpusFile, config: CorpusConfig) -> int:
    """The number of the last line that holds text."""
    return max((number for number, line in file.pieces(config.encoding, 1 << 20) if line.strip()), default=0)


def _join(lines: Iterable[Numbered], file: CorpusFile, limit: int) -> Numbered:
    first, length, pieces = 0, 0, []
    for number, line in lines:
        first, length = first or number, length + len(line)
        if length > limit + 1:
            raise too_long(f"{file.name}, line {first}", limit)
        pieces.append(line)
    return first, "".join(pieces)
