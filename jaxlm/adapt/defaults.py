"""Default hyperparameters for continued pretraining and fine-tuning, and budgets as numbers of steps.

They fill only keys that a config leaves unset. A run records which, and keeps their values when it resumes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jaxlm.data.batch import bucket
from jaxlm.errors import UserError
from jaxlm.model.sharding import devices_along, imagined_mesh

if TYPE_CHECKING:
    from jaxlm.run.config import RunConfig

ROW_TOKENS, STEP_TOKENS, LARGEST_STEP_TOKENS = 256, 1024, 2**19
RATE_TIMES_WIDTH = 0.024
"""At `STEP_TOKENS` a step: 4e-5 for a model that is 576 wide."""
LORA_BOOST, BOOST = 10, 2.5
"""The second is for new tokens, which need it, or for a KL penalty to the base, which makes it safe."""
PAIRS_RATE_SHARE, FEWEST_PAIR_ROWS = 0.1, 8
"""A pair gives one number to learn from, where a reply gives one for each token."""
REPLAY_SHARE, FIT_SHARE, MOST_FIT_TOKENS = 0.1, 0.35, 1_000_000
DIVERGENCE = 4.0
SYNTHETIC_SHARE, MOST_SYNTHETIC_TOKENS = 0.4, 300_000
"""Of a chat model's run on raw text: see experiments/chat_replies."""
MOMENTUM_SHARE = 0.02
"""Of a run's steps. A trained model's loss is sharp, and a longer memory overshoots."""
INTERPOLATION, MOST_INTERPOLATED_TOKENS = 0.7, 10_000_000
"""A longer run has more to lose by it, and enough replay to do without."""
VALIDATIONS, CHECKPOINT_SECONDS = 4, 30.0
MOST_VALIDATIONS, FEWEST_STEPS_BETWEEN = 20, 10
"""Early stopping needs steps to choose from, where `train.validate_every` would give few."""
MOST_SAFE_EPOCHS = 1.5
"""A model that reads its text about once cannot overfit it."""
MOST_PLAIN_EPOCHS, REPEATED_REPLAY_SHARE = 5, 0.3
"""Text that is read more often is regularised: see experiments/repetition."""
DROPOUT, WIDEST_FOR_DROPOUT = 0.1, 128
"""It serves a tiny base better than replay does, but doubles the loss of a published one."""
SHOWN_SETTINGS = (
    *("base", "train.steps", "train.batch_size", "data.length", "optimizer.learning_rate"),
    *("optimizer.warmup_steps", "optimizer.interpolation", "replay.share", "replay.divergence"),
    *("replay.chats", "synthetic.share"),
    *("adapt.fit_tokens", "model.dropout", "train.early_stopping"),
)


@dataclass(frozen=True)
class DatasetStats:
    """What the defaults depend on."""

    tokens: int
    epoch_steps: Callable[[RunConfig], float]
    """Steps for one pass over them, at a config's length and batch."""
    longest_chat: int = 0
    """In tokens, or 0 for raw text."""
    has_new_tokens: bool = False
    may_untie: bool = True
    """False for families whose untied head other programs would ignore."""
    has_pairs: bool = False
    is_chat_model: bool = False
    """Whether the base is one, and keeps its template."""
    template_tokens: int = 0
    """What a chat model's template adds to a chat."""
    starts_as_base: bool = False
    """Whether the first weights compute what the base does."""


def fill_defaults(
    config: RunConfig, stats: DatasetStats, kept: Mapping[str, Any] | None = None
) -> tuple[RunConfig, tuple[str, ...]]:
    """The config with its steps and defaults filled in, and the keys so chosen. `kept` values come first."""
    given, chosen, kept = config, [], kept or {}

    def choose(key: str, value: Any) -> None:
        nonlocal config
        section, name = key.split(".")
        if name not in getattr(given, section).model_fields_set and key not in chosen:
            config = with_setting(config, key, kept.get(key, value))
            chosen.append(key)

    def choose_early_stopping() -> float:
        """Returns the steps of an epoch, or infinity if the run is not stopped early."""
        epoch = stats.epoch_steps(config) / config.corpus_share if stats.tokens else math.inf
        choose("train.early_stopping", config.train.steps > MOST_SAFE_EPOCHS * epoch)
        return epoch if config.train.early_stopping else math.inf

    train = config.train
    if config.base is None or config.optimizer.from_base:
        for key, value in kept.items():  # a branch goes on as its trunk did
            if key not in ("replay.divergence", "replay.chats") or not config.replay.files:
                choose(key, value)
        config = with_steps(config, stats)
        every = max(choose_early_stopping(), config.train.steps / MOST_VALIDATIONS, FEWEST_STEPS_BETWEEN)
        if every < train.validate_every:
            choose("train.validate_every", math.ceil(every))
        return config, tuple(chosen)
    if not (train.tokens or train.epochs or "steps" in train.model_fields_set):
        config = with_setting(config, "train.epochs", None if "train.steps" in kept else 1.0)
    budget = train.tokens or (config.train.epochs or 0) * stats.tokens
    # The batch that a run can make use of grows with about the root of its tokens.
    step_tokens = min(LARGEST_STEP_TOKENS, max(STEP_TOKENS, 2 * math.sqrt(budget)))
    length = max(ROW_TOKENS, bucket(int(step_tokens / 64)), bucket(max(1, stats.longest_chat - 1)))
    length = max(length, bucket(max(1, 2 * stats.template_tokens)))
    choose("data.length", min(length, config.model.context))
    rows = max(step_tokens / config.row_length, FEWEST_PAIR_ROWS * stats.has_pairs)
    choose("train.batch_size", _rows(config, rows))
    choose("train.micro_batch_size", "auto")
    if config.adapt.frozen_bits:  # or activations would take what quantising saves
        choose("model.remat", True)

    is_text = not stats.longest_chat
    budget = budget or config.drawn_tokens
    takes_chats = stats.is_chat_model and not stats.has_pairs and _can_add_chats(config)
    may_stop = train.early_stopping or "early_stopping" not in train.model_fields_set
    if is_text and may_stop and budget > MOST_PLAIN_EPOCHS * stats.tokens > 0:
        if config.model.width <= WIDEST_FOR_DROPOUT:
            choose("model.dropout", DROPOUT)
        else:
            choose("replay.share", REPEATED_REPLAY_SHARE)
    choose("replay.share", REPLAY_SHARE if is_text or takes_chats or config.replay.files else 0.0)
    if config.replay.share and not config.replay.files:
        choose("replay.chats", takes_chats)
        if is_text or takes_chats:
            choose("replay.divergence", DIVERGENCE)
    if is_text and (takes_chats or config.synthetic.writer):
        share = min(SYNTHETIC_SHARE, MOST_SYNTHETIC_TOKENS / budget, (1 - config.replay.share) / 2)
        choose("synthetic.share", float(f"{share:.2g}"))
    if stats.has_new_tokens and stats.may_untie and is_text:
        choose("adapt.fit_tokens", min(MOST_FIT_TOKENS, round(FIT_SHARE * budget)))
    config = with_steps(_untied(config), stats)

    steps = config.train.steps
    rate = usual_rate(config, stats.has_new_tokens, is_text)
    choose("optimizer.learning_rate", float(f"{rate * PAIRS_RATE_SHARE:.1g}") if stats.has_pairs else rate)
    choose("optimizer.warmup_steps", min(200, steps // 10))
    choose("optimizer.schedule", "wsd")
    choose("optimizer.decay_fraction", 0.6)
    choose("optimizer.final_fraction", 0.0)
    choose("optimizer.weight_decay", 0.0)
    if is_text:
        choose("optimizer.beta1", round(min(0.9, max(0.0, 1 - 1 / (MOMENTUM_SHARE * steps))), 2))
        choose("optimizer.beta2", 0.99)
        # New tokens, parts or positions make the first weights a bad model, and no place to go back to.
        if stats.starts_as_base and budget <= MOST_INTERPOLATED_TOKENS:
            choose("optimizer.interpolation", INTERPOLATION)
    epoch = choose_early_stopping()
    every = min(1000, max(25, steps / VALIDATIONS), max(2, epoch))
    choose("train.validate_every", math.ceil(every))
    if "checkpoint_every" not in train.model_fields_set:
        choose("train.min_checkpoint_seconds", CHECKPOINT_SECONDS)
    return config, tuple(chosen)


def usual_rate(config: RunConfig, has_new_tokens: bool = False, is_text: bool = True) -> float:
    """The learning rate for a trained model. It falls with the width, and rises with the batch."""
    batch = min(4, max(0.5, math.sqrt(config.train.batch_size * config.row_length / STEP_TOKENS)))
    lora = LORA_BOOST if config.adapt.lora_rank else 1
    rate = float(f"{min(3e-3, RATE_TIMES_WIDTH / config.model.width * batch * lora):.1g}")
    is_held = config.replay.share and config.replay.divergence >= DIVERGENCE
    return float(f"{rate * BOOST:.2g}") if is_text and (is_held or has_new_tokens) and lora == 1 else rate


def with_steps(config: RunConfig, stats: DatasetStats) -> RunConfig:
    """Turn the budget into steps. Tokens count all that the model reads: padding, replay and fitting."""
    train, steps = config.train, config.train.steps
    if train.tokens:
        if config.adapt.fit_tokens >= train.tokens:
            raise UserError("train.tokens includes adapt.fit_tokens, which leaves none to train on.")
        steps = (train.tokens - config.adapt.fit_tokens) // (train.batch_size * config.row_length)
    elif train.epochs:
        steps = math.ceil(train.epochs * stats.epoch_steps(config) / config.corpus_share)
    update = {"steps": max(1, steps), "tokens": None, "epochs": None}
    return config.model_copy(update={"train": train.model_copy(update=update)})


def values_of(config: RunConfig, keys: tuple[str, ...]) -> dict[str, Any]:
    """The values of dotted keys."""
    return {key: functools.reduce(getattr, key.split("."), config) for key in keys}


def with_setting(config: RunConfig, key: str, value: Any) -> RunConfig:
    section, name = key.split(".")
    return config.model_copy(update={section: getattr(config, section).model_copy(update={name: value})})


def _can_add_chats(config: RunConfig) -> bool:
    """Windows would cut chats up, and another objective would take them for its own records."""
    is_next_token = config.objective.name in ("auto", "next_token") and not config.objective.options
    return is_next_token and not config.train.loss and config.data.layout != "windows"


def _rows(config: RunConfig, wanted: float) -> int:
    """A batch size near `wanted`: a power of two, made to divide into micro-batches and among the devices."""
    micro = config.train.micro_batch_size
    unit = math.lcm(
        devices_along(imagined_mesh(config.mesh), "batch"), micro if isinstance(micro, int) else 1
    )
    return unit * 2 ** max(0, round(math.log2(wanted / unit)))


def _untied(config: RunConfig) -> RunConfig:
    """Untie the head, since new tokens' input and output embeddings are fitted apart."""
    if not (config.adapt.fit_tokens and config.model.tied_head):
        return config
    unfreeze = config.adapt.unfreeze or ()
    if "embedding" in unfreeze:
        config = with_setting(config, "adapt.unfreeze", (*unfreeze, "head"))
    return with_setting(config, "model.tied_head", False)
