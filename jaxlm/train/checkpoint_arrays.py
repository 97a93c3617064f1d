"""Where Orbax writes and reads a checkpoint's arrays.

It reaches a disk and `gs://` by itself. It has no driver for other buckets, so there each host works in a
folder of its own, and moves only its own chunks.
"""

import itertools
import json
import posixpath
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils.epath.backend import fsspec_backend

from jaxlm.storage import fingerprint_file
from jaxlm.storage.places import Bucket, Place

Gather = Callable[[Any], list[Any]]
ARRAY_HEADER = ".zarray"


class DirectArrays:
    """One folder for all hosts. Each writes under `ocdbt.process_N/`, and the first writes the index."""

    primary_host: int | None = 0

    def __init__(self, place: Place) -> None:
        self.place = place

    def writer(self, item: str) -> ocp.AsyncCheckpointer:
        hosts = ocp.options.MultiprocessingOptions(
            primary_host=self.primary_host, barrier_sync_key_prefix=item
        )
        arrays = ocp.type_handlers.ArrayHandler(primary_host=self.primary_host, use_replica_parallel=False)
        types = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
        return ocp.AsyncCheckpointer(
            ocp.PyTreeCheckpointHandler(
                use_ocdbt=self.primary_host is not None,
                multiprocessing_options=hosts,
                type_handler_registry=types,
            ),
            async_options=ocp.AsyncOptions(create_directories_asynchronously=False),
            multiprocessing_options=hosts,
        )

    def address(self, name: str) -> str:
        """As Orbax is given it."""
        if isinstance(self.place, Bucket):
            # Orbax's client keeps listings, which know nothing of what other hosts write or jaxlm removes.
            fsspec_backend.fs(str(self.place)).invalidate_cache()
        return f"{self.place}/{name}"

    def deliver(self, name: str, gather: Gather) -> dict[str, str]:
        """Put what Orbax has written in its place. Returns any fingerprints taken on the way."""
        return {}

    def read(self, name: str, like: Any) -> Any:
        return _restore(self.address(name), like)


class StagedArrays(DirectArrays):
    """A file for each chunk, which is an array's shard as it was saved."""

    primary_host = None
    place: Bucket

    def address(self, name: str) -> str:
        return str(self.place.path / name)

    def deliver(self, name: str, gather: Gather) -> dict[str, str]:
        """Every host has written the headers. The first that has a file uploads it."""
        folder = self.place.path / name
        files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        earlier = gather(files)[: jax.process_index()]
        own = sorted(set(files).difference(*earlier))
        self.place.publish(*(f"{name}/{file}" for file in own))
        fingerprints = {file: fingerprint_file(folder / file) for file in own}
        self.place.drop_copy(name)
        return fingerprints

    def read(self, name: str, like: Any) -> Any:
        files = {PurePosixPath(file) for file in self.place.listing(name)}
        arrays = {file.parent for file in files if file.name == ARRAY_HEADER}
        chunks = {file for file in files if file.parent in arrays and file.name != ARRAY_HEADER}
        try:
            folder = self.place.fetch(name, only=set(map(str, files - chunks)))
            names = ocp.tree.get_param_names(like, include_empty_nodes=False)
            for array, leaf in zip(jax.tree.leaves(names), jax.tree.leaves(like), strict=True):
                if (header := folder / array / ARRAY_HEADER).exists():
                    chunk_shape = json.loads(header.read_bytes())["chunks"]
                    chunks -= {PurePosixPath(array, chunk) for chunk in _others_chunks(leaf, chunk_shape)}
            return _restore(str(self.place.fetch(name, only=set(map(str, chunks)))), like)
        finally:
            self.place.drop_copy(name)


def arrays_at(place: Place) -> DirectArrays:
    is_staged = isinstance(place, Bucket) and not _orbax_reaches(place.url)
    return StagedArrays(place) if is_staged else DirectArrays(place)


def _orbax_reaches(url: str) -> bool:
    """It tidies `//` away and cuts a URL at `?` or `#`, and so would put the arrays outside their step."""
    scheme, _, path = url.partition("://")
    return scheme == "gs" and posixpath.normpath(path) == path and not {"?", "#"} & set(path)


def _others_chunks(leaf: Any, chunk_shape: list[int]) -> set[str]:
    """The names of an array's chunks that none of this host's devices holds a part of."""
    if not (leaf.shape and (sharding := getattr(leaf, "sharding", None))):
        return set()

    def under(shard: tuple[slice, ...]) -> Iterator[str]:
        axes = (range(size)[span] for size, span in zip(leaf.shape, shard, strict=True))
        numbers = [
            range(axis.start // step, -(-axis.stop // step))
            for axis, step in zip(axes, chunk_shape, strict=True)
        ]
        return (".".join(map(str, chunk)) for chunk in itertools.product(*numbers))

    shards = sharding.addressable_devices_indices_map(leaf.shape).values()
    return set(under((slice(None),) * len(leaf.shape))).difference(*map(under, shards))


def _restore(address: str, like: Any) -> Any:
    """On `gs://` Orbax would insist on its own mark of a finished save, which an uploaded folder may lack."""
    reader = ocp.Checkpointer(
        ocp.StandardCheckpointHandler(), temporary_path_class=ocp.path.atomicity.AtomicRenameTemporaryPath
    )
    return reader.restore(address, args=ocp.args.StandardRestore(like))
