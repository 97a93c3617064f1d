"""CSV, TSV and Excel workbooks: finding the header, and giving each row below it by column name."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from jaxlm.corpus.formats.cells import ERROR_VALUE, shown
from jaxlm.corpus.formats.items import Fault, Items, NoText, Reading
from jaxlm.corpus.formats.xml_files import check_xml
from jaxlm.corpus.headers import known_fields, role_of
from jaxlm.corpus.streams import MAX_BYTES, CorpusFile
from jaxlm.errors import UserError
from jaxlm.languages import find_language, folded, is_plainly_language

HEADER_WITHIN_ROWS, FEWEST_ROWS = 20, 5
SAMPLE_CHARACTERS = 1 << 16
QUOTING_SAMPLE_CHARACTERS = 1 << 24
MAX_WORKBOOK_BYTES = 1 << 28
MAX_ROWS, MAX_COLUMNS, MAX_CELLS = 1 << 20, 1 << 11, 1 << 25
_CAPTION = re.compile(r"\d{4}|[:：]|^[^,]+ [^,]+$")

Row = tuple[int, list[str]]
"""Cells, with the number that an editor shows for their row."""


def read_delimited(file: CorpusFile, reading: Reading) -> Items:
    """The rows of a CSV or TSV file. Its separator is the one that gives the best header."""
    csv.field_size_limit(MAX_BYTES)
    encoding = reading.config.encoding
    sample = file.head(encoding, SAMPLE_CHARACTERS)
    separators = "\t,;|" if file.format == "tsv" else ",\t;|"
    headers = {each: _find_header(_top(sample, each), reading) for each in separators}
    separator = max(separators, key=lambda each: headers[each][0])
    start = headers[separator][1]
    # A space that opens a cell is text, unless the header shows it to be part of the separator.
    header = next((cells for number, cells in _top(sample, separator, spaced=False) if number >= start), [])
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    quoted = separator != "\t" or _quotes_are_syntax(file.head(encoding, QUOTING_SAMPLE_CHARACTERS))
    lines = (line for _, line in file.lines(encoding, reading.longest_line))
    number = 0
    try:
        rows = _parse(lines, separator, quoted, spaced, strict=True)
        for number, row in _by_name((row for row in rows if row[0] >= start), file, reading):
            yield number, row
    except csv.Error as error:
        raise UserError(
            f"{file.name} has a stray quote after row {max(number, start)} ({error}). "
            "Quote the whole cell and double the quote."
        ) from error


def has_header(text: str, reading: Reading) -> bool:
    """Whether text opens as a table does: tabs between names of columns, over rows that have tabs too."""
    if "\t" not in text:
        return False
    rows = _top(text, "\t")
    (score, _), start = _find_header(rows, reading)
    header, *below = [cells for number, cells in rows if number >= start] or [[]]
    is_named = any(is_plainly_language(name) or role_of(name) or name in reading.names for name in header)
    return score > 1 and is_named and bool(below) and 2 * sum(len(row) > 1 for row in below) >= len(below)


def has_columns(text: str) -> bool:
    """Whether every line has the same tabs within it, as in Tatoeba's pairs or the Leipzig corpora."""
    tabs = [line.strip().count("\t") for line in text.split("\n")[:-1] if line.strip()]
    return len(tabs) >= FEWEST_ROWS and min(tabs) == max(tabs) > 0


def _top(text: str, separator: str, spaced: bool = True) -> list[Row]:
    quoted = separator != "\t" or _quotes_are_syntax(text)
    return list(islice(_parse(io.StringIO(text), separator, quoted, spaced), HEADER_WITHIN_ROWS))


def _parse(
    lines: Iterable[str], separator: str, quoted: bool, spaced: bool, strict: bool = False
) -> Iterator[Row]:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=spaced, strict=strict)
    return ((number, cells) for number, cells in enumerate(reader, 1) if any(map(str.strip, cells)))


def _quotes_are_syntax(text: str) -> bool:
    """Whether a TSV file quotes its cells as spreadsheets do. Most programs write quotes as plain text."""
    outside_cells = re.sub(r'(?<![^\t\n])"(?:[^"\t]|"")*+"(?![^\t\n])', "", text)
    return '"' in text and '"' not in outside_cells


def _find_header(rows: list[Row], reading: Reading) -> tuple[tuple[int, int], int]:
    """The header's score, which is its known names or else its cells, and its number.

    It is the first row that is not plainly a title. Words such as `he` and `no` are codes of languages too,
    so having more names is never enough for a later row.
    """
    known = set(map(folded, (*reading.names, *known_fields(reading.config))))
    table = {number: [cell.strip() for cell in cells[:MAX_COLUMNS]] for number, cells in rows}

    def is_field(cell: str) -> bool:
        return 0 < len(cell) <= 60 and bool(folded(cell) in known or role_of(cell))

    def is_language(row: list[str], column: int) -> bool:
        """`en` over more codes is a value, and not a column's name."""
        others = [each[column] for each in table.values() if each != row and any(each[column : column + 1])]
        return bool(find_language(row[column])) and 2 * sum(
            bool(find_language(each)) for each in others
        ) <= len(others)

    def score(row: list[str]) -> tuple[int, int]:
        names = sum(is_field(cell) or is_language(row, column) for column, cell in enumerate(row))
        return names, 0 if names else _filled(row)

    def is_title(number: int, later: int) -> bool:
        row, other = table[number], table[later]
        names, other_names = score(row)[0], score(other)[0]
        if _filled(row) == 1 < _filled(other) or (not names and _width(row) < _width(other)):
            return score(other) > score(row) or other_names > 0
        # A caption such as `Exported, 2026-01-05` or `Language, Thai`, above a row of nothing but names.
        is_apart = later - 1 not in table and any(each + 1 in table for each in table if each >= later)
        is_labelled = role_of(row[0]) == "language" and names > 1 and not any(map(is_field, row[1:]))
        is_set_off = is_apart or _width(row) < _width(other)
        is_caption = (is_set_off and (not names or is_labelled)) or (
            not names and _CAPTION.search(",".join(row))
        )
        return bool(is_caption) and other_names == _filled(other)

    best = (0, 0), 0
    for number, row in table.items():
        if not best[1] or is_title(best[1], number):
            best = score(row), number
    return best


def _filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _width(row: list[str]) -> int:
    return max((column for column, cell in enumerate(row, 1) if cell), default=0)


def _by_name(rows: Iterator[Row], file: CorpusFile, reading: Reading) -> Items:
    """Each row below the first, as a dict by column. Known names are given their usual spelling."""
    _, header = next(rows, (0, []))
    if len(header) > MAX_COLUMNS:
        raise UserError(f"{file.name} has more than {MAX_COLUMNS:,} columns. Delete those that hold no text.")
    spellings = {folded(name): name for name in reversed((*reading.names, *known_fields(reading.config)))}
    names = [spellings.get(folded(name), name.strip()) for name in header]
    if twice := next((name for index, name in enumerate(names) if name and name in names[:index]), None):
        raise UserError(f"{file.name} has two columns called {twice:.60}. Rename or remove one.")
    names = [name or f"unnamed {index}" for index, name in enumerate(names, 1)]
    errors = 0
    for number, cells in rows:
        if any(map(str.strip, cells[len(names) :])):
            yield number, Fault("more cells than the header has. Quote cells that hold the separator")
        elif cells != header:
            errors += sum(map(_is_error, cells))
            cells = ["" if _is_error(cell) else cell for cell in cells]
            yield number, dict(zip(names, chain(cells, [""] * len(names)), strict=False))
    if errors:
        reading.note(f"Took {errors:,} cell(s) of {file.name} with an error such as #N/A for empty.")


def _is_error(cell: str) -> bool:
    return len(cell) < 12 and bool(ERROR_VALUE.fullmatch(cell.strip()))


def read_workbook(file: CorpusFile, reading: Reading) -> Items:
    """The sheet with the best header, and every other sheet that has the same one."""
    import openpyxl  # slow to import, and seldom needed

    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no text
            book = openpyxl.load_workbook(_checked(file), read_only=True, data_only=True, keep_links=False)
            found = {}
            for sheet in book.worksheets:
                if top := list(islice(_sheet_rows(sheet, file), HEADER_WITHIN_ROWS)):
                    score, start = _find_header(top, reading)
                    found[sheet] = (sheet.sheet_state == "visible", score), start, dict(top)[start]
        if not found:
            raise NoText(f"{file.name} has no rows of text. Check the path and its contents.")
        wanted = max(found.values(), key=lambda each: each[0])[2]
        for sheet, ((is_visible, _), start, header) in found.items():
            if header == wanted and (is_visible or len(found) == 1):
                yield from _by_name(
                    (row for row in _sheet_rows(sheet, file) if row[0] >= start), file, reading
                )
            else:
                reading.note(f"Passed over the sheet {sheet.title} of {file.name}: hidden, or other columns.")
    except UserError:
        raise
    except Exception as error:  # openpyxl meets a damaged workbook with errors of every kind
        raise UserError(
            f"Cannot read {file.name} as a workbook ({error}). Save it as .xlsx or CSV."
        ) from error


def _checked(file: CorpusFile) -> io.BytesIO:
    with file.open() as stream:
        data = io.BytesIO(stream.read(MAX_WORKBOOK_BYTES))
    with zipfile.ZipFile(data) as package:
        if sum(entry.file_size for entry in package.infolist()) > MAX_WORKBOOK_BYTES:
            raise UserError(f"{file.name} unpacks to more than {MAX_WORKBOOK_BYTES:,} bytes. Save it as CSV.")
        for name in package.namelist():
            if name.endswith((".xml", ".rels")):
                with package.open(name) as part:
                    check_xml(part, file.name)
    return data


def _sheet_rows(sheet: Any, file: CorpusFile) -> Iterator[Row]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # many programs state them wrongly
    room = MAX_CELLS
    for number, values in enumerate(sheet.iter_rows(), 1):
        room -= len(values)
        if room < 0 or number > MAX_ROWS:
            raise UserError(
                f"{file.name} spans over {MAX_CELLS:,} cells or {MAX_ROWS:,} rows. Save it as CSV."
            )
        texts = ("" if cell.value is None else shown(cell.value, cell.number_format) for cell in values)
        cells = [text and unescape(text).replace("\r\n", "\n") for text in texts]
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield number, cells
