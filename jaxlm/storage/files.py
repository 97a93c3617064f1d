"""Atomic writes, which happen whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxlm.errors import UserError


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` only if the block succeeds.

    Make a file or a folder there. A file replaces an older one; a folder needs `path` absent or empty.
    """
    path = path.expanduser().absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield scratch
        os.replace(scratch, path)
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch)
        scratch.unlink(missing_ok=True)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "jaxlm"


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def require_own(folder: Path, names: Iterable[str], is_own: bool) -> None:
    """Refuse to replace files in a folder, unless it `is_own`: the same command's earlier output."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Give a folder.")
    if not is_own and (taken := next((name for name in names if (folder / name).exists()), None)):
        raise UserError(f"This would replace {folder / taken}. Move it, or write somewhere else.")
