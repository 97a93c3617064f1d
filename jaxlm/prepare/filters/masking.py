"""Masking of personal data (PII): e-mail addresses, and telephone and identity numbers, by their shapes."""

import re
from collections.abc import Callable, Collection

# Chinese puts no space before a number, so `\b` would miss it.
_START, _END = r"(?<![A-Za-z\d_])(?<!\d[.,/-])", r"(?![A-Za-z\d_]|[.,/-]\d)"
_EMAIL = r"(?<![A-Za-z\d._%+-])[A-Za-z\d._%+-]{1,64}[@＠](?:[A-Za-z\d-]{1,63}\.){1,8}[A-Za-z]{2,24}"
_IDS = (
    r"[A-Za-z][1289A-D]\d{8}",  # Taiwan
    r"[1-9]\d{5}(?:19|20)\d\d[01]\d[0-3]\d{4}[\dXx]",  # China
    r"[A-Z]{1,2}\d{6}\([\dA]\)",  # Hong Kong
    r"[STFGM]\d{7}[A-Z]",  # Singapore
    r"\d{6}-[1-8]\d{6}",  # South Korea
    r"\d-\d{4}-\d{5}-\d\d-\d",  # Thailand
    r"\d{6}-\d\d-\d{4}",  # Malaysia
    r"\d{3}-\d\d-\d{4}",  # United States
    r"\d{3}\.\d{3}\.\d{3}-\d\d",  # Brazil
    r"(?:\d{8}|[XYZ]\d{7})[A-Z]",  # Spain
    r"[A-Z]{2} ?\d\d ?\d\d ?\d\d ?[A-D]",  # United Kingdom
    r"(?!(?:19|20)\d\d.(?:19|20))[2-9]\d{3}(?:[ -]\d{4}){2,3}",  # India and payment cards, but not years
)
_GAP = "[ .－-]?"
_PHONES = (
    rf"[+＋]\d{{1,3}}{_GAP}(?:\(\d{{1,4}}\){_GAP})?\d(?:{_GAP}\d){{6,11}}",  # international
    rf"[(（][0０]\d{{1,4}}[)）]{_GAP}\d(?:{_GAP}\d){{5,7}}",
    rf"[0０](?!0)\d{{1,4}}{_GAP}\d{{3,4}}{_GAP}\d{{3,4}}",  # most countries' trunk prefix is 0
    r"0[1-9](?:[ .-]\d\d){4}|0\d{3} \d{3} \d\d \d\d",  # France, Turkey
    r"(?:1[ -])?(?:\([2-9]\d\d\) ?|[2-9]\d\d[.-])\d{3}[.-]\d{4}",  # North America
    r"1[3-9]\d[ -]?\d{4}[ -]?\d{4}",  # China's mobiles
)
_TURKISH_ID = re.compile(rf"{_START}[1-9]\d{{10}}{_END}")


def _replacing(pattern: str, placeholder: str) -> Callable[[str], str]:
    compiled = re.compile(pattern)
    return lambda text: compiled.sub(placeholder, text)


def _mask_turkish_id(match: re.Match[str]) -> str:
    """It is eleven bare digits, so only its two check digits tell it from other numbers."""
    digits = list(map(int, match[0]))
    checks = [(7 * sum(digits[0:9:2]) - sum(digits[1:8:2])) % 10, sum(digits[:10]) % 10]
    return "[ID]" if digits[9:] == checks else match[0]


_MASKS = (
    ("email", _replacing(_EMAIL, "[EMAIL]")),
    ("id", _replacing(rf"(?<!\+\d\d )(?<!\+\d{{3}} ){_START}(?:{'|'.join(_IDS)}){_END}", "[ID]")),
    ("id", lambda text: _TURKISH_ID.sub(_mask_turkish_id, text)),
    ("phone", _replacing(rf"(?<![\d_])(?<!\d[.,])(?:{'|'.join(_PHONES)})(?!\d|[.,]\d)", "[PHONE]")),
)


def mask_text(text: str, kinds: Collection[str]) -> str:
    """The text with `[EMAIL]`, `[PHONE]` and `[ID]` in the place of these kinds of data."""
    for kind, mask in _MASKS:
        if kind in kinds:
            text = mask(text)
    return text
