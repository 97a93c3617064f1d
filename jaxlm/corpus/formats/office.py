"""Word, OpenDocument and EPUB files → their text. A ValueError says what is wrong with one."""

import posixpath
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from jaxlm.corpus.formats.html import decode_html, html_text
from jaxlm.corpus.formats.packages import Package, open_package
from jaxlm.corpus.formats.superscripts import subscript, superscript
from jaxlm.corpus.formats.xml_files import local_name, parse_xml

# Deleted and moved text, readings above characters, and a second copy of each text box.
WORD_SKIPPED = ("del", "moveFrom", "rt", "Fallback", "pPr")
WORD_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
OPEN_SKIPPED = (
    "tracked-changes",
    "annotation",
    "note-citation",
    "ruby-text",
    "table-of-content",
    "desc",
    "title",
)
OPEN_CHARACTERS = {"tab": "\t", "line-break": "\n"}
MOST_SPACES = 100


def read_word(data: bytes) -> str:
    """The body with tracked changes accepted, then the notes. Headers, footers and comments are left out."""
    with open_package(data) as package:
        relations = parse_xml(package.read("_rels/.rels"))
        targets = (
            each.get("Target", "") for each in relations if each.get("Type", "").endswith("/officeDocument")
        )
        body = next(targets, "word/document.xml").lstrip("/")
        notes = [name for name in ("word/footnotes.xml", "word/endnotes.xml") if name in package]
        parts = [parse_xml(package.read(name)) for name in (body, *notes)]
    if local_name(parts[0]) != "document":
        raise ValueError("it is no Word document. Give it its own ending")
    return _join(text for part in parts for text in _paragraphs(part, _word_text, _is_skipped_in_word))


def read_opendocument(data: bytes) -> str:
    """The body with tracked changes accepted, and each note after its paragraph."""
    with open_package(data) as package:
        if b"encryption-data" in package.read("META-INF/manifest.xml"):
            raise ValueError("it has a password. Save it again without one")
        content = parse_xml(package.read("content.xml"))
    _write_superscripts(content)
    return _join(_paragraphs(content, _open_text, lambda element: local_name(element) in OPEN_SKIPPED))


def read_epub(data: bytes) -> str:
    """The chapters in reading order, without the table of contents."""
    with open_package(data) as package:
        rootfile = parse_xml(package.read("META-INF/container.xml")).find(".//{*}rootfile")
        path = "" if rootfile is None else rootfile.get("full-path", "")
        book, locked = parse_xml(package.read(path)), _encrypted_parts(package)
        items = {item.get("id"): item for item in book.iter("{*}item")}
        chapters = []
        for reference in book.iter("{*}itemref"):
            item = items.get(reference.get("idref"))
            if item is None:
                raise ValueError("its list of chapters names one that it lacks. Fetch it again")
            name = posixpath.normpath(posixpath.join(posixpath.dirname(path), unquote(item.get("href", ""))))
            if name in locked:
                raise ValueError("its chapters are encrypted (DRM). Get a copy that is not")
            if "html" in item.get("media-type", "") and "nav" not in item.get("properties", "").split():
                chapters.append(html_text(decode_html(package.read(name), None, "utf-8")))
    return _join(iter(chapters))


def _encrypted_parts(package: Package) -> set[str]:
    if "META-INF/encryption.xml" not in package:
        return set()
    references = parse_xml(package.read("META-INF/encryption.xml")).iter("{*}CipherReference")
    return {unquote(each.get("URI", "")) for each in references}


def _paragraphs(
    root: Any, own_text: Callable[[Any], str], is_skipped: Callable[[Any], bool]
) -> Iterator[str]:
    """Each paragraph, and after it those within it, such as a text box's. A table's row is one paragraph."""

    def walk(element: Any, words: list[str], after: list[str]) -> None:
        name = local_name(element)
        if is_skipped(element):
            return
        if name in ("p", "h"):
            words, inner = [], list[str]()
        elif name in ("tr", "table-row"):
            inner = []
        else:
            inner = after
        words.append(own_text(element))
        for child in element:
            walk(child, words, inner)
            words.append(child.tail or "" if own_text is _open_text else "")
        if name in ("p", "h"):
            after += ["".join(words).replace("\xad", "").strip(), *inner]
        elif name in ("tr", "table-row"):
            after.append("\t".join(filter(None, inner)))

    paragraphs: list[str] = []
    walk(root, [], paragraphs)
    return iter(paragraphs)


def _word_text(element: Any) -> str:
    name = local_name(element)
    if name != "t":
        return WORD_CHARACTERS.get(name, "")
    position = element.getparent().find("{*}rPr/{*}vertAlign")
    return _placed(element.text or "", "" if position is None else "".join(position.values()))


def _placed(text: str, position: str) -> str:
    """A position is Word's `superscript`, or OpenDocument's `super 58%` or `-33% 58%`."""
    if position.startswith(("sub", "-")):
        return subscript(text)
    return superscript(text) if position.startswith(("super", *"123456789")) else text


def _write_superscripts(content: Any) -> None:
    positions = {
        _attribute(each.getparent(), "name"): _attribute(each, "text-position")
        for each in content.iterfind(".//{*}style/{*}text-properties")
    }
    for span in content.iter("{*}span"):
        span.text = _placed(span.text or "", positions.get(_attribute(span, "style-name"), ""))


def _attribute(element: Any, name: str) -> str:
    return next((value for key, value in element.items() if key.endswith(f"}}{name}")), "")


def _is_skipped_in_word(element: Any) -> bool:
    name = local_name(element)
    if name == "r":
        hidden = element.find("{*}rPr/{*}vanish")
        return hidden is not None and not {"0", "false"} & set(hidden.values())
    if name == "p":  # a line of the table of contents
        style = element.find("{*}pPr/{*}pStyle")
        return style is not None and any(value.upper().startswith("TOC") for value in style.values())
    if name == "sdt":
        gallery = element.find("{*}sdtPr/{*}docPartObj/{*}docPartGallery")
        return gallery is not None and "Table of Contents" in gallery.values()
    return name in WORD_SKIPPED


def _open_text(element: Any) -> str:
    name = local_name(element)
    if name == "s":
        return " " * min(int(next(iter(element.values()), 1)), MOST_SPACES)
    return OPEN_CHARACTERS.get(name) or element.text or ""


def _join(paragraphs: Iterator[str]) -> str:
    return "\n\n".join(filter(None, paragraphs))
