"""A function of one character, applied to whole texts at NumPy's speed."""

import sys
from collections.abc import Callable

import numpy as np
from jaxtyping import Int32, UInt32

UNSEEN = -1


class CharacterTable:
    """A lookup table by code point, which fills as characters are met."""

    def __init__(self, value_of: Callable[[str], int]) -> None:
        self._value_of, self._values = value_of, np.full(sys.maxunicode + 1, UNSEEN, np.int32)

    def __call__(self, points: UInt32[np.ndarray, "characters"]) -> Int32[np.ndarray, "characters"]:
        values = self._values.take(points)
        if values.min(initial=0) != UNSEEN:
            return values
        for point in set(points[values == UNSEEN].tolist()):
            self._values[point] = self._value_of(chr(point))
        return self._values.take(points)
