"""A source is one language's or one collection's tokens, laid out in sequences."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from jaxlm.data.batch import Batch
from jaxlm.data.config import DataConfig
from jaxlm.data.documents import TokenizedDocuments
from jaxlm.data.layouts import (
    Layout,
    Stretch,
    Windows,
    best_fit,
    document_spans,
    in_batches,
    long_chats,
    one_per_row,
)
from jaxlm.errors import UserError

PACKING_KEYS = {"layout", "isolate", "drop_long_chats"}
_packings: WeakKeyDictionary[TokenizedDocuments, dict[tuple[int, str], tuple[Layout, int, int]]]
_packings = WeakKeyDictionary()
"""A cache of layouts. Packing a large source is slow, and a run asks for it many times."""


@dataclass(frozen=True)
class Source:
    """A named part of the mixture, and its sequences."""

    name: str
    documents: TokenizedDocuments
    layout: Layout
    dropped: int = 0
    """Chats that were too long for a sequence."""
    dropped_tokens: int = 0

    @property
    def tokens(self) -> int:
        """The number of tokens that were not dropped."""
        return len(self.documents.tokens) - self.dropped_tokens

    @property
    def text_bytes(self) -> float:
        return self.documents.text_bytes * (self.tokens / max(1, len(self.documents.tokens)))


def lay_out(name: str, documents: TokenizedDocuments, config: DataConfig, length: int) -> Source:
    if config.layout == "windows" or (config.layout == "auto" and documents.scored is None):
        return Source(name, documents, _windows(name, documents, config.stride or length, length))
    known, key = _packings.setdefault(documents, {}), (length, config.model_dump_json(include=PACKING_KEYS))
    if key not in known:
        known[key] = _pack(name, documents, config, length)
    return Source(name, documents, *known[key])


def _pack(
    name: str, documents: TokenizedDocuments, config: DataConfig, length: int
) -> tuple[Layout, int, int]:
    """The sequences, and how many chats and tokens fit none."""
    if documents.paired:
        if not config.isolate:
            raise UserError("A rejected reply must not read the chosen one. Leave data.isolate on.")
        whole, kind = replace(documents, offsets=documents.offsets[::2]), "pairs"  # a pair shares a sequence
    else:
        whole, kind = documents, "chats"
    too_long = long_chats(whole, length)
    lengths = whole.lengths[too_long]
    if too_long and not config.drop_long_chats:
        raise UserError(
            f"{len(too_long):,} of the {len(whole.lengths):,} {kind} in {name} do not fit a sequence of "
            f"{length:,} tokens (the longest has {lengths.max():,}). "
            "Raise data.length, or set data.drop_long_chats=true."
        )
    spans = np.delete(document_spans(whole.offsets), too_long, axis=0)
    layout = (one_per_row if config.layout == "buckets" else best_fit)(spans, length)
    return layout, len(too_long), int(lengths.sum())


def _windows(name: str, documents: TokenizedDocuments, stride: int, length: int) -> Windows:
    if documents.scored is not None:
        raise UserError(
            f'Windows would cut the replies of {name} from their prompts. Use data.layout="packed".'
        )
    if stride > length:
        raise UserError(
            f"data.stride={stride} would skip text. Set it to the sequence's length, {length}, or less."
        )
    return Windows(len(documents.tokens), length, stride)


def every_sequence(split: Mapping[str, TokenizedDocuments], config: DataConfig, length: int) -> list[Stretch]:
    """Sequences that hold every label of a split exactly once, in order."""
    unstrided = config.model_copy(update={"stride": None})
    sources = [lay_out(name, documents, unstrided, length) for name, documents in split.items()]
    return [(source.documents, source.layout[row]) for source in sources for row in range(len(source.layout))]


def single_pass(
    split: Mapping[str, TokenizedDocuments], config: DataConfig, length: int, batch_size: int
) -> Iterator[Batch]:
    """One epoch over a split, in order."""
    return in_batches(every_sequence(split, config, length), batch_size, length, config.isolate)
