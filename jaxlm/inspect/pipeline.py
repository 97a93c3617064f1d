"""A training pipeline to inspect: a batch in any form, its model and loss, and its documents."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxlm.data import Batch, positions_in_document
from jaxlm.errors import UserError
from jaxlm.tokenizers import Tokenizer

FIELD_NAMES = {
    "inputs": ("inputs", "input_ids", "x"),
    "labels": ("labels", "targets", "y"),
    "positions": ("positions", "position_ids"),
    "segment_ids": ("segment_ids", "attention_mask"),
    "weights": ("weights", "loss_mask"),
}


@dataclass(frozen=True, eq=False)
class Pipeline:
    batch: Any
    """A `Batch`, or a dict or named tuple of `[batch, time]` arrays. Only inputs and labels are required."""
    model: Callable[[Any], Any] | None = None
    """From such a batch to logits or hidden states, `[batch, time, ...]`, with dropout off."""
    loss: Callable[[Any], Any] | None = None
    """From such a batch to a number, or a sum and a count. Without it, the weights are trusted."""
    documents: Sequence[Sequence[int]] | None = None
    """The ids that the batch was made from, with their start and end tokens."""
    scored: Sequence[Sequence[bool]] | None = None
    """For each token of `documents`, false if it is part of a prompt."""
    end_id: int | None = None
    """Without `documents`: the token that stands between documents, and nowhere else."""
    pad_id: int | None = None
    """Without `documents`: the padding token."""
    ignore_id: int = -100
    """A label that the loss skips. Negative labels always count as skipped."""
    isolate: bool = True
    """False if documents that share a sequence are meant to attend to each other."""
    window: int | None = None
    """The model's sliding window, for drawing its causal mask."""
    tokenizer: Tokenizer | None = None
    """For showing tokens as text."""

    @cached_property
    def fields(self) -> dict[str, Any]:
        if hasattr(self.batch, "_asdict"):
            return self.batch._asdict()
        if isinstance(self.batch, Mapping):
            return dict(self.batch)
        raise UserError(
            f"The batch is a {type(self.batch).__name__}. Give a Batch, or a dict with inputs and labels."
        )

    @cached_property
    def names(self) -> dict[str, str]:
        """What the batch calls each field of `Batch` that it has."""
        held = [name for name, value in self.fields.items() if value is not None]
        names = {field: name for field, known in FIELD_NAMES.items() for name in known[::-1] if name in held}
        for field in ("inputs", "labels"):
            if field not in names:
                raise UserError(f"The batch has no {field}. Name them {' or '.join(FIELD_NAMES[field])}.")
        return names

    @cached_property
    def arrays(self) -> Batch:
        """The batch as NumPy arrays, with missing fields filled in. Skipped labels have weight 0."""
        given = {field: np.asarray(self.fields[name]) for field, name in self.names.items()}
        inputs, labels = given["inputs"], given["labels"]
        for field, array in given.items():
            if array.ndim != 2 or array.shape != inputs.shape or not array.size:
                raise UserError(
                    f"The batch's {self.names[field]} has the shape {array.shape}. "
                    "Give every array the same two axes, [batch, time]."
                )
        if inputs.dtype.kind not in "iu" or labels.dtype.kind not in "iu":
            raise UserError("The batch's inputs and labels are not integers. Give token ids.")
        inputs, labels = inputs.astype(np.int64), labels.astype(np.int64)
        segment_ids = given.get("segment_ids", np.ones_like(inputs)).astype(np.int64)
        weights = given.get("weights", 1.0) * ((labels >= 0) & (labels != self.ignore_id))
        positions = given.get("positions", positions_in_document(segment_ids))
        return Batch(inputs, labels, positions, segment_ids, weights.astype(np.float32))

    def changed(self, **arrays: np.ndarray) -> Any:
        """The batch in its original form, with some of its fields replaced."""
        new = {
            name: _like(self.fields[name], arrays[field])
            for field, name in self.names.items()
            if field in arrays
        }
        return self.batch._replace(**new) if hasattr(self.batch, "_replace") else self.fields | new


def _like(old: Any, new: np.ndarray) -> Any:
    new = new.astype(np.asarray(old).dtype)
    return jax.numpy.asarray(new) if isinstance(old, jax.Array) else new
