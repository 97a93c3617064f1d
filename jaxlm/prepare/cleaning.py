"""Text normalisation: Unicode composition, line ends and control characters."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jaxlm.corpus import Document

# Zero-width joiners, non-joiners and spaces stay: they spell Persian, Hindi, Khmer and emoji.
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ufeff]")
COLOUR_CODES = re.compile(r"\x1b\[[0-9;]*m")
LINE_ENDS = "\r\x0b\x0c\x85"
TEXT_FIELDS = ("text", "prompt", "response", "messages", "rejected", "tools", "variables")

# From Hebrew to Myanmar, NFC takes apart letters that have a key of their own, such as Bengali's য়, and
# sorts marks into an order in which nobody types them. A tokenizer that learnt that would not suit real text.
_SCRIPTS = [chr(point) for point in (*range(0x590, 0x10A0), *range(0xFB1D, 0xFB50))]
_TAKEN_APART = "".join(each for each in _SCRIPTS if len(unicodedata.normalize("NFC", each)) > 1)
_MARKS = "".join(filter(unicodedata.combining, _SCRIPTS))
_AS_TYPED = re.compile(f"([{_TAKEN_APART}]|[{_MARKS}]{{2,}})")


def clean_text(text: str) -> str:
    """The text composed as people type it, with newlines for line ends and no control characters.

    Cleaning twice changes nothing.
    """
    text = COLOUR_CODES.sub("", text.replace("\r\n", "\n"))
    text = CONTROLS.sub(lambda match: "\n" if match[0] in LINE_ENDS else "", text)
    if unicodedata.is_normalized("NFC", text):
        return text
    pieces = _AS_TYPED.split(text)
    pieces[::2] = (unicodedata.normalize("NFC", piece) for piece in pieces[::2])
    return "".join(pieces)


def edit_texts(document: Document, edit: Callable[[str], str]) -> Document:
    """The document with `edit` applied to its text, and to every string of a dialogue."""

    def at_any_depth(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: at_any_depth(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(at_any_depth, value))
        return edit(value) if isinstance(value, str) else value

    if document.is_dialogue:
        return replace(document, **{name: at_any_depth(getattr(document, name)) for name in TEXT_FIELDS})
    text = edit(document.text)
    return document if text == document.text else replace(document, text=text)
