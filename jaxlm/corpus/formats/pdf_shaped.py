"""Lines of a PDF in shaped scripts, such as Arabic, Devanagari and Thai, rebuilt from where each glyph lies.

Browsers mark a cluster of glyphs with one span of `ActualText`. PDFium repeats that text for the later glyphs
and measures spaces from the first. It also reverses some right-to-left words, and not others.
"""

import ctypes
import re
import unicodedata
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from pypdfium2 import raw

LONGEST_LINE = 1000
NARROWEST_SPACE = 0.17
"""In ems."""
RIGHT_TO_LEFT = re.compile("[\u05b0-\u05f4\u0620-\u065f\u066e-\u06ef\u0750-\u07b1\ufb1d-\ufefc]")

FoundLine = tuple[str, tuple[int, int, int]]
"""Its text, and the page's indices of a character at each of its ends and of one between."""


class Glyph(NamedTuple):
    text: str
    number: int
    """Its index on the page."""
    x: float
    y: float
    left: float
    right: float


def shaped_lines(page: Any, characters: Any, text: str, is_right_to_left: bool) -> Iterator[FoundLine]:
    spans, rights, spaces = _survey(page)
    lines: list[list[Glyph]] = []
    size = 0.0
    for glyph in _glyphs(characters, text, spans, rights):
        if glyph.text.isspace():
            spaces.append((glyph.x, glyph.y))
        elif lines and abs(glyph.y - lines[-1][0].y) < 0.7 * size and len(lines[-1]) < LONGEST_LINE:
            lines[-1].append(glyph)
        else:
            lines.append([glyph])
            size = font_size(characters.raw, glyph.number)
    for line in lines:
        size = font_size(characters.raw, line[0].number)
        drawn = [x for x, y in spaces if abs(y - line[0].y) < size / 2]
        if any(RIGHT_TO_LEFT.match(each.text) for each in line):
            words = _in_reading_order(_spaced(_from_left(line), drawn, size), is_right_to_left)
        else:
            words = "".join(_spaced(line, drawn, size))
        placed = sorted(line, key=lambda each: each.left)
        yield words, (placed[0].number, placed[len(placed) // 2].number, placed[-1].number)


def origin(handle: Any, index: int) -> tuple[float, float]:
    x, y = ctypes.c_double(), ctypes.c_double()
    raw.FPDFText_GetCharOrigin(handle, index, x, y)
    return x.value, y.value


def font_size(handle: Any, index: int) -> float:
    """In points on the page."""
    matrix = raw.FS_MATRIX()
    raw.FPDFText_GetMatrix(handle, index, matrix)
    return abs(complex(matrix.c, matrix.d)) * raw.FPDFText_GetFontSize(handle, index)


def _survey(page: Any) -> tuple[dict[int, int], dict[int, float], list[tuple[float, float]]]:
    """Each text object's span, where each span ends, and the spaces that were drawn on their own."""
    spans, rights, spaces = {}, dict[int, float](), []
    for each in page.get_objects([raw.FPDF_PAGEOBJ_TEXT], max_depth=1):
        left, bottom, right, _ = each.get_bounds()
        marks = (raw.FPDFPageObj_GetMark(each.raw, n) for n in range(raw.FPDFPageObj_CountMarks(each.raw)))
        found = [
            _address(mark) for mark in marks if raw.FPDFPageObjMark_GetParamValueType(mark, b"ActualText")
        ]
        if found:
            spans[_address(each.raw)] = found[0]
            rights[found[0]] = max(rights.get(found[0], 0), right)
        elif right - left < 0.01:
            spaces.append((left, bottom))
    return spans, rights, spaces


def _glyphs(characters: Any, text: str, spans: dict[int, int], rights: dict[int, float]) -> Iterator[Glyph]:
    """Without the repeats, spaces and line ends that PDFium adds."""
    first_objects: dict[int, int] = {}
    for index, character in enumerate(text):
        drawn_by = _address(raw.FPDFText_GetTextObject(characters.raw, index))
        span = spans.get(drawn_by, 0)
        is_repeat = span and first_objects.setdefault(span, drawn_by) != drawn_by
        if not is_repeat and not raw.FPDFText_IsGenerated(characters.raw, index):
            left, _, right, _ = characters.get_charbox(index, loose=True)
            yield Glyph(
                character, index, *origin(characters.raw, index), left, max(right, rights.get(span, 0))
            )


def _from_left(line: list[Glyph]) -> list[Glyph]:
    """As the eye finds them, with each vowel mark joined to the letter that it is nearest."""
    marks = [each for each in line if unicodedata.category(each.text) == "Mn"]
    # The letters of a ligature share an origin, and either have a part of its box each or come in order.
    letters = sorted(set(line) - set(marks), key=lambda each: (each.x, each.left, -each.number)) or marks[:1]
    for mark in marks:
        distances = [abs(each.left + each.right - mark.left - mark.right) for each in letters]
        nearest = distances.index(min(distances))
        letters[nearest] = letters[nearest]._replace(text=letters[nearest].text + mark.text)
    return letters


def _spaced(line: list[Glyph], drawn: list[float], size: float) -> list[str]:
    """With a space where one was drawn, or where there is room for one."""
    texts, edge = [line[0].text], line[0].right
    for last, glyph in pairwise(line):
        if glyph.x - edge > NARROWEST_SPACE * size or any(last.x < x < glyph.x for x in drawn):
            texts.append(" ")
        texts.append(glyph.text)
        edge = max(edge, glyph.right)
    return texts


def _in_reading_order(seen: list[str], is_right_to_left: bool) -> str:
    """Undo the bidirectional layout: runs against the page's direction are turned round."""
    kinds = [
        "R" if RIGHT_TO_LEFT.match(each) else "D" if each.isdigit() else "L" if each.isalpha() else each[0]
        for each in seen
    ]
    if is_right_to_left:
        seen, kinds = seen[::-1], kinds[::-1]
    against = r"D*L(?:[^R]*L)?D*|D(?:[.,:/-]?D)*" if is_right_to_left else r"R(?:[^L]*R)?"
    for run in re.finditer(against, "".join(kinds)):
        seen[run.start() : run.end()] = reversed(seen[run.start() : run.end()])
    # Programs differ in whether they store a mirrored bracket, so its neighbours decide.
    text = re.sub(r"(?<!\S)\)(?=\w)", "(", "".join(seen))
    return re.sub(r"(?<=\S)\((?!\w)", ")", text)


def _address(pointer: Any) -> int:
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0
