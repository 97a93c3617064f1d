"""What a run folder holds, and how it is read and written."""

import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import jax
import tomli_w
from pydantic import NonNegativeInt

from jaxlm.adapt.defaults import with_setting
from jaxlm.config import Config, read_toml
from jaxlm.errors import UserError
from jaxlm.model import ModelConfig
from jaxlm.prepare.framing import with_trained_layout
from jaxlm.report.verdict import write_verdict_page
from jaxlm.run.config import RunConfig
from jaxlm.run.logs import Logs
from jaxlm.storage import Damaged, atomic, read_record, write_record, write_text
from jaxlm.storage.places import place_at
from jaxlm.tokenizers import Tokenizer, load_tokenizer
from jaxlm.train import cache
from jaxlm.train.checkpoints import FOLDER, Checkpoints
from jaxlm.train.hosts import from_first_host

VERSION = 3
PREPARED, PAGE, BASE_TOKENIZER = "prepared", "report.html", "base_tokenizer"
SHIPPED, STAGES = "shipped", "stages"
LIBRARIES = ("jaxlm", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "tokenizers", "numpy")

Contents = dict[str, str | None]


class Base(Config):
    """The model that a run went on from, so that the run can resume without it."""

    model: ModelConfig
    weights: str
    """The fingerprint of its weights."""
    tokenizer_size: int | None = None
    """Its tokenizer's entries, which may be fewer than its embeddings."""
    step: NonNegativeInt = 0
    """With `optimizer.from_base`, the step that the run counts on from."""
    untrained: tuple[int, ...] = ()
    """Its control tokens that seem never to have been trained."""
    is_chat_model: bool = False
    run: str | None = None
    store: str | None = None
    """If the base is a run: its folder, and the fingerprint of the tokens that it trained on."""


class RunRecord(Config):
    """What made a run. It is written once, as `run.json`."""

    config: RunConfig
    """The config with every default, and all that a base or a tokenizer decided, filled in."""
    contents: Contents
    """Fingerprints of what the config's paths held."""
    store: str
    """The fingerprint of the tokens."""
    test_texts: str | None
    """The fingerprint of the text that was kept out of them. None in a run of the first format."""
    code: dict[str, str] | None
    """Fingerprints of the user's own modules. None in a run of the first format."""
    base: Base | None
    chosen: tuple[str, ...] = ()
    """The keys that the config left unset, and that were given values to suit the base."""
    pinned: tuple[str, ...] = ()
    """Keys of `[corpus]` and `[prepare]` that keep their stored values, as their defaults have changed."""
    replay_store: str | None = None
    """The fingerprint of the tokens of `replay.files`."""
    end_ids: tuple[int, ...]
    adds_start: bool = True
    """Whether raw prompts open with the start token."""
    records: Literal["text", "prompts", "chats", "pairs"] = "text"
    """The most particular kind of record that it trains on."""
    has_chats: bool = True
    """Whether its dialogues were given as turns, and not as prompts and responses."""
    method: str = "training"
    """What a model card calls the objective."""
    teachers: tuple[str, ...] = ()
    """The models that it was distilled from. One that is a run is named by its folder."""
    sampling: dict[str, Any] = {}  # noqa: RUF012
    """The base's sampling defaults."""
    card: dict[str, Any] = {}  # noqa: RUF012
    """The base's name, licence and lineage."""

    @property
    def first_step(self) -> int:
        return self.base.step if self.base else 0

    def pin(self, config: RunConfig) -> RunConfig:
        """The config with the `pinned` values, so that the run keeps reading what it began with."""
        for key in self.pinned:
            section, name = key.split(".")
            ours, theirs = getattr(self.config, section), getattr(config, section)
            if ours and theirs and name not in theirs.model_fields_set:
                config = with_setting(config, key, getattr(ours, name))
        return config

    def trained_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        """The run's tokenizer, with a template that lays chats out as training did."""
        if self.records == "text":
            return tokenizer
        return with_trained_layout(
            tokenizer, self.config.prepare, self.has_chats and self.records != "prompts"
        )


class RunFolder:
    """A run's folder, at a path or a URL. Every host reads it, and only the first writes."""

    def __init__(self, location: str | Path) -> None:
        self.place = place_at(location)
        self.path = self.place.path
        self.logs = Logs(self.place)
        self.prepared = f"{self}/{PREPARED}"

    def __str__(self) -> str:
        return str(self.place)

    @property
    def is_run(self) -> bool:
        return self.place.exists("run.json")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder against other runs."""

        def claim() -> None:
            foreign = set(self.place.names()) - {PREPARED}
            if foreign and not self.is_run:
                raise UserError(f"{self} is not a run, but holds {min(foreign)}. Choose another --out.")
            held.enter_context(self.place.claimed())

        with ExitStack() as held:
            from_first_host(claim)
            yield

    def checkpoints(self, keep_last: int = 2, name: str = FOLDER) -> Checkpoints:
        return Checkpoints(self.place, keep_last, before_commit=self.logs.publish, folder=name)

    def shipped(self) -> Checkpoints:
        """The checkpoint of the best step's interpolated weights, if the best step is not the last."""
        return self.checkpoints(keep_last=1, name=SHIPPED)

    def read_record(self) -> RunRecord:
        stored = read_record(self.place.fetch("run.json"), "run", VERSION)
        try:
            return RunRecord.parse({key: value for key, value in stored.items() if key != "versions"})
        except UserError as error:
            raise Damaged(f"{self}/run.json is damaged, or from a newer jaxlm. {error}") from error

    def read_latest_config(self) -> RunConfig:
        """The recorded config, with the changes of later starts."""
        return RunConfig.parse(read_toml(self.place.fetch("config.toml")))

    def start(self, record: RunRecord, tokenizer: Tokenizer, base_tokenizer: Tokenizer | None = None) -> None:
        """Begin or resume. `config.toml` has the latest settings, such as a new mesh or other paths."""
        if not self.is_run:
            stored = record.model_dump(mode="json") | {"versions": _versions()}
            write_record(self.path / "run.json", "run", VERSION, stored)
            self.place.publish("run.json")
        if not self.has_tokenizer:
            self._save_tokenizer(tokenizer, "tokenizer")
            if base_tokenizer:  # scoring needs it, when the base may be gone
                self._save_tokenizer(base_tokenizer, BASE_TOKENIZER)
        settings = record.config.model_dump(mode="json", exclude_none=True)
        write_text(self.path / "config.toml", tomli_w.dumps(settings))
        self.place.publish("config.toml")

    @property
    def has_tokenizer(self) -> bool:
        """Whether the tokenizer is whole. A bucket gets it file by file, and the config after it."""
        return self.place.exists("tokenizer") and self.place.exists("config.toml")

    def read_tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.place.fetch("tokenizer"))

    def read_base_tokenizer(self) -> Tokenizer | None:
        return load_tokenizer(self.place.fetch(BASE_TOKENIZER)) if self.place.exists(BASE_TOKENIZER) else None

    def _save_tokenizer(self, tokenizer: Tokenizer, name: str) -> None:
        self.place.remove(name)
        save_tokenizer(tokenizer, self.path / name)
        self.place.publish(name)

    def read_metrics(self) -> list[dict[str, Any]]:
        return self.logs.read()

    def read_result(self, name: str = "result") -> dict[str, Any] | None:
        path = self.place.fetch(f"{name}.json")
        return read_record(path, name, cache.VERSION) if path.exists() else None

    def read_measurement(self, name: str) -> dict[str, Any] | None:
        """A stored result, or None if it is missing or damaged."""
        try:
            return self.read_result(name)
        except Damaged:
            return None

    def write_result(self, result: dict[str, Any], name: str = "result") -> None:
        cache.write_entries(self.place, name, result)

    def forget_results(self) -> None:
        for name in (PAGE, "parallel.json", "result.json", SHIPPED):
            self.place.remove(name)

    def plot_loss(self) -> None:
        from jaxlm.report.curves import save_loss_plot  # loading a model draws nothing

        save_loss_plot(self.read_metrics(), self.path / "loss")
        for path in self.path.glob("loss.*"):
            self.place.publish(path.name)

    def write_page(self, result: dict[str, Any]) -> None:
        write_verdict_page(self.path / PAGE, str(self).rpartition("/")[2], result)
        self.place.publish(PAGE)


def save_tokenizer(tokenizer: Tokenizer, path: Path) -> None:
    with atomic(path) as scratch:
        scratch.mkdir()
        tokenizer.save(scratch)


def _versions() -> dict[str, str]:
    devices = f"{jax.device_count()} × {jax.devices()[0].device_kind}"
    libraries = {name: metadata.version(name) for name in LIBRARIES}
    return {"python": platform.python_version(), **libraries, "devices": devices}
