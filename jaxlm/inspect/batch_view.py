"""A batch's arrays and masks, with its tokens as text."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool

from jaxlm.errors import UserError
from jaxlm.inspect.origins import runs
from jaxlm.inspect.pipeline import Pipeline
from jaxlm.model import causal_mask, document_mask
from jaxlm.tokenizers import Tokenizer, token_labels

Spans = list[list[tuple[int, int]]]
"""A run-length encoded mask: for each query, the start and stop of every span of keys that it reads."""


@dataclass(frozen=True)
class RowView:
    row: int
    inputs: list[int]
    labels: list[int]
    input_pieces: list[str]
    label_pieces: list[str]
    positions: list[int]
    segment_ids: list[int]
    weights: list[float]
    """The loss mask."""
    causal_mask: Spans
    document_mask: Spans

    def first_event(self) -> int | None:
        """Where a document first ends, or else a prompt, which is the part most worth seeing."""
        changes = [*np.flatnonzero(np.diff(self.segment_ids)), *np.flatnonzero(np.diff(self.weights))]
        return int(changes[0]) if changes else None


@dataclass(frozen=True)
class BatchView:
    shape: tuple[int, int]
    real_share: float
    scored_share: float
    documents: int
    """This and the next two count the whole batch."""
    rows: list[RowView]


def view_batch(pipeline: Pipeline, rows: list[int] | None = None) -> BatchView:
    """View the given sequences, or all. The masks come from the functions that attention uses."""
    batch = pipeline.arrays
    count, length = batch.inputs.shape
    if outside := [row for row in rows or () if not 0 <= row < count]:
        raise UserError(f"The batch has no row {outside[0]}. Choose from 0 to {count - 1}.")
    causal = _spans(causal_mask(np.arange(length), np.arange(length), pipeline.window))  # type: ignore[arg-type]

    def view(row: int) -> RowView:
        inputs, labels, positions, segment_ids, weights = (array[row].tolist() for array in batch)
        if labels[:-1] == inputs[1:]:  # read as one text, so that a character cut at either end is whole
            pieces = pieces_of(pipeline.tokenizer, [*inputs, labels[-1]])
            texts = pieces[:-1], pieces[1:]
        else:
            texts = pieces_of(pipeline.tokenizer, inputs), pieces_of(pipeline.tokenizer, labels)
        documents = _spans(document_mask(batch.segment_ids[row]))  # type: ignore[arg-type]
        return RowView(row, inputs, labels, *texts, positions, segment_ids, weights, causal, documents)

    return BatchView(
        shape=(count, length),
        real_share=float(np.mean(batch.segment_ids != 0)),
        scored_share=float(np.mean(batch.weights != 0)),
        documents=sum(len(runs(np.asarray(row))) for row in batch.segment_ids),
        rows=[view(row) for row in (range(count) if rows is None else rows)],
    )


def first_with_boundary(pipeline: Pipeline) -> int:
    """The first sequence in which a document or a prompt ends, or else 0."""
    batch = pipeline.arrays
    return int(((np.diff(batch.segment_ids) != 0) | (np.diff(batch.weights) != 0)).any(axis=1).argmax())


def _spans(mask: Bool[np.ndarray, "time keys"]) -> Spans:
    return [runs(keys) for keys in np.asarray(mask)]


def pieces_of(tokenizer: Tokenizer | None, ids: list[int]) -> list[str]:
    if tokenizer is None:
        return list(map(str, ids))
    known = [0 <= id < tokenizer.vocab_size and id not in tokenizer.unassigned_ids for id in ids]
    texts = iter(token_labels(tokenizer, [id for id, is_known in zip(ids, known, strict=True) if is_known]))
    return [next(texts) if is_known else f"#{id}" for id, is_known in zip(ids, known, strict=True)]
