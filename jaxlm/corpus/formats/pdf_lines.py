"""A page of a PDF → its lines, each with its text and where it lies, by way of PDFium."""

import ctypes
import re
import unicodedata
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from pypdfium2 import raw

from jaxlm.unicode import well_formed

MAX_CHARACTERS = 200_000
STAMP_CHARACTERS = 60
"""A scanner may put this much text on a page, as its own name or a page number."""
NARROWEST_SPACE = 0.17
"""In ems."""
WRAPPING_HYPHEN = "\x02"
"""What PDFium puts where a hyphen ended a line."""

_GLYPH_FORMS = re.compile("[\u2f00-\u2fd5\ufb00-\ufdef\ufe70-\ufefc]+")  # radicals, ligatures, Arabic shapes
_SHAPED = re.compile(
    "[\u0590-\u1aff\ufb1d-\ufefc]"
)  # from Hebrew and Arabic to the scripts of South-East Asia
_RIGHT_TO_LEFT = re.compile("[\u05b0-\u05ea\u0620-\u065f\u066e-\u06d3\u06d5\u0750-\u07b1\ufb1d-\ufefc]")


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
    is_mirrored = 3 * len(_RIGHT_TO_LEFT.findall(text)) > len(text)
    clusters = _Clusters(page, characters) if _SHAPED.search(text) else None
    lines = []
    for match in re.finditer(rf"\S[^\r\n{WRAPPING_HYPHEN}]*{WRAPPING_HYPHEN}?", text):
        line = _measure(match[0].rstrip(), match.start(), characters)
        words = clusters.repair(line, match.start()) if clusters else line.text
        words = _GLYPH_FORMS.sub(lambda forms: unicodedata.normalize("NFKC", forms[0]), well_formed(words))
        left, right = (-line.right, -line.left) if is_mirrored else (line.left, line.right)
        lines += [line._replace(text=words, left=left, right=right)] if words else []
    return PageLines(_mend(lines), False, unmapped)


def _is_covered_by_pictures(page: Any) -> bool:
    boxes = (each.get_bounds() for each in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
    area = sum((right - left) * (top - bottom) for left, bottom, right, top in boxes)
    return area > page.get_width() * page.get_height() / 2


def _measure(text: str, start: int, characters: Any) -> Line:
    """From its first, middle and last characters."""
    handle, probes = characters.raw, (start, start + len(text) // 2, start + len(text) - 1)
    boxes = [characters.get_charbox(index, loose=True) for index in probes]
    matrix = raw.FS_MATRIX()
    raw.FPDFText_GetMatrix(handle, start, matrix)
    size = abs(complex(matrix.c, matrix.d)) * max(raw.FPDFText_GetFontSize(handle, each) for each in probes)
    return Line(
        text,
        left=min(box[0] for box in boxes),
        right=max(box[2] for box in boxes),
        baseline=sorted(_origin(handle, index)[1] for index in probes)[1],
        size=max(size, 1),
        is_monospaced=text.isascii() and all(_is_fixed_pitch(handle, index) for index in probes),
    )


def _origin(handle: Any, index: int) -> tuple[float, float]:
    x, y = ctypes.c_double(), ctypes.c_double()
    raw.FPDFText_GetCharOrigin(handle, index, x, y)
    return x.value, y.value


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


class _Placed(NamedTuple):
    character: str
    origin: float
    left: float
    right: float
    span: int | None


class _Clusters:
    """Repairs PDFium's text in shaped scripts, where several glyphs share one span of `ActualText`.

    It repeats such a span for its later glyphs, measures spaces from its first, and reverses some words
    that run right to left. Browsers write their PDFs this way.
    """

    def __init__(self, page: Any, characters: Any) -> None:
        self.characters = characters
        self.span_of: dict[int, int] = {}
        self.right_of: dict[int, float] = {}
        self.first_glyph: dict[int, int] = {}
        self.spaces: list[tuple[float, float]] = []
        for glyph in page.get_objects([raw.FPDF_PAGEOBJ_TEXT], max_depth=1):
            left, bottom, right, _ = glyph.get_bounds()
            if span := _actual_text_span(glyph.raw):
                self.span_of[_address(glyph.raw)] = span
                self.right_of[span] = max(self.right_of.get(span, 0), right)
            elif right - left < 0.01:
                self.spaces.append((left, bottom))

    def repair(self, line: Line, start: int) -> str:
        placed = list(self._without_repeats(line.text, start))
        if _RIGHT_TO_LEFT.search(line.text):
            words = groupby(placed, lambda each: bool(_RIGHT_TO_LEFT.match(each.character)))
            placed = [each for is_rtl, word in words for each in (_from_right([*word]) if is_rtl else word)]
        elif any(each.span for each in placed):
            return self._spaced([each for each in placed if each.character != " "], line)
        return "".join(each.character for each in placed).strip()

    def _without_repeats(self, text: str, start: int) -> Iterator[_Placed]:
        handle = self.characters.raw
        for index, character in enumerate(text, start):
            glyph = _address(raw.FPDFText_GetTextObject(handle, index))
            span = self.span_of.get(glyph)
            if not span or self.first_glyph.setdefault(span, glyph) == glyph:
                left, _, right, _ = self.characters.get_charbox(index, loose=True)
                yield _Placed(character, _origin(handle, index)[0], left, right, span)

    def _spaced(self, placed: list[_Placed], line: Line) -> str:
        """With a space where one was drawn, or where there is room for one."""
        drawn = [x for x, y in self.spaces if abs(y - line.baseline) < line.size / 2]
        text, edge = placed[0].character, 0.0
        for last, each in pairwise(placed):
            edge = max(edge, last.right, self.right_of.get(last.span or 0, 0))
            is_gap = each.origin - edge > NARROWEST_SPACE * line.size
            text += " " * (is_gap or any(last.origin <= x < each.origin for x in drawn)) + each.character
        return text


def _from_right(word: list[_Placed]) -> list[_Placed]:
    """The characters of one span share an origin, and each has a part of its box."""
    letters = [each.origin for each in word if each.character.isalpha()]
    if letters == sorted(letters, reverse=True) and not any(each.span for each in word):
        return word
    return sorted(word, key=lambda each: (-each.origin, -each.left))


def _actual_text_span(glyph: Any) -> int | None:
    for number in range(raw.FPDFPageObj_CountMarks(glyph)):
        mark = raw.FPDFPageObj_GetMark(glyph, number)
        if raw.FPDFPageObjMark_GetParamValueType(mark, b"ActualText"):
            return _address(mark)
    return None


def _address(pointer: Any) -> int:
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0
