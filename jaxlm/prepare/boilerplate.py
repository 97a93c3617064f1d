"""Boilerplate: the menus, banners and footers that recur across a site's pages.

Each part lists its pages' lines by hash. The lists of the whole corpus then say which lines recur, and
each part has those taken out. Text with no site counts as one site, under stricter rules.
"""

import string
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from jaxtyping import Shaped, UInt8, UInt64
from rich.cells import cell_len

from jaxlm.corpus import Document
from jaxlm.prepare.duplicates import MULTIPLIER, hash64
from jaxlm.prepare.filters.pages import is_code, site_of

PAGE = np.dtype([("document", "<u4"), ("lines", "<u4"), ("site", "<u8"), ("hash", "<u8")])
LINE = np.dtype([("key", "<u8"), ("bytes", "<u4")])
Pages = Shaped[np.ndarray, "pages"]
Lines = Shaped[np.ndarray, "lines"]
Marks = UInt8[np.ndarray, "lines"]

NO_SITE = 0
OWN, RECURRING, USUAL = range(3)
"""A line's mark. A usual line is on half of its site's pages."""
FEWEST_PAGES, FEWEST_WITHOUT_SITE, ENOUGH_PAGES = 4, 10, 20
SAMPLED_PAGES = 5000
"""Of each site, so that memory does not grow with a large one."""
LONGEST_PAGE = 200_000
SENTENCE_BYTES, LABEL_BYTES = 80, 60
NARROWEST_INSIDE, NARROWEST_AT_EDGE = 40, 24
"""Of a block of recurring lines, in terminal columns. Less is likely a heading or a label, and stays, except
at the top or bottom of a web page."""

_SPACES = string.whitespace.replace("\n", "").encode()
_VARYING = _SPACES + (string.digits + string.punctuation).encode()
_SENTENCE_ENDS = tuple(end.encode() for end in ".!?。！？।۔։።។။")


def list_lines(documents: Sequence[Document], among: Iterable[int]) -> tuple[Pages, Lines]:
    """The documents that may hold boilerplate, and their lines end to end. A blank line has no bytes."""
    pages, checksums, sizes = [], list[int](), list[int]()
    for number in among:
        document = documents[number]
        site = site_of(document)
        if document.is_dialogue or len(document.text) > LONGEST_PAGE:
            continue
        if site or ("\n" in document.text and not is_code(document)):
            own = [_essence(line, site is not None) for line in document.text.encode().split(b"\n")]
            text = b"\n".join(own)
            pages.append(
                (number, len(own), hash64(site.encode(errors="replace")) if site else NO_SITE, hash64(text))
            )
            checksums += map(zlib.crc32, own)
            sizes += map(len, own)
    listed, lines = np.array(pages, PAGE), np.zeros(len(sizes), LINE)
    lines["bytes"] = sizes
    keys = np.array(checksums, np.uint64) << 32 | lines["bytes"]
    lines["key"] = keys * np.uint64(MULTIPLIER) ^ np.repeat(listed["site"], listed["lines"])
    return listed, lines


def _essence(line: bytes, is_of_page: bool) -> bytes:
    """A page's dates and counters recur whatever their digits. In a sentence, digits are facts."""
    is_label = is_of_page and len(line) <= LABEL_BYTES and not line.rstrip().endswith(_SENTENCE_ENDS)
    return line.translate(None, _VARYING if is_label else _SPACES)


@dataclass(frozen=True)
class Boilerplate:
    """The keys of the lines that recur, in order, and the mark of each."""

    keys: UInt64[np.ndarray, "recurring"]
    marks: UInt8[np.ndarray, "recurring"]

    def mark(self, lines: Lines) -> Marks:
        if not len(self.keys):
            return np.zeros(len(lines), np.uint8)
        places = self.keys.searchsorted(lines["key"]) % len(self.keys)
        return self.marks[places] * (self.keys[places] == lines["key"])


def find_boilerplate(pages_by_part: Sequence[Pages], lines_of: Callable[[int], Lines]) -> Boilerplate:
    """The lines that recur on pages which otherwise differ. `lines_of` loads the lines of a part."""
    pages, lines = _sample(pages_by_part, lines_of)
    owners = np.repeat(np.arange(len(pages)), pages["lines"])[lines["bytes"] > 0]
    lines = lines[lines["bytes"] > 0]
    keys, firsts, numbers, uses = np.unique(lines["key"], True, True, True)
    line, page = np.divmod(np.unique(numbers * len(pages) + owners), max(1, len(pages)))
    page_counts, sizes = np.bincount(line, minlength=len(keys)), lines["bytes"][firsts]

    # Versions of one article share their lines too. So a page counts only if it has text of its own.
    is_rare = page_counts < FEWEST_PAGES
    own = np.bincount(page, (sizes * is_rare)[line], len(pages))
    shared = np.bincount(page, (sizes * (~is_rare & (sizes >= SENTENCE_BYTES)))[line], len(pages))
    votes = np.bincount(line, (own >= np.maximum(SENTENCE_BYTES / 2, shared / 4))[page], len(keys))

    _, site_numbers, site_sizes = np.unique(pages["site"], return_inverse=True, return_counts=True)
    site_pages, has_site = site_sizes[site_numbers][owners[firsts]], pages["site"][owners[firsts]] != NO_SITE
    fewest = np.clip(site_pages / 10, np.where(has_site, FEWEST_PAGES, FEWEST_WITHOUT_SITE), ENOUGH_PAGES)
    # A template prints a line once or twice. One that fills a page, like a speaker's name, is its content.
    recurs = (votes >= fewest) & (uses <= 2 * page_counts)
    marks = np.where(has_site & (2 * page_counts >= site_pages), USUAL, RECURRING).astype(np.uint8)
    return Boilerplate(keys[recurs], marks[recurs])


def _sample(pages_by_part: Sequence[Pages], lines_of: Callable[[int], Lines]) -> tuple[Pages, Lines]:
    """The distinct pages of sites that have enough. They are chosen by content, whatever their order."""
    pages = np.concatenate([np.zeros(0, PAGE), *pages_by_part])
    distinct = np.unique(pages["hash"] ^ pages["site"], return_index=True)[1]
    _, sites, counts = np.unique(pages["site"][distinct], return_inverse=True, return_counts=True)
    strides = np.ceil(counts / SAMPLED_PAGES).astype(np.uint64)
    is_chosen = np.zeros(len(pages), bool)
    is_chosen[distinct] = (counts[sites] >= FEWEST_PAGES) & (pages["hash"][distinct] % strides[sites] == 0)
    chosen_by_part = np.split(is_chosen, np.cumsum([len(each) for each in pages_by_part], dtype=int))
    lines = [
        lines_of(number)[np.repeat(chosen, pages_by_part[number]["lines"])]
        for number, chosen in enumerate(chosen_by_part)
        if chosen.any()
    ]
    return pages[is_chosen], np.concatenate([np.zeros(0, LINE), *lines])


def strip_boilerplate(document: Document, marks: Sequence[int]) -> str:
    """The text without its blocks of recurring lines. `marks` has one for each of its lines."""
    lines, is_page = document.text.split("\n"), site_of(document) is not None
    filled = [number for number, line in enumerate(lines) if line.strip()]
    removed = set()
    for recurs, run in groupby(filled, lambda number: marks[number] != OWN):
        if recurs:
            block = list(run)
            is_at_edge = block[0] == filled[0] or block[-1] == filled[-1]
            narrowest = (0 if is_page else NARROWEST_AT_EDGE) if is_at_edge else NARROWEST_INSIDE
            goes = sum(cell_len(lines[number]) for number in block) >= narrowest
            removed |= {number for number in block if goes or marks[number] == USUAL}
    if not removed:
        return document.text
    kept, is_removing = [], False
    for number, line in enumerate(lines):  # the blank lines after a removed one go with it
        is_removing = number in removed or (is_removing and not line.strip())
        if not is_removing:
            kept.append(line)
    return "\n".join(kept).strip("\n")
