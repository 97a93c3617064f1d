"""Cleaning, and quality rules that count characters, never words, so that they hold in every script."""

import re
import sys
import unicodedata
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import UInt8, UInt32

from jaxlm.corpus import Document
from jaxlm.prepare.config import PrepareConfig
from jaxlm.prepare.duplicates import ngram_hashes
from jaxlm.unicode import code_points

# Zero-width joiners, non-joiners and spaces stay: they spell Persian, Hindi, Khmer and emoji.
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ufeff]")
COLOUR_CODES = re.compile(r"\x1b\[[0-9;]*m")
LINE_ENDS = "\r\x0b\x0c\x85"
REPEAT_LENGTH = 32
TEXT_FIELDS = ("text", "prompt", "response", "messages", "rejected", "tools", "variables")

UNSEEN, LETTER, SPACE, GARBLED, OTHER = range(5)
_kinds = np.full(sys.maxunicode + 1, UNSEEN, np.uint8)


def clean_text(text: str) -> str:
    """NFC, with newlines for line ends and without control characters. Cleaning twice changes nothing."""
    text = COLOUR_CODES.sub("", text.replace("\r\n", "\n"))
    text = CONTROLS.sub(lambda match: "\n" if match[0] in LINE_ENDS else "", text)
    return unicodedata.normalize("NFC", text)


def clean_document(document: Document) -> Document:
    if document.is_dialogue:
        return replace(document, **{name: _clean_strings(getattr(document, name)) for name in TEXT_FIELDS})
    text = clean_text(document.text)
    return document if text == document.text else replace(document, text=text)


def _clean_strings(value: Any) -> Any:
    """At any depth, so that a tool call's arguments are written like the turns round it."""
    if isinstance(value, dict):
        return {key: _clean_strings(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_clean_strings, value))
    return clean_text(value) if isinstance(value, str) else value


def quality_fault(text: str, config: PrepareConfig) -> str | None:
    """Why the text should be dropped, or None if it should be kept."""
    if config.min_bytes and len(text.encode()) < config.min_bytes:
        return "too_short"
    points = code_points(text)
    kinds = _character_kinds(points).tobytes()
    visible = len(text) - kinds.count(SPACE)
    if kinds.count(GARBLED) > config.max_garbled_share * visible:
        return "garbled"
    if kinds.count(LETTER) < config.min_letter_share * visible:
        return "few_letters"
    if len(text) > 2 * REPEAT_LENGTH and _repeated_share(points) > config.max_repeated_share:
        return "repetitive"
    return None


def _repeated_share(points: UInt32[np.ndarray, "characters"]) -> float:
    stretches = np.sort(ngram_hashes(points, REPEAT_LENGTH))
    return np.count_nonzero(stretches[1:] == stretches[:-1]) / len(stretches)


def _character_kinds(points: UInt32[np.ndarray, "characters"]) -> UInt8[np.ndarray, "characters"]:
    """Looks characters up in a table that fills as they are met."""
    kinds = _kinds.take(points)
    if kinds.all():
        return kinds
    for point in set(points[kinds == UNSEEN].tolist()):
        _kinds[point] = _kind(chr(point))
    return _kinds.take(points)


def _kind(character: str) -> int:
    category = unicodedata.category(character)
    if character == "\ufffd" or category == "Co":
        return GARBLED
    if character.isspace() or category == "Cf":
        return SPACE
    # Characters newer than Python's tables are unassigned (Cn) to it, and most of them are letters.
    return LETTER if category[0] in "LM" or category == "Cn" else OTHER
