"""Writing the files of a token store."""

import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock
from jaxtyping import Bool, Int

from jaxlm.errors import UserError
from jaxlm.prepare.store import (
    LENGTH_DTYPE,
    LENGTHS,
    MANIFEST,
    SCORED,
    STORE_FILES,
    TOKENS,
    VALIDATION,
    VERSION,
    content_fingerprint,
)
from jaxlm.storage import fingerprint_file, write_record

UNFINISHED = ".unfinished"


class Group(NamedTuple):
    """One split of one language."""

    split: str
    name: str
    lengths: Int[np.ndarray, "documents"]
    text_bytes: int
    has_prompts: bool
    paired: bool


class Chunk(NamedTuple):
    """A group's next tokens."""

    split: str
    name: str
    tokens: Int[np.ndarray, "tokens"]
    scored: Bool[np.ndarray, "tokens"] | None
    """The loss mask, or None when every token counts."""


def require_room(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Choose a folder for the store.")
    taken = [name for name in STORE_FILES if (folder / name).exists()]
    if taken and not (folder / UNFINISHED).exists() and not (folder / MANIFEST).exists():
        raise UserError(f"{folder} already holds a file called {taken[0]}. Choose another folder.")


def make_once(folder: Path, make: Callable[[Path], None]) -> None:
    """Unless the folder holds a store, `make` writes one, given a place for work that outlasts a kill."""
    if (folder / MANIFEST).exists():  # a finished store may be read-only, and needs no lock
        return
    require_room(folder)
    (folder / UNFINISHED).mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if not (folder / MANIFEST).exists():
            make(folder / UNFINISHED)
        shutil.rmtree(folder / UNFINISHED, ignore_errors=True)


def write_store(
    folder: Path,
    groups: Sequence[Group],
    chunks: Iterable[Chunk],
    validation_lines: Iterable[bytes],
    dtype: np.dtype,
    about: dict[str, Any],
) -> None:
    """The manifest comes last: until it is there, the folder holds no store."""
    layout = _lay_out(groups)
    names = [TOKENS, LENGTHS, VALIDATION] + [SCORED] * any(group.has_prompts for group in groups)
    cursors = {(group["split"], group["group"]): group["tokens"][0] for group in layout}
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in names}
        files[LENGTHS].writelines(group.lengths.astype(LENGTH_DTYPE).tobytes() for group in groups)
        files[VALIDATION].writelines(validation_lines)
        for split, name, tokens, scored in chunks:
            files[TOKENS].seek(cursors[split, name] * dtype.itemsize)
            files[TOKENS].write(tokens.data)
            if SCORED in files:
                files[SCORED].seek(cursors[split, name])
                files[SCORED].write(b"\1" * len(tokens) if scored is None else scored.data)
            cursors[split, name] += len(tokens)
        for file in files.values():
            file.flush()
            os.fsync(file.fileno())

    manifest: dict[str, Any] = {
        "dtype": dtype.str,
        "sizes": {name: (folder / name).stat().st_size for name in names},
        "validation_checksum": fingerprint_file(folder / VALIDATION),
        "groups": layout,
    }
    manifest = {"fingerprint": content_fingerprint(folder, manifest), **manifest, **about}
    write_record(folder / MANIFEST, "store", VERSION, manifest, checked=True)


def _lay_out(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """The span of documents and of tokens that each takes."""
    layout: list[dict[str, Any]] = []
    documents = tokens = 0
    for group in groups:
        layout.append(
            {
                "split": group.split,
                "group": group.name,
                "documents": [documents, documents + len(group.lengths)],
                "tokens": [tokens, tokens + int(group.lengths.sum())],
                "text_bytes": group.text_bytes,
                "has_prompts": group.has_prompts,
                **({"paired": True} if group.paired else {}),
            }
        )
        documents, tokens = layout[-1]["documents"][1], layout[-1]["tokens"][1]
    return layout
