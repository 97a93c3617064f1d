"""The index of a cleaned corpus: a table of its documents, and the parts on disk that hold their text."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from jaxtyping import Int

from jaxlm.corpus import Document
from jaxlm.prepare.parts import (
    NAMED_COLUMNS,
    PART_CHARACTERS,
    Contents,
    Indices,
    Outcome,
    Rows,
    batches,
    make_part,
)

Piece = tuple[str, Outcome]


@dataclass(frozen=True, eq=False)
class Index:
    rows: Rows
    names: list[str]
    paths: list[Path]
    starts: Int[np.ndarray, "parts+1"]

    def part_rows(self, number: int) -> Rows:
        return self.rows[self.starts[number] : self.starts[number + 1]]

    def copy(self) -> Self:
        return replace(self, rows=self.rows.copy())

    def parts_of(self, documents: Indices) -> Iterator[tuple[Contents, int, Indices]]:
        """For documents in ascending order: each part that has some, its first document, and which it has."""
        bounds = np.searchsorted(documents, self.starts)
        for number in np.flatnonzero(np.diff(bounds)).tolist():
            inside = documents[bounds[number] : bounds[number + 1]]
            yield Contents.load(self.paths[number]), int(self.starts[number]), inside

    def texts(self, documents: Indices) -> Iterator[str]:
        """The text of each of these documents, which are in ascending order."""
        for contents, first, inside in self.parts_of(documents):
            yield from map(contents.text, (inside - first).tolist())

    def by_name(self, column: str, among: Indices) -> dict[str, Indices]:
        """These documents by their language or group, with the names in order."""
        order = among[np.argsort(self.rows[column][among], kind="stable")]
        numbers, firsts = np.unique(self.rows[column][order], return_index=True)
        pieces = {self.names[n]: piece for n, piece in zip(numbers, np.split(order, firsts)[1:], strict=True)}
        return dict(sorted(pieces.items()))

    def having(self, outcome: Outcome) -> Indices:
        return np.flatnonzero(self.rows["outcome"] == outcome)

    def with_pieces(self, cut: Iterable[tuple[int, Sequence[Piece]]], folder: Path) -> Self:
        """Replace each of these documents by its pieces, which go to new parts in `folder`."""
        rows, paths, starts = [self.rows], list(self.paths), list(self.starts)
        sized = (((document, *piece), len(piece[0])) for document, pieces in cut for piece in pieces)
        for batch in batches(sized, PART_CHARACTERS):
            documents, texts, outcomes = map(list, zip(*batch, strict=True))
            part = make_part([Document(text) for text in texts], outcomes)
            for column in (*NAMED_COLUMNS, "line", "link"):
                part.rows[column] = self.rows[column][documents]
            part.rows["is_piece"] = True
            self.rows["outcome"][documents] = Outcome.REPLACED
            paths.append(folder / f"pieces-{len(paths)}.part")
            part.save(paths[-1])
            rows.append(part.rows)
            starts.append(starts[-1] + len(batch))
        rows_now = np.concatenate(rows) if len(rows) > 1 else self.rows
        return type(self)(rows_now, self.names, paths, np.array(starts))
