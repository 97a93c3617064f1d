"""Finding the tokens that a run trains on. They are known by their fingerprint, whatever their name."""

from collections.abc import Iterator
from contextlib import suppress

from jaxlm.errors import UserError
from jaxlm.prepare import TokenStore
from jaxlm.prepare.store import MANIFEST, fetch_manifest
from jaxlm.run.folder import PREPARED, RunFolder
from jaxlm.run.staging import open_shared_store
from jaxlm.storage import as_damage
from jaxlm.storage.places import place_at
from jaxlm.tokenizers import Tokenizer


class LostStore(UserError):
    def __init__(self, folder: RunFolder) -> None:
        super().__init__(
            f"The tokens that {folder} trained on are gone, and cannot be made again: its test text or the "
            f"way that jaxlm prepares text has changed. Restore its {PREPARED}/ folder, or branch from its "
            f"weights: add `base={folder} tokenizer=` to the command, with another --out."
        )


def find_store(
    folder: RunFolder, wanted: str, tokenizer: Tokenizer, prepared: str | None, given: str | None
) -> TokenStore | None:
    """Looks at the store that a config has `given`, in `prepared`, in the run and in the sweep above it."""
    above = f"{str(folder).rpartition('/')[0]}/{PREPARED}"
    for location in _stores(given, prepared, folder.prepared, above):
        found = None
        with suppress(UserError):  # another run's store may be unfinished
            found = store_fingerprint(location)
        if found == wanted:
            return open_shared_store(location, tokenizer)
    return None


def reachable_store(folder: RunFolder) -> TokenStore | None:
    """The store that a run trained on, if it is still where the run left it."""
    record = folder.read_record()
    return find_store(folder, record.store, folder.read_tokenizer(), None, record.config.store)


def trained_stores(folder: RunFolder) -> list[TokenStore | None]:
    """The run's own store, and that of `replay.files` if it drew on them. None for one that is gone."""
    record, stores = folder.read_record(), [reachable_store(folder)]
    if record.replay_store and record.config.replay.share:
        stores.append(find_store(folder, record.replay_store, folder.read_tokenizer(), None, None))
    return stores


def store_fingerprint(location: str) -> str:
    place = place_at(location)
    with as_damage(f"{place}/{MANIFEST}"):
        return str(fetch_manifest(place)["fingerprint"])


def _stores(given: str | None, *folders: str | None) -> Iterator[str]:
    yield from filter(None, [given])
    for folder in dict.fromkeys(filter(None, folders)):
        with suppress(UserError):  # the user may have no right to list what lies above the run
            yield from (f"{folder}/{name}" for name in place_at(folder).names() if name.startswith("store-"))
