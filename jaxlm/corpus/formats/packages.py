"""Zip files of XML, as Word, OpenDocument and EPUB files are, opened within limits."""

import io
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

MAX_BYTES = 1 << 28
"""Of the parts that are read, unpacked. Pictures do not count."""
OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"


class Package:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.archive, self.room = archive, MAX_BYTES

    def __contains__(self, name: str) -> bool:
        return name in self.archive.NameToInfo

    def read(self, name: str) -> bytes:
        if name not in self:
            raise ValueError(f"it has no part called {name:.80}. Save it again")
        size = self.archive.getinfo(name).file_size
        self.room -= size
        if self.room < 0:
            raise ValueError(f"it unpacks to more than {MAX_BYTES:,} bytes. Split it")
        with self.archive.open(name) as part:
            return part.read(size)


@contextmanager
def open_package(data: bytes) -> Iterator[Package]:
    """A ValueError says what is wrong with it."""
    if data.startswith(OLE_SIGNATURE):
        raise ValueError("it has a password, or an older format. Save it again without one")
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            yield Package(archive)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
        raise ValueError(f"it is damaged ({error}). Save it again") from error
