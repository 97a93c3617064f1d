"""PDF → text. A PDF holds placed characters, so paragraphs are rebuilt from where its lines lie."""

import math
import re
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import accumulate, groupby, pairwise
from statistics import median_high, median_low
from typing import NamedTuple

import pypdfium2

from jaxlm.corpus.formats.pdf_lines import WRAPPING_HYPHEN, Line, read_lines
from jaxlm.unicode import UNSPACED, WIDE

MAX_PAGES = 20_000
MOST_UNMAPPED = 0.2
"""The share of characters whose font does not say which they are, above which the text is of no use."""

_CONTENTS_LINE = re.compile(r"[.·…] ?[.·…] ?[.·…] ?[.·…] ?[\divxlc]{1,6}$")
_PAGE_NUMBER = re.compile(r"\W*(\d{1,5}(\W+\d{1,5})?|x{0,3}(ix|iv|v?i{0,3}))\W*")
_BROWSERS_HEAD = re.compile(r"(https?|file)://\S+ \d+/\d+$|\d+[/.-]\d+[/.-]\d+,? \D{0,3}\d+:\d\d\b")
_ITEM = re.compile(r"[•◦▪■●○‣–*-] |[•◦▪■●○‣]|\(?\d{1,2}[.)] |[一二三四五六七八九十]+、")
_SENTENCE_END = re.compile(r"[.!?:。！？：।؟።][\"'”’」』）)]*$")
_FIRST_WORD = re.compile(rf"{WIDE}{{1,2}}|{UNSPACED}{{1,12}}|\S+?(?={WIDE}|\s|$)")


class Pdf(NamedTuple):
    text: str
    pages: int
    scanned_pages: int


def read_pdf(data: bytes) -> Pdf:
    """A ValueError says what is wrong with it."""
    pages = []
    try:
        with closing(pypdfium2.PdfDocument(data)) as document:
            if len(document) > MAX_PAGES:
                raise ValueError(f"it has more than {MAX_PAGES:,} pages. Split it")
            for page in document:
                with closing(page), closing(page.get_textpage()) as characters:
                    pages.append(read_lines(page, characters))
    except pypdfium2.PdfiumError as error:
        raise ValueError(f"{str(error).rstrip('.')}. Save it again, whole and with no password") from error
    lines = [page.lines for page in pages]
    if sum(page.unmapped for page in pages) > MOST_UNMAPPED * sum(
        len(line.text) for own in lines for line in own
    ):
        raise ValueError("its fonts do not say which characters they show. Run OCR on it")
    return Pdf(_paragraphs(_without_running_heads(lines)), len(pages), sum(page.is_scan for page in pages))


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
        is_plain = _PAGE_NUMBER.fullmatch(line.text[:40]) or _BROWSERS_HEAD.match(line.text)
        return round(line.baseline / 3) in heights or bool(is_plain)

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
            gap = abs(following.baseline - line.baseline)
            if gap > 2 * usual or (gap > usual and line.size < 0.8 * following.size):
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
        if room > (ems + (1 if has_ended else 4)) * line.size or _ITEM.match(line.text) or is_code:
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
