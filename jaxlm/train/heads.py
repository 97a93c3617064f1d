"""Text embeddings and text classification, on top of a language model."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Bool, Float, Int
from pydantic import Field
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from jaxlm.config import Config, Trust, require_trust
from jaxlm.data import bucket, pad
from jaxlm.errors import UserError
from jaxlm.model import LanguageModel, ModelConfig, heads
from jaxlm.model.lora import merge_adapters
from jaxlm.model.sharding import MeshConfig, make_mesh
from jaxlm.storage import Damaged, atomic, read_record, write_record
from jaxlm.tokenizers import load_tokenizer
from jaxlm.train.config import AdaptConfig, OptimizerConfig, TrainConfig
from jaxlm.train.loop import Feed, train
from jaxlm.train.objective import Objective
from jaxlm.train.step import LossResult
from jaxlm.train.trainer import Trainer

VERSION = 1
TOKENS_PER_BATCH = 2048

_embed = jax.jit(heads.embed, static_argnames=("config", "pooling"))
_class_logits = jax.jit(heads.class_logits, static_argnames="config")


def embed_texts(
    model: LanguageModel, texts: Sequence[str], pooling: heads.Pooling = "mean", length: int | None = None
) -> Float[np.ndarray, "texts width"]:
    """One vector for each text, from its first `length` tokens: as many as the context holds if unset."""
    if pooling not in ("mean", "last"):
        raise UserError(f"There is no pooling called {pooling}. Use mean or last.")
    return _for_each_text(functools.partial(_embed, pooling=pooling), model, texts, length)


class _Record(Config):
    classes: tuple[Any, ...] = Field(min_length=2)
    length: int = Field(ge=2)
    adds_start: bool
    model: ModelConfig


@dataclass(frozen=True, eq=False)
class Classifier:
    """A language model with a linear head over its mean hidden state."""

    model: LanguageModel
    classes: tuple[str, ...]
    length: int
    """It reads this many tokens of a text."""

    def probabilities(self, texts: Sequence[str]) -> Float[np.ndarray, "texts classes"]:
        return np.asarray(jax.nn.softmax(_for_each_text(_class_logits, self.model, texts, self.length)))

    def predict(self, texts: Sequence[str]) -> list[str]:
        return [self.classes[index] for index in self.probabilities(texts).argmax(axis=1)]

    def save(self, folder: str | Path) -> None:
        folder = Path(folder).expanduser()
        if any(folder.glob("*")):
            raise UserError(f"{folder} is not empty. Save the classifier in a new folder.")
        model = self.model
        weights = {
            name: np.ascontiguousarray(leaf) for name, leaf in flatten_dict(model.params, sep="/").items()
        }
        about = {"classes": self.classes, "length": self.length, "adds_start": model.adds_start}
        about["model"] = model.config.model_dump(mode="json")
        with atomic(folder) as scratch:
            write_record(scratch / "classifier.json", "classifier", VERSION, about)
            save_file(weights, scratch / "weights.safetensors")
            model.tokenizer.save(scratch)

    @classmethod
    def load(cls, folder: str | Path, trust_code: Trust = False) -> "Classifier":
        folder = Path(folder).expanduser()
        about = _Record.parse(read_record(folder / "classifier.json", "classifier", VERSION))
        require_trust(about.model.user_code, trust_code, folder)
        try:
            weights = load_file(folder / "weights.safetensors")
        except (OSError, SafetensorError) as error:
            raise Damaged(f"Cannot read the weights in {folder} ({error}). Restore them.") from error
        params = jax.device_put(unflatten_dict(weights, sep="/"))
        model = LanguageModel(about.model, params, load_tokenizer(folder), adds_start=about.adds_start)
        return cls(model, about.classes, about.length)


def train_classifier(
    model: LanguageModel,
    texts: Sequence[str],
    labels: Sequence[str],
    *,
    steps: int = 300,
    batch_size: int = 16,
    length: int = 128,
    learning_rate: float = 1e-4,
    adapt: AdaptConfig | None = None,
    seed: int = 0,
) -> Classifier:
    """Put a new head on the model and train both, or only as much of the model as `adapt` leaves free."""
    classes, targets = np.unique(labels, return_inverse=True)
    if len(texts) != len(labels) or len(classes) < 2:
        raise UserError(
            f"There are {len(texts):,} texts, {len(labels):,} labels and {len(classes):,} class(es). "
            "Give each text one label, from two classes or more."
        )
    config = TrainConfig.parse({"steps": steps, "batch_size": batch_size, "seed": seed})
    optimizer = OptimizerConfig.parse({"learning_rate": learning_rate, "warmup_steps": steps // 10})
    adapt = adapt or AdaptConfig()
    if adapt.frozen_bits:
        raise UserError(
            "adapt.frozen_bits is for runs. A classifier's model is in memory already: leave it out."
        )
    if adapt.freeze or adapt.lora_rank:
        adapt = adapt.model_copy(update={"unfreeze": (*(adapt.unfreeze or ()), "classifier")})
    rows, length = _encode(model, texts, length)
    random, longest = np.random.default_rng(seed), max(map(len, rows))
    epochs = math.ceil(steps * batch_size / len(rows))
    order = np.concatenate([random.permutation(len(rows)) for _ in range(epochs)])

    def read(step: int, *_: object) -> heads.LabelledBatch:
        chosen = order[step * batch_size :][:batch_size]
        return heads.LabelledBatch(*_padded([rows[row] for row in chosen], longest), targets[chosen])

    params = heads.add_classifier(model.config, model.params, len(classes))
    mesh, shapes = make_mesh(MeshConfig(), jax.local_devices()[:1]), jax.eval_shape(lambda: params)
    trainer = Trainer(model.config, optimizer, config, mesh, adapt, _Classification(), shapes)
    params = train(trainer, trainer.init(params), Feed(read), title="Training the classifier")
    trained = replace(model, params=merge_adapters(params, adapt))
    return Classifier(trained, tuple(classes.tolist()), length)


class _Classification(Objective):
    def loss(self, config: ModelConfig, params: Any, frozen: Any, batch: Any, key: Any) -> LossResult:
        return heads.classification_loss(config, params, batch, key)


def _encode(model: LanguageModel, texts: Sequence[str], length: int | None) -> tuple[list[list[int]], int]:
    """The first ids of each text, and how many that is at most."""
    if isinstance(texts, str) or not len(texts) or not all(isinstance(text, str) for text in texts):
        raise UserError("Give a list of one text or more, with nothing but strings in it.")
    if length is not None and length < 2:
        raise UserError(f"A length of {length} leaves no text after the start token. Give 2 or more.")
    length = min(length or model.config.context, model.config.context)
    return [model.encode_prompt(text)[:length] for text in texts], length


def _for_each_text(
    head: Callable[..., Any], model: LanguageModel, texts: Sequence[str], length: int | None
) -> Float[np.ndarray, "texts features"]:
    rows, length = _encode(model, texts, length)
    waiting = sorted(range(len(rows)), key=lambda row: len(rows[row]))
    found: dict[int, np.ndarray] = {}
    while waiting:  # longest first, so that rows of like length share a batch
        width = min(length, bucket(len(rows[waiting[-1]])))
        size = max(1, min(TOKENS_PER_BATCH // width, bucket(len(rows), 1)))
        chosen, waiting = waiting[-size:], waiting[:-size]
        padded = _padded([rows[row] for row in chosen] + [[]] * (size - len(chosen)), width)
        found.update(zip(chosen, np.asarray(head(model.config, model.params, *padded)), strict=False))
    return np.stack([found[row] for row in range(len(rows))])


def _padded(
    rows: Sequence[Sequence[int]], width: int
) -> tuple[Int[np.ndarray, "batch time"], Bool[np.ndarray, "batch time"]]:
    batch = pad(rows, width)
    return np.asarray(batch.inputs), np.asarray(batch.segment_ids) != 0
