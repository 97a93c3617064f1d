"""A page of a PDF → its lines, each with its text and where it lies, by way of PDFium."""

import ctypes
import re
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

from pypdfium2 import raw

from jaxlm.corpus.formats.pdf_shaped import (
    NARROWEST_SPACE,
    RIGHT_TO_LEFT,
    FoundLine,
    font_size,
    origin,
    shaped_lines,
)
from jaxlm.unicode import well_formed

MAX_CHARACTERS = 50_000
STAMP_CHARACTERS = 60
"""A scanner may put this much text on a page, as its own name or a page number."""
WRAPPING_HYPHEN = "\x02"
"""What PDFium puts where a hyphen ended a line."""

_GLYPH_FORMS = re.compile("[\u2f00-\u2fd5\ufb00-\ufdef\ufe70-\ufefc]+")  # radicals, ligatures, Arabic shapes
_SHAPED = re.compile(
    "[\u0590-\u1aff\ufb1d-\ufefc]"
)  # from Hebrew and Arabic to the scripts of South-East Asia


class Line(NamedTuple):
    text: str
    left: float
    right: float
    baseline: float
    """In points, upwards. Lines in right-to-left scripts are mirrored, so that each starts at its `left`."""
    size: float
    is_monospaced: bool


class PageLines(NamedTuple):
    lines: list[Line]
    is_scan: bool
    unmapped: int
    """Roughly how many of its characters are in a font that does not say which they are."""


def read_lines(page: Any, characters: Any) -> PageLines:
    """In the order in which they were drawn. `characters` is the page's text page."""
    count, handle = characters.count_chars(), characters.raw
    if count > MAX_CHARACTERS:
        raise ValueError(f"a page has more than {MAX_CHARACTERS:,} characters. Save its text another way")
    if count < STAMP_CHARACTERS and _is_covered_by_pictures(page):
        return PageLines([], True, 0)
    points = (raw.FPDFText_GetUnicode(handle, index) for index in range(count))
    text = "".join(chr(point) if 0 < point < 0x110000 else "\ufffd" for point in points)
    unmapped = 10 * sum(raw.FPDFText_HasUnicodeMapError(handle, index) == 1 for index in range(0, count, 10))
    is_mirrored = 3 * len(RIGHT_TO_LEFT.findall(text)) > len(text)
    if 10 * len(_SHAPED.findall(text)) > len(text):
        found = shaped_lines(page, characters, text, is_mirrored)
    else:
        found = _plain_lines(text)
    lines = []
    for words, probes in found:
        words = _GLYPH_FORMS.sub(lambda forms: unicodedata.normalize("NFKC", forms[0]), well_formed(words))
        line = _measure(words, probes, characters)
        lines.append(line._replace(left=-line.right, right=-line.left) if is_mirrored else line)
    return PageLines(_mend(lines), False, unmapped)


def _plain_lines(text: str) -> Iterator[FoundLine]:
    for match in re.finditer(rf"\S[^\r\n{WRAPPING_HYPHEN}]*{WRAPPING_HYPHEN}?", text):
        start, words = match.start(), match[0].rstrip()
        yield words, (start, start + len(words) // 2, start + len(words) - 1)


def _is_covered_by_pictures(page: Any) -> bool:
    boxes = (each.get_bounds() for each in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
    area = sum((right - left) * (top - bottom) for left, bottom, right, top in boxes)
    return area > page.get_width() * page.get_height() / 2


def _measure(text: str, probes: tuple[int, int, int], characters: Any) -> Line:
    handle = characters.raw
    boxes = [characters.get_charbox(index, loose=True) for index in probes]
    return Line(
        text,
        left=min(box[0] for box in boxes),
        right=max(box[2] for box in boxes),
        baseline=sorted(origin(handle, index)[1] for index in probes)[1],
        size=max(1, *(font_size(handle, index) for index in probes)),
        is_monospaced=text.isascii() and all(_is_fixed_pitch(handle, index) for index in probes),
    )


def _is_fixed_pitch(handle: Any, index: int) -> bool:
    name, flags = ctypes.create_string_buffer(128), ctypes.c_int()
    raw.FPDFText_GetFontInfo(handle, index, name, len(name), flags)
    return bool(flags.value & 1 or re.search(b"Mono|Courier|Consol|CMTT", name.value))


def _mend(lines: list[Line]) -> list[Line]:
    """PDFium may break a line at a superscript or a change of font."""
    mended: list[Line] = []
    for line in lines:
        last = mended[-1] if mended else line
        gap, size = line.left - last.right, max(line.size, last.size)
        if mended and abs(line.baseline - last.baseline) < size / 2 and -size / 2 < gap < size:
            longer = max(last, line, key=lambda each: len(each.text))
            text = last.text + " " * (gap > NARROWEST_SPACE * size) + line.text
            mended[-1] = longer._replace(text=text, left=last.left, right=line.right)
        else:
            mended.append(line)
    return mended
