"""The train/validation split. It aims at enough independent held-out documents for a confidence interval."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from math import ceil
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Int, UInt64

from jaxlm.intervals import FEWEST_ITEMS
from jaxlm.prepare.config import USUAL_FRACTION, PrepareConfig
from jaxlm.prepare.duplicates import Pairs, components, equal_pairs, hash64
from jaxlm.prepare.index import Index, Piece
from jaxlm.prepare.parts import Indices, Kind, Outcome, Rows

ENOUGH_PIECES, ENOUGH_BYTES = 20, 10_000
MOST_OF_A_SMALL_CORPUS = 0.2
# With fewer documents than this, long ones each give a tail, which makes more pieces than whole ones would.
FEW_DOCUMENTS, LONG_DOCUMENT_BYTES = 50, 4000
# A shorter piece would measure nothing.
SHORTEST_PIECE = 200

Families = Int[np.ndarray, "documents"]
"""Connected components: for each document, the first of those that must share its side of the split."""


def hold_out(index: Index, copies: Pairs, config: PrepareConfig, folder: Path) -> Index:
    """Choose the validation split. `copies`, translations and records with one prompt stay on one side."""
    rows, kept = index.rows, index.having(Outcome.TRAIN)
    linked = equal_pairs(rows["link"], np.flatnonzero(rows["link"]))
    ties = np.concatenate([copies, linked])
    families = components(len(rows), np.concatenate([ties, _same_places(rows, ties)]))
    draws = np.full(len(rows), np.iinfo(np.uint64).max)
    np.minimum.at(draws, families[kept], _draws(rows[kept], config))
    shortest = rows["bytes"].copy()
    np.minimum.at(shortest, families[kept], rows["bytes"][kept])

    groups = list(index.by_name("group", kept).values())
    is_held, is_cut = np.zeros(len(rows), bool), np.zeros(len(rows), bool)
    for documents in groups:
        long = _texts_to_cut(rows, documents, shortest[families[documents]])
        if len(long):
            is_cut[families[long]] = True
        else:
            whole, tails = _families_to_hold(rows, documents, families, draws, shortest, config)
            is_held[whole], is_cut[tails] = True, True
    is_held &= ~is_cut
    for documents in groups:  # what other languages chose never takes all of one
        own = families[documents]
        if is_held[own].all():
            is_held[own[draws[own].argmax()]] = False
    rows["outcome"][kept[is_held[families[kept]]]] = Outcome.VALIDATION
    cut = kept[is_cut[families[kept]] & (rows["kind"][kept] == Kind.PROSE)]
    return index.with_pieces(_heads_and_tails(index, cut, config), folder)


def _same_places(rows: Rows, ties: Pairs) -> Pairs:
    """Files with as many records in different languages may translate each other, record by record."""
    whole = np.flatnonzero(~rows["is_piece"])
    columns = rows["source"][whole].astype(np.int64) << 32 | rows["language"][whole]
    whole = whole[np.argsort(columns, kind="stable")]
    ends = np.cumsum(np.unique(columns, return_counts=True)[1])
    twins, seen = defaultdict(list), Counter[tuple[int, int]]()
    for column in np.split(whole, ends)[:-1]:
        kind = len(column), int(rows["language"][column[0]])
        seen[kind] += 1
        twins[len(column), seen[kind]].append(column)  # a language's second such file goes with the others'
    is_tied, pairs = np.zeros(len(rows), bool), [ties[:0]]
    is_tied[ties] = True
    for table in (np.stack(own) for (length, _), own in twins.items() if length > 1 and len(own) > 1):
        # Records with ties of their own are not joined, or files in another order would become one family.
        anchors = table[is_tied[table].argmax(axis=0), np.arange(table.shape[1])]
        pairs.append(np.stack(np.broadcast_arrays(table, anchors), axis=-1)[~is_tied[table]])
    return np.concatenate(pairs)


def _draws(rows: Rows, config: PrepareConfig) -> UInt64[np.ndarray, "documents"]:
    """Random keys that depend on content and seed, and not on the order of reading."""
    hashes = np.where(rows["link"], rows["link"], rows["hash"])
    return (hashes ^ np.uint64(hash64(str(config.seed).encode()))) * np.uint64(0xBF58476D1CE4E5B9)


def _families_to_hold(
    rows: Rows,
    documents: Indices,
    families: Families,
    draws: UInt64[np.ndarray, "documents"],
    shortest: Int[np.ndarray, "documents"],
    config: PrepareConfig,
) -> tuple[Indices, Indices]:
    """The families to hold out whole, and those that give only a tail because a few would fill the cap."""
    own, members = np.unique(families[documents], return_inverse=True)
    sizes = np.bincount(members, rows["bytes"][documents])
    order = np.argsort(draws[own], kind="stable")
    order = order[2 * sizes[order] <= sizes.sum()]  # never the one book that is most of its language
    chosen = order[: _how_many(len(own), config)]
    room, cut = float(config.max_validation_bytes), chosen[:0]
    is_crowded = len(chosen) >= FEWEST_ITEMS and sizes[chosen[:FEWEST_ITEMS]].sum() > room
    if is_crowded and room >= ENOUGH_PIECES * LONG_DOCUMENT_BYTES:  # a smaller cap asks for little text
        has_dialogue = np.bincount(members, rows["kind"][documents] != Kind.PROSE) > 0
        chosen = chosen[:ENOUGH_PIECES]
        is_long = (shortest[own[chosen]] >= LONG_DOCUMENT_BYTES) & ~has_dialogue[chosen]
        chosen, cut = chosen[~is_long], chosen[is_long]
        room -= config.validation_fraction * sizes[cut].sum()
    within_cap = np.count_nonzero(np.cumsum(sizes[chosen]) <= room)
    return own[chosen[: within_cap if len(cut) else max(1, within_cap)]], own[cut]


def _how_many(count: int, config: PrepareConfig) -> int:
    """How many families to hold out: at least one, and never all. Only the default share is raised."""
    wanted = max(round(config.validation_fraction * count), 1)
    if config.validation_fraction == USUAL_FRACTION:
        wanted = max(wanted, min(ENOUGH_PIECES, int(MOST_OF_A_SMALL_CORPUS * count)))
    return min(wanted, count - 1)


def _texts_to_cut(rows: Rows, documents: Indices, shortest: Int[np.ndarray, "some"]) -> Indices:
    """The long texts of a group that is mostly a few of them. `shortest` counts their translations too."""
    least = SHORTEST_PIECE if len(documents) == 1 else LONG_DOCUMENT_BYTES
    long = documents[(shortest >= least) & (rows["kind"][documents] == Kind.PROSE)]
    is_mostly_long = 2 * rows["bytes"][long].sum() > rows["bytes"][documents].sum()
    return long if len(documents) < FEW_DOCUMENTS and is_mostly_long else long[:0]


def _heads_and_tails(
    index: Index, documents: Indices, config: PrepareConfig
) -> Iterator[tuple[int, list[Piece]]]:
    rows = index.rows[documents]
    totals = np.bincount(rows["group"], rows["bytes"])[rows["group"]]
    shares = np.full(len(rows), config.validation_fraction)
    if config.validation_fraction == USUAL_FRACTION:
        shares = np.clip(ENOUGH_BYTES / totals, USUAL_FRACTION, MOST_OF_A_SMALL_CORPUS)
    shares = np.minimum(shares, config.max_validation_bytes / totals)
    is_aligned = _is_aligned(rows)
    for number, text in enumerate(index.texts(documents)):
        if is_aligned[number]:  # at the same line in every language
            lines = int(rows["lines"][number])
            tail_lines = min(max(round(shares[is_aligned].min() * lines), 1), lines - 1)
            cut = len(text.rstrip().rsplit("\n", tail_lines)[0]) + 1
        else:
            cut = min(max(int((1 - shares[number]) * len(text)), 1), len(text) - 1)
        count = ceil(ENOUGH_PIECES * int(rows["bytes"][number]) / totals[number])
        tails = [(piece, Outcome.VALIDATION) for piece in _pieces(text[cut:], count)]
        yield int(documents[number]), [(text[:cut], Outcome.TRAIN), *tails]


def _is_aligned(rows: Rows) -> Bool[np.ndarray, "documents"]:
    """Whether a text in another language has as many lines."""
    lines, languages = np.unique(np.unique(rows[["lines", "language"]])["lines"], return_counts=True)
    return np.isin(rows["lines"], lines[languages > 1]) & (rows["lines"] > 1)


def _pieces(text: str, count: int) -> list[str]:
    """Cut a text into pieces of about one length, at a line's end if one is near, or else after a word."""
    count = max(1, min(count, len(text.encode()) // SHORTEST_PIECE))
    cuts = [0]
    for piece in range(1, count):
        aim = len(text) * piece // count
        near = text[aim : aim + len(text) // count // 2]
        end = re.search(r"\n+", near) or re.search(r"。|(?= )", near)
        cuts.append(aim + (end.end() if end else 0))
    return [text[start:end] for start, end in pairwise([*cuts, len(text)]) if start < end]
