"""The steps that need the whole corpus in view: deduplication, decontamination and the validation split."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from jaxtyping import UInt8

from jaxlm.prepare.config import PrepareConfig
from jaxlm.prepare.duplicates import PERMUTATIONS, Pairs, equal_pairs, near_duplicates, similar_pairs
from jaxlm.prepare.index import Index
from jaxlm.prepare.overlap import Hits, Passages
from jaxlm.prepare.parts import NAMED_COLUMNS, ROW, Indices, Kind, Outcome, load_index, load_rows
from jaxlm.prepare.removal import remove_held_out_copies, remove_test_text
from jaxlm.prepare.split import hold_out
from jaxlm.prepare.strays import regroup_strays
from jaxlm.workers import Workers

Signatures = UInt8[np.ndarray, "documents permutations"]


def select(
    paths: Sequence[Path], config: PrepareConfig, passages: Passages, folder: Path, workers: Workers
) -> Index:
    """Decide every document's outcome. Pieces of documents go to `folder`."""
    index, signatures, hits = _load(paths, config.deduplicate)
    if not config.keep:
        regroup_strays(index)
    copies = np.zeros((0, 2), np.int64)
    if config.deduplicate:
        copies = _deduplicate(index, signatures, config.similarity)
    del signatures
    index, trimmed = remove_test_text(index, hits, passages, folder)
    if not config.validation_fraction:
        return index
    index = hold_out(index, np.concatenate([copies, trimmed]), config, folder)
    return remove_held_out_copies(index, folder, workers)


def _load(paths: Sequence[Path], has_signatures: bool) -> tuple[Index, Signatures, Hits]:
    starts = np.cumsum([0, *(len(load_rows(path)) for path in paths)])
    rows = np.empty(starts[-1], ROW)
    signatures = np.empty((starts[-1] * has_signatures, PERMUTATIONS), np.uint8)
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


def _deduplicate(index: Index, signatures: Signatures, similarity: float) -> Pairs:
    """Drop duplicates within each language and group. Gives the pairs that are left between them."""
    rows, outcomes = index.rows, index.rows["outcome"]

    def prose(documents: Indices) -> Indices:
        # Dialogues that share a long system prompt or template are alike, and still teach different things.
        is_prose = (outcomes[documents] == Outcome.TRAIN) & (rows["kind"][documents] == Kind.PROSE)
        return documents[is_prose]

    scopes = [
        documents
        for group in index.by_name("group", index.having(Outcome.TRAIN)).values()
        for documents in index.by_name("language", group).values()
    ]
    for documents in scopes:
        outcomes[equal_pairs(rows["hash"], documents)[:, 0]] = Outcome.EXACT_DUPLICATE
        outcomes[near_duplicates(signatures, prose(documents), similarity)] = Outcome.NEAR_DUPLICATE
    kept = index.having(Outcome.TRAIN) if len(scopes) > 1 else np.zeros(0, int)
    return np.concatenate(
        [equal_pairs(rows["hash"], kept), similar_pairs(signatures, prose(kept), similarity)]
    )
