"""What needs the whole corpus in view: which documents are copies, hold test text, or are held out."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Int, UInt8

from jaxlm.prepare.config import PrepareConfig
from jaxlm.prepare.duplicates import PERMUTATIONS, Pairs, equal_pairs, near_duplicates, similar_pairs
from jaxlm.prepare.index import Index, Piece
from jaxlm.prepare.overlap import LINE, SENTENCE, Hits, Passages, is_worth_trimming
from jaxlm.prepare.parts import NAMED_COLUMNS, ROW, Fate, Indices, Kind, Rows, load_index, load_rows
from jaxlm.prepare.split import hold_out
from jaxlm.prepare.strays import regroup_strays

Signatures = UInt8[np.ndarray, "documents permutations"]


def select(
    paths: Sequence[Path], config: PrepareConfig, passages: Passages, folder: Path
) -> tuple[Index, Int[np.ndarray, "stock_phrases"]]:
    """Every document's fate, and the stock phrases' checksums. Pieces of documents go to `folder`."""
    index, signatures, hits = _load(paths, config.deduplicate)
    if not config.keep:
        regroup_strays(index)
    copies = np.zeros((0, 2), np.int64)
    if config.deduplicate:
        copies = _drop_copies(index, signatures, config.similarity)
    del signatures
    index, is_stock, heirs = _remove_test_text(index, hits, passages, folder)
    if config.validation_fraction:
        index = hold_out(index, np.concatenate([copies, heirs]), config, folder)
    return index, passages.checksums()[is_stock]


def _load(paths: Sequence[Path], is_sketched: bool) -> tuple[Index, Signatures, Hits]:
    starts = np.cumsum([0, *(len(load_rows(path)) for path in paths)])
    rows = np.empty(starts[-1], ROW)
    signatures = np.empty((starts[-1] * is_sketched, PERMUTATIONS), np.uint8)
    names: dict[str, int] = {}
    hits = [np.zeros((0, 2), np.int64)]
    for path, (start, end) in zip(paths, pairwise(starts), strict=True):
        rows[start:end] = load_rows(path)
        own_names, signatures[start:end], own_hits = load_index(path)
        hits.append(own_hits + np.array([start, 0]))
        numbers = np.array([names.setdefault(name, len(names)) for name in own_names])
        for column in NAMED_COLUMNS:
            rows[column][start:end] = numbers[rows[column][start:end]]
    return Index(rows, list(names), list(paths), starts), signatures, np.concatenate(hits)


def _drop_copies(index: Index, signatures: Signatures, similarity: float) -> Pairs:
    """Each variety and group keeps its own text. The copies that this leaves between them are returned."""
    rows, fates = index.rows, index.rows["fate"]

    def prose(documents: Indices) -> Indices:
        # Dialogues that share a long system prompt or template are alike, and still teach different things.
        is_prose = (fates[documents] == Fate.TRAIN) & (rows["kind"][documents] == Kind.PROSE)
        return documents[is_prose]

    scopes = [
        documents
        for group in index.by_name("group", index.having(Fate.TRAIN)).values()
        for documents in index.by_name("language", group).values()
    ]
    for documents in scopes:
        fates[equal_pairs(rows["hash"], documents)[:, 0]] = Fate.EXACT_DUPLICATE
        fates[near_duplicates(signatures, prose(documents), similarity)] = Fate.NEAR_DUPLICATE
    kept = index.having(Fate.TRAIN) if len(scopes) > 1 else np.zeros(0, int)
    return np.concatenate(
        [equal_pairs(rows["hash"], kept), similar_pairs(signatures, prose(kept), similarity)]
    )


def _remove_test_text(
    index: Index, hits: Hits, passages: Passages, folder: Path
) -> tuple[Index, Bool[np.ndarray, "passages"], Pairs]:
    """Also which passages are stock phrases, and each trimmed document's new row beside its old one."""
    rows, kept = index.rows, index.having(Fate.TRAIN)
    hits = hits[rows["fate"][hits[:, 0]] == Fate.TRAIN]
    is_stock = passages.stock_phrases(hits, len(kept))
    holders = passages.holders(hits, is_stock)
    doubtful = passages.doubtful(hits, is_stock, len(kept))
    cut = np.union1d(holders[_is_long(rows, holders, kept)], doubtful)
    cut = cut[rows["kind"][cut] == Kind.PROSE]
    rows["fate"][holders], rows["test_bytes"][holders] = Fate.TEST_TEXT, rows["bytes"][holders]

    def trimmed() -> Iterator[tuple[int, list[Piece]]]:
        for document, text in zip(cut.tolist(), index.texts(cut), strict=True):
            lines = (SENTENCE if document in doubtful else LINE).findall(text)
            covered = passages.covers(lines, is_stock)
            rest = "".join(line for line, goes in zip(lines, covered, strict=True) if not goes)
            if rest.strip():
                rows["test_bytes"][document] -= len(rest.encode())
                yield document, [(rest, Fate.TRAIN)]

    index = index.with_pieces(trimmed(), folder)
    return (
        index,
        is_stock,
        np.column_stack([index.having(Fate.REPLACED), np.arange(len(rows), len(index.rows))]),
    )


def _is_long(rows: Rows, documents: Indices, kept: Indices) -> Bool[np.ndarray, "some"]:
    group_bytes = np.bincount(rows["group"][kept], rows["bytes"][kept])[rows["group"][documents]]
    return is_worth_trimming(rows["bytes"][documents], group_bytes)
