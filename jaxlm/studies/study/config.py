from typing import Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from jaxlm.config import Config, Names
from jaxlm.tokenizers import TokenizerConfig


class StudyConfig(Config):
    """Trains the config's model once for each tokenizer and seed. The budget decides `train.steps`."""

    tokenizers: dict[str, TokenizerConfig] = Field(min_length=2)
    """By the name that the report gives each: `[study.tokenizers.NAME]`, with the keys of `[tokenizer]`."""
    baseline: str | None = None
    """The tokenizer that the others are compared with. The first if unset."""
    seeds: tuple[NonNegativeInt, ...] = Field(default=(0, 1, 2), min_length=1)
    """With fewer than two, nothing can be told from noise."""
    text_bytes: PositiveFloat | None = None
    """A budget of equal text: each model trains on this many UTF-8 bytes."""
    flops: PositiveFloat | None = None
    """Or a budget of equal compute: each model trains for this many operations."""
    parallel: str = "ntrex128"
    """The parallel corpus on which languages are compared. No model may have trained on it."""
    languages: Names = ()
    """Which of its languages. If empty, those that the models train on."""
    reference: str = "eng_Latn"
    """The language whose premium is 1."""
    documents: PositiveInt | None = None
    """Use only this many of its documents, evenly spread. All if unset."""
    timed_sentences: PositiveInt = 20
    """Decoding is timed on this many of its sentences."""

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if (self.text_bytes is None) == (self.flops is None):
            raise ValueError("give one budget: text_bytes for equal text, or flops for equal compute")
        if self.baseline is not None and self.baseline not in self.tokenizers:
            raise ValueError(f"baseline must be one of {', '.join(self.tokenizers)}")
        return self
