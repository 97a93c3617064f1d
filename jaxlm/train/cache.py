"""Values that a run computes once and keeps, so that it resumes with the very same ones."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from jaxlm.errors import UserError
from jaxlm.storage import Damaged, atomic, fingerprint_file, read_record, write_record
from jaxlm.storage.places import Place
from jaxlm.train.hosts import from_first_host

VERSION = 1
FILE = "file"
"""The key of the fingerprint of `NAME.safetensors`."""
RESERVED = (
    "run",
    "result",
    "parallel",
    "before",
    "seen",
    "rate_search",
    "replay",
    "replay_labels",
    "synthetic",
)

Entries = dict[str, Any]


@dataclass(frozen=True)
class RunCache:
    """Dicts by name. Arrays go in `NAME.safetensors`, and all else in `NAME.json`. Hosts call it alike."""

    place: Place
    trunk: Place | None = None
    """The run that this one branched from."""
    _held: dict[str, Entries] = field(default_factory=dict)

    def __call__(self, name: str, make: Callable[[], Entries], *rest: Any, **options: Any) -> Entries:
        """`get`, for an objective, whose names must not be the run's own."""
        if name in RESERVED or not re.fullmatch(r"\w+", name):
            raise UserError(f"A run cannot cache {name!r}. Choose another name, of letters and digits.")
        return self.get(name, make, *rest, **options)

    def get(
        self,
        name: str,
        make: Callable[[], Entries],
        key: Callable[[], Mapping[str, Any]] = dict,
        inherit: bool = False,
    ) -> Entries:
        """What `make` gave the first time. It is made again if damaged, or stored under another `key`.

        With `inherit`, a branch takes its trunk's.
        """
        if name not in self._held:
            wanted = dict(key())
            entries = read_entries(self.place, name, wanted)
            if entries is None:
                entries = read_entries(self.trunk, name, wanted) if inherit and self.trunk else None
                from_first_host(
                    functools.partial(write_entries, self.place, name, entries or make() | wanted)
                )
                entries = read_entries(self.place, name, wanted)  # as a resumed run will find them
            assert entries is not None
            self._held[name] = entries
        return self._held[name]


def read_entries(place: Place, name: str, key: Mapping[str, Any] | None = None) -> Entries | None:
    """A stored dict, unless it is missing, damaged, or differs from the `key` in one of its entries."""

    def read() -> Entries | None:
        try:
            return read_record(place.fetch(f"{name}.json"), name, VERSION)
        except Damaged:
            return None

    record = from_first_host(read)
    if record is None or any(record.get(entry) != value for entry, value in (key or {}).items()):
        return None
    if FILE not in record:
        return record
    path, expected = place.fetch(f"{name}.safetensors"), record.pop(FILE)
    return record | load_file(path) if path.exists() and fingerprint_file(path) == expected else None


def write_entries(place: Place, name: str, entries: Entries) -> None:
    """Store a dict. The record is written last, so a kill leaves none or all of it."""
    if FILE in entries:
        raise UserError(f"The cached {name} has an entry called {FILE!r}. Give it another name.")
    arrays = {key: np.asarray(each, order="C") for key, each in entries.items() if hasattr(each, "dtype")}
    record = {key: each for key, each in entries.items() if key not in arrays}
    if arrays:
        with atomic(place.path / f"{name}.safetensors") as scratch:
            save_file(arrays, scratch)
        place.publish(f"{name}.safetensors")
        record[FILE] = fingerprint_file(place.path / f"{name}.safetensors")
    write_record(place.path / f"{name}.json", name, VERSION, record, checked=True)
    place.publish(f"{name}.json")
