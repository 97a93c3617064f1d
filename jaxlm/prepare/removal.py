"""Decontamination of a cleaned corpus: test text and copies of held-out documents leave training."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Float

from jaxlm.prepare.duplicates import Pairs
from jaxlm.prepare.index import Index, Piece
from jaxlm.prepare.letters import without_spans
from jaxlm.prepare.overlap import Chosen, Hits, Passages
from jaxlm.prepare.parts import Contents, Indices, Kind, Outcome
from jaxlm.progress import track
from jaxlm.workers import Workers, parallel_map

MOST_PROTECTED_BYTES = 32_000_000
"""Of held-out text. This bounds the index; copies of the rest are left out of the score instead."""


def remove_test_text(index: Index, hits: Hits, passages: Passages, folder: Path) -> tuple[Index, Pairs]:
    """Cut test text out of prose, and drop dialogues. Also pairs each trimmed document with what is left."""
    rows = index.rows
    hits = hits[rows["outcome"][hits[:, 0]] == Outcome.TRAIN]
    is_prose = rows["kind"][hits[:, 0]] == Kind.PROSE
    _drop(index, passages.leaking_dialogues(hits[~is_prose]))
    # Cutting a common phrase would break the sentences round it, so it is left out of the score instead.
    chosen = passages.distinctive & ~passages.common_phrases(hits[is_prose])
    index = _trim(index, np.unique(hits[is_prose & chosen[hits[:, 1]], 0]), passages, chosen, folder)
    return index, np.column_stack([index.having(Outcome.REPLACED), np.arange(len(rows), len(index.rows))])


def remove_held_out_copies(index: Index, folder: Path, workers: Workers) -> Index:
    """Cut held-out documents out of those that collect or overlap them, or nothing would be left to score."""
    rows = index.rows
    training, held_out = (
        np.flatnonzero((rows["outcome"] == outcome) & (rows["kind"] == Kind.PROSE))
        for outcome in (Outcome.TRAIN, Outcome.VALIDATION)
    )
    if not (len(training) and len(held_out)):
        return index
    by_hash = held_out[rows["hash"][held_out].argsort()]
    protected = np.sort(by_hash[np.cumsum(rows["bytes"][by_hash]) <= MOST_PROTECTED_BYTES])
    passages = Passages(list(index.texts(protected)))
    found = parallel_map(_Finder(passages), index.parts_of(training), workers)
    hits = np.concatenate(list(track(found, "Looking for held-out text", len(index.paths))))
    copied = passages.of_copied_texts(passages.among(hits[:, 1]))
    holders = np.unique(hits[copied[hits[:, 1]], 0])
    if not len(holders):
        return index
    trimmed = _trim(index.copy(), holders, passages, copied, folder)
    # A language that is mostly repeats would be used up, so it stays whole and its score says so.
    is_spared = (2 * _training_bytes(trimmed) < _training_bytes(index))[rows["group"][holders]]
    return _trim(index, holders[~is_spared], passages, copied, folder) if is_spared.any() else trimmed


def _training_bytes(index: Index) -> Float[np.ndarray, "groups"]:
    training = index.having(Outcome.TRAIN)
    return np.bincount(index.rows["group"][training], index.rows["bytes"][training], len(index.names))


@dataclass(frozen=True, eq=False)
class _Finder:
    passages: Passages

    def __call__(self, part: tuple[Contents, int, Indices]) -> Hits:
        contents, first, documents = part
        hits = self.passages.find(list(map(contents.text, (documents - first).tolist())))
        return np.column_stack([documents[hits[:, 0]], hits[:, 1]])


def _drop(index: Index, documents: Indices | int) -> None:
    index.rows["outcome"][documents] = Outcome.TEST_TEXT
    index.rows["test_bytes"][documents] = index.rows["bytes"][documents]


def _trim(index: Index, documents: Indices, passages: Passages, chosen: Chosen, folder: Path) -> Index:
    def remainders() -> Iterator[tuple[int, list[Piece]]]:
        for contents, first, own in index.parts_of(documents):
            texts = list(map(contents.text, (own - first).tolist()))
            cuts = passages.stretches_in(texts, chosen)
            for document, text, spans in zip(own.tolist(), texts, cuts, strict=True):
                _drop(index, document)
                rest = without_spans(text, spans)
                if rest.strip():
                    index.rows["test_bytes"][document] -= len(rest.encode())
                    yield document, [(rest, Outcome.TRAIN)]

    return index.with_pieces(remainders(), folder)
