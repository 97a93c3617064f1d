"""Writing and reading a checkpoint's arrays with Orbax.

Orbax reaches a disk and `gs://` by itself. For other buckets, each host stages its own shards on its disk.
"""

import itertools
import json
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import PurePosixPath
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils.epath.backend import fsspec_backend

from jaxlm.storage import fingerprint_file
from jaxlm.storage.places import Bucket, Place
from jaxlm.train.hosts import Gather

ARRAY_HEADER = ".zarray"


class DirectArrays:
    """Arrays in one folder that all hosts write to, in Orbax's OCDBT layout."""

    primary_host: int | None = 0

    def __init__(self, place: Place) -> None:
        self.place = place
        self._writers: dict[str, ocp.AsyncCheckpointer] = {}

    def start_writing(self, name: str, items: Mapping[str, Any]) -> None:
        """Copy each pytree to host memory, and write it to `name/ITEM` in the background."""
        for item, tree in items.items():
            if item not in self._writers:
                self._writers[item] = self._writer(f"{PurePosixPath(name).parent.name}-{item}")
            # Forced, since a bucket with real folders keeps those of a removed step, though empty.
            self._writers[item].save(self._address(f"{name}/{item}"), ocp.args.PyTreeSave(tree), force=True)

    def finish_writing(self, name: str, gather: Gather) -> dict[str, str]:
        """Wait until this host's files are in place. Returns any fingerprints taken on the way."""
        with ExitStack() as writers:  # all of them end, even if one fails
            for writer in self._writers.values():
                writers.callback(writer.wait_until_finished)
        return {}

    def read(self, name: str, like: Any) -> Any:
        return _restore(self._address(name), like)

    def _writer(self, barrier: str) -> ocp.AsyncCheckpointer:
        hosts = ocp.options.MultiprocessingOptions(
            primary_host=self.primary_host, barrier_sync_key_prefix=barrier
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

    def _address(self, name: str) -> str:
        if isinstance(self.place, Bucket):
            # Orbax's client keeps listings, which know nothing of what other hosts write or jaxlm removes.
            fsspec_backend.fs(str(self.place)).invalidate_cache()
        return f"{self.place}/{name}"


class StagedArrays(DirectArrays):
    """Arrays that pass through each host's disk, as Zarr with a file for each shard."""

    primary_host = None
    place: Bucket

    def _address(self, name: str) -> str:
        return str(self.place.path / name)

    def finish_writing(self, name: str, gather: Gather) -> dict[str, str]:
        """Upload this host's files. Every host writes the headers, so the first that has a file sends it."""
        super().finish_writing(name, gather)
        folder = self.place.path / name
        files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        earlier = gather(files)[: jax.process_index()]
        own = sorted(set(files).difference(*earlier))
        self.place.publish(*(f"{name}/{file}" for file in own))
        fingerprints = {file: fingerprint_file(folder / file) for file in own}
        self.place.drop_copy(name)
        return fingerprints

    def read(self, name: str, like: Any) -> Any:
        """Download only the chunks that this host's devices need."""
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
    """Whether Orbax can take a bucket's URL. It drops `//` and cuts at `?` or `#`, which would mix steps."""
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
    """Read a pytree, without Orbax's check for its own commit mark, which an uploaded folder may lack."""
    reader = ocp.Checkpointer(
        ocp.StandardCheckpointHandler(), temporary_path_class=ocp.path.atomicity.AtomicRenameTemporaryPath
    )
    return reader.restore(address, args=ocp.args.StandardRestore(like))
