"""Quality heuristics. They count characters, never words, so that they hold in every script."""

import re
import unicodedata

import numpy as np
from jaxtyping import UInt32

from jaxlm.corpus import Document
from jaxlm.prepare.characters import CharacterTable
from jaxlm.prepare.config import PrepareConfig
from jaxlm.prepare.duplicates import ngram_hashes
from jaxlm.prepare.filters.protocol import Dropped
from jaxlm.unicode import code_points

REPEAT_LENGTH = 32
LETTER, SPACE, GARBLED, OTHER, LATIN_1_LETTER, LATIN_1_SIGN, HAN, RARE_HAN = KINDS = range(8)
FEWEST_TO_JUDGE = 20
# The first two bytes of a UTF-8 sequence, as Windows-1252 shows them once the third is lost.
_BROKEN_UTF8 = re.compile("[ÃÂÐÑØÙàâ-é][¡-ª¬-´¶-º¼-¿€‚ƒ†‡ˆ‰Š‹ŒŽ˜™›œŸ]")
# The first level of each national character set holds the characters in everyday use.
_EVERYDAY_HAN = {"gb2312": b"\xd7\xf9", "big5": b"\xc6\x7e", "euc_jp": b"\xcf\xd3"}


def judge_quality(document: Document, config: PrepareConfig) -> str | Dropped:
    text = document.text
    if config.min_bytes and len(text.encode()) < config.min_bytes:
        return Dropped("too_short")
    points = code_points(text)
    counts = _count_kinds(points)
    visible = len(text) - counts[SPACE]
    if counts[GARBLED] > config.max_garbled_share * visible:
        return Dropped("garbled")
    if "mojibake" not in config.skip and _is_mojibake(text, counts, visible):
        return Dropped("mojibake")
    letters = counts[LETTER] + counts[LATIN_1_LETTER] + counts[HAN] + counts[RARE_HAN]
    if letters < config.min_letter_share * visible:
        return Dropped("few_letters")
    if len(text) > 2 * REPEAT_LENGTH and _repeated_share(points) > config.max_repeated_share:
        return Dropped("repetitive")
    return text


def has_rare_han(text: str) -> bool:
    """Whether its Han characters look drawn at random, as they do when Chinese or Japanese is misread."""
    return _is_mostly_rare(_count_kinds(code_points(text)))


def _is_mostly_rare(counts: list[int]) -> bool:
    han = counts[HAN] + counts[RARE_HAN]
    return han >= FEWEST_TO_JUDGE and counts[RARE_HAN] > 0.35 * han and han > sum(counts) / 4


def _is_mojibake(text: str, counts: list[int], visible: int) -> bool:
    """Big5, GBK or Cyrillic read as Latin-1 is mostly accents and signs, which no language is."""
    latin_1 = counts[LATIN_1_LETTER] + counts[LATIN_1_SIGN]
    if latin_1 >= FEWEST_TO_JUDGE and latin_1 > 0.55 * visible:
        return True
    is_broken_utf8 = latin_1 > 0.1 * visible and len(_BROKEN_UTF8.findall(text)) > max(4, 0.05 * visible)
    return is_broken_utf8 or _is_mostly_rare(counts)


def _repeated_share(points: UInt32[np.ndarray, "characters"]) -> float:
    ngrams = np.sort(ngram_hashes(points, REPEAT_LENGTH))
    return np.count_nonzero(ngrams[1:] == ngrams[:-1]) / len(ngrams)


def _count_kinds(points: UInt32[np.ndarray, "characters"]) -> list[int]:
    return np.bincount(_kinds(points), minlength=len(KINDS)).tolist()


def _kind(character: str) -> int:
    category = unicodedata.category(character)
    if character == "\ufffd" or category == "Co":
        return GARBLED
    if character.isspace() or category == "Cf":
        return SPACE
    if "\xa1" <= character <= "\xff":
        return LATIN_1_LETTER if category[0] == "L" else LATIN_1_SIGN
    if "\u4e00" <= character <= "\u9fff":
        codes = ((character.encode(encoding, "ignore"), last) for encoding, last in _EVERYDAY_HAN.items())
        return HAN if any(len(code) == 2 and code <= last for code, last in codes) else RARE_HAN
    # Characters newer than Python's tables are unassigned (Cn) to it, and most of them are letters.
    return LETTER if category[0] in "LM" or category == "Cn" else OTHER


_kinds = CharacterTable(_kind)
