"""HTML → text: all that is shown, or a web page's main text without its menus, banners and footers."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import webencodings
from lxml import etree

from jaxlm.corpus.formats.superscripts import subscript, superscript
from jaxlm.corpus.streams import marked_encoding
from jaxlm.unicode import WIDE

MAX_BYTES, MAX_DEPTH = 1 << 25, 2048
MOST_LINKED = 0.8
"""A block with more of its letters in links is a menu."""
LONGEST_WIDGET = 400
"""In letters. What is named like a widget is kept if it has more prose than this."""

BLOCKS = {
    "address", "article", "aside", "blockquote", "body", "caption", "center", "dd", "details", "div", "dl",
    "dt", "fieldset", "figcaption", "figure", "footer", "form", "h1", "h2", "h3", "h4", "h5", "h6", "header",
    "hr", "li", "main", "nav", "ol", "p", "pre", "section", "summary", "table", "tr", "ul",
}  # fmt: skip
LIST_ITEMS, CELLS = ("li", "tr", "dt", "dd"), ("td", "th")
NOT_SHOWN = (
    "head", "title", "script", "style", "noscript", "template", "svg", "canvas", "iframe", "audio", "video",
    "select", "textarea", "button", "rt", "rp", "annotation", "del",
)  # fmt: skip
_HIDDEN = etree.XPath(
    "//body//*[@hidden and @hidden != 'until-found' or @style and "
    "contains(translate(@style, ' ', ''), 'display:none') or @role = 'doc-pagebreak']"
)
# Each of these is measured, so those that are deeper than any real page's would make the time quadratic.
_MAIN = etree.XPath("//*[self::main or @role = 'main'][not(ancestor::*[32])]")
_NAMED = etree.XPath(
    ".//*[@class or @id or @role or self::nav or self::aside or self::header or self::footer or self::dialog]"
    "[not(ancestor::*[48])]"
)
_FURNITURE_ROLES = ("navigation", "banner", "contentinfo", "complementary", "dialog", "alertdialog", "search")
_WIDGETS = re.compile(
    r"(?<![a-z])((top|sub|main|site|side)?(nav|navbar|navigation|menu)|nav(header|footer|box)|breadcrumbs?|"
    r"masthead|footer|sidebar|toc|pagination|pager|share|sharing|social|related|newsletter|subscribe|"
    r"ads?|advert\w*|sponsored|promo|banner|popup|modal|copyright|login|skip)(?![a-z])"
)
_CONSENT = re.compile("cookie|consent|gdpr|onetrust")
_DIALOG = re.compile(
    r"banner|notice|(?<![a-z])bar\\b|popup|modal|dialog|overlay|onetrust|cookie.?(consent|law)"
)
# Blogs put a post's topics among its classes.
_TOPIC = re.compile(r"(?<!\S)(category|tag|topic|product_cat|product_tag)-\S+")
_MARKERS = {"headerlink", "mw-editsection", "reference", "sr-only", "screen-reader-text", "visually-hidden"}
_ADDRESS = etree.XPath("//link[@rel = 'canonical']/@href | //meta[@property = 'og:url']/@content")
_SAVED_FROM = re.compile(r"<!-- saved from url=\(\d+\)(\S+)")
_CHARSET = re.compile(rb"""<(?:meta|\?xml)\s[^<>]{0,200}?(?:charset|encoding)\s*=\s*["']?([\w-]+)""", re.I)
_BIG5_RUNS = re.compile(
    rb"(?P<symbols>[\xa1-\xa3][\x40-\xfe]?)|(?:[\x81-\xa0\xa4-\xfe][\x40-\xfe]|[^\xa1-\xa3])++"
)
# Browsers read on after these, and libxml2 does not.
_ENDS = re.compile(r"</(body|html)\s*>", re.IGNORECASE)
_SPACES, _NOT_LETTERS = re.compile(r"[ \t\r\n\f\xa0]+"), re.compile(r"[\W\d_]+")
_WRAP_IN_WIDE_TEXT = re.compile(rf"(?<={WIDE})[ \t\r]*+\n\s*+(?={WIDE})")
BREAK, CELL = "\u2028", "\x1f"


class Page(NamedTuple):
    text: str
    url: str | None


class Block(NamedTuple):
    text: str
    tag: str
    linked_letters: int


def decode_html(
    data: bytes, stated: str | None, default: str, override: str | None = None, errors: str = "strict"
) -> str:
    """By its byte order mark; as UTF-8 if it is that, since saved pages keep stale tags; or else by the
    first of `override`, what its server `stated`, its own tag and `default`."""
    if marked := marked_encoding(data):
        return data.decode(marked, errors).removeprefix("\ufeff")
    if b"\x1b$" not in data and b"\0" not in data[:100]:  # ISO-2022 and UTF-16 would pass for UTF-8
        try:
            return data.decode()
        except UnicodeDecodeError:
            pass
    if override:
        return data.decode(override, errors)
    in_page = _CHARSET.search(data[:8192])
    encoding = webencodings.lookup(stated or "") or (in_page and webencodings.lookup(in_page[1].decode()))
    if not encoding or encoding.name == "utf-8":
        return data.decode(default, errors)
    if encoding.name == "big5":  # to a browser, Windows' symbols with Hong Kong's characters
        runs = _BIG5_RUNS.finditer(data)
        return "".join(run[0].decode("cp950" if run["symbols"] else "big5hkscs", errors) for run in runs)
    return data.decode("gb18030" if encoding.name == "gbk" else encoding.codec_info.name, errors)


def read_page(html: str) -> Page:
    """A web page's main text, and the address that it gives for itself."""
    root = _parse(html)
    addresses = [*_ADDRESS(root), *_SAVED_FROM.findall(html[:1000])]
    _remove_unshown(root)
    main = max(_MAIN(root), key=_letters, default=root)
    if 5 * _letters(main) < _letters(root) - _linked_letters(root):  # misused, or filled by a script
        main = root
    _remove_furniture(main)
    _write_superscripts(main)
    prose = (block for block in _blocks(main) if not _is_menu(block))
    return Page(_join(prose), next((str(each) for each in addresses if "://" in each), None))


def html_text(html: str) -> str:
    """All that is shown, as for a chapter of a book."""
    root = _parse(html)
    _remove_unshown(root)
    etree.strip_elements(root, "nav", with_tail=False)
    _write_superscripts(root)
    return _join(_blocks(root))


def _parse(html: str) -> Any:
    if "\0" in html[:1000]:
        raise ValueError("not HTML, or in an encoding such as UTF-16 that it does not state. Set encoding")
    parser = etree.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True, huge_tree=True)
    # XHTML may close any element in its opening tag.
    html = re.sub(r"<(script|title|style|textarea|iframe)\b[^<>]{0,2000}/>", "", _ENDS.sub("", html))
    root = etree.fromstring(html.encode(errors="replace") or b" ", parser)
    if any(error.type_name == "ERR_RESOURCE_LIMIT" for error in parser.error_log):
        raise ValueError(f"HTML nested more than {MAX_DEPTH:,} deep. Save its text another way")
    return etree.Element("html") if root is None else root


def _remove_unshown(root: Any) -> None:
    for element in _HIDDEN(root):
        element.clear(keep_tail=True)
    etree.strip_elements(root, *NOT_SHOWN, with_tail=False)


def _write_superscripts(root: Any) -> None:
    for element in [each for each in root.iter("sup", "sub") if not _holds(each, "sup", "sub")]:
        text = "".join(element.itertext())
        written = superscript(text) if element.tag == "sup" else subscript(text)
        if written != text:
            element[:], element.text = [], written


def _remove_furniture(main: Any) -> None:
    """Elements whose tag, role or name says that they surround the text."""
    prose = _letters(main) - _linked_letters(main)
    for element in _NAMED(main):
        if _is_furniture(element, prose) and not _holds_the_article(element, prose):
            element.clear(keep_tail=True)


def _holds_the_article(element: Any, prose_of_page: int) -> bool:
    """As a `header` or a `nav` that was never closed does."""
    if element.tag == "dialog" or "dialog" in element.get("role", ""):
        return False
    return _letters(element) - _linked_letters(element) > max(prose_of_page / 2, 2 * LONGEST_WIDGET)


def _is_furniture(element: Any, prose_of_page: int) -> bool:
    tag, classes = element.tag, element.get("class", "").split()
    if tag not in BLOCKS and tag not in (*CELLS, "dialog"):  # a footnote's number, or a heading's link
        return "headerlink" in classes or (tag != "a" and not _MARKERS.isdisjoint(classes))
    if tag in ("nav", "dialog") or element.get("role") in _FURNITURE_ROLES:
        return not _holds(element, "main", "article")
    if tag in ("header", "footer", "aside"):
        is_inside = next(element.iterancestors("article", "main", "section"), None) is not None
        is_title = tag == "header" and (is_inside or _titles_the_page(element))
        is_note = tag == "aside" and is_inside and not _linked_letters(element)
        return not (is_title or is_note or (tag != "aside" and _holds(element, "main", "article")))
    return tag not in ("body", "article") and "section" not in classes and _is_widget(element, prose_of_page)


def _is_widget(element: Any, prose_of_page: int) -> bool:
    """Its name says so, and it holds too little prose to be a wrapper such as `has-sidebar`."""
    # A section's or a heading's id is made of its own words.
    own_id = element.get("id", "") if element.tag in ("div", "ul", "table", "td", "p") else ""
    classes = _TOPIC.sub("", element.get("class", ""))
    names = re.sub("(?<=[a-z])(?=[A-Z])", " ", f"{classes} {own_id}").lower()
    is_consent = _CONSENT.search(names)
    is_header = element.tag == "div" and not {"header", "site-header"}.isdisjoint(names.split())
    if not (is_consent or is_header or _WIDGETS.search(names)) or _holds(element, "h1", "main"):
        return False
    linked = _linked_letters(element)
    prose = _letters(element) - linked
    if 2 * prose > prose_of_page:
        is_dialog = is_consent and _DIALOG.search(names) and not _holds(element, "article")
        return bool(is_dialog) and prose < prose_of_page
    return bool(is_consent) or prose < LONGEST_WIDGET or 3 * linked > prose


def _holds(element: Any, *tags: str) -> bool:
    return next(element.iterdescendants(*tags), None) is not None


def _titles_the_page(header: Any) -> bool:
    """A site's header links to its home, and a document's own does not."""
    return _holds(header, "h1") and not _holds(header, "a")


def _letters(element: Any) -> int:
    return len(_NOT_LETTERS.sub("", etree.tostring(element, method="text", encoding=str, with_tail=False)))


def _linked_letters(element: Any) -> int:
    return sum(_letters(link) for link in element.iter("a") if "href" in link.attrib)


def _is_menu(block: Block) -> bool:
    if not block.linked_letters or block.tag in ("h1", "pre"):
        return False
    is_sentence = block.text[-1] in ".。।" and block.tag == "p"
    return block.linked_letters > MOST_LINKED * len(_NOT_LETTERS.sub("", block.text)) and not is_sentence


def _blocks(root: Any) -> Iterator[Block]:
    """The text between the edges of block elements, in order."""
    pieces: list[str] = []
    open_blocks, in_link, linked = ["body"], False, 0
    for event, element in etree.iterwalk(root, ("start", "end")):
        tag, is_start = element.tag, event == "start"
        if tag in BLOCKS or element is root:
            text = _shown("".join(pieces), "pre" in open_blocks)
            if text:
                yield Block(text, open_blocks[-1], linked)
            pieces, linked = [], 0
            open_blocks = [*open_blocks, tag] if is_start else open_blocks[:-1]
        elif tag == "a" and "href" in element.attrib:
            # A heading that links to itself is no menu.
            is_own = open_blocks[-1][1:].isdigit() and element.get("href").startswith("#")
            in_link = is_start and not is_own
        elif is_start and (tag == "br" or tag in CELLS):
            pieces.append(BREAK if tag == "br" else CELL)
        text = element.text if is_start else element.tail
        if text and not (element is root and not is_start):
            pieces.append(text)
            linked += len(_NOT_LETTERS.sub("", text)) if in_link else 0


def _shown(text: str, is_preformatted: bool) -> str:
    """Spaces collapse as in a browser, where a wrapped line of Chinese or Japanese gains none."""
    if not text or text.isspace():
        return ""
    if is_preformatted:
        return text.replace(BREAK, "\n").replace(CELL, "\t").replace("\r\n", "\n").rstrip().lstrip("\n")
    text = _SPACES.sub(" ", _WRAP_IN_WIDE_TEXT.sub("", text.replace("\xad", "")))
    lines = ("\t".join(map(str.strip, line.split(CELL))).strip() for line in text.split(BREAK))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()


def _join(blocks: Iterator[Block]) -> str:
    """With a blank line between paragraphs, and none between the items of a list or the rows of a table."""
    pieces, was_item = [], False
    for block in blocks:
        is_item = block.tag in LIST_ITEMS
        pieces += ["\n" if was_item and is_item else "\n\n", block.text]
        was_item = is_item
    return "".join(pieces[1:])
