"""Files that are each one document: web pages, Markdown, PDF, Word, OpenDocument and EPUB."""

import email
from collections.abc import Callable
from itertools import islice

from jaxlm.corpus.formats import html, office
from jaxlm.corpus.formats.items import Fault, Items, Reading, Segment
from jaxlm.corpus.formats.text import split_text
from jaxlm.corpus.streams import MAX_BYTES, CorpusFile


class _NoTextLayer(ValueError):
    """A scan. Among other files it is named and left out, as an empty file is."""


def read_whole_file(file: CorpusFile, reading: Reading) -> Items:
    """A file that cannot be read is a malformed record, which the user may choose to skip."""
    try:
        text, url = EXTRACTORS[file.format](file, reading)
    except UnicodeError:
        remedy = "Set its encoding with the entry {path='FILE',encoding='cp950'}"
        yield 1, Fault(f"not in the encoding that is set or that it states. {remedy}")
    except (ValueError, RecursionError) as error:
        if isinstance(error, _NoTextLayer) and file.may_be_empty:
            reading.note(f"Leaving out {file.name}: {error}.")
            yield 1, Segment("")
        else:
            yield 1, Fault(str(error))
    else:
        key = 1 if file.siblings and reading.config.unit == "document" else None
        for line, piece in split_text(text, file, reading.config):
            yield line, Segment(piece, key=key, url=url)


def _html(file: CorpusFile, reading: Reading) -> html.Page:
    data = _bytes(file, html.MAX_BYTES)
    return html.read_page(html.decode_html(data, None, reading.config.encoding, file.own_encoding))


def _mhtml(file: CorpusFile, reading: Reading) -> html.Page:
    """A page that a browser saved as one file. Its first HTML part is the page, and the others its frames."""
    message = email.message_from_bytes(
        b"\n".join(map(bytes.rstrip, _bytes(file, html.MAX_BYTES).splitlines()))
    )
    for part in message.walk():
        data = part.get_payload(decode=True)
        if part.get_content_type() == "text/html" and isinstance(data, bytes):
            stated = part.get_content_charset()
            page = html.read_page(html.decode_html(data, stated, reading.config.encoding, file.own_encoding))
            return page._replace(url=page.url or str(part.get("Content-Location", "")) or None)
    raise ValueError("it holds no web page. Save it again")


def _markdown(file: CorpusFile, reading: Reading) -> html.Page:
    from jaxlm.corpus.formats.markdown import MAX_CHARACTERS, markdown_text

    return html.Page(markdown_text(file.whole(reading.config.encoding, MAX_CHARACTERS)), None)


def _pdf(file: CorpusFile, reading: Reading) -> html.Page:
    from jaxlm.corpus.formats.pdf import read_pdf  # PDFium is slow to load, and seldom needed

    text, pages, scanned = read_pdf(_bytes(file, MAX_BYTES))
    if not text.strip():
        raise _NoTextLayer("a PDF with no text layer, as a scan is. Run OCR on it")
    if scanned:
        reading.note(f"Passed over {scanned:,} scanned of the {pages:,} pages of {file.name}. Run OCR on it.")
    return html.Page(text, None)


def _packaged(extract: Callable[[bytes], str]) -> Callable[[CorpusFile, Reading], html.Page]:
    return lambda file, reading: html.Page(extract(_bytes(file, MAX_BYTES)), None)


def _bytes(file: CorpusFile, limit: int) -> bytes:
    if file.size <= limit:
        with file.open() as stream:
            pieces = iter(lambda: stream.read(1 << 20), b"")
            data = b"".join(islice(pieces, (limit >> 20) + 1))
        if len(data) <= limit:
            return data
    raise ValueError(f"it holds more than {limit:,} bytes. Split it")


EXTRACTORS = {
    "html": _html,
    "mhtml": _mhtml,
    "markdown": _markdown,
    "pdf": _pdf,
    "docx": _packaged(office.read_word),
    "odt": _packaged(office.read_opendocument),
    "epub": _packaged(office.read_epub),
}
