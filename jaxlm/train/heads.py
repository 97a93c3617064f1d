"""The other heads on text: embeddings, and a classifier that learns from labelled texts."""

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
from jaxlm.data import bucket
from jaxlm.errors import UserError
from jaxlm.model import LanguageModel, ModelConfig, heads
from jaxlm.model.lora import add_adapters, merge_adapters
from jaxlm.progress import track
from jaxlm.storage import Damaged, atomic, read_record, write_record
from jaxlm.tokenizers import load_tokenizer
from jaxlm.train.config import AdaptConfig, OptimizerConfig, TrainConfig
from jaxlm.train.freezing import frozen_names
from jaxlm.train.optimizer import make_optimizer
from jaxlm.train.step import init_state, train_step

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
    TrainConfig.parse({"steps": steps, "batch_size": batch_size, "seed": seed})
    schedule = OptimizerConfig.parse({"learning_rate": learning_rate, "warmup_steps": steps // 10})
    config, optimizer, adapt = model.config, make_optimizer(schedule, steps), adapt or AdaptConfig()
    rows, length = _encode(model, texts, length)
    body = add_adapters(model.params, adapt, jax.random.key(seed))
    params = heads.add_classifier(config, body, len(classes))
    if adapt.freeze or adapt.lora_rank:
        adapt = adapt.model_copy(update={"unfreeze": (*(adapt.unfreeze or ()), "classifier")})
    frozen = frozen_names(params, adapt)

    def loss(params: Any, batch: Any, key: Any) -> Any:
        return heads.classification_loss(config, merge_adapters(params, adapt), batch, key)

    step = jax.jit(functools.partial(train_step, loss, optimizer, seed=seed, frozen=frozen), donate_argnums=0)
    state, random = init_state(params, optimizer, frozen), np.random.default_rng(seed)
    epochs, longest = math.ceil(steps * batch_size / len(rows)), max(map(len, rows))
    order = np.concatenate([random.permutation(len(rows)) for _ in range(epochs)])
    for chosen in track(order[: steps * batch_size].reshape(steps, -1), "Training the classifier", steps):
        tokens, real = _padded([rows[row] for row in chosen], longest)
        state, _ = step(state, heads.LabelledBatch(tokens, real, targets[chosen]))
    if state.diverged:
        raise UserError("The loss is not finite. Try a lower learning_rate.")
    trained = replace(model, params=merge_adapters(state.params, adapt))
    return Classifier(trained, tuple(classes.tolist()), length)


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
    real = np.arange(width) < np.array([len(row) for row in rows])[:, None]
    tokens = np.zeros(real.shape, np.int32)
    tokens[real] = np.concatenate(rows)
    return tokens, real
