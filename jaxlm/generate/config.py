from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from jaxlm.config import Config, Names
from jaxlm.errors import UserError
from jaxlm.model import LanguageModel


class GenerationConfig(Config):
    """How tokens are chosen, and when to stop. The filters apply in the order given here."""

    max_new_tokens: PositiveInt = 64
    """The most tokens to sample for each prompt, an end token included."""
    repetition_penalty: float = Field(default=1.0, ge=1e-6, le=1e6)
    """Above 1, makes tokens of the prompt and the reply so far less likely."""
    temperature: float = Field(default=0.0, ge=0, le=1e6)
    """0 is greedy."""
    top_k: NonNegativeInt = 0
    """Keep this many of the likeliest tokens. 0 keeps all."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Keep the fewest likeliest tokens that hold this much probability."""
    min_p: float = Field(default=0.0, ge=0, le=1)
    """Keep tokens at least this share as likely as the likeliest."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """The same seed gives the same samples."""
    end_ids: tuple[NonNegativeInt, ...] | None = None
    """Ids that end a reply. The model's own if unset."""
    stop: Names = ()
    """Strings that end a reply, and are left out of it."""
    context: PositiveInt | None = None
    """The most tokens, prompt and reply, that the model reads. The model's own context if unset."""

    @field_validator("stop")
    @classmethod
    def _check_stop(cls, stop: Names) -> Names:
        if "" in stop:
            raise ValueError("an empty string would stop every reply at once; leave it out")
        return stop

    def context_of(self, model: LanguageModel) -> int:
        if self.context and self.context > model.config.context:
            raise UserError(
                f"A context of {self.context:,} is more than the model's {model.config.context:,}. Lower it."
            )
        return self.context or model.config.context

    def end_ids_of(self, model: LanguageModel) -> tuple[int, ...]:
        vocab = model.config.vocab_dim
        outside = [id for id in self.end_ids or () if id >= vocab]
        if outside:
            raise UserError(f"End id {outside[0]} is outside the vocabulary of {vocab:,}. Give a lower one.")
        return model.end_ids if self.end_ids is None else self.end_ids
