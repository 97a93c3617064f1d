"""Web crawls: the pages of a WARC file, and the texts of a WET file."""

from collections import Counter
from typing import Any

from jaxlm.corpus.formats.html import MAX_BYTES, decode_html
from jaxlm.corpus.formats.items import Items, Reading, Segment, WebPage
from jaxlm.corpus.streams import CorpusFile
from jaxlm.errors import UserError

HTML_TYPES = ("text/html", "application/xhtml+xml")


def read_warc(file: CorpusFile, reading: Reading) -> Items:
    """Pages stay HTML, so that the workers extract their text."""
    from fastwarc.warc import ArchiveIterator

    passed_over, number = Counter[str](), 0
    with file.open() as stream:
        try:
            for number, record in enumerate(ArchiveIterator(stream, parse_http=False), 1):
                if "Content-Length" not in record.headers:
                    raise ValueError("a record has no length")
                if record.headers.get("WARC-Type") not in ("response", "resource", "conversion"):
                    continue
                item = _item(record, reading.config.encoding, file.own_encoding)
                if isinstance(item, str):
                    passed_over[item] += 1
                else:
                    yield number, item
            if file.size > 100 and not number:
                raise ValueError("it has no whole record")
        except (OSError, ValueError, EOFError) as error:
            raise UserError(
                f"Cannot read {file.name} as WARC after record {number} ({error}). Check that it is whole."
            ) from error
    if passed_over:
        counts = ", ".join(f"{count:,} {why}" for why, count in passed_over.items())
        reading.note(f"Passed over records of {file.name}: {counts}.")


def _item(record: Any, encoding: str, own_encoding: str | None) -> WebPage | Segment | str:
    """Or why it is passed over."""
    from fastwarc.warc import WarcRecord

    if record.content_length > MAX_BYTES:
        return f"over {MAX_BYTES:,} bytes"
    url = record.headers.get("WARC-Target-URI", "").strip("<>") or None
    kind, _, parameters = record.headers.get("Content-Type", "text/plain").lower().partition(";")
    charset, data = parameters.partition("charset=")[2].strip('" '), record.reader.read()
    if len(data) < record.content_length:
        raise EOFError("it is cut short")
    if record.is_http:
        response = WarcRecord()
        response.is_http = True
        response.set_bytes_content(data)
        try:
            response.parse_http(auto_decode="all", quirks_mode=True)
            data = response.reader.read(MAX_BYTES + 1)
        except (OSError, ValueError):
            return "whose response is damaged"
        if response.http_headers.status_code != 200:
            return "with an error or a redirect"
        if len(data) > MAX_BYTES:
            return f"over {MAX_BYTES:,} bytes"
        kind, charset = (response.http_content_type or "text/html").lower(), response.http_charset
    if (
        kind not in (*HTML_TYPES, "text/plain")
        or (url or "").endswith("/robots.txt")
        or "://" not in (url or "://")
    ):
        return "neither HTML nor text"
    # A crawl always holds some broken pages. Cleaning drops those that are garbled.
    text = decode_html(data, charset, encoding, own_encoding, errors="replace")
    return WebPage(text, url) if kind in HTML_TYPES else Segment(text.replace("\r\n", "\n").strip(), url=url)
