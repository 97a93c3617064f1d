"""A file of a corpus, wherever it lies and however it is compressed, as bytes or as lines."""

import io
import lzma
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any, Self, cast

import fsspec
from charset_normalizer.utils import identify_sig_or_bom
from fsspec.implementations.local import LocalFileSystem

from jaxlm.corpus.config import CorpusConfig
from jaxlm.corpus.names import split_name
from jaxlm.errors import UserError
from jaxlm.languages import language_label

MAX_BYTES = 2**30
"""The most text that is held in memory. FLORES-200 is a fourteenth of this."""


@dataclass(frozen=True)
class CorpusFile:
    name: str
    """What messages call it."""
    format: str
    """One that `CorpusConfig.format` takes, or `parallel` for a named parallel corpus."""
    size: int = 0
    filesystem: Any = None
    path: str = ""
    compression: str | None = None
    checksum: str | None = None
    """A remote host's own hash of the content."""
    data: bytes | None = field(default=None, repr=False)
    """The content of an archive's member."""
    in_folder: str | None = None
    """Its path inside the folder or archive that was named."""
    may_be_empty: bool = False
    """Whether it is one of several that a folder or a glob gave."""
    label: str | None = None
    """Its language, as its name spells it."""
    group: str | None = None
    """Its own name or its folder's, when the corpus is grouped by that."""
    part: str = ""
    """What sets it apart from other files in its language, such as `dev`."""
    siblings: "Siblings | None" = field(default=None, repr=False, compare=False)
    shares_label: bool = False
    """Whether other files have its label, as those in a folder called `th` do."""
    config: CorpusConfig | None = field(default=None, repr=False, compare=False)
    """How it is read, if its entry of `corpus.files` has settings of its own."""

    @classmethod
    def local(cls, path: Path, format: str = "text") -> Self:
        compression = split_name(path.name)[2]
        return cls(str(path), format, path.stat().st_size, LocalFileSystem(), str(path), compression)

    @classmethod
    def named(cls, name: str) -> Self:
        """A local file that a setting names."""
        path = Path(name).expanduser().absolute()
        if not path.is_file():
            raise UserError(f"There is no file at {name}. Check the path.")
        return cls.local(path)

    @property
    def language(self) -> str | None:
        return self.label and language_label(self.label)

    @property
    def own_encoding(self) -> str | None:
        """The encoding that its entry of `corpus.files` gives."""
        entries = self.config.per_file.values() if self.config else ()
        return next((entry.get("encoding") for entry in entries), None)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The decompressed bytes."""
        try:
            with ExitStack() as stack:
                stream: Any = self.filesystem.open(self.path) if self.data is None else io.BytesIO(self.data)
                stream = stack.enter_context(stream)
                if self.compression == "zstd":  # zstandard's own reader takes a cut-off file for a whole one
                    import pyarrow

                    stream = stack.enter_context(pyarrow.CompressedInputStream(stream, "zstd"))
                elif self.compression:
                    stream = stack.enter_context(
                        fsspec.compression.compr[self.compression](stream, mode="rb")
                    )
                yield stream
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise UserError(
                f"Cannot read {self.name} ({error}). Check that it is whole and readable."
            ) from error

    @contextmanager
    def open_text(self, encoding: str) -> Iterator[IO[str]]:
        """The decoded text. A byte order mark overrides `encoding`. Lines end at LF, CRLF or CR."""
        try:
            with self.open() as stream:
                buffered = io.BufferedReader(cast(io.RawIOBase, stream))
                encoding = marked_encoding(buffered.peek(4)[:8]) or encoding
                yield io.TextIOWrapper(buffered, encoding)
        except UnicodeError as error:
            raise self._not_text(encoding, self._first_bad_line(encoding)) from error

    def _first_bad_line(self, encoding: str) -> int:
        with self.open() as stream, suppress(UnicodeError):
            text, number = io.TextIOWrapper(stream, encoding, errors="replace"), 1
            while (piece := text.readline(1 << 20)) and "\ufffd" not in piece:
                number += piece[-1] == "\n"
            return number
        return 1

    def _not_text(self, encoding: str, line: int) -> UserError:
        return UserError(
            f"{self.name}, line {line}: not {encoding} text. Name its encoding, such as cp950 for Big5 or "
            "utf-16: for every file, or for this one with the entry {path='FILE',encoding='cp950'}."
        )

    def lines(self, encoding: str, limit: int) -> Iterator[tuple[int, str]]:
        with self.open_text(encoding) as text:
            for number, line in enumerate(iter(partial(text.readline, limit + 1), ""), 1):
                if len(line) > limit and line[-1] != "\n":
                    raise too_long(f"{self.name}, line {number}", limit)
                yield number, line if number > 1 else self._opening(line, encoding)

    def pieces(self, encoding: str, size: int = 1 << 16) -> Iterator[str]:
        with self.open_text(encoding) as text:
            yield self._opening(text.read(size), encoding)
            yield from iter(partial(text.read, size), "")

    def _opening(self, text: str, encoding: str) -> str:
        start = text[:200]
        if start.count("\0") > len(start) / 4:  # UTF-16 or binary, yet valid UTF-8
            raise self._not_text(encoding, 1)
        return text.removeprefix("\ufeff")

    def head(self, encoding: str, size: int) -> str:
        return next(self.pieces(encoding, size))

    def whole(self, encoding: str, limit: int) -> str:
        """All of a file that cannot be read a little at a time."""
        if self.size > 4 * limit:
            raise too_large(self.name, limit)
        pieces, room = [], limit
        for piece in self.pieces(encoding, 1 << 20):
            pieces.append(piece)
            room -= len(piece)
            if room < 0:
                raise too_large(self.name, limit)
        return "".join(pieces)


@dataclass(eq=False)
class Siblings:
    """Files whose names differ only in their language, so that they may translate each other."""

    files: list[CorpusFile]
    document_ids: CorpusFile | None = None
    """Names the document of each line."""
    are_documents: bool = False
    """Whether each file is one document of many in its language."""
    cache: dict[Any, Any] = field(default_factory=dict)
    """What reading one of them showed, so that none is read again for each of the others."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Siblings, (self.files, self.document_ids, self.are_documents)


def marked_encoding(start: bytes) -> str | None:
    """The encoding that a byte order mark states."""
    encoding = identify_sig_or_bom(start)[0]
    return encoding and encoding.replace("_", "-")


def too_large(name: object, limit: int) -> UserError:
    return UserError(f"{name} holds more than {limit:,} characters. Split it, or take a sample of it.")


def too_long(place: str, limit: int) -> UserError:
    return UserError(
        f"{place}: a document of more than {limit:,} characters. "
        "Cut it up, read a text file by lines or paragraphs (unit), or raise max_document_characters."
    )
