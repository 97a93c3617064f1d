"""Word segmentation, by ICU's rules and its dictionaries for Chinese, Japanese, Thai and more."""

from functools import cache
from operator import itemgetter

import numpy as np
import regex
from icu4py.breakers import WordBreaker
from jaxtyping import Bool, Int

from jaxlm.languages import UNKNOWN_LANGUAGE, find_language
from jaxlm.unicode import code_points

_FORMOSAN = "ami bnn ckv dru pwn pyu ssf sxr szy tao tay trv tsu xnb xsy"
HYPHEN_LANGUAGES = (
    f"{_FORMOSAN} nan hak cdo cpx mnp ind zsm jav sun min ace ban bjn bug tgl ceb ilo war pag mlt gle gla"
)
"""Languages that join a word's syllables, affixes or repeated halves with hyphens, in Latin letters."""
APOSTROPHE_LANGUAGES = f"{_FORMOSAN} haw smo ton tah cha grn gaz som hau uzn mlt quy ayr quc cak yua nav"
"""Languages in which an apostrophe is a letter, even at a word's edge. Amis has ^ for another."""

_LETTER = r"[\p{Latin}\p{M}\u02bc]"
_HYPHENS = regex.compile(rf"(?<={_LETTER}\d?)[-\u2010\u2011]{{1,2}}(?={_LETTER})")
_APOSTROPHES = regex.compile(rf"['‘’^]{{1,2}}(?={_LETTER})|(?<={_LETTER})['‘’^]{{1,2}}")


def word_spans(
    text: str, language: str = UNKNOWN_LANGUAGE
) -> tuple[Int[np.ndarray, " word"], Int[np.ndarray, " word"]]:
    """The start and end of each segment that holds a letter or a digit."""
    text = _as_letters(text, language)
    points = code_points(text)
    ends = np.fromiter(map(itemgetter(1), WordBreaker(text, "").segments()), np.int64)
    if len(ends) and ends[-1] != len(text):  # ICU counts UTF-16 units
        ends = np.searchsorted(np.cumsum(1 + (points > 0xFFFF)), ends) + 1
    starts = np.append(0, ends)[:-1]
    is_word = np.logical_or.reduceat(_is_alphanumeric()[points], starts)
    return starts[is_word], ends[is_word]


def _as_letters(text: str, language: str) -> str:
    """Replace the hyphens and apostrophes that are part of spelling with letters, for ICU's sake."""
    is_own = language != UNKNOWN_LANGUAGE and find_language(language) is None
    for signs, languages in (_APOSTROPHES, APOSTROPHE_LANGUAGES), (_HYPHENS, HYPHEN_LANGUAGES):
        if is_own or language[:3] in languages.split():
            text = signs.sub(lambda match: "\u02bc" * len(match[0]), text)
    return text


@cache
def _is_alphanumeric() -> Bool[np.ndarray, " code_point"]:
    return np.strings.isalnum(np.arange(0x110000, dtype=np.uint32).view("U1"))
