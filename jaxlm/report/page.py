"""One-file HTML pages that work offline. Every value is escaped."""

from pathlib import Path
from typing import Any

import jinja2

from jaxlm.storage import require_own, write_text

MARK = b"""content="default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src"""
"""From the head of `base.html`, as every release has written it."""

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("jaxlm.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_page(path: Path, template: str, title: str, **values: Any) -> None:
    """Render a file of `templates/`, which extends `base.html` with the blocks content, style and script."""
    path = path.expanduser()
    require_own(path.parent, [path.name], is_page(path))
    write_text(path, _TEMPLATES.get_template(template).render(title=title, **values))


def is_page(path: Path) -> bool:
    """Whether jaxlm wrote it, and so may replace it."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return MARK in file.read(1024)
