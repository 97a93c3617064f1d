"""The results of a measurement. docs/fertility.md gives each field's formula; None means undefined."""

from dataclasses import dataclass
from functools import cached_property

from jaxlm.fertility.config import FertilityConfig


@dataclass(frozen=True, kw_only=True)
class Row:
    """One tokenizer on one language."""

    tokenizer: str
    language: str
    language_name: str
    tokens: int
    bytes: int
    premium: float | None
    premium_low: float | None
    premium_high: float | None
    lossy: bool
    lines: int
    characters: int
    words: int
    tokens_per_word: float | None
    tokens_per_character: float | None
    tokens_per_byte: float | None
    whole_words: float | None
    split_tokens: float | None
    unk_rate: float | None
    round_trip_loss: float | None
    exact_lines: float | None
    vocabulary_used: int
    vocabulary_share: float
    renyi_efficiency: float | None
    renyi_efficiency_of_vocabulary: float | None
    non_nfc_lines: int
    nfc_tokens: int
    words_in_context: float | None
    kv_bytes_per_1k_words: float | None
    cost_per_1m_words: float | None


@dataclass(frozen=True, kw_only=True)
class Summary:
    """One tokenizer over the languages that it keeps."""

    tokenizer: str
    fingerprint: str
    vocab_size: int
    vocabulary_used: int
    languages: int
    lossy_languages: tuple[str, ...]
    tokens: int
    mean_premium: float | None
    mean_premium_low: float | None
    mean_premium_high: float | None
    median_premium: float | None
    max_premium: float | None
    costliest_language: str | None
    gini: float | None
    gini_low: float | None
    gini_high: float | None
    common_mean_premium: float | None
    """The mean premium over `common_languages`. None if it keeps only the reference."""
    common_tokens: int | None
    """Its tokens for all the text of `common_languages`."""
    common_token_ratio: float | None
    """`common_tokens` over those of the tokenizer that has fewest."""
    common_token_ratio_low: float | None
    common_token_ratio_high: float | None
    rank: int | None
    """Its rank by `common_tokens`, from 1. A premium cannot rank, since being bad at English lowers it."""


@dataclass(frozen=True, kw_only=True)
class Difference:
    """`tokenizer` against `baseline` on one language."""

    language: str
    tokenizer: str
    baseline: str
    lossy: bool
    token_ratio: float | None
    token_ratio_low: float | None
    token_ratio_high: float | None
    premium_difference: float | None
    premium_difference_low: float | None
    premium_difference_high: float | None


@dataclass(frozen=True, kw_only=True)
class Fertility:
    corpus: str
    corpus_fingerprint: str
    documents: int | None
    """How many documents the bootstrap draws from. None for text that is not parallel."""
    reference: str | None
    """The language whose premium is 1. None if there are no premiums."""
    common_languages: tuple[str, ...]
    """The languages that all tokenizers keep, ignoring any tokenizer that keeps fewer than two."""
    config: FertilityConfig
    rows: list[Row]
    summaries: list[Summary]
    differences: list[Difference]
    notes: list[str]

    def row(self, tokenizer: str, language: str) -> Row:
        return self._rows[tokenizer, language]

    @cached_property
    def _rows(self) -> dict[tuple[str, str], Row]:
        return {(row.tokenizer, row.language): row for row in self.rows}

    @property
    def ranked_summaries(self) -> list[Summary]:
        """The summaries by rank, and then those that have none."""
        return sorted(self.summaries, key=lambda each: each.rank or len(self.summaries) + 1)

    def ranking(self, language: str) -> list[Row]:
        """The tokenizers that keep this language's text, from fewest tokens to most."""
        kept = (row for row in self.rows if self.config.include_lossy or not row.lossy)
        return sorted((row for row in kept if row.language == language), key=lambda row: row.tokens)
