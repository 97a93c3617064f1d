"""Deduplication: exact duplicates by hash, and near duplicates by MinHash over character n-grams."""

import hashlib
import unicodedata
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int, UInt8, UInt32, UInt64
from rensa import RMinHash

from jaxlm.prepare.characters import CharacterTable
from jaxlm.unicode import code_points

NGRAM = 7
PERMUTATIONS = 128
MULTIPLIER = 0x9E3779B97F4A7C15
VIRAMA = 9  # the combining classes up to this one spell a letter, and those above are accents
COMPARED_AT_ONCE = 1 << 14
KEPT_PER_BUCKET = 8
"""A document is compared with the latest few that share a band with it, so that time stays linear."""

Pairs = Int[np.ndarray, "pairs 2"]
"""Each pair is a document's number, and that of an earlier one."""


def hash64(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def ngram_hashes(points: UInt32[np.ndarray, "characters"], n: int) -> UInt64[np.ndarray, "ngrams"]:
    """A hash of every n characters in a row; one hash in all for a shorter text."""
    hashes, covered, n = points.astype(np.uint64), 1, min(n, len(points))
    while covered < n:  # each pass joins two stretches, so that the length doubles
        step = min(covered, n - covered)
        joined = hashes[:-step] * np.uint64(pow(MULTIPLIER, 2 * covered * covered - 1, 1 << 64))
        joined += hashes[step:]
        hashes, covered = joined, covered + step
    return hashes


def fold(text: str) -> UInt32[np.ndarray, "characters"]:
    """Its code points, without spaces, punctuation, case, accents or width, unless that leaves nothing."""
    points = code_points(unicodedata.normalize("NFKC", text))
    folded = _folded(points)
    return folded[folded != 0].view(np.uint32) if folded.any() else points


def _fold(character: str) -> int:
    if unicodedata.category(character)[0] in "PZC" or unicodedata.combining(character) > VIRAMA:
        return 0
    plain = character.upper().casefold()  # by way of upper case, so that Turkish ı and I meet
    spelt = unicodedata.normalize("NFD", plain)
    return ord(spelt[0] if all(map(unicodedata.combining, spelt[1:])) else plain[0])


_folded = CharacterTable(_fold)


def signatures(texts: Sequence[str]) -> UInt8[np.ndarray, "texts permutations"]:
    """The low byte of each MinHash value. Signatures agree about as often as their texts share n-grams."""
    if not texts:
        return np.zeros((0, PERMUTATIONS), np.uint8)
    ngrams = [ngram_hashes(fold(text), NGRAM) for text in texts]
    offsets = np.cumsum([0, *map(len, ngrams)], dtype=np.uint64)
    digests = RMinHash.digest_matrix_from_flat_token_hashes(np.concatenate(ngrams), offsets, PERMUTATIONS, 0)
    return np.array(digests.to_rows(), np.uint32).astype(np.uint8)


def equal_pairs(hashes: UInt64[np.ndarray, "documents"], among: Int[np.ndarray, "candidates"]) -> Pairs:
    """Those of `among` whose hash an earlier one has."""
    _, firsts, numbers = np.unique(hashes[among], return_index=True, return_inverse=True)
    return np.delete(np.column_stack([among, among[firsts[numbers]]]), firsts, axis=0)


def near_duplicates(
    rows: UInt8[np.ndarray, "documents permutations"], among: Int[np.ndarray, "candidates"], similarity: float
) -> Int[np.ndarray, "duplicates"]:
    """Those of `among` that are like an earlier one which is itself kept.

    A like B, and B like C, does not make C like A: a page that changes a little each day keeps its text.
    """
    bands = rows.view(np.uint64).T
    shares_a_band = np.zeros(len(among), bool)
    for band in bands:
        _, numbers, counts = np.unique(band[among], return_inverse=True, return_counts=True)
        shares_a_band |= counts[numbers] > 1
    candidates = among[shares_a_band]
    # Bucket 0 stands for all those that hold one document, and stays empty.
    buckets, total = np.zeros((len(candidates), len(bands)), np.int64), 1
    for column, band in zip(buckets.T, bands, strict=True):
        _, numbers, counts = np.unique(band[candidates], return_inverse=True, return_counts=True)
        column[:] = ((total - 1 + np.cumsum(counts > 1)) * (counts > 1))[numbers]
        total += int(np.count_nonzero(counts > 1))
    kept, duplicates = np.full((total, KEPT_PER_BUCKET), -1, np.int32), []
    for document, own in zip(candidates.tolist(), buckets, strict=True):
        others = kept[own]
        agreements = (rows[others[others >= 0]] == rows[document]).sum(axis=1)
        if agreements.max(initial=0) >= similarity * PERMUTATIONS:
            duplicates.append(document)
        else:
            kept[own, 1:], kept[own, 0], kept[0] = others[:, :-1], document, -1
    return np.array(duplicates, np.int64)


def similar_pairs(
    rows: UInt8[np.ndarray, "documents permutations"], among: Int[np.ndarray, "candidates"], similarity: float
) -> Pairs:
    """Those of `among` whose signature is like any earlier one's, kept or not.

    Eight bytes make a band. Sorting by each band brings likely pairs together, and whole signatures decide.
    """
    originals = np.full(len(among), -1)
    for band in rows.view(np.uint64).T:
        keys = band[among]
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        followers = np.flatnonzero(keys[1:] == keys[:-1]) + 1
        for earlier in (followers - 1, np.searchsorted(keys, keys[followers])):
            these, those = order[followers], among[order[earlier]]
            is_similar = _are_similar(rows, among[these], those, similarity)
            originals[these[is_similar]] = those[is_similar]
    return np.column_stack([among, originals])[originals >= 0]


def components(count: int, pairs: Pairs) -> Int[np.ndarray, "documents"]:
    """Connected components: for each document, the first of those that the pairs join it to."""
    roots, ends = np.arange(count), pairs
    while (ends[:, 0] != ends[:, 1]).any():
        np.minimum.at(roots, ends.max(axis=1), ends.min(axis=1))
        while (roots[roots] != roots).any():
            roots = roots[roots]
        ends = roots[pairs]
    return roots


def _are_similar(
    rows: UInt8[np.ndarray, "documents permutations"],
    these: Int[np.ndarray, "pairs"],
    those: Int[np.ndarray, "pairs"],
    similarity: float,
) -> Bool[np.ndarray, "pairs"]:
    is_similar = np.empty(len(these), bool)
    for start in range(0, len(these), COMPARED_AT_ONCE):
        pairs = slice(start, start + COMPARED_AT_ONCE)
        is_similar[pairs] = (rows[these[pairs]] == rows[those[pairs]]).mean(axis=1) >= similarity
    return is_similar
