"""The page builder: blocks → one HTML file that works offline. Every value is escaped."""

import base64
from collections.abc import Iterable
from pathlib import Path

import jinja2
from markupsafe import Markup

from jaxlm.report.blocks import Block, Widget
from jaxlm.storage import require_own, write_text

MARK = b"""content="default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src"""
"""From the head of `page.html`, as every release has written it."""

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("jaxlm.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_page(path: Path, title: str, blocks: Iterable[Block]) -> None:
    """Write a page. A file at `path` is replaced only if it is an earlier page."""
    path = path.expanduser()
    require_own(path.parent, [path.name], is_page(path))
    page = _TEMPLATES.get_template("page.html")
    write_text(path, page.render(title=title, blocks=blocks, png=_data_url, fragment=_fragment))


def is_page(path: Path) -> bool:
    """Whether jaxlm wrote the file."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return MARK in file.read(1024)


def _data_url(png: Path) -> str:
    return "data:image/png;base64," + base64.b64encode(png.read_bytes()).decode()


def _fragment(widget: Widget) -> Markup:
    return Markup(_TEMPLATES.get_template(widget.template).render(widget.values))
