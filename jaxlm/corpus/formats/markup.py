"""The prose of an interface's messages, without their tags and placeholders."""

import html
import re

_TAGS = "a|b|i|u|s|p|em|strong|span|div|br|code|small|sub|sup|mark|li|ul|ol|h[1-6]|font|img|link|bold|\\d+"
_BREAK = re.compile(r"<(br|/p|/li|/div|/h[1-6]) ?/?>", re.IGNORECASE)
_MARKUP = re.compile(
    rf"</?(?:{_TAGS})(?: [^<>]{{0,2000}}=[^<>]{{0,2000}}| )?/?>"
    r"|\{\{[\w .,-]{1,60}\}\}|[%$]?\{[\w.]{0,60}(?:[,:][\w ,.:]{1,40})?\}"
    r"|%(?:\d\$|\(\w{1,60}\))?(?:[sd@]|l?l[du]|\.\df)(?![a-z])",
    re.IGNORECASE | re.ASCII,
)
# Any other name is a tag where the message closes it. Alone, as in `Press <Enter>`, it is a word.
_TAG = re.compile(r"<(/?)([a-zA-Z][\w:-]{0,60})(?: [^<>]{0,2000})?>")
_ENTITY = re.compile(r"&#?\w{1,10};")
_CHOICE = re.compile(r"\{ ?\w{1,60} ?, ?(plural|select|selectordinal) ?,")
GAP = "\0"


def without_markup(message: str) -> str:
    message = _BREAK.sub(lambda tag: f" {tag[0]}", message)
    if closed := {name for slash, name in _TAG.findall(message) if slash}:
        message = _TAG.sub(lambda tag: GAP if tag[2] in closed else tag[0], message)
    message = _MARKUP.sub(GAP, message)
    return close_gaps(_ENTITY.sub(lambda entity: html.unescape(entity[0]), message))


def close_gaps(text: str) -> str:
    """Remove the marks of deleted markup, leaving one space where it stood between two."""
    if GAP not in text:
        return text
    return re.sub(f"[ {GAP}]+", lambda run: " " * (" " in run[0]) if GAP in run[0] else run[0], text).strip()


def has_icu_choice(message: str) -> bool:
    """Whether a message uses ICU's plural or select syntax, and so holds several wordings."""
    return bool(_CHOICE.search(message))
