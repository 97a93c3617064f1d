"""A part: a megabyte or so of documents, with all that is known of them without seeing the others."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import zstandard
from jaxtyping import Int, Shaped, UInt8

from jaxlm.corpus import Document
from jaxlm.prepare.boilerplate import LINE, PAGE, Lines, Pages
from jaxlm.prepare.duplicates import PERMUTATIONS, hash64
from jaxlm.prepare.filters.protocol import Edits, FilterChain
from jaxlm.prepare.overlap import Hits
from jaxlm.prepare.sections import read_sections, write_sections

T = TypeVar("T")
PART_CHARACTERS = 1 << 19

Rows = Shaped[np.ndarray, "documents"]
"""A table of type `ROW`, with a row for each document."""
Indices = Int[np.ndarray, "some"]


class Outcome(IntEnum):
    """Where a document goes, or why it is dropped."""

    TRAIN = 0
    VALIDATION = 1
    REPLACED = 2  # by its pieces
    MALFORMED = 3
    FILTERED = 4
    EXACT_DUPLICATE = 5
    NEAR_DUPLICATE = 6
    TEST_TEXT = 7


class Kind(IntEnum):
    PROSE = 0
    PROMPT = 1
    CHAT = 2
    PREFERENCE = 3


LAST_KEPT = Outcome.REPLACED
MALFORMED = "malformed"

ROW = np.dtype(
    [
        ("hash", "<u8"),  # of the content
        ("link", "<u8"),  # a hash of its prompt, or of its name in a parallel corpus, or 0
        ("line", "<u8"),
        ("source", "<u4"),  # these four index `names`
        ("language", "<u4"),
        ("group", "<u4"),
        ("reason", "<u4"),  # that a filter gave for dropping it
        ("bytes", "<u4"),
        ("lost_bytes", "<i4"),  # to filters' edits
        ("lines", "<u4"),
        ("test_bytes", "<u4"),  # that were removed from it
        ("outcome", "u1"),
        ("kind", "u1"),
        ("is_guessed", "?"),  # it had no label
        ("is_piece", "?"),  # of a document that has a row of its own
    ]
)
NAMED_COLUMNS = ("source", "language", "group", "reason")


@dataclass(frozen=True, eq=False)
class Contents:
    """A part's documents. They stay compressed on their way to a worker."""

    ends: bytes
    compressed: bytes
    others: bytes
    """By document: all of a dialogue's fields, and those of prose that its row lacks."""

    @classmethod
    def of(cls, documents: Sequence[Document], utf8: Sequence[bytes]) -> Self:
        others = map(_other_fields, documents)
        filled = {number: fields for number, fields in enumerate(others) if fields}
        return cls(
            np.cumsum([0, *map(len, utf8)], dtype="<i8").tobytes(),
            zstandard.compress(b"".join(utf8), -1),
            zstandard.compress(json.dumps(filled, default=str).encode(), -1),
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(*read_sections(path, 4, 7))

    def text(self, number: int) -> str:
        utf8, ends = self._texts
        return str(utf8[ends[number] : ends[number + 1]], "utf-8")

    def dialogue(self, number: int) -> Document | None:
        fields = self._fields(number)
        return Document(self.text(number), **fields) if "source" in fields else None

    def documents(self, rows: Rows, names: Sequence[str]) -> list[Document]:
        places = rows[["language", "source", "line"]].tolist()
        return [
            self.dialogue(number)
            or Document(self.text(number), names[language], names[source], line, **self._fields(number))
            for number, (language, source, line) in enumerate(places)
        ]

    def _fields(self, number: int) -> dict[str, Any]:
        fields = self._others.get(str(number), {})
        return {key: tuple(each) if isinstance(each, list) else each for key, each in fields.items()}

    @cached_property
    def _texts(self) -> tuple[memoryview, list[int]]:
        return memoryview(zstandard.decompress(self.compressed)), np.frombuffer(self.ends, "<i8").tolist()

    @cached_property
    def _others(self) -> dict[str, dict[str, Any]]:
        return json.loads(zstandard.decompress(self.others))


@dataclass(frozen=True, eq=False)
class Part:
    """The first pass gives it `pages` and `lines`, and the second `signatures` and `hits`."""

    rows: Rows
    names: list[str]
    contents: Contents
    edits: Edits = field(default_factory=dict)
    pages: Pages = field(default_factory=lambda: np.zeros(0, PAGE))
    lines: Lines = field(default_factory=lambda: np.zeros(0, LINE))
    signatures: UInt8[np.ndarray, "documents permutations"] = field(
        default_factory=lambda: np.zeros((0, PERMUTATIONS), np.uint8)
    )
    hits: Hits = field(default_factory=lambda: np.zeros((0, 2), np.int64))

    def save(self, path: Path) -> None:
        index = self.rows.tobytes(), json.dumps(self.names).encode(), self.signatures.tobytes()
        contents = self.contents.ends, self.contents.compressed, self.contents.others
        rest = json.dumps(self.edits).encode(), self.pages.tobytes(), self.lines.tobytes()
        write_sections(path, [*index, self.hits.astype("<i8").tobytes(), *contents, *rest])

    @classmethod
    def load(cls, path: Path) -> Self:
        """What a worker needs of it: all but its lines, signatures and hits."""
        return cls(
            load_rows(path), load_index(path)[0], Contents.load(path), load_edits(path), load_pages(path)
        )

    def chain(self) -> FilterChain:
        """Its documents, ready for more filters."""
        reasons = [self.names[number] for number in self.rows["reason"].tolist()]
        documents = self.contents.documents(self.rows, self.names)
        return FilterChain(documents, reasons, self.rows["lost_bytes"].tolist(), self.edits)


def batches(sized: Iterable[tuple[T, int]], least: int) -> Iterator[list[T]]:
    """Consecutive items, in lists whose sizes add up to `least` or just over."""
    batch, total = [], 0
    for item, size in sized:
        batch.append(item)
        total += size
        if total >= least:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def chain_part(chain: FilterChain) -> Part:
    outcomes = [
        {"": Outcome.TRAIN, MALFORMED: Outcome.MALFORMED}.get(each, Outcome.FILTERED)
        for each in chain.reasons
    ]
    part = make_part(chain.documents, outcomes, chain.reasons)
    part.rows["lost_bytes"] = chain.lost_bytes
    return replace(part, edits=chain.edits)


def make_part(
    documents: Sequence[Document], outcomes: Sequence[Outcome], reasons: Sequence[str] = ("",)
) -> Part:
    names: dict[str, int] = {}
    texts = [document.text.encode() for document in documents]
    rows = np.zeros(len(documents), ROW)
    rows["outcome"] = outcomes
    rows["bytes"] = [len(text) for text in texts]
    rows["lines"] = [text.rstrip().count(b"\n") + 1 for text in texts]
    rows["hash"] = [_content_hash(*pair) for pair in zip(documents, texts, strict=True)]
    rows["link"] = [_link(each) for each in documents]
    rows["kind"] = [_kind(each) for each in documents]
    rows["line"] = [each.line for each in documents]
    rows["source"] = [names.setdefault(each.source, len(names)) for each in documents]
    rows["language"] = [names.setdefault(each.language, len(names)) for each in documents]
    rows["group"] = [names.setdefault(each.group or each.language, len(names)) for each in documents]
    rows["reason"] = [names.setdefault(reason, len(names)) for reason in reasons]
    return Part(rows, list(names), Contents.of(documents, texts))


def _other_fields(document: Document) -> dict[str, Any]:
    elsewhere = ("text",) if document.is_dialogue else ("text", "language", "source", "line")
    return {key: value for key, value in vars(document).items() if value is not None and key not in elsewhere}


def _kind(document: Document) -> Kind:
    if not document.is_dialogue:
        return Kind.PROSE
    if document.rejected is not None:
        return Kind.PREFERENCE
    return Kind.PROMPT if document.messages is None else Kind.CHAT


def _link(document: Document) -> int:
    """A hash that is equal for documents which must share a side of the split, or else 0."""
    if not document.is_dialogue:
        return hash64(document.article.encode(errors="replace")) if document.article else 0
    turns = (turn for turn in document.messages or () if turn["role"] != "system")
    opening = takewhile(lambda turn: turn["role"] != "assistant", turns)
    prompt = document.prompt or "".join(turn["content"] for turn in opening)
    return hash64("".join(prompt.split()).casefold().encode()) if prompt else 0


def _content_hash(document: Document, text: bytes) -> int:
    if not document.is_dialogue:
        return hash64(text)
    fields = [document.messages, document.prompt, document.response, document.rejected]
    return hash64(
        json.dumps([*fields, document.tools, document.variables], sort_keys=True, default=str).encode()
    )


def load_edits(path: Path) -> Edits:
    return json.loads(read_sections(path, 7, 8)[0])


def load_pages(path: Path) -> Pages:
    return np.frombuffer(read_sections(path, 8, 9)[0], PAGE)


def load_lines(path: Path) -> Lines:
    return np.frombuffer(read_sections(path, 9, 10)[0], LINE)


def load_rows(path: Path) -> Rows:
    return np.frombuffer(read_sections(path, 0, 1)[0], ROW)


def load_index(path: Path) -> tuple[list[str], UInt8[np.ndarray, "documents permutations"], Hits]:
    """A part's names, signatures and hits."""
    names, signatures, hits = read_sections(path, 1, 4)
    return (
        json.loads(names),
        np.frombuffer(signatures, np.uint8).reshape(-1, PERMUTATIONS),
        np.frombuffer(hits, "<i8").reshape(-1, 2),
    )
