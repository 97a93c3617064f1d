"""Where an export goes: a new path, written whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from jaxlm.errors import UserError


def require_empty(folder: Path) -> None:
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists. Export to a new or empty folder.")


def require_new(path: Path) -> None:
    if path.exists() or path.is_symlink():
        raise UserError(f"{path} already exists. Choose another name, or delete it.")


@contextmanager
def exporting(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block succeeds. Other files beside it are deleted.

    The scratch folder has a fixed name, so that the next export clears the gigabytes that a killed one left.
    """
    work = path.absolute().with_name(f".{path.name}.partial")
    work.mkdir(parents=True, exist_ok=True)
    lock = FileLock(work / "lock")
    try:
        lock.acquire(timeout=0)
    except Timeout as error:
        raise UserError(f"Another export is writing {path}. Wait for it, or choose another name.") from error
    try:
        shutil.rmtree(work / "files", ignore_errors=True)
        (work / "files").mkdir()
        yield work / "files/export"
        os.replace(work / "files/export", path)
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. Make room, or write elsewhere."
        ) from error
    finally:
        shutil.rmtree(work, ignore_errors=True)
        lock.release()
