"""Test text in a finished store: which of it the training split holds, and a copy of the store without it."""

import codecs
import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from jaxlm.data.documents import TokenizedDocuments
from jaxlm.errors import UserError
from jaxlm.prepare.letters import TERMINATORS, letters_of
from jaxlm.prepare.overlap import SHORT, WHOLE, Hits, Passages, is_worth_trimming, texts_fingerprint
from jaxlm.prepare.store import MANIFEST, VALIDATION, TokenStore, open_store, read_manifest
from jaxlm.prepare.writing import Chunk, Group, make_once, write_store
from jaxlm.progress import track
from jaxlm.storage import as_damage
from jaxlm.tokenizers import Tokenizer
from jaxlm.workers import Workers, parallel_map

TOKENS_AT_ONCE = 1 << 20
LONGEST_LINE_TOKENS = 256

Tokens = Int[np.ndarray, "tokens"]
Span = tuple[int, int]


def trained_shares(
    store: TokenStore, tokenizer: Tokenizer, texts: Sequence[str], workers: Workers = None
) -> list[float]:
    """For each text, the share of its letters that the store's training split holds."""
    if not (found := _search(store, tokenizer, texts, workers)):
        return [0.0] * len(texts)
    passages, is_held = found.searcher.passages, np.zeros(len(found.is_stock) + 1, bool)
    is_held[found.hits[:, 1]] = True
    # The shortest lines are worth removing, and too likely by chance to show that a text was trained on.
    is_held = is_held[:-1] & ~found.is_stock & (passages.lengths >= SHORT)
    return [passages.share_held(text, is_held, found.wholes) for text in _as_stored(texts, tokenizer)]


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
        found = _search(store, tokenizer, test_texts, workers)
        if not found or not len(found.holders):
            return store
        make_once(folder, lambda work: _write_copy(store, found, folder, origin))
    with as_damage(folder / MANIFEST):
        if read_manifest(folder)["made_from"].get("test text") != origin:
            raise UserError(f"{folder} holds another preparation. Choose another folder, or delete that one.")
    return open_store(folder, tokenizer)


@dataclass(frozen=True, eq=False)
class _Searcher:
    tokenizer: Tokenizer
    passages: Passages

    @cached_property
    def _spellings(self) -> np.ndarray:
        """Joining tokens' bytes is many times faster than a tokenizer's own decoding."""
        silent = {*self.tokenizer.control_tokens.values(), *self.tokenizer.unassigned_ids}
        ids = range(self.tokenizer.vocab_size)
        return np.array([b"" if id in silent else self.tokenizer.token_bytes(id) for id in ids], object)

    def spell(self, tokens: Tokens) -> list[bytes]:
        return self._spellings[tokens].tolist()

    def __call__(self, task: tuple[int, Tokens, Int[np.ndarray, "documents+1"]]) -> tuple[Hits, list[bytes]]:
        """Also the letters of each document that is a short test line and no more."""
        first, tokens, offsets = task
        spelt = self.spell(tokens)
        texts = [
            b"".join(spelt[start:end]).decode(errors="replace") for start, end in pairwise(offsets.tolist())
        ]
        hits = self.passages.find(texts)
        return hits + np.array([first, 0]), letters_of([texts[n] for n in hits[hits[:, 1] == WHOLE, 0]])


@dataclass(frozen=True, eq=False)
class _Found:
    searcher: _Searcher
    hits: Hits
    """Documents are numbered through the whole training split."""
    wholes: set[bytes]
    is_stock: Bool[np.ndarray, "passages"]
    doubtful: Int[np.ndarray, "documents"]

    @cached_property
    def holders(self) -> Int[np.ndarray, "documents"]:
        return self.searcher.passages.holders(self.hits, self.is_stock)


def _search(store: TokenStore, tokenizer: Tokenizer, texts: Sequence[str], workers: Workers) -> _Found | None:
    manifest = read_manifest(store.folder)
    if not texts or manifest["test_texts"] == texts_fingerprint(texts):
        return None
    searcher = _Searcher(tokenizer, Passages(_as_stored(texts, tokenizer)))
    count = sum(len(_task_bounds(documents)) for documents in store.train.values())
    results = list(track(parallel_map(searcher, _tasks(store), workers), "Looking for test text", count))
    hits = np.concatenate([own for own, _ in results])
    if not len(hits):
        return None
    documents = sum(len(each.lengths) for each in store.train.values())
    is_stock = searcher.passages.stock_phrases(hits, documents)
    # What cleaning judged over the whole corpus stands, though the training split alone may hold fewer.
    is_stock |= np.isin(searcher.passages.checksums(), manifest["stock_phrases"])
    wholes = {line for _, own in results for line in own}
    return _Found(searcher, hits, wholes, is_stock, searcher.passages.doubtful(hits, is_stock, documents))


def _as_stored(texts: Sequence[str], tokenizer: Tokenizer) -> Sequence[str]:
    """What a tokenizer does not know is missing from the store too."""
    if tokenizer.unk_id is None:
        return texts

    def known(ids: list[int]) -> str:
        return b"".join(tokenizer.token_bytes(id) for id in ids if id != tokenizer.unk_id).decode(
            errors="replace"
        )

    return ["\n".join(map(known, tokenizer.encode_batch(text.split("\n")))) for text in texts]


def _tasks(store: TokenStore) -> Iterator[tuple[int, Tokens, Int[np.ndarray, "documents+1"]]]:
    """Runs of whole documents: the number of the first, their tokens and their offsets."""
    before = 0
    for documents in store.train.values():
        offsets = documents.offsets
        for first, end in _task_bounds(documents):
            tokens = np.asarray(documents.tokens[offsets[first] : offsets[end]])
            yield before + first, tokens, offsets[first : end + 1] - offsets[first]
        before += len(offsets) - 1


def _task_bounds(documents: TokenizedDocuments) -> list[Span]:
    marks = documents.offsets.searchsorted(np.arange(0, documents.offsets[-1], TOKENS_AT_ONCE))
    return list(pairwise(sorted({*marks.tolist(), len(documents.offsets) - 1})))


@dataclass(frozen=True, eq=False)
class _Removal:
    """What goes from one language's training split."""

    spans: list[Span]
    lengths: Int[np.ndarray, "documents"]
    """What is left of each document."""
    counts: dict[str, int]


def _plan_removal(documents: TokenizedDocuments, before: int, found: _Found) -> _Removal:
    """`before` counts the documents of the languages before it."""
    holders = found.holders[slice(*found.holders.searchsorted([before, before + len(documents.lengths)]))]
    holders = holders - before
    if documents.paired:
        holders = np.union1d(holders, holders ^ 1)
    spans, lengths, counts = [], documents.lengths, {"documents": 0, "trimmed": 0, "bytes": 0}
    for number in holders.tolist():
        start, end = documents.offsets[number : number + 2].tolist()
        spelt = found.searcher.spell(documents.tokens[start:end])
        is_prose = documents.scored is None or documents.scored[start:end].all()
        own = [(0, len(spelt))]
        if is_prose and before + number in found.doubtful:
            own = _test_lines(spelt, found, f"\n{TERMINATORS}") or own
        elif is_prose and is_worth_trimming(np.array(sum(map(len, spelt))), documents.text_bytes):
            own = _test_lines(spelt, found, "\n") or own
        lengths[number] -= sum(stop - first for first, stop in own)
        counts["trimmed" if lengths[number] else "documents"] += 1
        counts["bytes"] += sum(len(each) for first, stop in own for each in spelt[first:stop])
        spans += [(start + first, start + stop) for first, stop in own]
    counts["documents"] //= 1 + documents.paired
    return _Removal(spans, lengths, counts)


def _test_lines(spelt: list[bytes], found: _Found, ends: str) -> list[Span]:
    """The spans of a document's tokens that hold test text, or none if nothing would be left."""
    spoken = [number for number, each in enumerate(spelt) if each]  # start and end tokens stay
    texts, bounds = list(map(codecs.getincrementaldecoder("utf-8")("replace").decode, spelt)), spoken[:1]
    for number in spoken:
        is_full = number + 1 - bounds[-1] >= LONGEST_LINE_TOKENS
        if is_full or number == spoken[-1] or any(map(ends.__contains__, texts[number])):
            bounds.append(number + 1)
    spans = list(pairwise(bounds))
    lines = ["".join(texts[first:stop]) for first, stop in spans]
    covered = found.searcher.passages.covers(lines, found.is_stock)
    is_anything_left = any(line.strip() for line, goes in zip(lines, covered, strict=True) if not goes)
    return [span for span, goes in zip(spans, covered, strict=True) if goes and is_anything_left]


def _write_copy(store: TokenStore, found: _Found, folder: Path, origin: list[str]) -> None:
    firsts = np.cumsum([0, *(len(each.lengths) for each in store.train.values())])
    removals = {
        name: _plan_removal(documents, first, found)
        for (name, documents), first in zip(store.train.items(), firsts.tolist(), strict=False)
    }
    if not any(removal.lengths.any() for removal in removals.values()):
        raise UserError(
            f"Every document in {store.place} holds text that will be scored. "
            "Train on other text, or score other text."
        )
    groups, chunks = [], []
    for split, languages in ("train", store.train), ("validation", store.validation):
        for name, each in languages.items():
            removal = removals[name] if split == "train" else _Removal([], each.lengths, {"bytes": 0})
            if len(lengths := removal.lengths[removal.lengths > 0]):
                size = max(each.text_bytes - removal.counts["bytes"], 1)
                groups.append(Group(split, name, lengths, size, each.scored is not None, each.paired))
                chunks.append(_chunks_outside(removal.spans, each, split, name))

    manifest = read_manifest(store.folder)
    about = {
        "has_chats": store.has_chats,
        "test_texts": origin[1],
        "stock_phrases": found.searcher.passages.checksums()[found.is_stock].tolist(),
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
