"""Cutting a very long text into documents, so that memory does not grow with it and every core has work."""

import re
from collections.abc import Iterator

LONG_BYTES = 1_200_000  # nanoGPT's Shakespeare stays whole
PIECE_CHARACTERS, PIECE_LINES = 100_000, 2000


def cut_long_text(text: str) -> Iterator[tuple[int, str]]:
    """Pieces that make up the text, each with the number of lines before it. Most texts are one piece."""
    if 4 * len(text) <= LONG_BYTES or len(text[: LONG_BYTES + 1].encode(errors="replace")) <= LONG_BYTES:
        yield 0, text
        return
    start = lines = 0
    while start < len(text):
        end = start + PIECE_CHARACTERS
        if end + PIECE_CHARACTERS // 2 > len(text):
            end = len(text)
        else:
            breaks = (
                text.rfind(mark, end - PIECE_CHARACTERS // 2, end) for mark in ("\n\n", "\n", "。", " ")
            )
            end = next((place + 1 for place in breaks if place >= 0), end)
        yield lines, text[start:end]
        start, lines = end, lines + text.count("\n", start, end)


def cut_aligned_text(text: str) -> Iterator[tuple[int, str]]:
    """As `cut_long_text`, at the same lines in each of a text's translations."""
    pieces = re.finditer(rf"(?:[^\n]*\n){{{PIECE_LINES}}}|.+", text, re.DOTALL)
    return ((number * PIECE_LINES, piece[0]) for number, piece in enumerate(pieces))
