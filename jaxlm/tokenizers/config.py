"""Which tokenizer to use: one to load, one to train, or one to extend."""

from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from jaxlm.config import Config, Names

ByteLevelKind = Literal["bpe", "parity-bpe", "superbpe", "parity-superbpe", "char-bpe", "unigram"]
Kind = Literal[ByteLevelKind, "wordpiece", "word", "char"]


class TokenizerConfig(Config):
    """Give exactly one of `name`, `kind` and `extend`."""

    name: str | None = None
    """A tokenizer to load: `bytes`, a tiktoken encoding, a hub id or a path."""
    kind: Kind | None = None
    """The kind of tokenizer to train on the text."""
    extend: str | None = None
    """A BPE tokenizer that keeps its ids and learns further merges from the text."""
    vocab_size: Annotated[int, Field(gt=0, le=2**22)] | Literal["auto"] | None = None
    """Entries in all, control tokens included. Little text may yield fewer. `char` needs no limit.
    With `extend`, `auto` adds the entries that training will meet at least `min_count` times."""
    min_count: Annotated[int, Field(gt=0)] = 100
    """For `vocab_size = "auto"`: how often training must meet an entry for it to be added."""
    pattern: Literal["qwen35", "deepseek-v3", "bloom", "joiners"] = "qwen35"
    """How a byte-level kind cuts text into words. All keep combining marks with their letters, and llama.cpp
    has all but `joiners` built in."""
    word_share: Annotated[float, Field(gt=0, lt=1)] = 0.9
    """For SuperBPE: the share of the merges that are learnt within words, before any may cross a space."""
    weights: dict[str, Annotated[float, Field(ge=0, le=1000)]] = Field(default_factory=dict)
    """How many times each language's text counts: 3 repeats it, 0.1 takes a tenth. Others count once."""
    languages: Names = ()
    """Train on these languages' text only. On all if empty."""
    balance_on: str | None = None
    """For the parity kinds: a parallel corpus on which the languages should need equally many tokens.
    The default is `flores200`, of which only `dev` is read, so that `devtest` stays unseen."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if [self.name, self.kind, self.extend].count(None) != 2:
            raise ValueError("give exactly one of name (to load), kind (to train) and extend")
        if self.name is None and self.kind != "char" and self.vocab_size is None:
            raise ValueError("give a vocab_size to train towards")
        if self.name is not None and (self.vocab_size or self.weights or self.languages):
            raise ValueError(
                "vocab_size, weights and languages are for training, so they do not go with name"
            )
        if self.vocab_size == "auto" and self.extend is None:
            raise ValueError('vocab_size = "auto" is only for extend; give a number')
        if self.balance_on is not None and not self.is_parity_aware:
            raise ValueError("balance_on is only for the kinds parity-bpe and parity-superbpe")
        changed = self.model_dump(exclude_defaults=True)
        if "min_count" in changed and self.vocab_size != "auto":
            raise ValueError('min_count is only for vocab_size = "auto"')
        if "pattern" in changed and self.kind not in get_args(ByteLevelKind):
            raise ValueError("pattern is only for training a byte-level kind; an extension keeps its base's")
        if "word_share" in changed and not self.crosses_words:
            raise ValueError("word_share is only for the kinds superbpe and parity-superbpe")
        return self

    @property
    def is_parity_aware(self) -> bool:
        return self.kind in ("parity-bpe", "parity-superbpe")

    @property
    def crosses_words(self) -> bool:
        return self.kind in ("superbpe", "parity-superbpe")
