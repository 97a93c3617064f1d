"""Markdown → the text that it shows. Unlike CommonMark, it keeps footnotes and tags that prose mentions."""

import re
from collections.abc import Collection, Sequence

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, html_block, paragraph
from markdown_it.rules_inline import StateInline, emphasis
from markdown_it.token import Token

from jaxlm.corpus.formats.html import NOT_SHOWN, html_text
from jaxlm.unicode import UNSPACED

MAX_CHARACTERS, MAX_DEPTH = 1 << 24, 100
RAW_TEXT = ("script", "style", "textarea", "title", "iframe", "xmp", "noembed", "noframes", "plaintext")
"""An HTML parser takes all that follows one of these for its content, until it is closed."""
HIDING = (*NOT_SHOWN, "nav")
NEED_NO_END = ("br", "hr", "wbr", "p", "li", "dt", "dd", "tr", "td", "th", "rt", "rp")

_FRONT_MATTER = re.compile(r"\A(---|\+\+\+) *\n(?=[\w-]+ *[:=]).*?\n(\1|\.\.\.) *(\n|\Z)", re.DOTALL)
_TAG = re.compile(r"</?([a-zA-Z][\w:-]*+)([^<>]*+)>")
_END_TAG = re.compile(r"</([a-zA-Z][\w:-]*+)")
_FOOTNOTE = re.compile(r"\[\^[^\]\s]{1,100}\]")
# A sentence with no spaces would pass for a link's address.
_LABELLED_SENTENCE = re.compile(rf"\[[^\]]{{1,100}}\]:\s*+(?=\S*?{UNSPACED})(?![#/.<]|[a-z]+:)\S++(?<![a-z])")
_JOINS_PUNCTUATION = re.compile(f"{UNSPACED}|[\uac00-\ud7a3]")


def markdown_text(source: str) -> str:
    parser = MarkdownIt("commonmark", {"maxNesting": MAX_DEPTH}).enable(["table", "strikethrough"])
    ends_paragraph = ["paragraph", "reference", "blockquote"]
    parser.block.ruler.before("reference", "note", _note, {"alt": ends_paragraph})
    parser.block.ruler.at("html_block", _html_block, {"alt": ends_paragraph})
    parser.inline.ruler.before("link", "footnote_mark", _footnote_mark)
    parser.inline.ruler.at("emphasis", _emphasis)
    source = _FRONT_MATTER.sub("", source)
    found = {"footnotes": set(), "closed": _closed([source.lower()]), "last_comment": source.rfind("-->")}
    tokens = parser.parse(source, found)
    if any(token.level >= MAX_DEPTH - 1 for token in tokens):  # the parser drops what is deeper
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep. Set format to text")
    _escape_mentioned_tags(tokens)
    return html_text(parser.renderer.render(tokens, parser.options, {}))


def _line(state: StateBlock, number: int) -> str:
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]]


def _note(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A footnote's text is a paragraph, and no link definition."""
    line = _line(state, start)
    mark = _FOOTNOTE.match(line)
    label = mark[0] if mark and line.startswith(":", mark.end()) else None
    if not label and not _LABELLED_SENTENCE.match(line):
        return False
    if not silent:
        paragraph(state, start, end, silent)
        if label:
            state.env["footnotes"].add(label)
            state.tokens[-2].content = state.tokens[-2].content.removeprefix(f"{label}:")
    return True


def _footnote_mark(state: StateInline, silent: bool) -> bool:
    mark = _FOOTNOTE.match(state.src, state.pos, state.posMax)
    if not mark or mark[0] not in state.env["footnotes"]:
        return False
    state.pos = mark.end()
    return True


def _html_block(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """CommonMark's rule, except for a sentence that begins with a tag such as `<script>`."""
    line = _line(state, start).lower()
    if line.startswith("<!--") and state.env["last_comment"] < state.bMarks[start]:
        return False
    tag = _TAG.match(line)
    if tag and tag[1] in RAW_TEXT and f"</{tag[1]}" not in line:
        is_element = tag[1] in state.env["closed"] and not line[tag.end() :].strip()
        return is_element and html_block(state, start, end, silent)
    return html_block(state, start, end, silent)


def _emphasis(state: StateInline, silent: bool) -> bool:
    """CommonMark wants a space outside `**「…」**`, which these scripts do not write."""
    start = state.pos
    if not emphasis.tokenize(state, silent):
        return False
    before, after = state.src[start - 1 : start], state.src[state.pos : state.pos + 1]
    if state.src[start] == "*" and _JOINS_PUNCTUATION.search(before + after):
        for delimiter in state.delimiters[start - state.pos :]:
            delimiter.open, delimiter.close = bool(after.strip()), bool(before.strip())
    return True


def _closed(pieces: Sequence[str]) -> set[str]:
    return {name for piece in pieces for name in _END_TAG.findall(piece)}


def _escape_mentioned_tags(tokens: Sequence[Token]) -> None:
    """`List<int>` and `a <title> element` are text. What hides its content must end where it begins."""
    blocks = [token for token in tokens if token.type == "html_block"]
    paragraphs = [[each for each in token.children or () if each.type == "html_inline"] for token in tokens]
    closed = _closed([token.content for own in (blocks, *paragraphs) for token in own])
    may_span_blocks = _closed([token.content.lower() for token in blocks]).difference(RAW_TEXT)
    for token in blocks:
        token.content = _escaped(token.content, closed, _closed([token.content.lower()]) | may_span_blocks)
    for own in paragraphs:
        may_hide = _closed([token.content.lower() for token in own]).difference(RAW_TEXT)
        for token in own:
            token.content = _escaped(token.content, closed, may_hide)


def _escaped(html: str, closed: Collection[str], may_hide: Collection[str]) -> str:
    def escape(tag: re.Match[str]) -> str:
        name, attributes = tag[1].lower(), tag[2]
        if name in NEED_NO_END:
            is_markup = True
        elif name in RAW_TEXT or name in HIDING:
            is_markup = name in may_hide
        else:
            is_markup = tag[1] in closed or "=" in attributes or attributes.endswith("/")
        return tag[0] if is_markup else f"&lt;{tag[0][1:]}"

    return _TAG.sub(escape, html)
