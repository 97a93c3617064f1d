"""Mojibake: text that was decoded in the wrong encoding. `quality.py` drops what cannot be repaired."""

from contextlib import suppress
from functools import cache
from typing import Any

import re2

from jaxlm.corpus import Document
from jaxlm.prepare.filters.quality import has_rare_han

SINGLE_BYTE = ("latin-1", "cp1252", "cp1251", "cp1250", "cp1253", "cp1254", "cp1257", "mac-roman", "cp437")
DOUBLE_BYTE = ("gb18030", "cp950", "cp932")


def repair_mojibake(document: Document) -> str:
    """The text with UTF-8 that was read in another encoding read again, line by line."""
    text = document.text
    if text.isascii():
        return text
    if _misread_utf8().search(text):
        text = "\n".join(map(_repair_line, text.split("\n")))
    if has_rare_han(text):
        for encoding in DOUBLE_BYTE:
            with suppress(UnicodeError):
                return text.encode(encoding).decode()
    return text


def _repair_line(line: str) -> str:
    from ftfy import fix_encoding

    return fix_encoding(line) if _misread_utf8().search(line) else line


@cache
def _misread_utf8() -> Any:
    """Matches a UTF-8 sequence as any of the encodings shows it. It spares most text ftfy's slow search."""

    def shown(first: int, last: int, encoding: str) -> str:
        characters = (
            bytes([byte]).decode(encoding, "ignore") or chr(byte) for byte in range(first, last + 1)
        )
        return f"[{''.join(characters)}]"

    def sequence(encoding: str) -> str:
        short, long, rest = (shown(*span, encoding) for span in ((0xC2, 0xDF), (0xE0, 0xF4), (0x80, 0xBF)))
        return f"{short}{rest}|{long}{rest}{rest}"

    return re2.compile("|".join(map(sequence, SINGLE_BYTE)) + "|Ã ")  # the no-break space of à is often lost
