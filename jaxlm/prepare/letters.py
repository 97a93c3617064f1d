"""Text → its letters and digits alone, so that spacing, case, accents and Unicode form make no difference.

A letter becomes one byte, a kana or an Ethiopic syllable two, and a Han character three. A length in bytes
then stands for about as much in every script.
"""

import sys
import unicodedata
from collections.abc import Sequence

import numpy as np

from jaxlm.unicode import code_points

LETTER_VALUES = 250
SENTENCE_END, LINE_END, TEXT_END = b"\xfd", b"\xfe", b"\xff"
TERMINATORS = ".!?．！？。।॥؟۔።։។။།"
SEPARATOR = "\uffff"  # a noncharacter
UNSEEN = 0xFFFFFFFF

_table = np.full(sys.maxunicode + 1, UNSEEN, "<u4")


def letters_of(texts: Sequence[str], with_breaks: bool = False) -> list[bytes]:
    """`with_breaks` leaves a byte where a sentence or a line ends."""
    if not texts:
        return []
    points = code_points(SEPARATOR.join(text.replace(SEPARATOR, "") for text in texts))
    padded = _table.take(points)
    if padded.max(initial=0) == UNSEEN:  # the table fills as characters are met
        for point in np.unique(points[padded == UNSEEN]).tolist():
            _table[point] = int.from_bytes(_fold(chr(point))[:4], "little")
        padded = _table.take(points)
    unwanted = b"\0" if with_breaks else b"\0" + SENTENCE_END + LINE_END
    return padded.tobytes().translate(None, unwanted).split(TEXT_END)


def _fold(character: str) -> bytes:
    if character == SEPARATOR:
        return TEXT_END
    # By way of upper case, so that Turkish ı and I meet.
    plain = unicodedata.normalize("NFKD", character).upper().casefold()
    return b"".join(map(_spell, unicodedata.normalize("NFKD", plain)))


def _spell(character: str) -> bytes:
    point, category = ord(character), unicodedata.category(character)
    if character in "\n\r\u2028\u2029":
        return LINE_END
    if character in TERMINATORS:
        return SENTENCE_END
    is_ornament = point == 0x640 or 0xFE00 <= point <= 0xFE0F or point >= 0xE0000  # tatweel, selectors
    if is_ornament or unicodedata.combining(character) or (category[0] not in "LMN" and category != "Cn"):
        return b""
    if 0x3400 <= point < 0xA4D0 or 0x20000 <= point < 0x40000:
        width = 3
    else:
        width = 2 if 0x3040 <= point < 0x3130 or 0x1200 <= point < 0x13A0 else 1
    return bytes(1 + point // LETTER_VALUES**place % LETTER_VALUES for place in range(width))
