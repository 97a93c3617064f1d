"""A reader for each format. Each gives a file's content as the items of `items.py`."""

import re
from dataclasses import replace

from jaxlm.corpus.formats import (
    catalogues,
    json_files,
    parquet,
    sheets,
    subtitles,
    warc,
    whole_files,
    xml_files,
)
from jaxlm.corpus.formats.items import Items, Reading
from jaxlm.corpus.streams import CorpusFile
from jaxlm.errors import UserError

READERS = {
    "json": json_files.read_json,
    "parquet": parquet.read_parquet,
    "csv": sheets.read_delimited,
    "tsv": sheets.read_delimited,
    "xlsx": sheets.read_workbook,
    "tmx": xml_files.read_tmx,
    "xliff": xml_files.read_xliff,
    "po": catalogues.read_po,
    "subtitles": subtitles.read_subtitles,
    "warc": warc.read_warc,
    "array": json_files.read_array,
    **dict.fromkeys(whole_files.EXTRACTORS, whole_files.read_whole_file),
}
TABLES = ("json", "array", "parquet", "csv", "tsv", "xlsx")
MARKUP = "markup"

_PROLOGUE = r"\s*+(<\?xml[^>]*+>\s*+)?(<!--.*?-->\s*+)*+(<!DOCTYPE (?!html)[^>]*+>\s*+)?"
_OPENINGS = {
    "tmx": _PROLOGUE + r"<tmx\b",
    "xliff": _PROLOGUE + r"<xliff\b",
    "html": r"\s*+(<\?xml[^>]*+>\s*+)?(<!--.*?-->\s*+)*+(?i:<!doctype html|<html[ >])",
    "warc": r"WARC/1\.[01]\nWARC-",
    MARKUP: r"\s*+(<\?xml |(?i:<!doctype )|\{\\rtf|%PDF-|PK\x03\x04"
    r'|<[\w:]++(\s++[\w:-]++="|>\n\s*+<\w))',
    "subtitles": r"\s*+(WEBVTT\b|\[Script Info\]|\d+\n\d\d:\d\d:\d\d,\d+ --> )",
    "po": r'(#[^\n]*+\n|\n)*+(msgctxt "[^\n]*+\n)?msgid "[^\n]*+\n("[^\n]*+\n)*+msg(str|id_plural) "',
    "json": r'\s*+(\[\s*+)?\{\s*+"[^"\n]*+"\s*+:\s*+["{\[\dtfn-]',
}


def by_content(file: CorpusFile, reading: Reading) -> CorpusFile:
    """The file with the format that its content shows, as Excel's "Unicode Text" holds a table."""
    if file.format == "xml":  # it states its own encoding, and its tags are ASCII
        with file.open() as stream:
            root = re.search(rb"<(tmx|xliff)\b", stream.read(8000).replace(b"\0", b""))
        return replace(file, format=root[1].decode() if root else MARKUP)
    if file.format == "json":
        return replace(file, format="array") if json_files.is_array(file, reading) else file
    if file.format != "text" or reading.config.format:
        return file
    head = file.head(reading.config.encoding, 4000)
    format = next((name for name, start in _OPENINGS.items() if re.match(start, head, re.DOTALL)), None)
    if not format and sheets.has_header(head, reading):
        format = "tsv"
    if not format and sheets.has_columns(head):
        raise UserError(
            f"{file.name} has columns between tabs, and no header. Add a first row that names them, as in "
            "en and zh-TW or id and text, or set format to text to take whole lines."
        )
    file = replace(file, format=format or "text")
    return by_content(file, reading) if format == "json" else file


def read_items(file: CorpusFile, reading: Reading) -> Items:
    return READERS[file.format](file, reading)
