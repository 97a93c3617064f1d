"""Builders of small documents in each format, written from the formats' specifications."""

import io
import quopri
import textwrap
import zipfile
from xml.sax.saxutils import escape

# Model-written.
PARAGRAPHS = [
    "The ferry leaves the harbour at seven, and it reaches the island before the market opens for the day.",
    "渡輪早上七點離開港口，在市場開門以前就會抵達小島，所以島上的居民每天都能買到新鮮的蔬菜和水果。",
    "Tickets cost less in winter & spring.",
]


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def tagged(template, paragraphs=PARAGRAPHS):
    return "".join(template.format(escape(each)) for each in paragraphs)


def web_page(body, head=""):
    return f"<!DOCTYPE html><html><head><title>Site</title>{head}</head><body>{body}</body></html>"


def docx(body, **parts):
    names = (
        'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main" '
        'xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006"'
    )
    main = '<Relationship Type="x/officeDocument" Target="word/document.xml"/>'
    parts = {"document": f"<w:body>{body}</w:body>", **parts}
    files = {f"word/{name}.xml": f"<w:{name} {names}>{each}</w:{name}>" for name, each in parts.items()}
    return zipped({"_rels/.rels": f"<Relationships>{main}</Relationships>", **files})


def odt(body):
    names = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "text", "table")
    )
    content = f"<office:document-content {names}><office:text>{body}</office:text></office:document-content>"
    return zipped({"META-INF/manifest.xml": "<manifest/>", "content.xml": content})


def epub(chapters, extra=None):
    """The files' names run against the reading order."""
    names = [f"part {len(chapters) - number}.xhtml" for number in range(len(chapters))]
    item = '<item id="{0}" href="{1}" media-type="application/xhtml+xml" properties="{2}"/>'
    items = [item.format(name, name.replace(" ", "%20"), "") for name in sorted(names)]
    items.append(item.format("toc", "toc.xhtml", "nav"))
    spine = "".join(f'<itemref idref="{name}"/>' for name in ["toc", *names])
    files = {
        "META-INF/container.xml": '<container><rootfile full-path="book/a.opf"/></container>',
        "book/a.opf": f"<package><manifest>{''.join(items)}</manifest><spine>{spine}</spine></package>",
        "book/toc.xhtml": web_page("<p>Contents</p>"),
    }
    return zipped(
        files | {f"book/{n}": web_page(each) for n, each in zip(names, chapters, strict=True)} | (extra or {})
    )


def warc_record(kind, url, content, content_type="application/http; msgtype=response"):
    head = (
        f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Target-URI: {url}\r\nContent-Type: {content_type}\r\n"
        f"Content-Length: {len(content)}\r\n\r\n"
    )
    return head.encode() + content + b"\r\n\r\n"


def response(url, body, status="200 OK", headers="Content-Type: text/html"):
    return warc_record("response", url, f"HTTP/1.1 {status}\r\n{headers}\r\n\r\n".encode() + body)


PICTURE = "q 595 0 0 842 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G /F /AHx ID 80> EI Q"


def pdf(pages):
    """A page is `PICTURE`, or a list of `(x, y, text)` in 10-point type whose letters are half an em wide."""
    used = {ord(each) for lines in pages if lines != PICTURE for _, _, text in lines for each in text}
    mapping = "".join(f"1 beginbfchar <{point:04x}> <{point:04x}> endbfchar\n" for point in sorted(used))

    def stream(text):
        return f"<< /Length {len(text)} >>\nstream\n{text}\nendstream"

    kids = " ".join(f"{6 + 2 * number} 0 R" for number in range(len(pages)))
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} /MediaBox [0 0 595 842] >>",
        "<< /Type /Font /Subtype /Type0 /BaseFont /A /Encoding /Identity-H /DescendantFonts [4 0 R] "
        "/ToUnicode 5 0 R >>",
        "<< /Type /Font /Subtype /CIDFontType2 /BaseFont /A /DW 1000 /W [0 8000 500] "
        "/CIDSystemInfo << /Registry (Adobe) /Ordering (Identity) /Supplement 0 >> >>",
        stream(f"begincmap 1 begincodespacerange <0000> <ffff> endcodespacerange\n{mapping}endcmap"),
    ]
    for lines in pages:
        shown = "BT /F 10 Tf {} {} Td <{}> Tj ET\n"
        content = (
            lines
            if lines == PICTURE
            else "".join(shown.format(x, y, text.encode("utf-16-be").hex()) for x, y, text in lines)
        )
        resources = "/Resources << /Font << /F 3 0 R >> >>"
        objects.append(f"<< /Type /Page /Parent 2 0 R {resources} /Contents {len(objects) + 2} 0 R >>")
        objects.append(stream(content))
    body, offsets = "%PDF-1.7\n", ""
    for number, each in enumerate(objects, 1):
        offsets += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{each}\nendobj\n"
    count = len(objects) + 1
    trailer = f"trailer << /Size {count} /Root 1 0 R >>\nstartxref\n{len(body)}\n%%EOF"
    return f"{body}xref\n0 {count}\n0000000000 65535 f \n{offsets}{trailer}".encode()


def typeset(paragraphs, x=50, top=760, ems=25):
    """Lines wrapped to a column, with a gap between paragraphs."""
    lines, y = [], top
    for text in paragraphs:
        width = ems if ord(text[0]) > 8000 else 2 * ems
        wrapped = textwrap.wrap(text, width)
        for line in wrapped:
            lines.append((x, y, line))
            y -= 12
        y -= 8
    return lines


MHTML = (
    'MIME-Version: 1.0\r\nContent-Type: multipart/related; boundary="b"\r\n\r\n--b\r\n'
    "Content-Type: text/html\r\nContent-Transfer-Encoding: quoted-printable\r\n\r\n{}\r\n--b--\r\n"
)
DOCUMENTS = {
    "a.html": lambda: web_page(f"<nav><a href='/'>Home</a></nav>{tagged('<p>{}</p>')}<footer>Ours</footer>"),
    "a.mhtml": lambda: MHTML.format(quopri.encodestring(web_page(tagged("<p>{}</p>")).encode()).decode()),
    "a.md": lambda: (
        "---\ntitle: Ferries\n---\n" + "\n\n".join(PARAGRAPHS).replace("ferry", "**[ferry](a.html)**")
    ),
    "a.pdf": lambda: pdf([typeset(PARAGRAPHS)]),
    "a.docx": lambda: docx(tagged("<w:p><w:r><w:t>{}</w:t></w:r></w:p>")),
    "a.odt": lambda: odt(tagged("<text:p>{}</text:p>")),
    "a.epub": lambda: epub([tagged("<p>{}</p>", [each]) for each in PARAGRAPHS]),
    "a.warc": lambda: response("http://example.org/a", web_page(tagged("<p>{}</p>")).encode()),
    "a.warc.wet": lambda: warc_record(
        "conversion", "http://example.org/a", "\n\n".join(PARAGRAPHS).encode(), "text/plain"
    ),
}
