"""Every document's row, with the parts that hold their text."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from jaxtyping import Int

from jaxlm.corpus import Document
from jaxlm.prepare.parts import NAMED_COLUMNS, Contents, Fate, Indices, Rows, make_part

Piece = tuple[str, Fate]


@dataclass(frozen=True, eq=False)
class Index:
    rows: Rows
    names: list[str]
    paths: list[Path]
    starts: Int[np.ndarray, "parts+1"]

    def part_rows(self, number: int) -> Rows:
        return self.rows[self.starts[number] : self.starts[number + 1]]

    def texts(self, documents: Indices) -> Iterator[str]:
        """The text of each of these documents, which are in ascending order."""
        bounds = np.searchsorted(documents, self.starts)
        for number in np.flatnonzero(np.diff(bounds)).tolist():
            inside = documents[bounds[number] : bounds[number + 1]] - self.starts[number]
            yield from map(Contents.load(self.paths[number]).text, inside.tolist())

    def by_name(self, column: str, among: Indices) -> dict[str, Indices]:
        """These documents by their language or group, with the names in order."""
        order = among[np.argsort(self.rows[column][among], kind="stable")]
        numbers, firsts = np.unique(self.rows[column][order], return_index=True)
        pieces = {self.names[n]: piece for n, piece in zip(numbers, np.split(order, firsts)[1:], strict=True)}
        return dict(sorted(pieces.items()))

    def having(self, fate: Fate) -> Indices:
        return np.flatnonzero(self.rows["fate"] == fate)

    def with_pieces(self, cut: Iterable[tuple[int, Sequence[Piece]]], folder: Path) -> Self:
        """Each of these documents gives way to its pieces, in a new part."""
        rows, paths, starts = [self.rows], list(self.paths), list(self.starts)
        for document, pieces in cut:
            part = make_part([Document(text) for text, _ in pieces], [fate for _, fate in pieces])
            for column in (*NAMED_COLUMNS, "line", "link"):
                part.rows[column] = self.rows[column][document]
            part.rows["is_piece"] = True
            self.rows["fate"][document] = Fate.REPLACED
            paths.append(folder / f"{document}.part")
            part.save(paths[-1])
            rows.append(part.rows)
            starts.append(starts[-1] + len(pieces))
        rows_now = np.concatenate(rows) if len(rows) > 1 else self.rows
        return type(self)(rows_now, self.names, paths, np.array(starts))
