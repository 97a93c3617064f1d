"""A run's token stores. One in a bucket is made on the first host's disk, and read where it lies."""

import shutil
from collections.abc import Callable
from pathlib import Path

import filelock

from jaxlm.prepare import TokenStore, open_store
from jaxlm.prepare.store import MANIFEST, publish_store
from jaxlm.storage import cache_folder, fingerprint
from jaxlm.storage.places import Bucket, is_url, place_at
from jaxlm.tokenizers import Tokenizer
from jaxlm.train.hosts import is_first_host


def open_shared_store(location: str, tokenizer: Tokenizer) -> TokenStore:
    """Open a store on every host. Only the first verifies one in a bucket, since all read the same copy."""
    return open_store(location, tokenizer, verify=is_first_host() or not is_url(location))


def make_shared_store(location: str, make: Callable[[Path], object]) -> bool:
    """Unless the store exists, `make(folder)` may write it. Returns whether there is one now."""
    if not is_url(location):
        place = place_at(location)
        if not place.exists(MANIFEST):
            make(place.path)
        return place.exists(MANIFEST)

    work = cache_folder() / "stores" / fingerprint(location.rstrip("/"))  # it outlasts a kill
    work.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(work.with_suffix(".lock")):  # the cells of a sweep share it
        bucket = Bucket(location, work)
        if not bucket.exists(MANIFEST):
            make(work)
            if not (work / MANIFEST).exists():
                return False
            publish_store(bucket)
        shutil.rmtree(work, ignore_errors=True)
    return True
