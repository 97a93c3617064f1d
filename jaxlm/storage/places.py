"""A folder on a disk or in a bucket. Files are worked on under `path`: fetch first, publish afterwards."""

import re
import shutil
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import filelock
import fsspec
import numpy as np

from jaxlm.errors import UserError
from jaxlm.progress import progress_bar
from jaxlm.storage import digests
from jaxlm.storage.lease import Lease
from jaxlm.storage.ranges import Range, RangeCache, RangedArray
from jaxlm.storage.records import Damaged

LARGE_BYTES = 1 << 28
PIECE_BYTES = 1 << 24
HELD_BYTES = 1 << 26
"""An array up to this size is read into memory whole, as one request costs less than thousands."""
DIGEST_NOTE = ".verified"


class Listed(NamedTuple):
    """What is known of a file without reading it."""

    size: int
    checksum: str | None = None
    """The service's own: `crc32c:BASE64` on Google Cloud Storage, and else `etag:TAG`."""

    @property
    def has_crc(self) -> bool:
        """A CRC follows from the content. An ETag may change when the object is copied or its metadata is."""
        return (self.checksum or "").startswith("crc32c:")


def as_listed(details: Mapping[str, Any]) -> Listed:
    """Convert fsspec's description of an object."""
    if crc := details.get("crc32c"):
        return Listed(details["size"], f"crc32c:{crc}")
    tag = details.get("ETag") or details.get("etag")
    return Listed(details["size"], tag and "etag:" + tag.strip('"'))


class Place:
    """A folder on a disk that all hosts share, where fetching and publishing have nothing to do."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()

    def __str__(self) -> str:
        return str(self.path)

    def exists(self, name: str) -> bool:
        return (self.path / name).exists()

    def names(self, folder: str = "") -> list[str]:
        return sorted(path.name for path in (self.path / folder).glob("[!.]*"))

    def fetch(self, name: str) -> Path:
        """The file or folder on this host's disk. If there is none, the path does not exist."""
        return self.path / name

    def describe(self, name: str) -> Listed | None:
        """A file's size and listed checksum, or None if there is no such file."""
        path = self.path / name
        return Listed(path.stat().st_size) if path.is_file() else None

    def listing(self, folder: str) -> dict[str, Listed]:
        """Every file below the folder, by its path from there."""
        top = self.path / folder
        files = (path for path in top.rglob("*") if path.is_file())
        return {path.relative_to(top).as_posix(): Listed(path.stat().st_size) for path in files}

    def remembered(self, names: Sequence[str], digest: Callable[[], str]) -> str:
        """Cache `digest()`, which depends on these files alone, for as long as none of them changes."""
        return digests.remembered([self.path / name for name in names], digest)

    def array(self, name: str, dtype: Any) -> Any:
        """A file of raw items, which is read as it is sliced."""
        return np.memmap(self.path / name, dtype, "r")

    def publish(self, *names: str) -> None:
        """Make what this host has written there visible to others."""

    def require_claim(self) -> None:
        """Raise if this process had locked the folder, and another has taken it over."""

    def drop_copy(self, name: str) -> None:
        """Free the room that fetching or publishing took on this host."""

    def remove(self, name: str) -> None:
        if (self.path / name).is_dir():
            shutil.rmtree(self.path / name)
        (self.path / name).unlink(missing_ok=True)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder. The system frees the lock of a dead process, so that blocks no restart."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise self._taken() from None
        with lock:
            yield

    def pieces(self, name: str) -> Iterator[bytes]:
        with (self.path / name).open("rb") as file:
            yield from iter(lambda: file.read(PIECE_BYTES), b"")

    def _taken(self) -> UserError:
        return UserError(f"Another run is using {self}. Wait for it, or choose another --out.")


class Bucket(Place):
    """A folder on object storage, with a partial copy on each host: a temporary one unless given."""

    def __init__(self, url: str, copy: Path | None = None) -> None:
        self.url = re.sub("^gcs://", "gs://", url).rstrip("/")  # Orbax knows the one spelling
        self._lease: Lease | None = None
        self._scratch = TemporaryDirectory(prefix="jaxlm-")
        super().__init__(copy or self._scratch.name)
        with self._explained():
            self._files, self._root = fsspec.url_to_fs(self.url, use_listings_cache=False)

    def __str__(self) -> str:
        return self.url

    def exists(self, name: str) -> bool:
        with self._explained():
            return self._files.exists(f"{self._root}/{name}")

    def names(self, folder: str = "") -> list[str]:
        parent = f"{self._root}/{folder}".rstrip("/")
        with self._explained():
            paths = self._files.ls(parent, detail=False) if self._files.exists(parent) else []
        names = (path.removeprefix(parent).strip("/") for path in paths)
        return sorted(name for name in names if name and not name.startswith("."))

    def fetch(self, name: str, only: Container[str] | None = None) -> Path:
        """Download a file or folder, or `only` some of its files, unless the local copy has them."""
        with self._explained():
            top = f"{self._root}/{name}".rstrip("/")
            found = self._files.find(top, detail=True)
            wanted = (key for key in found if only is None or key.removeprefix(f"{top}/") in only)
            copies = {key: self.path / key.removeprefix(f"{self._root}/") for key in wanted if key[-1] != "/"}
            missing = [key for key, copy in copies.items() if not copy.exists()]
            if small := [key for key in missing if found[key]["size"] < LARGE_BYTES]:
                self._files.get(small, [str(copies[key]) for key in small])
            for key in sorted(set(missing) - set(small)):
                self._download_with_progress(key, copies[key], found[key]["size"])
        return self.path / name

    def describe(self, name: str) -> Listed | None:
        with self._explained(), suppress(FileNotFoundError):
            details = self._files.info(f"{self._root}/{name}")
            if details["type"] == "file":
                return as_listed(details)
        return None

    def listing(self, folder: str) -> dict[str, Listed]:
        top = f"{self._root}/{folder}"
        with self._explained():
            found = self._files.find(top, detail=True)
        return {key.removeprefix(f"{top}/"): as_listed(found[key]) for key in found if key[-1] != "/"}

    def remembered(self, names: Sequence[str], digest: Callable[[], str]) -> str:
        """Cache the digest beside the files, for all machines, and locally, for a read-only bucket."""
        stamps = [self.describe(name) for name in names]
        if not all(stamp and stamp.checksum for stamp in stamps):
            return digest()
        notes = (
            (fsspec.filesystem("file", auto_mkdir=True), str(digests.note_path(self.url))),
            (self._files, f"{self._root}/{DIGEST_NOTE}"),
        )
        for files, key in notes:
            with suppress(Exception):  # without a note, the files are only read again
                if found := digests.from_note(files.cat_file(key).decode(), stamps):
                    return found
        found = digest()
        for files, key in notes:
            with suppress(Exception):
                files.pipe_file(key, digests.as_note(found, stamps).encode())
        return found

    def array(self, name: str, dtype: Any) -> Any:
        opened, dtype = self.describe(name), np.dtype(dtype)
        if opened is None:
            raise Damaged(f"{self}/{name} is missing. Restore it.")

        def read(ranges: Sequence[Range]) -> list[bytes]:
            starts, ends = map(list, zip(*ranges, strict=True))
            with self._explained():
                pieces = self._files.cat_ranges([f"{self._root}/{name}"] * len(ranges), starts, ends)
                # Asked afterwards, so that the answer covers what was read.
                if self.describe(name) != opened:
                    raise Damaged(f"{self}/{name} changed while it was in use. Restore it, and run again.")
                for piece, (start, end) in zip(pieces, ranges, strict=True):
                    if isinstance(piece, BaseException):
                        raise piece
                    if len(piece) != end - start:
                        raise OSError(f"it sent {len(piece):,} bytes of {name} for {end - start:,}")
            return pieces

        array = RangedArray(RangeCache(read), dtype, range(opened.size // dtype.itemsize))
        return array[:] if opened.size <= HELD_BYTES else array

    def publish(self, *names: str) -> None:
        """Upload files or folders. A file appears whole or not at all, and a folder file by file."""
        self.require_claim()
        tops = [self.path / name for name in names]
        if files := [path for top in tops for path in (top, *top.rglob("*")) if path.is_file()]:
            keys = [f"{self._root}/{path.relative_to(self.path).as_posix()}" for path in files]
            with self._explained():
                self._files.put(list(map(str, files)), keys)

    def drop_copy(self, name: str) -> None:
        super().remove(name)

    def remove(self, name: str) -> None:
        self.require_claim()
        self.drop_copy(name)
        with self._explained():
            if keys := self._files.find(f"{self._root}/{name}"):
                self._files.rm(keys)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        lease = Lease(self._files, f"{self._root}/.lease")
        with self._explained():
            if not lease.take():
                raise self._taken()
        self._lease = lease
        try:
            yield
        finally:
            self._lease = None
            lease.release()

    def require_claim(self) -> None:
        with self._explained():
            if self._lease and self._lease.is_lost():
                raise UserError(
                    f"Another run took over {self} while this one was silent. Let that one go on."
                )

    def pieces(self, name: str) -> Iterator[bytes]:
        with self._explained():
            key = f"{self._root}/{name}"
            size = self._files.size(key)
            for start in range(0, size, PIECE_BYTES):
                yield self._files.cat_file(key, start=start, end=min(start + PIECE_BYTES, size))

    def _download_with_progress(self, key: str, copy: Path, size: int) -> None:
        copy.parent.mkdir(parents=True, exist_ok=True)
        with progress_bar(f"Fetching MB of {copy.name}", size >> 20) as advance:
            callback = fsspec.Callback()
            callback.relative_update = lambda inc=1: advance(inc / 2**20)
            self._files.get_file(key, str(copy), callback=callback)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # each cloud's client has errors of its own
            raise UserError(
                f"Cannot use {self} ({error}). Check the address, your access, and the room in {self.path}."
            ) from error


def is_url(location: str | Path) -> bool:
    return "://" in str(location)


def place_at(location: str | Path | Place) -> Place:
    if isinstance(location, Place):
        return location
    return Bucket(str(location)) if is_url(location) else Place(location)
