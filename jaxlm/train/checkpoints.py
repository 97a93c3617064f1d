"""Orbax checkpoints, written in the background. A step counts only once its record is there."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import orbax.checkpoint as ocp

from jaxlm.errors import UserError
from jaxlm.model import Params
from jaxlm.storage import read_record, write_record
from jaxlm.storage.places import Bucket, Place, place_at
from jaxlm.train.hosts import barrier, from_first_host, is_first_host
from jaxlm.train.step import TrainState

FOLDER, RECORD, VERSION = "checkpoints", "checkpoint.json", 1
ITEMS = ("params", "training")
"""The weights are an item of their own, so that generation reads nothing else."""


class Saved(NamedTuple):
    step: int
    val_loss: float | None
    permanent: bool


class Checkpoints:
    """Those of the run at `place`. Save inside a `with` block, whose end waits for the last write.

    `before_commit` runs on the first host, when a step's arrays are stored and its record is not yet.
    """

    def __init__(
        self, place: Place | Path | str, keep_last: int = 2, before_commit: Callable[[], None] = lambda: None
    ) -> None:
        self.place, self.keep_last, self._before_commit = place_at(place), keep_last, before_commit
        self._saved = {saved[0]: Saved(*saved) for saved in from_first_host(self._read_records)}
        self._orbax = {item: _checkpointer(item, not isinstance(self.place, Bucket)) for item in ITEMS}
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    @property
    def steps(self) -> list[int]:
        return sorted(self._saved)

    @property
    def best(self) -> Saved | None:
        """The one with the lowest validation loss, and the earliest of equals."""
        measured = [
            (saved.val_loss, step) for step, saved in self._saved.items() if saved.val_loss is not None
        ]
        return self._saved[min(measured)[1]] if measured else None

    def is_new_best(self, val_loss: float | None) -> bool:
        losses = [saved.val_loss for saved in self._saved.values() if saved.val_loss is not None]
        return val_loss is not None and all(val_loss < loss for loss in losses)

    def __enter__(self) -> Self:
        from_first_host(self._remove_unfinished)
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()

    def save(
        self, step: int, state: TrainState, val_loss: float | None = None, permanent: bool = False
    ) -> None:
        """Returns once the state is in the host's memory, so that the next step may overwrite it."""
        self.wait()
        with self._explained("write", step):
            for item, tree in zip(ITEMS, (state.params, state._replace(params={})), strict=True):
                self._orbax[item].save(self.place.path / FOLDER / str(step) / item, ocp.args.PyTreeSave(tree))
        self._saved[step] = Saved(step, val_loss, permanent)
        kept = {*self.steps[-self.keep_last :], self.best and self.best.step}
        spare = [
            self._saved.pop(old) for old in self.steps if not (old in kept or self._saved[old].permanent)
        ]
        self._writing = self._writer.submit(self._commit, self._saved[step], spare, barrier())

    def check(self) -> None:
        """Raise the error of a failed write, without waiting for one that goes on."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def restore(self, step: int, like: TrainState) -> TrainState:
        """`like` gives shapes, dtypes and shardings, so any mesh can read what any other wrote."""
        training = self._read(step, "training", like._replace(params={}))
        return training._replace(params=self.restore_params(step, like.params))

    def restore_params(self, step: int, like: Params) -> Params:
        return self._read(step, "params", like)

    def _commit(self, saved: Saved, spare: list[Saved], wait_for_all_hosts: Callable[[], None]) -> None:
        """Older steps go only when the new one is whole, and each loses its record before its arrays."""
        name = f"{FOLDER}/{saved.step}"
        with self._explained("write", saved.step):
            with ExitStack() as writers:  # all of them end, even if one fails
                for orbax in self._orbax.values():
                    writers.callback(orbax.wait_until_finished)
            self.place.publish(name)
            self.place.drop_copy(name)
            wait_for_all_hosts()
            if is_first_host():
                self._before_commit()
                write_record(self.place.path / name / RECORD, "checkpoint", VERSION, saved._asdict())
                self.place.publish(f"{name}/{RECORD}")
                for old in spare:
                    self.place.remove(f"{FOLDER}/{old.step}/{RECORD}")
                    self.place.remove(f"{FOLDER}/{old.step}")

    def _read(self, step: int, item: str, like: Any) -> Any:
        name = f"{FOLDER}/{step}/{item}"
        with self._explained("read", step):
            reader = ocp.Checkpointer(ocp.StandardCheckpointHandler())
            tree = reader.restore(self.place.fetch(name), args=ocp.args.StandardRestore(like))
        self.place.drop_copy(name)
        return tree

    def _read_records(self) -> list[Saved]:
        steps = [name for name in self.place.names(FOLDER) if name.isdigit()]
        paths = {int(step): self.place.fetch(f"{FOLDER}/{step}/{RECORD}") for step in steps}
        return [
            Saved(**read_record(path, "checkpoint", VERSION))._replace(step=step)
            for step, path in paths.items()
            if path.exists()
        ]

    def _remove_unfinished(self) -> None:
        for name in self.place.names(FOLDER):
            if name.isdigit() and int(name) not in self._saved:
                self.place.remove(f"{FOLDER}/{name}")

    @contextmanager
    def _explained(self, verb: str, step: int) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds, plain Exception among them
            cause = str(error).partition("\n")[0][:200]
            remedy = (
                "Earlier ones are intact. Free some space"
                if verb == "write"
                else "Restore it, or remove it to use an earlier one"
            )
            raise UserError(
                f"Cannot {verb} checkpoint {self.place}/{FOLDER}/{step} ({cause}). {remedy}, and run again."
            ) from error


def _checkpointer(item: str, shared_disk: bool) -> ocp.AsyncCheckpointer:
    """With no shared disk, each host writes its shards as files of their own, which a bucket then unites."""
    primary_host = 0 if shared_disk else None
    hosts = ocp.options.MultiprocessingOptions(primary_host=primary_host, barrier_sync_key_prefix=item)
    arrays = ocp.type_handlers.ArrayHandler(primary_host=primary_host, use_replica_parallel=False)
    types = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
    return ocp.AsyncCheckpointer(
        ocp.PyTreeCheckpointHandler(
            use_ocdbt=shared_disk, multiprocessing_options=hosts, type_handler_registry=types
        ),
        async_options=ocp.AsyncOptions(create_directories_asynchronously=False),
        multiprocessing_options=hosts,
    )
