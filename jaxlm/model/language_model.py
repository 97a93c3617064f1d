"""Weights together with all that is needed to use them on text."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
from flax.traverse_util import flatten_dict

from jaxlm.errors import UserError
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

    def with_params(self, params: Params) -> Self:
        """The same model with other weights, which must have the paths and shapes of its own."""
        ours, theirs = (
            {path: leaf.shape for path, leaf in flatten_dict(tree, sep="/").items()}
            for tree in (self.params, params)
        )
        for path in ours | theirs:
            if ours.get(path) != theirs.get(path):
                raise UserError(
                    f"{path} has the shape {ours.get(path)} in the model, and {theirs.get(path)} in the new "
                    "weights. Give a tree like model.params."
                )
        return replace(self, params=params)

    def encode_prompt(self, text: str) -> list[int]:
        """The ids of raw text as a prompt: after the start token, if the model was trained so."""
        ids, start = self.tokenizer.encode(text), start_id(self.tokenizer)
        return [start, *ids] if start is not None and (self.adds_start or not ids) else ids
