"""Windowing and packing. A layout is planned from lengths alone, and reads tokens only on demand."""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, overload

import numpy as np
from jaxtyping import Int

from jaxlm.data.batch import Array, Batch, shift
from jaxlm.data.documents import TokenizedDocuments
from jaxlm.errors import UserError
from jaxlm.storage.ranges import RangedArray

STEPS_AHEAD = 8
"""How long before their step sequences are asked of a bucket."""

Spans = Int[np.ndarray, "spans 2"]
"""Start and stop of stretches of the token stream."""
Stretch = tuple[TokenizedDocuments, Spans]
"""Where the tokens of one sequence lie."""


class Layout(Protocol):
    """An index from sequence to spans. Each holds up to `length + 1` tokens, since the shift costs one."""

    def __len__(self) -> int: ...

    def __getitem__(self, row: int) -> Spans: ...

    @property
    def inputs(self) -> int:
        """Real input tokens over all sequences."""


@dataclass(frozen=True)
class Windows:
    """The stream cut every `stride` tokens. The last window may be short."""

    tokens: int
    length: int
    stride: int

    def __post_init__(self) -> None:
        if not 0 < self.stride <= self.length:
            raise ValueError(f"A stride of {self.stride} must lie between 1 and the length, {self.length}.")

    def __len__(self) -> int:
        if self.tokens < 2:
            return 0
        return 1 + max(0, -((self.length + 1 - self.tokens) // self.stride))

    def __getitem__(self, row: int) -> Spans:
        start = range(len(self))[row] * self.stride
        return np.array([[start, min(start + self.length + 1, self.tokens)]])

    @property
    def inputs(self) -> int:
        rows = len(self)
        return rows and (rows - 1) * self.length + min(self.length, self.tokens - (rows - 1) * self.stride)


@dataclass(frozen=True)
class Packed:
    """Sequence r holds `spans[bounds[r]:bounds[r + 1]]`."""

    spans: Spans
    bounds: Int[np.ndarray, " rows+1"]
    length: int

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, row: int) -> Spans:
        return self.spans[self.bounds[row] : self.bounds[row + 1]]

    @property
    def inputs(self) -> int:
        filled = np.concatenate([[0], np.cumsum(self.spans[:, 1] - self.spans[:, 0])])
        return int(np.minimum(np.diff(filled[self.bounds]), self.length).sum())


def document_spans(offsets: Int[np.ndarray, " documents+1"]) -> Spans:
    return np.stack([offsets[:-1], offsets[1:]], axis=1)


def places_of(spans: Spans) -> Int[np.ndarray, " tokens"]:
    return np.concatenate([np.arange(start, stop) for start, stop in spans])


def long_chats(documents: TokenizedDocuments, length: int) -> list[int]:
    """The documents that have a prompt and fit no sequence. Cut up, replies would lose prompts."""
    scored = documents.scored
    if scored is None:
        return []
    offsets, too_long = documents.offsets, np.flatnonzero(documents.lengths > length + 1).tolist()
    return [number for number in too_long if not scored[offsets[number] : offsets[number + 1]].all()]


def split_spans(spans: Spans, length: int) -> Spans:
    """Cut what is too long for a sequence. Pieces overlap by one token, so that no label is lost."""
    counts = np.maximum(0, -((spans[:, 0] + 1 - spans[:, 1]) // length))
    whole = np.repeat(spans, counts, axis=0)
    starts = whole[:, 0] + length * (np.arange(len(whole)) - np.repeat(np.cumsum(counts) - counts, counts))
    return np.stack([starts, np.minimum(starts + length + 1, whole[:, 1])], axis=1)


def one_per_row(spans: Spans, length: int) -> Packed:
    pieces = split_spans(spans, length)
    return Packed(pieces, np.arange(len(pieces) + 1), length)


def best_fit(spans: Spans, length: int) -> Packed:
    """Best-fit decreasing: longest first, each piece goes to the fullest sequence that has room for it."""
    pieces = split_spans(spans, length)
    pieces = pieces[np.argsort(pieces[:, 0] - pieces[:, 1], kind="stable")]
    rows_with_room: defaultdict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []  # the sorted keys of rows_with_room, so a search never walks over sequences
    row_of, rows = np.empty(len(pieces), np.int64), 0
    for piece, size in enumerate((pieces[:, 1] - pieces[:, 0]).tolist()):
        fit = bisect.bisect_left(rooms, size)
        if fit == len(rooms):
            room, row, rows = length + 1, rows, rows + 1
        else:
            room, row = rooms[fit], rows_with_room[rooms[fit]].pop()
            if not rows_with_room[room]:
                del rooms[fit]
        if not rows_with_room[room - size]:
            bisect.insort(rooms, room - size)
        rows_with_room[room - size].append(row)
        row_of[piece] = row
    order = np.argsort(row_of, kind="stable")
    return Packed(pieces[order], np.searchsorted(row_of[order], np.arange(rows + 1)), length)


def read_ahead(rows: Sequence[Stretch]) -> None:
    """Fetch the sequences that lie in a bucket all at once, so that `gather` need not wait for each."""
    wanted: defaultdict[RangedArray, list[slice]] = defaultdict(list)
    for documents, spans in rows:
        for array in (documents.tokens, documents.scored):
            if isinstance(array, RangedArray):
                wanted[array] += [slice(*span) for span in spans.tolist()]
    for ranged, slices in wanted.items():
        ranged.read_ahead(slices)


def gather(rows: Sequence[Stretch], length: int, isolate: bool = True) -> Batch:
    """Read each sequence's spans, pad on the right and shift. Unless isolated, a sequence is one document."""
    read_ahead(rows)
    tokens, owners = np.zeros((2, len(rows), length + 1), np.int64)
    scored = np.ones(tokens.shape, np.float32)
    for row, (documents, spans) in enumerate(rows):
        if not len(spans):
            continue
        places = places_of(spans)
        filled = (row, slice(len(places)))
        tokens[filled] = np.concatenate([documents.tokens[start:stop] for start, stop in spans])
        owners[filled] = np.searchsorted(documents.offsets, places, side="right") if isolate else 1
        if documents.scored is not None:
            scored[filled] = np.concatenate([documents.scored[start:stop] for start, stop in spans])
    return shift(tokens, owners, scored)


def in_batches(rows: Sequence[Stretch], size: int, length: int, isolate: bool = True) -> Iterator[Batch]:
    """The sequences in order, `size` to a batch. The last batch is filled up with padding."""
    for first in range(0, len(rows), size):
        group = list(rows[first : first + size])
        padding = [(group[0][0], np.empty((0, 2), int))] * (size - len(group))
        yield gather(group + padding, length, isolate)


def windows(
    tokens: Int[Array, " stream"], documents: Int[Array, " stream"], length: int, stride: int | None = None
) -> Batch:
    """Every window of a stream held in memory; `documents` numbers its tokens from 1. Works under `jit`."""
    xp = documents.__array_namespace__()
    plan = Windows(len(tokens), length, stride or length)
    places = np.arange(len(plan))[:, None] * plan.stride + np.arange(length + 1)
    return shift(xp.pad(tokens, (0, length))[places], xp.pad(documents, (0, length))[places])


Ids = Sequence[Sequence[int]]
Weights = Sequence[Sequence[float]]
Places = Int[np.ndarray, "batch time"]


@overload
def pack(documents: Ids, length: int, scored: Weights | None = None) -> Batch: ...


@overload
def pack(
    documents: Ids, length: int, scored: Weights | None = None, *, return_places: Literal[True]
) -> tuple[Batch, Places]: ...


def pack(
    documents: Ids, length: int, scored: Weights | None = None, *, return_places: bool = False
) -> Batch | tuple[Batch, Places]:
    """Pack documents best-fit into as many sequences as they need. `scored` has a flag or weight per token.

    `return_places` adds the index in `documents` of each input's document, with -1 for padding.
    """
    stream = TokenizedDocuments.from_lists(documents, scored)
    if too_long := long_chats(stream, length):
        raise UserError(
            f"{len(too_long):,} document(s) with a prompt, such as number {too_long[0]}, do not fit a "
            f"sequence of {length:,} tokens. Raise the length, or leave those out."
        )
    plan = best_fit(document_spans(stream.offsets), length)
    batch = gather([(stream, plan[row]) for row in range(len(plan))], length)
    if not return_places:
        return batch
    places = np.full(batch.inputs.shape, -1)
    for row in range(len(plan)):
        owners = np.searchsorted(stream.offsets, places_of(plan[row])[:length], side="right") - 1
        places[row, : len(owners)] = owners
    return batch, places


def pad(documents: Ids, length: int, scored: Weights | None = None) -> Batch:
    """One sequence for each document, in order and padded on the right, so that the shape is known ahead."""
    stream = TokenizedDocuments.from_lists(documents, scored)
    if (stream.lengths > length + 1).any():
        raise UserError(
            f"A document has {stream.lengths.max():,} tokens, for a length of {length:,}. Raise it."
        )
    return gather([(stream, span[None]) for span in document_spans(stream.offsets)], length)
