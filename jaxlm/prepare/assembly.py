"""Assembling a token store from a cleaned corpus and the tokens of its parts."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm.prepare.cleaned import CleanedCorpus
from jaxlm.prepare.encoding import load_lengths, load_tokens
from jaxlm.prepare.filters.protocol import EXAMPLES_EACH
from jaxlm.prepare.index import Index
from jaxlm.prepare.parts import Indices, Kind, Outcome
from jaxlm.prepare.report import example, make_report, require_documents
from jaxlm.prepare.writing import Chunk, Group, write_store
from jaxlm.progress import track

SPLITS = (Outcome.TRAIN, Outcome.VALIDATION)


def assemble(
    cleaned: CleanedCorpus,
    encoded: Sequence[Path],
    folder: Path,
    dtype: np.dtype,
    made_from: dict[str, Any],
    has_chats: bool,
) -> None:
    index = cleaned.index.copy()
    owners, lengths, refusals = _load_lengths(index, encoded)
    index.rows["outcome"][list(refusals)] = Outcome.MALFORMED
    require_documents(index)
    is_stored = index.rows["outcome"][owners] <= Outcome.VALIDATION
    owners, lengths = owners[is_stored], lengths[is_stored]

    tokens = np.bincount(owners, lengths, len(index.rows)).astype(np.int64)
    report = make_report(index, cleaned.recipe.config, tokens) | cleaned.remarks
    refused = [example(index, number, why) for number, why in list(refusals.items())[:EXAMPLES_EACH]]
    about = {
        "has_chats": has_chats,
        "test_texts": cleaned.recipe.tests_fingerprint,
        "made_from": made_from,
        "report": report | {"rows": len(owners), "examples": report["examples"] + refused},
    }
    groups = list(_groups(index, owners, lengths))
    write_store(folder, groups, _chunks(index, encoded, dtype), _validation_lines(index), dtype, about)


def _load_lengths(index: Index, encoded: Sequence[Path]) -> tuple[Indices, Indices, dict[int, str]]:
    """`load_lengths` for the whole corpus."""
    owners, lengths, refusals = [], [], dict[int, str]()
    for path, start in zip(encoded, index.starts.tolist(), strict=False):
        own_owners, own_lengths, own_refusals = load_lengths(path)
        owners.append(own_owners + start)
        lengths.append(own_lengths)
        refusals |= {start + number: why for number, why in own_refusals.items()}
    refusals = {number: why for number, why in refusals.items() if index.rows["outcome"][number] in SPLITS}
    return np.concatenate(owners), np.concatenate(lengths), refusals


def _groups(index: Index, owners: Indices, lengths: Indices) -> Iterator[Group]:
    for outcome in SPLITS:
        for name, documents in index.by_name("group", index.having(outcome)).items():
            firsts, ends = owners.searchsorted(documents), owners.searchsorted(documents, "right")
            counts = ends - firsts
            sequences = np.repeat(ends - np.cumsum(counts), counts) + np.arange(counts.sum())
            kinds, size = index.rows["kind"][documents], int(index.rows["bytes"][documents].sum())
            paired = bool(kinds[0] == Kind.PREFERENCE)
            yield Group(outcome.name.lower(), name, lengths[sequences], size, bool(kinds.any()), paired)


def _chunks(index: Index, encoded: Sequence[Path], dtype: np.dtype) -> Iterator[Chunk]:
    for number, path in enumerate(track(encoded, "Writing", len(encoded))):
        (owners, lengths, _), (tokens, scored) = load_lengths(path), load_tokens(path, dtype)
        rows = index.part_rows(number)[owners]
        keys = rows["group"].astype(np.int64) * len(Outcome) + rows["outcome"]
        for key in np.unique(keys[rows["outcome"] <= Outcome.VALIDATION]).tolist():
            group, outcome = divmod(key, len(Outcome))
            wanted = np.repeat(keys == key, lengths)
            flags = None if scored is None else scored[wanted]
            yield Chunk(Outcome(outcome).name.lower(), index.names[group], tokens[wanted], flags)


def _validation_lines(index: Index) -> Iterator[bytes]:
    documents = index.having(Outcome.VALIDATION)
    for group, text in zip(index.rows["group"][documents], index.texts(documents), strict=True):
        yield json.dumps({"group": index.names[group], "text": text}, ensure_ascii=False).encode() + b"\n"
