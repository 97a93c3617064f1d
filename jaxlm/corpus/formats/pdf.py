"""PDF → text. A PDF holds placed characters, so paragraphs are rebuilt from where its lines lie."""

import ctypes
import math
import re
import unicodedata
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import accumulate, groupby, pairwise
from statistics import median_high, median_low
from typing import Any, NamedTuple

from jaxlm.unicode import UNSPACED, WIDE, well_formed

MAX_PAGES, MAX_PAGE_CHARACTERS = 20_000, 200_000
MOST_UNMAPPED = 0.2
"""The share of characters whose font does not say which they are, above which the text is of no use."""
STAMP_CHARACTERS = 60
"""A scanner may put this much text on a page, as its own name or a page number."""
WRAPPING_HYPHEN = "\x02"
"""What PDFium puts where a hyphen ended a line."""

_GLYPH_FORMS = re.compile("[\u2f00-\u2fd5\ufb00-\ufdef\ufe70-\ufefc]+")  # radicals, ligatures, Arabic shapes
_CONTENTS_LINE = re.compile(r"[.·…] ?[.·…] ?[.·…] ?[.·…] ?[\divxlc]{1,6}$")
_PAGE_NUMBER = re.compile(r"\W*(\d{1,5}(\W+\d{1,5})?|x{0,3}(ix|iv|v?i{0,3}))\W*")
_ITEM = re.compile(r"[•◦▪■●○‣–*-] |[•◦▪■●○‣]|\(?\d{1,2}[.)] |[一二三四五六七八九十]+、")
_SENTENCE_END = re.compile(r"[.!?:。！？：।؟።][\"'”’」』）)]*$")
_FIRST_WORD = re.compile(rf"{WIDE}{{1,2}}|{UNSPACED}{{1,12}}|\S+?(?={WIDE}|\s|$)")


class Line(NamedTuple):
    text: str
    left: float
    right: float
    baseline: float
    """In points, upwards. Lines in right-to-left scripts are mirrored, so that each starts at its `left`."""
    size: float
    is_monospaced: bool


class Pdf(NamedTuple):
    text: str
    pages: int
    scanned_pages: int


def read_pdf(data: bytes) -> Pdf:
    """A ValueError says what is wrong with it."""
    import pypdfium2

    pages, scanned, unmapped = [], 0, 0
    try:
        with closing(pypdfium2.PdfDocument(data)) as document:
            if len(document) > MAX_PAGES:
                raise ValueError(f"it has more than {MAX_PAGES:,} pages. Split it")
            for page in document:
                with closing(page), closing(page.get_textpage()) as characters:
                    lines, unknown = _lines(characters, pypdfium2.raw)
                    is_bare = sum(len(line.text) for line in lines) < STAMP_CHARACTERS
                    is_scan = is_bare and _is_covered_by_pictures(page, pypdfium2.raw)
                pages.append([] if is_scan else lines)
                scanned, unmapped = scanned + is_scan, unmapped + unknown
    except pypdfium2.PdfiumError as error:
        raise ValueError(f"{str(error).rstrip('.')}. Save it again, whole and with no password") from error
    if unmapped > MOST_UNMAPPED * sum(len(line.text) for lines in pages for line in lines):
        raise ValueError("its fonts do not say which characters they show. Run OCR on it")
    return Pdf(_paragraphs(_without_running_heads(pages)), len(pages), scanned)


def _is_covered_by_pictures(page: Any, raw: Any) -> bool:
    boxes = (each.get_bounds() for each in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
    area = sum((right - left) * (top - bottom) for left, bottom, right, top in boxes)
    return area > page.get_width() * page.get_height() / 2


def _lines(characters: Any, raw: Any) -> tuple[list[Line], int]:
    """The page's lines in the order in which they were drawn, and how many characters are unknown."""
    count, handle = characters.count_chars(), characters.raw
    if count > MAX_PAGE_CHARACTERS:
        raise ValueError(
            f"a page has more than {MAX_PAGE_CHARACTERS:,} characters. Save its text another way"
        )
    points = (raw.FPDFText_GetUnicode(handle, index) for index in range(count))
    page = "".join(chr(point) if 0 < point < 0x110000 else "\ufffd" for point in points)
    unmapped = 10 * sum(raw.FPDFText_HasUnicodeMapError(handle, index) == 1 for index in range(0, count, 10))
    is_mirrored = 3 * sum(unicodedata.bidirectional(each) in ("R", "AL") for each in page[:2000]) > len(
        page[:2000]
    )
    x, y, lines = ctypes.c_double(), ctypes.c_double(), []
    for match in re.finditer(rf"\S[^\r\n{WRAPPING_HYPHEN}]*{WRAPPING_HYPHEN}?", page):
        text = match[0].rstrip()
        ends = match.start(), match.start() + len(text) // 2, match.start() + len(text) - 1
        boxes = [characters.get_charbox(index, loose=True) for index in ends]
        baselines = [raw.FPDFText_GetCharOrigin(handle, index, x, y) and y.value for index in ends]
        left, right = min(box[0] for box in boxes), max(box[2] for box in boxes)
        matrix = raw.FS_MATRIX()
        raw.FPDFText_GetMatrix(handle, ends[0], matrix)
        scale = abs(complex(matrix.c, matrix.d))
        size = scale * max(raw.FPDFText_GetFontSize(handle, index) for index in ends)
        text = _GLYPH_FORMS.sub(lambda forms: unicodedata.normalize("NFKC", forms[0]), well_formed(text))
        left, right = (-right, -left) if is_mirrored else (left, right)
        is_monospaced = text.isascii() and all(_is_fixed_pitch(handle, index, raw) for index in ends)
        lines.append(Line(text, left, right, sorted(baselines)[1], max(size, 1), is_monospaced))
    return _mend(lines), unmapped


def _is_fixed_pitch(handle: Any, index: int, raw: Any) -> bool:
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
            text = last.text + " " * (gap > size / 6) + line.text
            mended[-1] = longer._replace(text=text, left=last.left, right=line.right)
        else:
            mended.append(line)
    return mended


def _without_running_heads(pages: list[list[Line]]) -> list[list[Line]]:
    """A running head stands apart at a page's top or foot, at a height where lines repeat or count pages."""
    margins = [list(_margin_lines(lines)) for lines in pages]
    at_height = defaultdict(list)
    for number, lines in enumerate(margins):
        for line in lines:
            offsets = {int(digits) - number for digits in re.findall(r"\d{1,5}", line.text)}
            at_height[round(line.baseline / 3)].append({re.sub(r"\d+", "", line.text), *offsets})
    heights = set()
    for height, marks in at_height.items():
        uses = Counter(mark for own in marks for mark in own)
        repeats = sum(any(uses[mark] > 1 for mark in own) for own in marks)
        if 2 * repeats > len(marks) and 8 * len(marks) > len(pages):
            heights.add(height)

    def is_head(line: Line) -> bool:
        return round(line.baseline / 3) in heights or bool(_PAGE_NUMBER.fullmatch(line.text[:40]))

    heads = [set(filter(is_head, margin)) for margin in margins]
    return [[line for line in lines if line not in own] for lines, own in zip(pages, heads, strict=True)]


def _margin_lines(lines: list[Line]) -> Iterator[Line]:
    """Up to two rows at the top and at the foot that a gap parts from the rest, and that are no headings."""
    sizes = sorted(line.size for line in lines for _ in range(0, len(line.text), 10))
    for sign in (1, -1) if lines else ():
        usual, ordered = sizes[len(sizes) // 2], sorted(lines, key=lambda line: sign * line.baseline)
        for count, (line, following) in enumerate(pairwise(ordered), 1):
            if abs(line.baseline - ordered[0].baseline) > 1.8 * usual:
                break
            if abs(following.baseline - line.baseline) > 2 * usual:
                yield from (
                    each
                    for each in ordered[:count]
                    if each.size < 1.25 * usual and not (each.size > 0.95 * usual and _is_prose(each, lines))
                )
                break


def _is_prose(line: Line, lines: list[Line]) -> bool:
    """Whether it ends a sentence, or the line that follows it has its indent and goes on from it."""
    return bool(_SENTENCE_END.search(line.text[-8:])) or any(
        0 < abs(line.baseline - other.baseline) < 1.8 * line.size
        and abs(line.left - other.left) < 3 * line.size
        and _SENTENCE_END.search(other.text[-8:])
        for other in lines
    )


def _paragraphs(pages: list[list[Line]]) -> str:
    pages = [[line for line in lines if not _CONTENTS_LINE.search(line.text[-20:])] for lines in pages]
    if not any(pages):
        return ""
    layout, joiner = _Layout(pages), _Joiner("\n".join(line.text for lines in pages for line in lines))
    paragraphs: list[list[str]] = []
    last, last_room = None, 0.0
    for lines in pages:
        for index, (line, room) in enumerate(zip(lines, layout.room_left(lines), strict=True)):
            if last and layout.is_wrapped(last, last_room, line, is_new_page=index == 0):
                paragraphs[-1][-1] = joiner.end(paragraphs[-1][-1], line.text)
                paragraphs[-1].append(line.text)
            else:
                paragraphs.append([line.text])
            last, last_room = line, room
    return "\n\n".join("".join(lines) for lines in paragraphs).replace(WRAPPING_HYPHEN, "-")


def _step(line: Line, following: Line) -> float:
    """How far down the next line is, in ems."""
    return round((line.baseline - following.baseline) / max(line.size, following.size), 1)


class _Layout:
    """What is usual in a document: the spacing of its lines, and where they end."""

    def __init__(self, pages: list[list[Line]]) -> None:
        steps = Counter(_step(*pair) for lines in pages for pair in pairwise(lines))
        self.leading = next((step for step, _ in steps.most_common() if 0.9 < step < 3), 1.2)
        self.edge = median_high(max(line.right for line in lines) for lines in pages if lines)
        self.width = self.edge - median_low(min(line.left for line in lines) for lines in pages if lines)
        self.ends = sorted(line.right for lines in pages for line in lines)
        self.is_typewritten = 2 * sum(line.is_monospaced for lines in pages for line in lines) > len(
            self.ends
        )

    def room_left(self, lines: list[Line]) -> Iterator[float]:
        """The space from each line's end to its column's edge. A list of short lines has no such edge."""
        numbers = accumulate((not self._is_next_in_block(*pair) for pair in pairwise(lines)), initial=0)
        for _, members in groupby(zip(numbers, lines, strict=False), lambda each: each[0]):
            block = [line for _, line in members]
            edges = sorted((line.right for line in block), reverse=True)
            # One line may stick out of its column.
            edge = edges[1] if len(edges) > 2 and edges[1] - edges[2] < 1 else edges[0]
            ending_there = bisect(self.ends, edge + 15) - bisect(self.ends, edge - 25)
            is_usual = self.edge - edge < self.width / 8 or ending_there > max(len(self.ends) / 6, 2)
            is_wide = edge - min(line.left for line in block) > max(self.width / 4, 12 * block[0].size)
            yield from ((edge if is_usual and is_wide else math.inf) - line.right for line in block)

    def is_wrapped(self, last: Line, room: float, line: Line, is_new_page: bool) -> bool:
        """Whether a line goes on from the last, on which its first word would not have fitted."""
        if last.text.endswith(WRAPPING_HYPHEN):
            return True
        word = _FIRST_WORD.match(line.text)
        ems = sum(1 if re.match(WIDE, each) else 0.6 for each in word[0]) if word else 0
        has_ended = _SENTENCE_END.search(last.text[-8:])
        is_code = last.is_monospaced and line.is_monospaced and not self.is_typewritten
        if room > (ems + (0.5 if has_ended else 4)) * line.size or _ITEM.match(line.text) or is_code:
            return False
        if is_new_page or line.baseline > last.baseline + last.size:  # or a new column
            return not has_ended and abs(line.size - last.size) < 0.1 * last.size
        is_indented = line.left - last.left > 0.8 * line.size
        return self._is_next_in_block(last, line) and not (is_indented and has_ended)

    def _is_next_in_block(self, line: Line, following: Line) -> bool:
        is_below = 0.5 < _step(line, following) < 1.25 * self.leading
        overlaps = following.left < line.right and line.left < following.right
        return is_below and overlaps and abs(line.size - following.size) < 0.15 * line.size


class _Joiner:
    """Ends a wrapped line as the rest of the document suggests."""

    def __init__(self, text: str) -> None:
        words = set(re.findall(r"\w+(?:-\w+)*", text.lower()))
        self.compounds = {pair for word in words for pair in pairwise(word.split("-"))}
        spaced, tight = (len(re.findall(f"[\u3040-\u9fff]{gap}[A-Za-z0-9]", text)) for gap in (" ", ""))
        self.space_beside_latin = " " * (spaced > tight)

    def end(self, line: str, following: str) -> str:
        if line[-1] in (WRAPPING_HYPHEN, "\xad", "\u2010"):
            before, after = re.split(r"\W", line[-40:-1])[-1], re.split(r"\W", following[:40])[0]
            is_compound = (before.lower(), after.lower()) in self.compounds or not after[:1].islower()
            return line[:-1] + "-" * is_compound
        edges = line[-1] + following[0]
        if re.fullmatch(f"{UNSPACED}+", edges) or re.search("[\u3000-\u303f\uff00-\uff65]", edges):
            return line
        if line[-1] in "-/" and line[-2:-1].isalnum():
            return line
        return line + (self.space_beside_latin if re.search(WIDE, edges) else " ")
