"""Tokenized documents, as flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np
from jaxtyping import Bool, Int


@dataclass(frozen=True, eq=False)
class TokenizedDocuments:
    """Documents end to end: number i is `tokens[offsets[i] : offsets[i + 1]]`."""

    tokens: Int[np.ndarray, "tokens"]
    """Take slices: for the training split of a large store in a bucket, this is a `RangedArray`."""
    offsets: Int[np.ndarray, "documents+1"]
    scored: Bool[np.ndarray, "tokens"] | None = None
    """Whether each token counts as a label. None when all do."""
    text_bytes: int = 0
    paired: bool = False
    """Whether documents 2k and 2k + 1 are the chosen and the rejected side of a preference."""

    @property
    def lengths(self) -> Int[np.ndarray, "documents"]:
        return np.diff(self.offsets)

    @classmethod
    def from_lists(
        cls, documents: Sequence[Sequence[int]], scored: Sequence[Sequence[bool]] | None = None
    ) -> Self:
        lengths = [len(ids) for ids in documents]
        if scored is not None and [len(flags) for flags in scored] != lengths:
            raise ValueError("`scored` needs one flag for each token of each document.")
        return cls(
            tokens=np.fromiter(chain.from_iterable(documents), np.uint32),
            offsets=np.cumsum([0, *lengths], dtype=np.int64),
            scored=None if scored is None else np.fromiter(chain.from_iterable(scored), bool),
        )
