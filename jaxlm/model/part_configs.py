"""The tables inside `[model]`: parts of your own, stretches of RoPE, and DeltaNet."""

import json
import re
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from jaxlm.config import Config

SLICE = re.compile(r"(-?\d+)?:(-?\d+)?(:([1-9]\d*)?)?")

Size = Annotated[int, Field(gt=0, le=2**24)]


def _read_layers(value: Any) -> Any:
    if isinstance(value, str) and not SLICE.fullmatch(value):
        raise ValueError('give indices from 0, such as [1, 3], or a slice, such as "1::2"')
    return [value] if type(value) is int else value


Layers = Annotated[tuple[int, ...] | str, BeforeValidator(_read_layers)]
"""Indices, or a slice, as in Python."""


class _Options(dict[str, Any]):
    def __hash__(self) -> int:  # type: ignore[override]
        return hash(json.dumps(self, sort_keys=True))


class PartConfig(Config):
    """A part of your own."""

    code: str = Field(pattern=r"^[\w.]+:\w+$")
    """`module:Class`."""
    layers: Layers | None = None
    """Where it stands: indices such as `[1, 3]`, or a slice such as `"1::2"`. Everywhere if unset."""
    options: Annotated[dict[str, JsonValue], AfterValidator(_Options)] = Field(default_factory=_Options)
    """Values for the fields of the class, checked against their types."""


class Parts(Config):
    """Your own parts, each a table of `code`, `layers` and `options`."""

    block: PartConfig | None = None
    """A subclass of `jaxlm.model.Block`."""
    attention: PartConfig | None = None
    """A subclass of `jaxlm.model.Attention`."""
    mlp: PartConfig | None = None
    """A subclass of `jaxlm.model.MLP`."""
    norm: PartConfig | None = None
    """A subclass of `jaxlm.model.Norm`. With no `layers`, it is the final norm too."""
    positions: PartConfig | None = None
    """A subclass of `jaxlm.model.Positions`."""


class RopeScaling(Config):
    """Llama 3's stretch of the slow rotations, for contexts longer than the first training's."""

    factor: PositiveFloat
    """How much slower the slowest rotations become."""
    low_frequency_factor: PositiveFloat
    """Rotations with fewer turns than this in the original context are slowed in full."""
    high_frequency_factor: PositiveFloat
    """Rotations with more turns than this are kept."""
    original_context: PositiveInt
    """The context before it was extended."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.low_frequency_factor > self.high_frequency_factor:
            raise ValueError("low_frequency_factor must not be above high_frequency_factor")
        return self


class Yarn(Config):
    """YaRN's stretch of the slow rotations, as in Ministral 3."""

    factor: PositiveFloat
    """How much slower the slowest rotations become."""
    original_context: PositiveInt
    """The context before it was extended."""
    beta_fast: PositiveFloat = 32.0
    """Rotations with more turns than this in the original context are kept."""
    beta_slow: PositiveFloat = 1.0
    """Rotations with fewer turns than this are slowed in full."""
    attention_factor: PositiveFloat = 1.0
    """Multiplies the rotated channels of queries and keys."""
    query_scaling: NonNegativeFloat = 0.0
    """Queries are multiplied by 1 + this × ln(1 + the whole original contexts before them)."""


class LongRope(Config):
    """LongRoPE, as in Phi-3: a divisor for each rotary frequency."""

    short_factors: tuple[PositiveFloat, ...]
    """The divisors while `context` is at most `original_context`."""
    long_factors: tuple[PositiveFloat, ...]
    """The divisors with a longer `context`."""
    original_context: int = Field(gt=1)
    """The context before it was extended."""
    extended_context: PositiveInt
    """The context that the long factors were made for."""
    attention_factor: PositiveFloat = 1.0
    """Multiplies the rotated channels of queries and keys."""

    @property
    def default_context(self) -> int:
        """The longest context in which short text gets the short factors."""
        if self.short_factors == self.long_factors:
            return self.extended_context
        return min(self.original_context, self.extended_context)


class DeltaNetConfig(Config):
    """The sizes of a gated DeltaNet layer, as in Qwen3.5."""

    key_heads: Size = 16
    """Heads of queries and keys."""
    value_heads: Size = 32
    """Heads of values, each with a state. A multiple of `key_heads`."""
    key_size: Size = 128
    """Of each query and key."""
    value_size: Size = 128
    """Of each value."""
    kernel_size: int = Field(default=4, gt=1, le=64)
    """The tokens that the convolution reads."""

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.value_heads % self.key_heads:
            raise ValueError(
                f"value_heads {self.value_heads} must be a multiple of key_heads {self.key_heads}"
            )
        return self

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        """Queries, keys and values together."""
        return 2 * self.key_width + self.value_width
