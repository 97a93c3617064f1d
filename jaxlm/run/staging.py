"""Token stores on object storage. Tokens are mapped from a disk, so each host keeps a copy."""

import shutil
from collections.abc import Callable
from pathlib import Path

import filelock

from jaxlm.errors import UserError
from jaxlm.prepare.store import MANIFEST, STORE_FILES
from jaxlm.storage import cache_folder, fingerprint, write_text
from jaxlm.storage.places import Bucket, is_url, place_at


def local_store(location: str, make: Callable[[Path], object] | None = None) -> Path:
    """The store's folder on this host. If it exists nowhere yet, `make(folder)` prepares it."""
    if not is_url(location):
        place = place_at(location)
        if make and not place.exists(MANIFEST):
            make(place.path)
        return place.path

    copy = cache_folder() / "stores" / fingerprint(location.rstrip("/"))
    copy.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(copy.with_suffix(".lock")):  # a host's processes share the copy
        bucket = Bucket(location, copy)
        if bucket.exists(MANIFEST):
            _download(bucket)
        elif make:
            make(copy)
            for name in (*STORE_FILES, MANIFEST):  # the manifest comes last, as it marks the store finished
                bucket.publish(name)
        else:
            raise UserError(f"{location} holds no finished preparation. Copy a whole token store there.")
    return copy


def _download(bucket: Bucket) -> None:
    """A copy is whole and current if it has the same manifest, which is written last."""
    latest = Bucket(bucket.url)
    manifest, copied = latest.fetch(MANIFEST).read_bytes(), bucket.path / MANIFEST
    if not copied.exists() or copied.read_bytes() != manifest:
        shutil.rmtree(bucket.path, ignore_errors=True)
        for name in STORE_FILES:
            bucket.fetch(name)
        write_text(copied, manifest.decode())
