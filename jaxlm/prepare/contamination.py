"""Decontamination of a finished store: what its training split holds, and a copy without test text."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from jaxtyping import Bool, Int

from jaxlm.data.documents import TokenizedDocuments
from jaxlm.errors import UserError
from jaxlm.prepare.letters import Span, byte_spans
from jaxlm.prepare.overlap import Chosen, Hits, Passages, texts_fingerprint
from jaxlm.prepare.store import MANIFEST, VALIDATION, TokenStore, open_store, read_manifest
from jaxlm.prepare.writing import Chunk, Group, make_once, write_store
from jaxlm.progress import track
from jaxlm.storage import as_damage
from jaxlm.tokenizers import Tokenizer
from jaxlm.workers import Workers, parallel_map

TOKENS_AT_ONCE = 1 << 20

T = TypeVar("T")
Tokens = Int[np.ndarray, "tokens"]
Block = tuple[Tokens, Int[np.ndarray, "documents+1"]]
"""A run of whole documents: their tokens and their offsets."""


def held_passages(
    store: TokenStore, tokenizer: Tokenizer, passages: Passages, workers: Workers = None
) -> Chosen:
    """Which of these passages the store's training split holds."""
    held = np.zeros(len(passages), bool)
    for numbers in _search(store, _Searcher(tokenizer, passages.held_by), workers) if passages else ():
        held[numbers] = True
    return held


def trained_shares(
    store: TokenStore, tokenizer: Tokenizer, texts: Sequence[str], workers: Workers = None
) -> list[float]:
    """For each text, the share of its characters that training holds, apart from what the texts share."""
    passages = Passages(_as_stored(texts, tokenizer))
    stretches = passages.stretches(held_passages(store, tokenizer, passages, workers) & passages.distinctive)
    return [
        sum(end - start for start, end in spans) / max(1, len(text))
        for text, spans in zip(passages.texts, stretches, strict=True)
    ]


def without_test_text(
    store: TokenStore,
    tokenizer: Tokenizer,
    test_texts: Sequence[str],
    folder: Path | str,
    workers: Workers = None,
) -> TokenStore:
    """The store itself if its training split holds none of these, or else a copy in `folder` without them."""
    folder, tests = Path(folder).expanduser().absolute(), texts_fingerprint(test_texts)
    origin = [store.fingerprint, tests]
    if not (folder / MANIFEST).exists():
        if read_manifest(store.folder)["test_texts"] == tests:
            return store
        removals = _plan_removals(store, tokenizer, Passages(_as_stored(test_texts, tokenizer)), workers)
        if not any(removal.spans for removal in removals.values()):
            return store
        make_once(folder, lambda work: _write_copy(store, removals, folder, origin))
    with as_damage(folder / MANIFEST):
        if read_manifest(folder)["made_from"].get("test text") != origin:
            raise UserError(f"{folder} holds another preparation. Choose another folder, or delete that one.")
    return open_store(folder, tokenizer)


@dataclass(frozen=True, eq=False)
class _Searcher(Generic[T]):
    tokenizer: Tokenizer
    search: Callable[[list[str]], T]

    @cached_property
    def controls(self) -> list[int]:
        return [*self.tokenizer.control_tokens.values(), *self.tokenizer.unassigned_ids]

    @cached_property
    def _spellings(self) -> np.ndarray:
        """Joining tokens' bytes is many times faster than decoding. A control token ends a line."""
        special = dict.fromkeys(self.controls, b"\n") | {self.tokenizer.unk_id: b""}
        ids = range(self.tokenizer.vocab_size)
        return np.array([special[i] if i in special else self.tokenizer.token_bytes(i) for i in ids], object)

    def spell(self, tokens: Tokens) -> list[bytes]:
        return self._spellings[tokens].tolist()

    def __call__(self, block: Block) -> T:
        spelt = self.spell(block[0])
        bounds = pairwise(block[1].tolist())
        return self.search([b"".join(spelt[start:end]).decode(errors="replace") for start, end in bounds])


def _search(store: TokenStore, searcher: _Searcher[T], workers: Workers) -> Iterator[T]:
    """A result for each block of each language, in the order of `_block_bounds`."""
    bounds = [(each, *own) for each in store.train.values() for own in _block_bounds(each)]
    blocks = (_block(*each) for each in bounds)
    return iter(track(parallel_map(searcher, blocks, workers), "Looking for scored text", len(bounds)))


def _block_bounds(documents: TokenizedDocuments) -> list[Span]:
    marks = documents.offsets.searchsorted(np.arange(0, documents.offsets[-1], TOKENS_AT_ONCE))
    return list(pairwise(sorted({*marks.tolist(), len(documents.offsets) - 1})))


def _block(documents: TokenizedDocuments, first: int, end: int) -> Block:
    offsets = documents.offsets[first : end + 1]
    return np.asarray(documents.tokens[offsets[0] : offsets[-1]]), offsets - offsets[0]


def _as_stored(texts: Sequence[str], tokenizer: Tokenizer) -> Sequence[str]:
    """The texts without what the tokenizer does not know, which the store lacks too."""
    if tokenizer.unk_id is None:
        return texts

    def known(ids: list[int]) -> str:
        return b"".join(tokenizer.token_bytes(id) for id in ids if id != tokenizer.unk_id).decode(
            errors="replace"
        )

    return ["\n".join(map(known, tokenizer.encode_batch(text.split("\n")))) for text in texts]


@dataclass(frozen=True, eq=False)
class _Removal:
    """What goes from one language's training split."""

    spans: list[Span]
    lengths: Int[np.ndarray, "documents"]
    """What is left of each document."""
    counts: dict[str, int]


def _plan_removals(
    store: TokenStore, tokenizer: Tokenizer, passages: Passages, workers: Workers
) -> dict[str, _Removal]:
    if not passages:
        return {}
    searcher = _Searcher(tokenizer, passages.find)
    found, removals = iter(list(_search(store, searcher, workers))), {}
    for name, documents in store.train.items():
        hits = np.concatenate([next(found) + np.array([first, 0]) for first, _ in _block_bounds(documents)])
        removals[name] = _plan_removal(documents, hits, passages, searcher)
    return removals


def _plan_removal(
    documents: TokenizedDocuments, hits: Hits, passages: Passages, searcher: _Searcher[Hits]
) -> _Removal:
    def is_prose(number: int) -> bool:
        span = slice(*documents.offsets[number : number + 2])
        return documents.scored is None or bool(documents.scored[span].all())

    prose = set(filter(is_prose, np.unique(hits[:, 0]).tolist()))
    dialogues = passages.leaking_dialogues(hits[~np.isin(hits[:, 0], list(prose))])
    if documents.paired:
        dialogues = np.union1d(dialogues, dialogues ^ 1)
    spans, lengths, counts = [], documents.lengths, {"documents": 0, "trimmed": 0, "bytes": 0}
    for number in sorted({*prose, *dialogues.tolist()}):
        tokens, _ = _block(documents, number, number + 1)
        spelt, is_text = searcher.spell(tokens), ~np.isin(tokens, searcher.controls)
        sizes = np.array([len(each) for each in spelt])
        goes = _in_test_text(spelt, passages) & is_text if number in prose else is_text
        if not any(spelt[place].strip() for place in np.flatnonzero(is_text & ~goes)):
            goes = np.ones(len(tokens), bool)
        lengths[number] -= goes.sum()
        counts["trimmed" if lengths[number] else "documents"] += 1
        counts["bytes"] += int(sizes[goes & is_text].sum())
        edges = documents.offsets[number] + np.flatnonzero(np.diff(goes, prepend=False, append=False))
        spans += [(start, end) for start, end in edges.reshape(-1, 2).tolist()]
    counts["documents"] //= 1 + documents.paired
    return _Removal(spans, lengths, counts)


def _in_test_text(spelt: list[bytes], passages: Passages) -> Bool[np.ndarray, "tokens"]:
    text = b"".join(spelt).decode(errors="replace")
    (spans,) = passages.stretches_in([text], passages.distinctive)
    bounds, goes = np.cumsum([0, *map(len, spelt)]), np.zeros(len(spelt), bool)
    for start, end in byte_spans(text, spans):
        goes[bounds.searchsorted(start, "right") - 1 : bounds.searchsorted(end)] = True
    return goes


def _write_copy(store: TokenStore, removals: dict[str, _Removal], folder: Path, origin: list[str]) -> None:
    if not any(removal.lengths.any() for removal in removals.values()):
        raise UserError(
            f"Every document in {store.place} holds text that will be scored. "
            "Train on other text, or score other text."
        )
    groups, chunks = [], []
    for split, languages in ("train", store.train), ("validation", store.validation):
        for name, each in languages.items():
            removal = removals[name] if split == "train" else _Removal([], each.lengths, {"bytes": 0})
            lengths = removal.lengths[removal.lengths > 0]
            if len(lengths):
                size = max(each.text_bytes - removal.counts["bytes"], 1)
                groups.append(Group(split, name, lengths, size, each.scored is not None, each.paired))
                chunks.append(_chunks_outside(removal.spans, each, split, name))

    manifest = read_manifest(store.folder)
    about = {
        "has_chats": store.has_chats,
        "test_texts": origin[1],
        "made_from": manifest["made_from"] | {"test text": origin},
        "report": _report_after(store, removals),
    }
    with (store.folder / VALIDATION).open("rb") as lines:
        write_store(folder, groups, chain(*chunks), lines, np.dtype(manifest["dtype"]), about)


def _chunks_outside(
    spans: list[Span], documents: TokenizedDocuments, split: str, name: str
) -> Iterator[Chunk]:
    for (_, start), (end, _) in pairwise([(0, 0), *spans, (len(documents.tokens), 0)]):
        for first in range(start, end, TOKENS_AT_ONCE):
            piece = slice(first, min(first + TOKENS_AT_ONCE, end))
            scored = None if documents.scored is None else documents.scored[piece]
            yield Chunk(split, name, documents.tokens[piece], scored)


def _report_after(store: TokenStore, removals: dict[str, _Removal]) -> dict[str, Any]:
    report = copy.deepcopy(store.report)
    for name, removal in removals.items():
        for counts in filter(None, (report, report["languages"].get(name))):
            before = counts.get("test_text", {})
            counts["test_text"] = {key: before.get(key, 0) + count for key, count in removal.counts.items()}
            counts["documents_kept"] -= removal.counts["documents"]
            counts["bytes_kept"] = max(counts["bytes_kept"] - removal.counts["bytes"], 0)
            counts["tokens"] -= sum(end - start for start, end in removal.spans)
            if counts["test_text"]["documents"]:
                counts["dropped"]["test_text"] = counts["test_text"]["documents"]
    return report
