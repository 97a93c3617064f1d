"""A part: a megabyte or so of cleaned documents, with all that is known without seeing the others."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import zstandard
from jaxtyping import Int, Shaped, UInt8

from jaxlm.corpus import Document
from jaxlm.prepare.duplicates import PERMUTATIONS
from jaxlm.prepare.overlap import Hits
from jaxlm.prepare.sections import read_sections, write_sections

Rows = Shaped[np.ndarray, "documents"]
Indices = Int[np.ndarray, "some"]


class Fate(IntEnum):
    """Where a document goes, or why it is dropped."""

    TRAIN = 0
    VALIDATION = 1
    REPLACED = 2  # by its pieces
    MALFORMED = 3
    EMPTY = 4
    NOTHING_TO_SCORE = 5
    TOO_SHORT = 6
    GARBLED = 7
    FEW_LETTERS = 8
    REPETITIVE = 9
    EXACT_DUPLICATE = 10
    NEAR_DUPLICATE = 11
    TEST_TEXT = 12


class Kind(IntEnum):
    PROSE = 0
    PROMPT = 1
    CHAT = 2
    PREFERENCE = 3


LAST_KEPT = Fate.REPLACED

ROW = np.dtype(
    [
        ("hash", "<u8"),  # of the content
        ("link", "<u8"),  # a hash of its prompt, or of its name in a parallel corpus, or 0
        ("line", "<u8"),
        ("source", "<u4"),  # these three index `names`
        ("language", "<u4"),
        ("group", "<u4"),
        ("bytes", "<u4"),
        ("lines", "<u4"),
        ("test_bytes", "<u4"),  # that were removed from it
        ("fate", "u1"),
        ("kind", "u1"),
        ("is_piece", "?"),  # of a document that has a row of its own
    ]
)
NAMED_COLUMNS = ("source", "language", "group")


@dataclass(frozen=True, eq=False)
class Contents:
    """A part's documents. They stay compressed on their way to a worker."""

    ends: bytes
    compressed: bytes
    dialogues: bytes

    @classmethod
    def of(cls, documents: Sequence[Document], utf8: Sequence[bytes]) -> Self:
        dialogues = {number: asdict(each) for number, each in enumerate(documents) if each.is_dialogue}
        return cls(
            np.cumsum([0, *map(len, utf8)], dtype="<i8").tobytes(),
            zstandard.compress(b"".join(utf8), -1),
            zstandard.compress(json.dumps(dialogues, default=str).encode(), -1),
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(*read_sections(path, 4, 7))

    def text(self, number: int) -> str:
        utf8, ends = self._texts
        return str(utf8[ends[number] : ends[number + 1]], "utf-8")

    def dialogue(self, number: int) -> Document | None:
        if (fields := self._dialogues.get(str(number))) is None:
            return None
        values: dict[str, Any] = {
            key: tuple(each) if isinstance(each, list) else each for key, each in fields.items()
        }
        return Document(**values)

    @cached_property
    def _texts(self) -> tuple[memoryview, list[int]]:
        return memoryview(zstandard.decompress(self.compressed)), np.frombuffer(self.ends, "<i8").tolist()

    @cached_property
    def _dialogues(self) -> dict[str, dict[str, Any]]:
        return json.loads(zstandard.decompress(self.dialogues))


@dataclass(frozen=True, eq=False)
class Part:
    rows: Rows
    names: list[str]
    signatures: UInt8[np.ndarray, "documents permutations"]
    """Without deduplication, it has no rows."""
    hits: Hits
    contents: Contents

    def save(self, path: Path) -> None:
        index = self.rows.tobytes(), json.dumps(self.names).encode(), self.signatures.tobytes()
        contents = self.contents.ends, self.contents.compressed, self.contents.dialogues
        write_sections(path, [*index, self.hits.astype("<i8").tobytes(), *contents])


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
