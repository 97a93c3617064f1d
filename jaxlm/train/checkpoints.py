"""Asynchronous checkpoints. Orbax stores the arrays, and a record with their checksums commits each step.

Orbax's CheckpointManager verifies nothing, cannot reach S3, and would not know the steps of stored runs.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pydantic import TypeAdapter

from jaxlm.errors import UserError
from jaxlm.model import Params
from jaxlm.model.params import without
from jaxlm.progress import console
from jaxlm.storage import Damaged, as_damage, read_record, write_record
from jaxlm.storage.checksums import Checksums, find_fault, folder_checksums
from jaxlm.storage.places import Bucket, Place, place_at
from jaxlm.train.hosts import Gather, from_first_host, gatherer, is_first_host
from jaxlm.train.step import TrainState

if TYPE_CHECKING:
    from jaxlm.train.checkpoint_arrays import DirectArrays

FOLDER, RECORD, VERSION = "checkpoints", "checkpoint.json", 4
ITEMS = ("params", "training")
"""The weights are an item of their own, so that generation reads nothing else."""
ORBAX_MARK = "commit_success.txt"
"""Orbax's note of where it wrote, which jaxlm neither reads nor checks."""


class Borrowed(NamedTuple):
    """The frozen parameters that a checkpoint leaves out, and the base model that holds them."""

    addresses: tuple[str, ...]
    """The base, as a MODEL. An address that opens with a dot is a path from the run's folder."""
    weights: str
    """The fingerprint of all the base's weights."""
    names: tuple[str, ...]


class Saved(NamedTuple):
    step: int
    val_loss: float | None
    permanent: bool
    base: Borrowed | None = None


class Checkpoints:
    """The checkpoints in one `folder` of a run. Save inside a `with` block, whose end waits for the write.

    The latest `keep_last` stay, with the best and the permanent ones. `before_commit` runs on the first host,
    between storing a step's arrays and its record.
    """

    def __init__(
        self,
        place: Place | Path | str,
        keep_last: int = 2,
        before_commit: Callable[[], None] = lambda: None,
        folder: str = FOLDER,
    ) -> None:
        self.place, self.folder, self.keep_last = place_at(place), folder, keep_last
        self._before_commit = before_commit
        found = _SAVED.validate_python(from_first_host(self._read_records))
        self._saved = {saved.step: saved for saved in sorted(found)}
        self._verified: set[tuple[int, str]] = set()
        self._committer = ThreadPoolExecutor(1)
        self._commit: Future[None] | None = None

    @property
    def steps(self) -> list[int]:
        return sorted(self._saved)

    @property
    def best(self) -> Saved | None:
        """The checkpoint with the lowest validation loss, and the earliest of equals."""
        measured = [saved for saved in self._saved.values() if saved.val_loss is not None]
        return min(measured, key=lambda saved: (saved.val_loss, saved.step), default=None)

    def is_new_best(self, val_loss: float | None) -> bool:
        losses = [saved.val_loss for saved in self._saved.values() if saved.val_loss is not None]
        return val_loss is not None and all(val_loss < loss for loss in losses)

    def is_permanent(self, step: int) -> bool:
        return self._saved[step].permanent

    def borrowed_by(self, step: int) -> Borrowed | None:
        return self._saved[step].base if step in self._saved else None

    def latest_whole(self) -> int | None:
        """The step to resume from. Damaged steps after it are forgotten, and the next `with` removes them."""
        for step in reversed(self.steps):
            damage = self._damage(step, ITEMS)
            if not damage:
                return step
            if len(self._saved) == 1:
                raise Damaged(
                    f"{damage}, and no earlier one is whole. Restore it, or remove it to start again."
                )
            console.print(f"{damage}. Falling back to the checkpoint before.")
            del self._saved[step]
        return None

    def __enter__(self) -> Self:
        self.wait()
        from_first_host(self._remove_uncommitted)
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()

    def save(
        self,
        step: int,
        state: TrainState,
        val_loss: float | None = None,
        permanent: bool = False,
        borrowed: Borrowed | None = None,
    ) -> None:
        """Start saving all but the `borrowed` weights, in place of any checkpoint of the same step.

        It returns once the state is in host memory, so the next step may overwrite it.
        """
        saved = Saved(step, val_loss, permanent, borrowed)
        self.wait()
        from_first_host(self.place.require_claim)
        if self._saved.pop(step, None):
            from_first_host(lambda: self._remove(step))
        with self._explained("write", step):
            trees = _own(state.params, saved.base), state._replace(params={})
            self._arrays.start_writing(f"{self.folder}/{step}", dict(zip(ITEMS, trees, strict=True)))
        self._saved[step] = saved
        kept = {*list(self._saved)[-self.keep_last :], self.best and self.best.step}
        spare = [old for old in self.steps if not (old in kept or self.is_permanent(old))]
        for old in spare:
            del self._saved[old]
        self._commit = self._committer.submit(self._finish, saved, spare, gatherer(), gatherer())

    def check(self) -> None:
        """Raise the error of a failed write, without waiting for one in progress."""
        if self._commit and self._commit.done():
            self.wait()

    def wait(self) -> None:
        commit, self._commit = self._commit, None
        if commit:
            commit.result()

    def restore(self, step: int, like: TrainState) -> TrainState:
        """Restore a state with the shapes, dtypes and shardings of `like`, whatever mesh saved it."""
        training = self._read(step, "training", like._replace(params={}))
        return training._replace(params=self.restore_params(step, like.params))

    def restore_params(self, step: int, like: Params) -> Params:
        """Restore the parameters saved at a step. Those `borrowed_by` it are the caller's to add."""
        return self._read(step, "params", _own(like, self.borrowed_by(step)))

    @functools.cached_property
    def _arrays(self) -> "DirectArrays":
        from jaxlm.train.checkpoint_arrays import arrays_at  # listing steps needs no Orbax

        return arrays_at(self.place)

    def _finish(self, saved: Saved, spare: list[int], gather_names: Gather, gather: Gather) -> None:
        """Commit a step once every host has stored its arrays, and only then prune older ones."""
        name = f"{self.folder}/{saved.step}"
        with self._explained("write", saved.step):
            by_host = gather(self._arrays.finish_writing(name, gather_names))
            if not is_first_host():
                return
            self._before_commit()
            fingerprints = {file: each for host in by_host for file, each in host.items()}
            checksums = folder_checksums(self.place, name, fingerprints, ignore=ORBAX_MARK)
            record = saved._asdict() | {"base": saved.base and saved.base._asdict(), "checksums": checksums}
            write_record(self.place.path / name / RECORD, "checkpoint", VERSION, record, checked=True)
            self.place.publish(f"{name}/{RECORD}")
            for step in spare:
                self._remove(step)

    def _read(self, step: int, item: str, like: Any) -> Any:
        self.wait()
        if damage := self._damage(step, [item]):
            raise Damaged(f"{damage}. Restore it, or name an earlier one.")
        with self._explained("read", step):
            return self._arrays.read(f"{self.folder}/{step}/{item}", like)

    def _damage(self, step: int, items: Sequence[str]) -> str | None:
        """Describe what is wrong with a step's items, if anything. The first host verifies each once."""
        name = f"{self.folder}/{step}"
        unverified = tuple(f"{item}/" for item in items if (step, item) not in self._verified)

        def verify() -> str | None:
            try:
                _, checksums = self._read_record(step)
            except Damaged:
                return f"its {RECORD} is unreadable"
            wanted = {file: each for file, each in checksums.items() if file.startswith(unverified)}
            return find_fault(self.place, name, wanted)

        if fault := from_first_host(verify):
            self.place.drop_copy(name)
            return f"Checkpoint {self.place}/{name} is damaged: {fault}"
        self._verified |= {(step, item) for item in items}
        return None

    def _read_record(self, step: int) -> tuple[Saved, Checksums]:
        path = self.place.fetch(f"{self.folder}/{step}/{RECORD}")
        record = read_record(path, "checkpoint", VERSION)
        with as_damage(path):
            saved = step, record["val_loss"], record["permanent"], record["base"]
            return _RECORD.validate_python((saved, record["checksums"]))

    def _read_records(self) -> list[Saved]:
        found = []
        for step in self._folders():
            if self.place.exists(f"{self.folder}/{step}/{RECORD}"):
                try:
                    found.append(self._read_record(step)[0])
                except Damaged:  # reported when it is needed, and never pruned meanwhile
                    found.append(Saved(step, None, permanent=True))
        return found

    def _folders(self) -> list[int]:
        return [int(name) for name in self.place.names(self.folder) if name.isdecimal()]

    def _remove_uncommitted(self) -> None:
        for step in set(self._folders()) - self._saved.keys():
            self._remove(step)

    def _remove(self, step: int) -> None:
        """The record goes first, so that a kill cannot leave a committed step without its arrays."""
        self.place.remove(f"{self.folder}/{step}/{RECORD}")
        self.place.remove(f"{self.folder}/{step}")

    @contextmanager
    def _explained(self, verb: str, step: int) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds, plain Exception among them
            cause = str(error).partition("\n")[0][:200]
            if isinstance(self.place, Bucket):  # TensorStore may be refused where the listing was not
                remedy = f"Check your access to the bucket, and the room in {self.place.path}"
            elif verb == "write":
                remedy = "Earlier ones are intact. Free some space"
            else:
                remedy = "Restore it, or remove it to use an earlier one"
            raise UserError(
                f"Cannot {verb} checkpoint {self.place}/{self.folder}/{step} ({cause}). "
                f"{remedy}, and run again."
            ) from error


_SAVED, _RECORD = TypeAdapter(list[Saved]), TypeAdapter(tuple[Saved, Checksums])


def _own(params: Params, borrowed: Borrowed | None) -> Params:
    return without(params, frozenset(borrowed.names)) if borrowed else params
