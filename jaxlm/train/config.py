"""The settings of training: the optimiser, the loop, replay, and which parameters learn."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from jaxlm.config import Config, Names
from jaxlm.errors import UserError
from jaxlm.model.lora import LoraConfig

BUDGETS = ("steps", "tokens", "epochs")


class OptimizerConfig(Config):
    """The optimiser and its schedule."""

    name: str = Field(default="adamw", pattern=r"^(adamw|muon|[\w.]+:\w+)$")
    """`adamw`, `muon`, or `module:object` of a function from (this config, schedule) to an Optax one."""
    learning_rate: PositiveFloat | Literal["auto"] = 1e-3
    """The peak rate. `auto` finds one in short trials, by the held-out loss."""
    schedule: Literal["cosine", "wsd"] = "cosine"
    """After the warm-up: a cosine, or a stable stretch and then a linear decay."""
    warmup_steps: NonNegativeInt = 100
    """Steps of linear rise to the peak."""
    decay_fraction: float = Field(default=0.2, gt=0, le=1)
    """With `wsd`, the share of all steps that the decay takes."""
    final_fraction: float = Field(default=0.1, ge=0, le=1)
    """The last rate, as a share of the peak."""
    beta1: float = Field(default=0.9, ge=0, lt=1)
    """Decay of the gradient's mean."""
    beta2: float = Field(default=0.95, ge=0, lt=1)
    """Decay of the gradient's square."""
    weight_decay: NonNegativeFloat = 0.1
    """On matrices, embeddings included; never on norms and biases."""
    clip: NonNegativeFloat = 1.0
    """The largest global gradient norm. 0 clips nothing."""
    interpolation: float = Field(default=1.0, gt=0, le=1)
    """The share of the run's change to its first weights that the last step keeps (WiSE-FT)."""
    from_base: bool = False
    """Take the optimiser's state and the step from the `base` run. `train.steps` then includes its steps."""

    @property
    def peak_rate(self) -> float:
        if self.learning_rate == "auto":
            raise UserError('Only a run can search for learning_rate = "auto". Give a number.')
        return self.learning_rate


class TrainConfig(Config):
    """The training loop."""

    steps: PositiveInt = 1000
    """Optimiser steps. With a base and no budget at all, one epoch."""
    tokens: PositiveInt | None = None
    """In place of `steps`: all that the model reads, with replay and the fitting of new tokens."""
    epochs: PositiveFloat | None = None
    """In place of `steps`: passes over the training text."""
    batch_size: PositiveInt = 16
    """Sequences in one step, over all devices."""
    micro_batch_size: PositiveInt | Literal["auto"] | None = None
    """Sequences in memory at once, over all devices; `auto` takes as many as fit. Gradients accumulate."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Of the first weights, the order of the data and dropout."""
    loss: str | None = None
    """`module:object` of your own loss, with the signature of `jaxlm.model.cross_entropy`."""
    log_every: PositiveInt = 10
    """Steps between lines of metrics."""
    validate_every: PositiveInt = 250
    """Steps between measurements of the validation loss."""
    checkpoint_every: PositiveInt = 250
    """Steps between checkpoints. A new best validation loss is saved too."""
    min_checkpoint_seconds: NonNegativeFloat = 0.0
    """Skip such a checkpoint if one was saved this recently. 30 with a base and no `checkpoint_every`."""
    early_stopping: bool = False
    """Ship the best step, and stop once the model has overfit. If unset, on for more than 1.5 epochs."""
    keep_last: PositiveInt = 2
    """How many of the latest checkpoints stay, beside the best."""
    keep_every: PositiveInt | None = None
    """Also save every step that is a multiple of this, and keep it for good, to branch from."""
    trackers: Names = ()
    """`module:object` of your own `jaxlm.Tracker` classes, which get each line of metrics."""
    deterministic: bool = False
    """Repeat bit for bit on a GPU, at some cost in speed. A CPU always does."""
    profile: bool = False
    """Capture a profile of a few steps, soon after the start."""
    peak_tflops: PositiveFloat | None = None
    """One device's peak, for MFU. Looked up for common GPUs and TPUs in bfloat16 if unset."""

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if sum(bool(key in self.model_fields_set and getattr(self, key)) for key in BUDGETS) > 1:
            raise ValueError("give only one of steps, tokens and epochs")
        return self


class ReplayConfig(Config):
    """Other text in each batch, so that the model keeps what its base knew."""

    share: float = Field(default=0.0, ge=0, lt=1)
    """Of the tokens. With a base: 0.1 for raw text, a chat model or `files`, and 0.3 past 5 epochs."""
    files: Names = ()
    """Text to replay, read like the corpus. If empty, the base writes it."""
    divergence: NonNegativeFloat = 0.0
    """Weight of a KL penalty to the base on its samples; 0 is the plain loss. 4 if unset, as for `share`."""
    chats: bool = False
    """Whether the base writes chats under its template, and not raw text. If unset, a chat model does."""


class SyntheticConfig(Config):
    """Chats that a run makes from its raw text, so that a chat model learns to reply in that language."""

    share: float = Field(default=0.0, ge=0, lt=1)
    """Of the tokens. If unset for a chat model and raw text, 0.4, up to 300,000 tokens."""
    writer: str | None = None
    """A chat MODEL to write them. If unset, the base if it is fluent; or else sentences are paired."""


class AdaptConfig(LoraConfig):
    """Which parameters learn. A pattern is a glob over steps of a path like `layer_0/mlp/up/kernel`."""

    freeze: Names = ()
    """Patterns of parameters that stay as they are, and cost no optimiser state."""
    unfreeze: Names | None = None
    """Patterns that learn in spite of `freeze` or LoRA. If unset with LoRA, the tables with new tokens."""
    frozen_bits: Literal[4, 8] | None = None
    """With LoRA, train beside the layers' frozen matrices quantised to this many bits (QLoRA)."""
    fit_tokens: NonNegativeInt = 0
    """Tokens on which an extended model is distilled from its base first. This unties the head."""
    label_tokens: NonNegativeInt = 10_000_000
    """Of the mixture, whose n-grams then label the fit of the head. No model reads them."""

    @model_validator(mode="after")
    def _quantises_for_lora(self) -> Self:
        if self.frozen_bits and not self.lora_rank:
            raise ValueError("frozen_bits is for LoRA's frozen weights, so give a lora_rank too")
        return self
