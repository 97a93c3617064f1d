"""Web pages, and source code: the two kinds of document that filters treat unlike other text."""

import re

from jaxlm.corpus import Document

_HOST = re.compile(r"(?:[a-z]+:)?(?://)?(?:www\.)?([\w-]+(?:\.[\w-]+)+)(?:[:/?#]|$)")
_SAVED_PAGE = re.compile(r"\.(x?html?|mhtml?)(\.\w+)?$", re.IGNORECASE)
_LINE_OF_CODE = re.compile(r"^(?: {2,}|\t+)[!-~]|^(?:import|from|def|class|#include) |[;{}]$", re.MULTILINE)


def site_of(document: Document) -> str | None:
    """A web page's host, or the folder of a saved page that has no address. None for other text."""
    host = _HOST.match((document.url or "").strip().lower())
    if host:
        return host[1]
    return f"{document.source.rpartition('/')[0]}/" if _SAVED_PAGE.search(document.source) else None


def is_code(document: Document) -> bool:
    """Whether it looks like a source file, whose tags and recurring lines are its content."""
    head = document.text[:4000]
    return site_of(document) is None and len(_LINE_OF_CODE.findall(head)) > max(1, head.count("\n") / 4)
