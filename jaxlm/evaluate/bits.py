"""Bits per byte: the measure that compares models across tokenizers."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, islice

import numpy as np
from jaxtyping import Float

from jaxlm.corpus import Document
from jaxlm.errors import UserError
from jaxlm.evaluate.log_probs import for_scoring, score_tokens, window_of
from jaxlm.evaluate.scoring import document_start
from jaxlm.intervals import FEWEST_ITEMS, Interval, Items
from jaxlm.model import LanguageModel
from jaxlm.prepare import PrepareConfig
from jaxlm.prepare.framing import encode_dialogue
from jaxlm.progress import progress_bar
from jaxlm.storage import fingerprint
from jaxlm.tokenizers import Tokenizer, well_formed
from jaxlm.tokenizers.chat import is_scored

DOCUMENTS_AT_ONCE = 4096
BLOCKS = 32  # few and long, so that neighbours are nearly independent
SHORTEST_BLOCK = 512
BOOK_BYTES = 100_000

Marked = tuple[list[int], list[bool]]


@dataclass(frozen=True)
class TextScore:
    source: str
    documents: int
    tokens: int
    bytes: int
    loss: float
    """Nats per token."""
    bits_per_byte: float
    lossy_documents: int
    """Those that do not round-trip. With any, the figure is for other text than was given, often too low."""
    interval: Interval | None
    """95%, of the bits per byte. None with too few items."""
    window: int
    dtype: str
    items: Items = field(repr=False)
    """Bits and bytes of each document, article or block."""


def bits_per_byte(
    model: LanguageModel,
    sources: Mapping[str, Iterable[str | Document]],
    context: int | None = None,
    max_bytes: int | None = None,
) -> list[TextScore]:
    """Score each document alone, after the start token and with no end token. Of a chat, only the replies."""
    model, window = for_scoring(model), window_of(model, context)
    return [
        _score_source(model, source, list(first_bytes(texts, max_bytes)), window)
        for source, texts in sources.items()
    ]


def _score_source(model: LanguageModel, source: str, documents: Sequence[Document], window: int) -> TextScore:
    texts = [_scored_text(model.tokenizer, document) for document in documents]
    sizes = [len(text.encode()) for text in texts]
    keys = [each.article or index for index, each in enumerate(documents)]
    blocks = _block_counts(sizes, keys)
    bits: list[float] = []
    weights: list[float] = []
    owners: list[Hashable] = []
    tokens = lossy = 0
    for first in range(0, len(documents), DOCUMENTS_AT_ONCE):
        encoded = [_encode(model.tokenizer, each) for each in documents[first : first + DOCUMENTS_AT_ONCE]]
        flat = [row for rows in encoded for row in rows]
        with progress_bar("Scoring tokens", sum(sum(scored) for _, scored in flat)) as advance:
            scores = iter(score_tokens(model, flat, window, advance))
        for index, rows in enumerate(encoded, first):
            ids = _scored_ids(rows)
            log_probs = np.concatenate([[], *(found.log_probs for found in islice(scores, len(rows)))])
            tokens, lossy = tokens + len(ids), lossy + (model.tokenizer.decode(ids) != texts[index])
            if sizes[index]:
                cuts = np.linspace(0, sizes[index], blocks[index] + 1).round()
                bits += _between(cuts, -log_probs / math.log(2), ids, model.tokenizer)
                weights += np.diff(cuts).tolist()
                owners += [(index, cut) for cut in cuts[1:]] if blocks[index] > 1 else [keys[index]]
    if not (tokens and weights):
        raise UserError(f"{source} holds nothing to score. Give text, or chats with a reply.")
    unit = "blocks" if max(blocks) > 1 else "documents"
    data = fingerprint([[each.text for each in documents], weights])
    items = Items(bits, weights, unit, data, higher_is_better=False).grouped(owners, "articles")
    return TextScore(
        source=source,
        documents=len(documents),
        tokens=tokens,
        bytes=sum(sizes),
        loss=math.fsum(bits) * math.log(2) / tokens,
        bits_per_byte=items.value,
        lossy_documents=lossy,
        interval=items.interval,
        window=window,
        dtype=np.dtype(model.config.compute_dtype).name,
        items=items,
    )


def _block_counts(sizes: Sequence[int], keys: Sequence[Hashable]) -> list[int]:
    """Where documents are too few to resample, a lone one or a book is cut. The tokenizer has no say."""
    if len(set(keys)) >= FEWEST_ITEMS:
        return [1] * len(sizes)
    shortest = FEWEST_ITEMS * SHORTEST_BLOCK if len(sizes) == 1 else BOOK_BYTES
    block = max(SHORTEST_BLOCK, sum(sizes) // BLOCKS)
    return [max(1, size // block) if size >= shortest else 1 for size in sizes]


def _between(
    cuts: Float[np.ndarray, " block+1"],
    bits: Float[np.ndarray, " token"],
    ids: list[int],
    tokenizer: Tokenizer,
) -> list[float]:
    """The bits between byte offsets. A token that lies across a cut is shared by its bytes."""
    if len(cuts) == 2:
        return [float(bits.sum())]
    ends = np.cumsum([0, *(len(tokenizer.token_bytes(id)) for id in ids)])
    return np.diff(np.interp(cuts * ends[-1] / cuts[-1], ends, np.cumsum([0, *bits]))).tolist()


def first_bytes(texts: str | Iterable[str | Document], max_bytes: int | None) -> Iterator[Document]:
    """The part of a source that is scored."""
    room = max_bytes or math.inf
    for text in [texts] if isinstance(texts, str) else texts:
        document = Document(well_formed(text)) if isinstance(text, str) else text
        data = document.text.encode()
        if len(data) > room and not document.is_dialogue:
            document = replace(document, text=data[: int(room)].decode(errors="ignore"))
        yield document
        if (room := room - len(data)) <= 0:
            return


def _scored_text(tokenizer: Tokenizer, document: Document) -> str:
    if not document.is_dialogue:
        return document.text
    replies = list(filter(is_scored, document.messages or ()))
    if document.rejected or any(turn.get("tool_calls") or turn.get("reasoning_content") for turn in replies):
        return tokenizer.decode(_scored_ids(_encode(tokenizer, document)))  # as the template spells them
    return document.response or "".join(turn["content"] for turn in replies)


def _scored_ids(rows: Sequence[Marked]) -> list[int]:
    return [id for row in rows for id in compress(*row)]


def _encode(tokenizer: Tokenizer, document: Document) -> list[Marked]:
    if document.is_dialogue:
        rows = encode_dialogue(document, tokenizer, PrepareConfig())[: 1 if document.rejected else None]
        control = set(tokenizer.control_tokens.values()) - {tokenizer.unk_id}
        return [
            (ids, [flag and id not in control for id, flag in zip(ids, flags, strict=True)])
            for ids, flags in rows
        ]
    ids = tokenizer.encode(document.text)
    return [(document_start(tokenizer) + ids, [False] + [True] * len(ids))]
