"""Tokenized documents, as flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np
from jaxtyping import Int, Shaped


@dataclass(frozen=True, eq=False)
class TokenizedDocuments:
    """Documents end to end: number i is `tokens[offsets[i] : offsets[i + 1]]`."""

    tokens: Int[np.ndarray, "tokens"]
    """Take slices: for the training split of a large store in a bucket, this is a `RangedArray`."""
    offsets: Int[np.ndarray, "documents+1"]
    scored: Shaped[np.ndarray, "tokens"] | None = None
    """Whether each token counts as a label, or its weight as one. None when all count once."""
    text_bytes: int = 0
    paired: bool = False
    """Whether documents 2k and 2k + 1 are the chosen and the rejected side of a preference."""

    @property
    def lengths(self) -> Int[np.ndarray, "documents"]:
        return np.diff(self.offsets)

    @classmethod
    def from_lists(
        cls, documents: Sequence[Sequence[int]], scored: Sequence[Sequence[float]] | None = None
    ) -> Self:
        """From each document's ids, and perhaps a flag or a real-valued loss weight for each of them."""
        lengths = [len(ids) for ids in documents]
        weights = None
        if scored is not None:
            if [len(each) for each in scored] != lengths:
                raise ValueError("`scored` needs one flag or weight for each token of each document.")
            weights = np.array(list(chain.from_iterable(scored)))
            if not np.isfinite(weights).all():
                raise ValueError("`scored` holds a weight that is not finite.")
        tokens = np.fromiter(chain.from_iterable(documents), np.uint32)
        return cls(tokens, np.cumsum([0, *lengths], dtype=np.int64), weights)
