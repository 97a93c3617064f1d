"""Weights together with all that is needed to use them on text."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax

from jaxlm.model.config import ModelConfig
from jaxlm.model.decoder import Params
from jaxlm.tokenizers import Tokenizer, start_id


@dataclass(frozen=True, eq=False)
class LanguageModel:
    config: ModelConfig
    params: Params = field(repr=False)
    tokenizer: Tokenizer
    end_ids: tuple[int, ...] = ()
    """Any of these ends a generation."""
    adds_start: bool = True
    """Whether prompts open with the start token, as the model's training text did."""
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """The checkpoint's sampling defaults, under the keys of generation_config.json."""
    card: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """What its model card says: base, licence, data, languages and results, as far as they are known."""

    @property
    def parameter_count(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.params))

    def encode_prompt(self, text: str) -> list[int]:
        ids, start = self.tokenizer.encode(text), start_id(self.tokenizer)
        return [start, *ids] if start is not None and (self.adds_start or not ids) else ids
