"""Hashes of large files, remembered for as long as the files stay untouched."""

import hashlib
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from jaxlm.storage.files import cache_folder, write_text
from jaxlm.storage.fingerprints import fingerprint

WORTH_REMEMBERING_BYTES = 1 << 16
# A file system's clock may tick this slowly, so a newer file could change and keep its stamp.
SETTLED_SECONDS = 2


def file_stamp(path: Path | str) -> tuple[int, int, int, int]:
    """A stamp that changes whenever the file is written, even if its modification time is put back."""
    status = Path(path).stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def file_digest(path: Path | str) -> str:
    """The SHA-256 of a local file. One that has not been touched is not read again."""

    def read() -> str:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return remembered([Path(path)], read)


def remembered(paths: Sequence[Path], digest: Callable[[], str]) -> str:
    """Cache `digest()`, which depends on these files alone, for as long as none of them is touched."""
    stamps = [file_stamp(path) for path in paths]
    is_settled = all(time.time() - changed / 1e9 > SETTLED_SECONDS for _, _, changed, _ in stamps)
    if not is_settled or sum(size for size, *_ in stamps) < WORTH_REMEMBERING_BYTES:
        return digest()
    note = note_path([str(path.resolve()) for path in paths])
    with suppress(OSError, ValueError):
        if found := from_note(note.read_text(), stamps):
            return found
    found = digest()
    with suppress(OSError):  # without a cache, files are only read again
        write_text(note, as_note(found, stamps))
    return found


def note_path(subject: object) -> Path:
    return cache_folder() / "digests" / fingerprint(subject)


def as_note(digest: str, stamps: object) -> str:
    return f"{digest} {fingerprint([digest, stamps])}"


def from_note(note: str, stamps: object) -> str | None:
    """The digest, if the note was made when the files had these stamps."""
    digest = note.partition(" ")[0]
    return digest if note == as_note(digest, stamps) else None
