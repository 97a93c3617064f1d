"""A folder on a disk or in a bucket. Files are worked on under `path`: fetch first, publish afterwards."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import filelock
import fsspec

from jaxlm.errors import UserError
from jaxlm.progress import progress_bar
from jaxlm.storage.lease import Lease

LARGE_BYTES = 1 << 28


class Place:
    """A folder on a disk, which all hosts share. Its files are where they belong already."""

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

    def publish(self, name: str) -> None:
        """Make what this host has written there visible to others."""

    def drop_copy(self, name: str) -> None:
        """Free the room that fetching or publishing took on this host."""

    def remove(self, name: str) -> None:
        if (self.path / name).is_dir():
            shutil.rmtree(self.path / name)
        (self.path / name).unlink(missing_ok=True)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder. The system frees the lock of a dead process, so that blocks no restart."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise self._taken() from None
        with lock:
            yield

    def _taken(self) -> UserError:
        return UserError(f"Another run is using {self}. Wait for it, or choose another --out.")


class Bucket(Place):
    """A folder on object storage, with a partial copy on each host: a temporary one unless given."""

    def __init__(self, url: str, copy: Path | None = None) -> None:
        self.url = url.rstrip("/")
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

    def fetch(self, name: str) -> Path:
        """What the copy holds already is not read again."""
        with self._explained():
            found = self._files.find(f"{self._root}/{name}".rstrip("/"), detail=True)
            copies = {key: self.path / key.removeprefix(f"{self._root}/") for key in found if key[-1] != "/"}
            missing = [key for key, copy in copies.items() if not copy.exists()]
            if small := [key for key in missing if found[key]["size"] < LARGE_BYTES]:
                self._files.get(small, [str(copies[key]) for key in small])
            for key in sorted(set(missing) - set(small)):
                self._download_with_progress(key, copies[key], found[key]["size"])
        return self.path / name

    def publish(self, name: str) -> None:
        """A file appears whole or not at all. A folder appears file by file."""
        self._require_lease()
        if files := [path for path in (self.path / name, *(self.path / name).rglob("*")) if path.is_file()]:
            keys = [f"{self._root}/{path.relative_to(self.path).as_posix()}" for path in files]
            with self._explained():
                self._files.put(list(map(str, files)), keys)

    def drop_copy(self, name: str) -> None:
        super().remove(name)

    def remove(self, name: str) -> None:
        self._require_lease()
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

    def _require_lease(self) -> None:
        with self._explained():
            if self._lease and self._lease.is_lost():
                raise UserError(
                    f"Another run took over {self} while this one was silent. Let that one go on."
                )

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
