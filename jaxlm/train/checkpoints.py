"""Orbax checkpoints, written in the background. A step counts only once its record is there."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import orbax.checkpoint as ocp
from pydantic import TypeAdapter

from jaxlm.errors import UserError
from jaxlm.model import Params
from jaxlm.model.params import without
from jaxlm.progress import console
from jaxlm.storage import Damaged, as_damage, read_record, write_record
from jaxlm.storage.places import Bucket, Place, place_at
from jaxlm.train.checkpoint_arrays import Gather, arrays_at
from jaxlm.train.hosts import from_first_host, gatherer, is_first_host
from jaxlm.train.step import TrainState

FOLDER, RECORD, VERSION = "checkpoints", "checkpoint.json", 4
ITEMS = ("params", "training")
"""The weights are an item of their own, so that generation reads nothing else."""
ORBAX_MARK = "commit_success.txt"
"""Its note of where it wrote, which jaxlm neither reads nor checks."""


class Saved(NamedTuple):
    step: int
    val_loss: float | None
    permanent: bool


class Borrowed(NamedTuple):
    """The frozen parameters that a checkpoint leaves out, and the base that holds them."""

    addresses: tuple[str, ...]
    """As a MODEL. One that opens with a dot is a path from the run's folder."""
    weights: str
    """The fingerprint of all the base's weights."""
    names: tuple[str, ...]


Checksums = dict[str, list[str]]
"""By file: its fingerprint, the checksum that its bucket listed, or both. Any one shows that it is whole."""
_RECORD_TYPE = TypeAdapter(tuple[Saved, Checksums, Borrowed | None])


class Checkpoints:
    """Those of the run at `place`. Save inside a `with` block, whose end waits for the last write.

    `before_commit` runs on the first host, when a step's arrays are stored and its record is not yet.
    """

    borrowed: Borrowed | None = None
    """What `save` leaves out."""

    def __init__(
        self, place: Place | Path | str, keep_last: int = 2, before_commit: Callable[[], None] = lambda: None
    ) -> None:
        self.place, self.keep_last, self._before_commit = place_at(place), keep_last, before_commit
        self._saved = {saved[0]: Saved(*saved) for saved in from_first_host(self._read_records)}
        self._arrays = arrays_at(self.place)
        self._orbax = {item: self._arrays.writer(item) for item in ITEMS}
        self._whole: set[tuple[int, str]] = set()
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

    def latest_whole(self) -> int | None:
        """The step to resume from. Damaged ones after it stop counting, and training removes them."""
        for step in reversed(self.steps):
            if not (damage := self._damage(step, ITEMS)):
                return step
            if len(self._saved) == 1:
                raise Damaged(
                    f"{damage}, and no earlier one is whole. Restore it, or remove it to start again."
                )
            console.print(f"{damage}. Falling back to the checkpoint before.")
            del self._saved[step]
        return None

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
        from_first_host(self.place.require_claim)
        with self._explained("write", step):
            for item, tree in zip(
                ITEMS, (_held(state.params, self.borrowed), state._replace(params={})), strict=True
            ):
                # Forced, since a bucket with real folders keeps those of a removed step, though empty.
                address = self._arrays.address(f"{FOLDER}/{step}/{item}")
                self._orbax[item].save(address, ocp.args.PyTreeSave(tree), force=step not in self._saved)
        self._saved[step] = Saved(step, val_loss, permanent)
        kept = {*self.steps[-self.keep_last :], self.best and self.best.step}
        spare = [
            self._saved.pop(old) for old in self.steps if not (old in kept or self._saved[old].permanent)
        ]
        self._writing = self._writer.submit(self._commit, self._saved[step], spare, gatherer(), gatherer())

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
        """Those that the step holds. `run.loading.with_borrowed` adds the others."""
        return self._read(step, "params", _held(like, self.borrowed_by(step)))

    def borrowed_by(self, step: int) -> Borrowed | None:
        if damage := self._damage(step, ()):
            raise Damaged(f"{damage}. Restore it, or name an earlier one.")
        found = from_first_host(lambda: self._read_record(step)[2])
        return found and Borrowed(tuple(found[0]), found[1], tuple(found[2]))

    def is_permanent(self, step: int) -> bool:
        return self._saved[step].permanent

    def _commit(self, saved: Saved, spare: list[Saved], gather_names: Gather, gather: Gather) -> None:
        """Older steps go only when the new one is whole, and each loses its record before its arrays."""
        name = f"{FOLDER}/{saved.step}"
        with self._explained("write", saved.step):
            with ExitStack() as writers:  # all of them end, even if one fails
                for orbax in self._orbax.values():
                    writers.callback(orbax.wait_until_finished)
            by_host = gather(self._arrays.deliver(name, gather_names))
            if is_first_host():
                self._before_commit()
                fingerprints = {file: each for host in by_host for file, each in host.items()}
                record = saved._asdict() | {"checksums": self._checksums(name, fingerprints)}
                record["base"] = self.borrowed and self.borrowed._asdict()
                write_record(self.place.path / name / RECORD, "checkpoint", VERSION, record, checked=True)
                self.place.publish(f"{name}/{RECORD}")
                for old in spare:
                    self.place.remove(f"{FOLDER}/{old.step}/{RECORD}")
                    self.place.remove(f"{FOLDER}/{old.step}")

    def _checksums(self, name: str, fingerprints: dict[str, str]) -> Checksums:
        """A file is read only if neither its writer nor its bucket gives a checksum that a copy keeps."""
        listed = {f: each for f, each in self.place.listing(name).items() if not f.endswith(ORBAX_MARK)}
        unknown = [file for file, each in listed.items() if not (file in fingerprints or each.has_crc)]
        read = {file: found for file, (found, _) in self.place.read_checksums(name, unknown).items()}
        known = fingerprints | read
        return {file: [*filter(None, (known.get(file), listed[file].checksum))] for file in sorted(listed)}

    def _read(self, step: int, item: str, like: Any) -> Any:
        if damage := self._damage(step, [item]):
            raise Damaged(f"{damage}. Restore it, or name an earlier one.")
        with self._explained("read", step):
            return self._arrays.read(f"{FOLDER}/{step}/{item}", like)

    def _damage(self, step: int, items: Sequence[str]) -> str | None:
        """What is wrong with the step, if anything. The first host checks each item once, and tells all."""
        name, unchecked = f"{FOLDER}/{step}", [item for item in items if (step, item) not in self._whole]

        def find() -> str | None:
            try:
                _, checksums, _ = self._read_record(step)
            except Damaged:
                return f"its {RECORD} is unreadable"
            return next(filter(None, (self._fault(name, item, checksums) for item in unchecked)), None)

        if cause := from_first_host(find):
            self.place.drop_copy(name)
            return f"Checkpoint {self.place}/{name} is damaged: {cause}"
        self._whole |= {(step, item) for item in items}
        return None

    def _fault(self, name: str, item: str, checksums: Checksums) -> str | None:
        """A file whose bucket still lists the checksum in the record is not read."""
        listed = {f"{item}/{file}": each for file, each in self.place.listing(f"{name}/{item}").items()}
        if not listed:
            return f"{item}/ is missing"
        files = [file for file in checksums if file.startswith(f"{item}/")]
        if missing := [file for file in files if file not in listed]:
            return f"{missing[0]} is missing"
        doubtful = [file for file in files if listed[file].checksum not in checksums[file]]
        for file, found in self.place.read_checksums(name, doubtful).items():
            if set(found).isdisjoint(checksums[file]):
                return f"{file} fails its checksum"
        return None

    def _read_record(self, step: int) -> tuple[Saved, Checksums, Borrowed | None]:
        path = self.place.fetch(f"{FOLDER}/{step}/{RECORD}")
        record = read_record(path, "checkpoint", VERSION)
        with as_damage(path):
            fields = (step, record["val_loss"], record["permanent"]), record["checksums"], record["base"]
            return _RECORD_TYPE.validate_python(fields)

    def _read_records(self) -> list[Saved]:
        found = []
        for name in self.place.names(FOLDER):
            if name.isdecimal() and self.place.exists(f"{FOLDER}/{name}/{RECORD}"):
                try:
                    found.append(self._read_record(int(name))[0])
                except Damaged:  # it is named if it is needed, and is not pruned meanwhile
                    found.append(Saved(int(name), None, permanent=True))
        return found

    def _remove_unfinished(self) -> None:
        for name in self.place.names(FOLDER):
            if name.isdecimal() and int(name) not in self._saved:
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
            if isinstance(self.place, Bucket):  # TensorStore may be refused where the listing was not
                remedy = f"Check your access to the bucket, and the room in {self.place.path}"
            raise UserError(
                f"Cannot {verb} checkpoint {self.place}/{FOLDER}/{step} ({cause}). {remedy}, and run again."
            ) from error


def _held(params: Params, borrowed: Borrowed | None) -> Params:
    return without(params, frozenset(borrowed.names)) if borrowed else params
