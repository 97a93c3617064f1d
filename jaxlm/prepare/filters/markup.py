"""Removal of the HTML tags, BBCode and character references that an extractor left in text."""

import html
import re
from html.entities import html5

from jaxlm.corpus import Document
from jaxlm.prepare.filters.pages import is_code

# Only known names count, so that `<think>`, `List<int>` and `a < b` are text.
_BLOCKS = (
    "address|article|aside|blockquote|body|br|caption|center|dd|div|dl|dt|figcaption|figure|footer|form"
    "|h[1-6]|head|header|hr|html|li|main|nav|ol|option|p|pre|section|table|tbody|tfoot|thead|title|tr|ul"
)
_INLINE = (
    "a|abbr|b|big|button|cite|code|del|em|embed|font|i|iframe|img|input|ins|label|link|mark|meta|nowiki|o:p"
    "|picture|ref|select|small|source|span|strike|strong|sub|sup|td|th|time|tt|u|video|wbr"
)
_ATTRIBUTES = r"(?:\s[^<>=]{1,100}=[^<>]{0,2000})?"
_TAG = re.compile(rf"<(/?)(?:({_BLOCKS})|({_INLINE}))({_ATTRIBUTES})\s{{0,9}}(/?)>", re.IGNORECASE)
_HIDDEN = re.compile(
    r"<(script|style|noscript|svg)\b[^<>]{0,2000}>(?:(?!<\1).)*?</\1>|<!--(?:(?!<!--).)*?-->|<!doctype[^<>]{0,200}>",
    re.IGNORECASE | re.DOTALL,
)
_BBCODE = re.compile(
    r"\[(b|i|u|url|img|quote|color|size|font)(?:=[^\]\n]{1,300})?\](.{0,300}?)\[/\1\]", re.IGNORECASE
)
_REFERENCE = re.compile(r"&(?:amp;)*(#\d{2,7}|#[xX][\da-fA-F]{2,6}|[A-Za-z]\w{1,30});")
_QUOTED_CODE = re.compile(r"(```.*?```|`[^`\n]+`)", re.DOTALL)
# Without a sign in their place, 10<sup>8</sup> would become 108.
_EXPONENT = re.compile(r"<sup\b[^<>]{0,200}>(?=[-−+]?\d|[a-z]</)", re.IGNORECASE)
_SUBSCRIPT = re.compile(r"(?<=\d)<sub\b[^<>]{0,200}>(?=\d)", re.IGNORECASE)
_BREAK = "\0"


def strip_markup(document: Document) -> str:
    """The text without tags. Source files, and code in backticks, keep theirs."""
    text = document.text
    if not ("<" in text or "&" in text or "[/" in text) or is_code(document):
        return text
    pieces = _QUOTED_CODE.split(text)
    pieces[::2] = map(_strip, pieces[::2])
    stripped = "".join(pieces)
    return text if stripped == text else stripped.strip()


def _strip(text: str) -> str:
    # Among real tags, an escaped one is meant to be read. Alone, it was escaped by mistake.
    if _has_tags(text):
        return _unescape(_without_tags(text))
    text = _unescape(text)
    return _without_tags(text) if _has_tags(text) else text


def _has_tags(text: str) -> bool:
    """A bare opening tag is no proof: prose about HTML names the `<p>` element."""
    tags = (tag[1] or tag[4] or tag[5] or tag[0].lower() == "<br>" for tag in _TAG.finditer(text))
    return any(tags) or bool(_HIDDEN.search(text) or _BBCODE.search(text))


def _without_tags(text: str) -> str:
    def gap(tag: re.Match[str]) -> str:
        return _BREAK if tag[2] else " " * (tag[0].lower() in ("</td>", "</th>"))

    text = _SUBSCRIPT.sub("_", _EXPONENT.sub("^", _HIDDEN.sub("", text)))
    text = _TAG.sub(gap, text)
    for _ in range(2):  # BBCode nests, as in [b][url=…]…[/url][/b]
        text = _BBCODE.sub(lambda code: "" if code[1].lower() == "img" else code[2], text)
    return "\n".join(filter(None, map(str.strip, text.split(_BREAK)))) if _BREAK in text else text


def _unescape(text: str) -> str:
    def character(reference: re.Match[str]) -> str:
        name = reference[1]
        if name.startswith("#") or f"{name};" in html5:
            return html.unescape(f"&{name};").replace("\xa0", " ")
        return reference[0]

    return _REFERENCE.sub(character, text)
