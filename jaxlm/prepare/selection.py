"""What needs the whole corpus in view: which documents are copies, hold test text, or are held out."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from jaxtyping import UInt8

from jaxlm.prepare.config import PrepareConfig
from jaxlm.prepare.duplicates import PERMUTATIONS, Pairs, equal_pairs, near_duplicates, similar_pairs
from jaxlm.prepare.index import Index
from jaxlm.prepare.overlap import Hits, Passages
from jaxlm.prepare.parts import NAMED_COLUMNS, ROW, Fate, Indices, Kind, load_index, load_rows
from jaxlm.prepare.removal import remove_held_out_copies, remove_test_text
from jaxlm.prepare.split import hold_out
from jaxlm.prepare.strays import regroup_strays
from jaxlm.workers import Workers

Signatures = UInt8[np.ndarray, "documents permutations"]


def select(
    paths: Sequence[Path], config: PrepareConfig, passages: Passages, folder: Path, workers: Workers
) -> Index:
    """Decide every document's fate. Pieces of documents go to `folder`."""
    index, signatures, hits = _load(paths, config.deduplicate)
    if not config.keep:
        regroup_strays(index)
    copies = np.zeros((0, 2), np.int64)
    if config.deduplicate:
        copies = _drop_copies(index, signatures, config.similarity)
    del signatures
    index, trimmed = remove_test_text(index, hits, passages, folder)
    if not config.validation_fraction:
        return index
    index = hold_out(index, np.concatenate([copies, trimmed]), config, folder)
    return remove_held_out_copies(index, folder, workers)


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
