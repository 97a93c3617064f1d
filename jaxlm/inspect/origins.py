"""Recovering a batch's true documents and prompts, since its own segments and weights may be wrong."""

import sys
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxlm.data import Batch
from jaxlm.errors import UserError
from jaxlm.inspect.pipeline import Pipeline

GAP = chr(sys.maxunicode)
MOST_OCCURRENCES = 10_000


class Origins(NamedTuple):
    documents: Int[np.ndarray, "batch time"]
    """Numbers each sequence's documents from 1. Padding is 0."""
    past_end: Bool[np.ndarray, "batch time"]
    """The label lies past the end of its input's document."""
    wrong_next: Bool[np.ndarray, "batch time"]
    """The input ends its sequence or segment, and its document goes on with another label."""
    prompts: Bool[np.ndarray, "batch time"]
    """The label is part of a prompt."""


def find_origins(pipeline: Pipeline, batch: Batch) -> Origins:
    if pipeline.documents is not None:
        return _from_documents(_DocumentIndex(pipeline.documents, pipeline.scored), batch)
    if pipeline.scored is not None:
        raise UserError("`scored` marks the tokens of `documents`. Give those too.")
    return _from_marker_tokens(batch, pipeline.end_id, pipeline.pad_id)


def following(array: np.ndarray, fill: int = 0) -> np.ndarray:
    """The array shifted left by one position."""
    return np.pad(array[:, 1:], ((0, 0), (0, 1)), constant_values=fill)


def runs(values: np.ndarray) -> list[tuple[int, int]]:
    """Start and stop of each stretch of one value other than 0."""
    edges = [0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), len(values)]
    return [(start, stop) for start, stop in pairwise(edges) if values[start]]


class _DocumentIndex:
    """Documents as one string with a character for each token, since Python searches strings fast."""

    def __init__(self, documents: Sequence[Sequence[int]], scored: Sequence[Sequence[bool]] | None) -> None:
        if scored is None:
            scored = [np.ones(len(ids), bool) for ids in documents]  # type: ignore[misc]
        if list(map(len, scored)) != list(map(len, documents)):
            raise UserError("`scored` needs one flag for each token of each document. Check their lengths.")
        self.text = GAP.join(["", *map(_spell, documents), ""])
        self.prompts = ~np.concatenate([[True], *(np.append(flags, True) for flags in scored)]).astype(bool)

    def longest_match(self, piece: str) -> int:
        return bisect_left(range(len(piece)), True, key=lambda last: piece[: last + 1] not in self.text)

    def occurrences(self, piece: str) -> Iterator[int]:
        at = -1
        while (at := self.text.find(piece, at + 1)) >= 0:
            yield at

    def cut(self, row: str, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Split a sequence into the longest spans that lie in one document each, less padding."""
        at, has_begun = start, False
        while at < stop:
            rest = row[at:stop]
            matched, repeats = self.longest_match(rest), len(rest) - len(rest.lstrip(rest[0]))
            is_text = row[at : stop + 1] in self.text or (len(rest) == 1 and GAP + rest in self.text)
            if has_begun and repeats == len(rest) and not is_text:
                return
            if not has_begun and (not matched or matched < repeats > 2 or (matched == 1 and at > start)):
                at += 1
            elif matched:
                yield at, at + matched
                at, has_begun = at + matched, True
            else:
                raise _not_in_documents(ord(rest[0]))


def _not_in_documents(id: int) -> UserError:
    return UserError(
        f"The batch holds the id {id} where none of the documents has it. "
        "Give the documents that it was made from, with their start and end tokens."
    )


def _spell(ids: Sequence[int] | np.ndarray) -> str:
    return np.clip(ids, 0, sys.maxunicode - 1).astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")


def _from_documents(known: _DocumentIndex, batch: Batch) -> Origins:
    """Match the batch to its documents. Where that is ambiguous, it gets the benefit of the doubt."""
    origins = Origins(np.zeros(batch.inputs.shape, int), *np.zeros((3, *batch.inputs.shape), bool))
    for row, (inputs, labels, _, segment_ids, weights) in enumerate(zip(*batch, strict=True)):
        text = _spell(inputs) + _spell(labels[-1:])
        pieces = [piece for run in runs(segment_ids) for piece in known.cut(text, *run)]
        for number, (start, stop) in enumerate(pieces, 1):
            piece, last = text[start:stop], stop - 1
            ends = (piece + _spell(labels[last:stop]), piece + GAP, piece)
            found = next(each for each in ends if each in known.text)
            readings = (known.prompts[at + 1 : at + 1 + len(piece)] for at in known.occurrences(found))
            origins.documents[row, start:stop] = number
            origins.past_end[row, last], origins.wrong_next[row, last] = found == ends[1], found == piece
            origins.prompts[row, start:stop] = min(
                islice(readings, MOST_OCCURRENCES), key=lambda prompts: prompts @ weights[start:stop]
            )
    fillers = np.unique(batch.inputs[(origins.documents == 0) & (batch.segment_ids != 0)])
    if len(fillers) > 1:  # padding is one id
        raise _not_in_documents(fillers[-1])
    return origins


def _from_marker_tokens(batch: Batch, end_id: int | None, pad_id: int | None) -> Origins:
    inputs, labels = np.asarray(batch.inputs), np.asarray(batch.labels)
    documents = np.zeros(inputs.shape, int)
    for ids, segment_ids, numbers in zip(inputs, np.array(batch.segment_ids), documents, strict=True):
        spare = int(pad_id == end_id)  # then one at either end of the text is the document's own
        for start, stop in runs(ids == pad_id):
            if start == 0 or stop == len(ids):
                segment_ids[start + spare * (start > 0) : stop - spare * (stop < len(ids))] = 0
        opens = np.zeros(len(ids), bool)
        opens[[start for start, _ in runs(segment_ids)]] = True
        for start, stop in runs((ids == end_id) & (segment_ids != 0)):
            if stop < len(ids) and not opens[start : stop + 1].any():  # a boundary on either side will do
                opens[start + 1] = True
        numbers[:] = np.cumsum(opens) * (segment_ids != 0)

    is_last = (documents != 0) & (documents != following(documents))
    closes = (labels == end_id) & (inputs != end_id)
    past_end = is_last & ~closes & ((labels == following(inputs, -1)) | (labels == pad_id))
    return Origins(documents, past_end, *np.zeros((2, *inputs.shape), bool))
