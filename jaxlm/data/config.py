from typing import Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from jaxlm.config import Config


class DataConfig(Config):
    """How tokens become batches."""

    layout: Literal["auto", "windows", "packed", "buckets"] = "auto"
    """Cut the stream, pack whole documents, or pad by length. `auto` packs chats and cuts other text."""
    length: PositiveInt | None = None
    """Tokens in a sequence. The model's context if unset."""
    stride: PositiveInt | None = None
    """Tokens from one training window to the next. The sequence's length if unset."""
    isolate: bool = True
    """Whether documents that share a sequence are kept from reading each other."""
    drop_long_chats: bool = False
    """Leave out, and count, chats and prompts that no sequence can hold. Otherwise they are an error."""
    weights: dict[str, NonNegativeFloat] = {}  # noqa: RUF012
    """Each source's or language's part of the mixture. Its own size if unset."""
    weigh_by: Literal["tokens", "bytes"] = "tokens"
    """The unit of weights and sizes. With bytes, the mixture of text does not depend on the tokenizer."""
    temperature: PositiveFloat = 1.0
    """Weights are raised to 1 / temperature, so values above 1 favour small sources."""

    @model_validator(mode="after")
    def _stride_needs_windows(self) -> Self:
        if self.stride and self.layout in ("packed", "buckets"):
            raise ValueError(f'stride is for the "windows" layout, not "{self.layout}". Unset data.stride')
        return self
