"""Templates: boilerplate that is no whole sentence or line, found by how often scored texts repeat it."""

import unicodedata
from itertools import pairwise

import numpy as np
from jaxtyping import Bool, Int

from jaxlm.prepare.characters import CharacterTable
from jaxlm.prepare.letters import BREAKS, MARK, Letters, Places
from jaxlm.prepare.search import LONGEST, SHORT, Hashes, span_hashes
from jaxlm.unicode import code_points

SHORTEST = 3
"""Less is an initial or the number of a list's item."""
FEWEST_PAGES, PAGE = 4, 1000
"""A part of a line is boilerplate if so many scored texts have it. A long text counts once for each page."""
BLOCK = 50 * PAGE
"""Inside a sentence, those texts must lie within about so many letters, or any common phrase would count."""
NUMBER, NOTHING, UNASSIGNED = "0", "\U000e0001", 0x40000

Spans = Int[np.ndarray, "2 spans"]


def recurring_fields(letters: Letters) -> Spans:
    """Parts of lines that a mark or a break sets off."""
    breaks, marks, offsets = letters.breaks(*BREAKS), letters.breaks(MARK), letters.offsets
    starts = np.union1d(breaks, marks)[:-1]
    fields = np.stack([starts, breaks[breaks.searchsorted(starts, "right")]])
    lengths = fields[1] - fields[0]
    starts, ends = fields = fields[:, (lengths >= SHORTEST) & (lengths < LONGEST)]
    pages = starts - (starts - offsets[offsets.searchsorted(starts, "right") - 1]) % PAGE
    return fields[:, _recurs(span_hashes(letters)(starts, ends), pages)]


def recurring_runs(letters: Letters) -> Spans:
    """Windows of `SHORT` letters, wherever they stand."""
    hashes, offsets, size = span_hashes(letters), letters.offsets, len(letters.data)
    found = []
    for first, last in pairwise(np.linspace(0, size, 2 + size // BLOCK, dtype=int)):
        starts = np.arange(first, last)
        text_ends = offsets[offsets.searchsorted(starts, "right")]
        # An article repeats its subject's name, so its pages count apart only where the texts are too few.
        owners = text_ends if len(np.unique(text_ends)) >= FEWEST_PAGES else starts // PAGE
        is_kept = _recurs(hashes(starts, starts + SHORT), owners) & (starts + SHORT <= text_ends)
        found.append(_thinned(starts[is_kept]))
    return np.concatenate(found) + np.array([[0], [SHORT]])


def _recurs(hashes: Hashes, pages: Places) -> Bool[np.ndarray, "spans"]:
    _, numbers = np.unique(hashes, return_inverse=True)
    counts = np.bincount(np.unique(pages * len(numbers) + numbers) % max(len(numbers), 1))
    return counts[numbers] >= FEWEST_PAGES


def _thinned(starts: Places) -> Places:
    """Of each run of neighbouring places, enough that their windows overlap by half."""
    is_first = np.diff(starts, prepend=-2) > 1
    into_run = starts - np.maximum.accumulate(starts * is_first)
    return starts[(into_run % (SHORT // 2) == 0) | np.roll(is_first, -1)]


def outline(text: str) -> str:
    """A text of the same length, in which all numbers are one digit, and symbols count as letters."""
    points = _stand_ins(code_points(text))
    is_digit = points == ord(NUMBER)
    points[1:][is_digit[1:] & is_digit[:-1]] = ord(NOTHING)
    return points.tobytes().decode("utf-32-le")


def _stand_in(character: str) -> int:
    is_symbol = unicodedata.category(character) in ("So", "Sm") and character != "|"
    return ord(NUMBER) if character.isdecimal() else ord(character) + UNASSIGNED * is_symbol


_stand_ins = CharacterTable(_stand_in)
