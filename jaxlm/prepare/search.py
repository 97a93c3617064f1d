"""Multi-pattern search for short strings of letters, by hashes, in time linear in the text."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from jaxtyping import Int, UInt64

from jaxlm.prepare.duplicates import MULTIPLIER
from jaxlm.prepare.letters import BREAKS, MARK, Letters, Places

LONGEST = 40
SHORT = 20
"""A shorter pattern turns up inside other sentences by chance, so it must stand between two breaks."""
FEWEST_AFTER_MARK = 7
"""One of this length may also begin at a mark. Less is a word, which often ends a sentence after a comma."""
ANCHOR = 16
STRIDE = SHORT - ANCHOR + 1
"""Text is probed at every `STRIDE`th letter, so a pattern is indexed at its first `STRIDE` letters."""
LAYOUT_BITS = np.uint64(511)
"""The low bits of an entry hold the anchor's offset in its pattern, and the pattern's length."""

Hashes = UInt64[np.ndarray, "spans"]
Numbers = Int[np.ndarray, "spans"]

_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


class Patterns:
    """Spans of at most `LONGEST` letters. `numbers` gives each its pattern: equal spans have one."""

    def __init__(self, letters: Letters, starts: Places, ends: Places) -> None:
        words = _words(letters)
        self._hashes, firsts, self.numbers = np.unique(
            _span_hashes(words, starts, ends), return_index=True, return_inverse=True
        )
        long = firsts[(ends - starts)[firsts] >= SHORT]
        offsets = np.arange(STRIDE)[:, None]
        places = starts[long] + offsets
        layouts = (64 * offsets + (ends - starts)[long]).astype(np.uint64)
        entries = np.sort(_anchors(words[places], words[places + 8]) | layouts, axis=None)
        # Patterns that open alike share their entries, so a template costs no more than its lengths.
        self._entries = np.append(entries[:1], entries[1:][entries[1:] != entries[:-1]])
        bits = min(len(self._entries).bit_length() + 4, 27)
        self._shift = np.uint64(64 - bits)
        self._sieve = np.zeros(1 << bits, bool)
        self._sieve[(self._entries >> self._shift).view(np.int64)] = True

    def __len__(self) -> int:
        return len(self._hashes)

    def search(self, letters: Letters) -> tuple[Numbers, Places, Places]:
        """Each match's pattern, start and end. None reaches from one text into the next."""
        words, offsets = _words(letters), letters.offsets
        starts, ends = np.concatenate([self._anchored(words), *_short_spans(letters)], axis=1)
        is_inside = (starts >= 0) & (ends <= offsets.take(offsets.searchsorted(starts, "right"), mode="clip"))
        starts, ends = starts[is_inside], ends[is_inside]
        hashes = _span_hashes(words, starts, ends)
        numbers = self._hashes.searchsorted(hashes)
        is_match = self._hashes.take(numbers, mode="clip") == hashes
        return numbers[is_match], starts[is_match], ends[is_match]

    def _anchored(self, words: Hashes) -> Int[np.ndarray, "2 spans"]:
        """The spans that open as a pattern of their length does."""
        anchors = _anchors(words[:-8:STRIDE], words[8::STRIDE])
        probes = np.flatnonzero(self._sieve.take((anchors >> self._shift).view(np.int64)))
        probes = probes[anchors[probes].argsort()]  # sorted keys are looked up several times as fast
        firsts = self._entries.searchsorted(anchors[probes])
        counts = self._entries.searchsorted(anchors[probes] | LAYOUT_BITS) - firsts
        entries = self._entries[np.repeat(firsts, counts) + counting(counts)]
        offsets, lengths = np.divmod((entries & LAYOUT_BITS).view(np.int64), 64)
        starts = STRIDE * np.repeat(probes, counts) - offsets
        return np.stack([starts, starts + lengths])


def counting(counts: Numbers) -> Numbers:
    """0 to count − 1, for each count in turn."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def span_hashes(letters: Letters) -> Callable[[Places, Places], Hashes]:
    """A function that hashes spans of at most `LONGEST` of these letters."""
    return partial(_span_hashes, _words(letters))


def _short_spans(letters: Letters) -> Iterator[Int[np.ndarray, "2 spans"]]:
    """From a break or a mark to any later break, since a line may be wrapped inside a sentence."""
    breaks = letters.breaks(*BREAKS)
    ends = np.append(breaks, breaks[-1] + SHORT)
    for starts, fewest in (breaks, 1), (letters.breaks(MARK), FEWEST_AFTER_MARK):
        lasts = breaks.searchsorted(starts + fewest)
        while len(starts):
            is_short = ends[lasts] - starts < SHORT
            starts, lasts = starts[is_short], lasts[is_short]
            yield np.stack([starts, ends[lasts]])
            lasts += 1


def _words(letters: Letters) -> Hashes:
    """The eight letters from every place, as one number."""
    padded = letters.data + bytes(LONGEST + 8)
    return np.ndarray(len(letters.data) + LONGEST, "<u8", padded, strides=(1,))


def _anchors(first_words: Hashes, second_words: Hashes) -> Hashes:
    hashes = first_words * np.uint64(MULTIPLIER)
    hashes ^= hashes >> np.uint64(32)
    hashes ^= second_words
    hashes *= np.uint64(MULTIPLIER)
    hashes &= ~LAYOUT_BITS
    return hashes


def _span_hashes(words: Hashes, starts: Places, ends: Places) -> Hashes:
    hashes = np.zeros(len(starts), np.uint64)
    for offset in range(0, LONGEST, 8):
        hashes ^= words[starts + offset] & _FIRST_BYTES.take(ends - starts - offset, mode="clip")
        hashes *= np.uint64(MULTIPLIER)
        hashes ^= hashes >> np.uint64(32)
    return hashes
