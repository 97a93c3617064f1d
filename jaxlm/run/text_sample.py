"""A small sample that stands for a whole corpus, read from the starts of some of its files."""

import json
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxlm.corpus import (
    CorpusConfig,
    CorpusFile,
    Document,
    MalformedRecord,
    find_files,
    parse_record,
    read_records,
)
from jaxlm.languages import UNKNOWN_LANGUAGE
from jaxlm.progress import track

READ_BYTES, SAMPLE_BYTES = 16_000_000, 3_000_000
"""About how much of the files is read, and how much of that text is kept."""
FEWEST_FILES, MOST_FILES = 32, 500
PIECE_CHARACTERS = 20_000


def write_sample(
    corpus: CorpusConfig, path: Path, skip_malformed: bool = False
) -> tuple[CorpusConfig, float]:
    """Write the sample as JSON Lines. Returns it as a corpus, and how many times larger the whole is."""
    files = _choose_files(find_files(corpus))
    read: list[tuple[Document, float]] = []
    for file, weight in track(files, "Sampling the text", len(files)):
        documents, share = _read_start(
            file, corpus, READ_BYTES // min(len(files), FEWEST_FILES), skip_malformed
        )
        read += [(document, weight / share) for document in documents]
    total = sum(weight * _size(document) for document, weight in read)
    if total > SAMPLE_BYTES:
        # By content, so that copies stay together and deduplication finds as large a share as in the whole.
        read = [
            (piece, weight)
            for document, weight in read
            for piece in _pieces(document)
            if zlib.crc32(piece.text.encode(errors="replace")) / 2**32 < weight * SAMPLE_BYTES / total
        ]
    path.write_text("".join(json.dumps(_as_record(document)) + "\n" for document, _ in read))
    sample = CorpusConfig(
        files=(str(path),), group_by="language" if corpus.group_by == "language" else "group"
    )
    return sample, total / max(1, sum(_size(document) for document, _ in read))


def _choose_files(files: Sequence[CorpusFile]) -> list[tuple[CorpusFile, float]]:
    """Files drawn evenly in proportion to their size, each with the multiple of itself that it stands for."""
    ends = np.cumsum([max(1, file.size) for file in files])
    count = int(np.clip(len(files) * READ_BYTES / ends[-1], FEWEST_FILES, MOST_FILES))
    if len(files) <= count:
        return [(file, 1.0) for file in files]
    stride = ends[-1] / count
    draws = Counter(np.searchsorted(ends, (np.arange(count) + 0.5) * stride).tolist())
    return [(files[index], times * stride / max(1, files[index].size)) for index, times in draws.items()]


def _read_start(
    file: CorpusFile, corpus: CorpusConfig, budget: int, skip_malformed: bool
) -> tuple[list[Document], float]:
    """The documents in about the first `budget` bytes of a file, and the share of it that they are."""
    watched, documents = _WatchedFiles(file.filesystem), []
    rows = _parquet_rows(file)
    records = read_records(replace(file, filesystem=watched) if file.size > budget else file, corpus)
    for record in records:
        try:
            documents.append(parse_record(record, corpus))
        except MalformedRecord:
            if not skip_malformed:
                raise
        share = record.line / rows if rows else watched.position / max(1, file.size)
        if budget < share * file.size < file.size:
            return documents, share
    return documents, 1.0


def _parquet_rows(file: CorpusFile) -> int | None:
    """Parquet is read by columns, so the position in the file says nothing of the progress."""
    if file.format != "parquet":
        return None
    import pyarrow.parquet

    with file.open() as stream:
        try:
            return pyarrow.parquet.read_metadata(stream).num_rows
        except pyarrow.ArrowException:  # its reader says what is wrong
            return None


class _WatchedFiles:
    """A file system that tells how far its open file has been read, before any decompression."""

    def __init__(self, files: Any) -> None:
        self._files = files
        self._streams: list[IO[bytes]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._files, name)

    def open(self, *arguments: Any, **options: Any) -> IO[bytes]:
        self._streams.append(self._files.open(*arguments, **options))
        return self._streams[-1]

    @property
    def position(self) -> int:
        return max((stream.tell() for stream in self._streams if not stream.closed), default=0)


def _pieces(document: Document) -> Iterator[Document]:
    """Long text is cut up, or a few books would be the whole sample, or none of it."""
    if document.is_dialogue:
        yield document
        return
    for start in range(0, len(document.text), PIECE_CHARACTERS):
        yield replace(document, text=document.text[start : start + PIECE_CHARACTERS])


def _size(document: Document) -> int:
    return len(document.text.encode(errors="replace"))


def _as_record(document: Document) -> dict[str, Any]:
    content: dict[str, Any] = {"text": document.text}
    if document.rejected is not None:
        content = {"chosen": document.messages, "rejected": document.rejected}
    elif document.messages is not None:
        content = {"messages": document.messages}
    elif document.prompt is not None:
        content = {"prompt": document.prompt, "response": document.response}
    language = None if document.language == UNKNOWN_LANGUAGE else document.language
    labels = {"language": language, "group": document.group, "url": document.url, "tools": document.tools}
    return content | {key: value for key, value in labels.items() if value} | dict(document.variables or {})
