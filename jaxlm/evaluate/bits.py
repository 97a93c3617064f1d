"""Bits per byte: the measure that compares models across tokenizers."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import compress, islice
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxlm.corpus import Document
from jaxlm.errors import UserError
from jaxlm.evaluate.log_probs import Marked, Reach, for_scoring, score_tokens, size_of, window_of
from jaxlm.evaluate.scoring import document_start
from jaxlm.evaluate.seen import MOST_LEFT_OUT, Seen, seen_bytes, seen_share, stretches_of, trained_on
from jaxlm.intervals import FEWEST_ITEMS, Interval, Items
from jaxlm.languages import UNKNOWN_LANGUAGE
from jaxlm.model import LanguageModel
from jaxlm.prepare import PrepareConfig, document_texts
from jaxlm.prepare.duplicates import components, signatures, similar_pairs
from jaxlm.prepare.framing import encode_dialogue
from jaxlm.prepare.letters import folded, without_spans
from jaxlm.progress import progress_bar
from jaxlm.storage import fingerprint
from jaxlm.tokenizers import Tokenizer, well_formed
from jaxlm.tokenizers.chat import is_scored

DOCUMENTS_AT_ONCE = 4096
BLOCKS = 32  # few and long, so that neighbours are nearly independent
SHORTEST_BLOCK = 512
BOOK_BYTES = 100_000


@dataclass(frozen=True)
class TextScore:
    source: str
    documents: int
    tokens: int
    bytes: int
    """These two count what was scored."""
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
    left_out: float = 0.0
    """The share of the text's bytes that was not scored, because it had been trained on."""


class Example(NamedTuple):
    """A document to score."""

    text: str
    """What its scored tokens spell."""
    sequences: Sequence[Marked]
    """Empty for raw text, which is encoded when its turn comes."""
    article: str | None
    """Examples that share one are not independent."""
    prompt: str | None = None
    """What it replies to."""


def bits_per_byte(
    model: LanguageModel,
    sources: Mapping[str, Iterable[str | Document]],
    context: int | None = None,
    max_bytes: int | None = None,
) -> list[TextScore]:
    """Score each document alone, after the start token and with no end token. Of a chat, only the replies."""
    documents = {source: documents_to_score(texts, max_bytes) for source, texts in sources.items()}
    model = for_scoring(model, size_of(each.text for own in documents.values() for each in own))
    window = window_of(model, context)
    return [
        score_examples(model, source, _examples(model.tokenizer, own), Reach(window, window))
        for source, own in documents.items()
    ]


def text_row(
    model: LanguageModel, source: str, documents: Sequence[Document], reach: Reach, own: Seen, by_any: Seen
) -> dict[str, Any]:
    """A row of results: the score without what is seen `by_any` model, and how much this one trained on."""
    examples = _with_near_copies_tied(_examples(model.tokenizer, documents), by_any)
    language = documents[0].language
    return asdict(score_examples(model, source, examples, reach, by_any)) | {
        "language": None if language == UNKNOWN_LANGUAGE else language,
        "trained_on": trained_on(share_seen_of(examples, own), own),
    }


def _with_near_copies_tied(examples: Sequence[Example], seen: Seen) -> list[Example]:
    """Give near copies of prose one `article`. What is left out, such as a menu, makes no two alike."""
    loose = {number: each.text for number, each in enumerate(examples) if not (each.article or each.prompt)}
    texts = [without_spans(text, stretches_of(text, seen)).strip() or text for text in loose.values()]
    rows = np.concatenate([signatures([]), *(signatures([text]) for text in texts)])
    pairs = similar_pairs(rows, np.arange(len(texts)), PrepareConfig().similarity)
    firsts = dict(zip(loose, components(len(texts), pairs).tolist(), strict=True))
    return [
        each._replace(article=f"copies of {firsts[number]}") if number in firsts else each
        for number, each in enumerate(examples)
    ]


def share_seen_of(examples: Sequence[Example], seen: Seen | None) -> float:
    return seen_share([each.text for each in examples], seen, [each.prompt for each in examples])


def score_examples(
    model: LanguageModel,
    source: str,
    examples: Sequence[Example],
    reach: Reach,
    seen: Seen | None = None,
    unit: str = "documents",
) -> TextScore:
    """Bits per byte. Stretches that are `seen` are read as context, and their bits and bytes do not count."""
    texts = [each.text for each in examples]
    left_out = share_seen_of(examples, seen)
    if left_out > MOST_LEFT_OUT:
        seen, left_out = None, 0.0
    keys = [each.article or index for index, each in enumerate(examples)]
    blocks = _block_counts([len(text.encode()) for text in texts], keys)
    bits: list[float] = []
    weights: list[float] = []
    owners: list[Hashable] = []
    tokens, lossy = 0.0, 0
    for index, (ids, log_probs) in enumerate(_token_log_probs(model, examples, reach)):
        lossy += model.tokenizer.decode(ids) != texts[index]
        counts = ~seen_bytes(texts[index], seen, examples[index].prompt)
        sums = _block_sums(model.tokenizer, ids, -log_probs / math.log(2), counts, blocks[index])
        for block, (own_bits, own_tokens, own_bytes) in enumerate(sums):
            if own_bytes:
                bits.append(own_bits)
                weights.append(own_bytes)
                owners.append((index, block) if blocks[index] > 1 else keys[index])
                tokens += own_tokens
    if not tokens:
        raise UserError(f"{source} holds nothing to score. Give text, or chats with a reply.")
    data = fingerprint([texts, weights])
    items = Items(bits, weights, "blocks" if max(blocks) > 1 else unit, data, higher_is_better=False)
    items = items.grouped(owners, "prompts" if unit == "chats" else "articles")
    return TextScore(
        source=source,
        documents=len(examples),
        tokens=max(1, round(tokens)),
        bytes=round(sum(weights)),
        loss=math.fsum(bits) * math.log(2) / max(1, round(tokens)),
        bits_per_byte=items.value,
        lossy_documents=lossy,
        interval=items.interval,
        window=reach.window,
        dtype=np.dtype(model.config.compute_dtype).name,
        items=items,
        left_out=left_out,
    )


def _token_log_probs(
    model: LanguageModel, examples: Sequence[Example], reach: Reach
) -> Iterator[tuple[list[int], Float[np.ndarray, " token"]]]:
    """Each example's scored ids, with their log-probabilities."""
    for first in range(0, len(examples), DOCUMENTS_AT_ONCE):
        encoded = [
            each.sequences or _encode_text(model.tokenizer, each.text)
            for each in examples[first : first + DOCUMENTS_AT_ONCE]
        ]
        flat = [sequence for sequences in encoded for sequence in sequences]
        with progress_bar("Scoring tokens", sum(sum(scored) for _, scored in flat)) as advance:
            scores = iter(score_tokens(model, flat, reach, advance))
        for sequences in encoded:
            own = [found.log_probs for found in islice(scores, len(sequences))]
            yield _scored_ids(sequences), np.concatenate([[], *own])


def _block_counts(sizes: Sequence[int], keys: Sequence[Hashable]) -> list[int]:
    """How many blocks each document is cut into, by bytes, where documents are too few for an interval."""
    if len(set(keys)) >= FEWEST_ITEMS:
        return [1] * len(sizes)
    shortest = FEWEST_ITEMS * SHORTEST_BLOCK if len(sizes) == 1 else BOOK_BYTES
    block = max(SHORTEST_BLOCK, sum(sizes) // BLOCKS)
    return [max(1, size // block) if size >= shortest else 1 for size in sizes]


def _block_sums(
    tokenizer: Tokenizer,
    ids: list[int],
    bits: Float[np.ndarray, " token"],
    counts: Bool[np.ndarray, " byte"],
    blocks: int,
) -> list[list[float]]:
    """The bits, tokens and bytes that count in each block. A token's bits are spread over its bytes."""
    if blocks == 1 and counts.all():
        return [[float(bits.sum()), len(ids), float(len(counts))]]
    ends = np.cumsum([0, *(len(tokenizer.token_bytes(id)) for id in ids)])
    places = np.linspace(0, ends[-1], len(counts) + 1)  # a tokenizer may spell an extra space
    per_byte = [np.diff(np.interp(places, ends, sums)) for sums in (np.cumsum([0, *bits]), range(len(ends)))]
    firsts = np.linspace(0, len(counts), blocks + 1).round().astype(int)[:-1]
    return np.add.reduceat(np.stack([*per_byte, np.ones(len(counts))], 1) * counts[:, None], firsts).tolist()


def documents_to_score(texts: str | Iterable[str | Document], max_bytes: int | None) -> list[Document]:
    """A source's first `max_bytes`, with each document once: a repeat is no new evidence."""
    room, documents = max_bytes or math.inf, dict[Hashable, Document]()
    for text in [texts] if isinstance(texts, str) else texts:
        document = Document(well_formed(text)) if isinstance(text, str) else text
        key, data = _repeat_key(document), document.text.encode()
        if key in documents:
            continue
        if len(data) > room and not document.is_dialogue:
            document = replace(document, text=data[: int(room)].decode(errors="ignore"))
        documents[key] = document
        room -= len(data)
        if room <= 0:
            break
    return list(documents.values())


def _repeat_key(document: Document) -> Hashable:
    """The same for copies that differ only in spacing, case or punctuation."""
    turns = [{**turn, "content": None} for turn in document.messages or ()]
    return folded(document.text) or document.text, str(turns)


def searched_texts(tokenizer: Tokenizer, document: Document) -> list[str]:
    """What to look for in training: the text that is scored, and a dialogue's prompt."""
    return list(filter(None, [_scored_text(tokenizer, document), _prompt(document)]))


def _prompt(document: Document) -> str | None:
    return document_texts(document)[0] if document.is_dialogue else None


def _scored_text(tokenizer: Tokenizer, document: Document) -> str:
    """A document's text, or a dialogue's replies."""
    if not document.is_dialogue:
        return document.text
    replies = list(filter(is_scored, document.messages or ()))
    if document.rejected or any(turn.get("tool_calls") or turn.get("reasoning_content") for turn in replies):
        return tokenizer.decode(_scored_ids(_encode_replies(tokenizer, document)))  # as the template has them
    return document.response or "".join(turn["content"] for turn in replies)


def _examples(tokenizer: Tokenizer, documents: Sequence[Document]) -> list[Example]:
    return [
        Example(
            _scored_text(tokenizer, each),
            _encode_replies(tokenizer, each) if each.is_dialogue else (),
            each.article,
            _prompt(each),
        )
        for each in documents
    ]


def _scored_ids(sequences: Sequence[Marked]) -> list[int]:
    return [id for sequence in sequences for id in compress(*sequence)]


def _encode_text(tokenizer: Tokenizer, text: str) -> list[Marked]:
    ids = tokenizer.encode(text)
    return [(document_start(tokenizer) + ids, [False] + [True] * len(ids))]


def _encode_replies(tokenizer: Tokenizer, document: Document) -> list[Marked]:
    sequences = encode_dialogue(document, tokenizer, PrepareConfig())[: 1 if document.rejected else None]
    control = set(tokenizer.control_tokens.values()) - {tokenizer.unk_id}
    return [
        (ids, [flag and id not in control for id, flag in zip(ids, flags, strict=True)])
        for ids, flags in sequences
    ]
