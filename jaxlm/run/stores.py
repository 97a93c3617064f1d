"""Finding the token stores that a run and its ancestors trained on, by their fingerprints."""

from collections.abc import Iterator
from contextlib import suppress

from jaxlm.errors import UserError
from jaxlm.evaluate.seen import Trained
from jaxlm.prepare import TokenStore
from jaxlm.prepare.store import MANIFEST, fetch_manifest
from jaxlm.run.folder import PREPARED, Base, RunFolder, RunRecord
from jaxlm.run.loading import find_run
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
    """The store with this fingerprint: the one `given`, or in `prepared`, the run or the sweep above it."""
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


def trained_stores(model: str, described: Base | None = None, descendants: tuple[str, ...] = ()) -> Trained:
    """The stores that MODEL and its ancestors trained on, each with its tokenizer, its own first.

    None stands for text that cannot be read: a published model's, or that of a lost store or run.
    `described` is what the run that has MODEL as its base recorded of it.
    """
    folder = _run_of(model, described)
    if folder is None or str(folder) in descendants:
        return [None]
    record, tokenizer = folder.read_record(), folder.read_tokenizer()
    own = [find_store(folder, record.store, tokenizer, None, record.config.store)]
    if record.replay_store and record.config.replay.share:
        own.append(find_store(folder, record.replay_store, tokenizer, None, None))
    if described and not described.store:  # the folder may hold another run by now
        own.append(None)
    stores = [(store, tokenizer) if store else None for store in own]
    return [*stores, *inherited_stores(record, (*descendants, str(folder)))]


def inherited_stores(record: RunRecord, descendants: tuple[str, ...] = ()) -> Trained:
    """The `trained_stores` of a run's ancestors: its base and its teachers."""
    base = trained_stores(record.config.base, record.base, descendants) if record.config.base else []
    teachers = [name for name in record.teachers if not (record.base and name == record.base.run)]
    return [*base, *(each for name in teachers for each in trained_stores(name, None, descendants))]


def _run_of(model: str, described: Base | None) -> RunFolder | None:
    """The run where it was recorded or, if the folders have moved, where its name leads now."""
    recorded, wanted = (described.run, described.store) if described else (None, None)
    for name in filter(None, [recorded, model]):
        with suppress(UserError):
            found = find_run(name)
            if found and wanted in (None, found[0].read_record().store):
                return found[0]
    return None


def store_fingerprint(location: str) -> str:
    place = place_at(location)
    with as_damage(f"{place}/{MANIFEST}"):
        return str(fetch_manifest(place)["fingerprint"])


def _stores(given: str | None, *folders: str | None) -> Iterator[str]:
    yield from filter(None, [given])
    for folder in dict.fromkeys(filter(None, folders)):
        with suppress(UserError):  # the user may have no right to list what lies above the run
            yield from (f"{folder}/{name}" for name in place_at(folder).names() if name.startswith("store-"))
