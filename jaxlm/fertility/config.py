"""The settings of a fertility measurement and its report."""

import re
from typing import Literal

from pydantic import Field, field_validator

from jaxlm.config import Config, Names
from jaxlm.corpus.config import Format

ENGLISH = "eng_Latn"


class FertilityConfig(Config):
    reference: str = ENGLISH
    """The language whose premium is 1."""
    max_loss: float = Field(default=0.02, ge=0, le=1)
    """A tokenizer is lossy on a language if its UNK rate or round-trip loss is above this."""
    include_lossy: bool = False
    """Keep lossy results in rankings and averages. They stay marked."""
    renyi_alpha: float = Field(default=2.5, ge=0, le=100)
    """The order of the Rényi entropy. 1 is Shannon's."""
    resamples: int = Field(default=1000, ge=100, le=20_000)
    """How many bootstrap resamples of the documents stand behind each interval."""
    seed: int = Field(default=0, ge=0)
    """Chooses the resamples."""
    context: int = Field(default=8192, gt=0)
    """The context to fill, in tokens."""
    price: float = Field(default=1.0, ge=0)
    """The price of a million tokens, in any currency."""
    layers: int = Field(default=32, gt=0)
    """Layers of the model whose KV cache is sized. The default shape is Llama 3 8B's."""
    kv_heads: int = Field(default=8, gt=0)
    """Its key-value heads."""
    head_size: int = Field(default=128, gt=0)
    """The width of one head."""
    cache_bits: int = Field(default=16, gt=0)
    """Bits per cached number."""
    figure_languages: Names = ()
    """The main figure's languages. If empty: the reference, the costliest and familiar ones, up to 20."""
    figure_order: Literal["cost", "name", "given"] | None = None
    """Their order. Unset, it is as given if they are, and otherwise from cheap to costly."""
    figure_size: tuple[float, float] | None = None
    """Its width and height in inches, as in `3.3x4`. Unset, it grows with the languages."""

    @field_validator("figure_size", mode="before")
    @classmethod
    def _width_by_height(cls, size: object) -> object:
        sides = re.split(r"[x×X,]", size) if isinstance(size, str) else size
        if isinstance(sides, list | tuple) and not (
            len(sides) == 2 and all(2 <= float(str(each)) <= 40 for each in sides)
        ):
            raise ValueError("give a width and a height of 2 to 40 inches, as in 3.3x4")
        return sides

    @property
    def kv_bytes_per_token(self) -> float:
        return 2 * self.layers * self.kv_heads * self.head_size * self.cache_bits / 8


class LabConfig(FertilityConfig):
    """All that `jaxlm fertility` takes."""

    corpus: str = "sample"
    """A name, a folder, an archive, a glob or a file."""
    tokenizers: Names = ()
    """Each is `bytes`, a tiktoken encoding's name, a hub id or a path. `NAME=` before it names it."""
    optional_tokenizers: Names = ()
    """Measured too, unless they cannot be loaded. The report then names them."""
    languages: Names = ()
    """All that the corpus has, if empty. The reference language is always measured."""
    encoding: str = "utf-8"
    """The files' encoding, such as `cp950` for Big5."""
    text_field: str = "text"
    """The field or column that holds a record's text."""
    language: str | None = None
    """The language of all the text, or a name of your own for it."""
    format: Format | None = None
    """How to read every file, whatever its name and content say."""
    parallel: bool | None = None
    """Whether the languages say the same, line by line. Unset, the corpus's layout decides."""
