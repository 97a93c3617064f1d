"""Prefix reuse: feed only what a kept cache has not seen."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxlm.data import bucket
from jaxlm.errors import UserError
from jaxlm.generate.compiled import Runner
from jaxlm.generate.speculation import MOST_DRAFTS
from jaxlm.kernels.decoding import decode_forms
from jaxlm.model import KVCache, LanguageModel, ModelConfig
from jaxlm.tokenizers.chat import chat_prompt

SMALLEST_CAPACITY = 128

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text, token ids, or a chat's messages."""


@dataclass(frozen=True, eq=False)
class Prefix:
    """A cache, the ids in each of its sequences, and the model that computed it.

    It is never changed or used up, so any number of continuations can fork from one.
    """

    cache: KVCache = field(repr=False)
    ids: tuple[tuple[int, ...], ...]
    config: ModelConfig = field(repr=False)
    weights: tuple[Array, ...] = field(repr=False)
    draft: "Prefix | None" = field(default=None, repr=False)
    """The draft model's prefix, if there was one."""

    @classmethod
    def of(cls, model: LanguageModel, cache: KVCache, ids: Sequence[Sequence[int]]) -> "Prefix":
        """The prefix of these ids. The cache may have read past them, as after a stop string."""
        return cls(
            _cut(cache, ids), tuple(map(tuple, ids)), model.config, tuple(jax.tree.leaves(model.params))
        )

    def belongs_to(self, model: LanguageModel) -> bool:
        same_weights = list(map(id, self.weights)) == list(map(id, jax.tree.leaves(model.params)))
        return same_weights and self.config == model.config

    def rewind(self, length: int) -> "Prefix":
        """The prefix of each sequence's first `length` tokens. The arrays are shared."""
        ids = tuple(row[: max(0, length)] for row in self.ids)
        return replace(self, cache=_cut(self.cache, ids), ids=ids)

    def longest_match(self, prompt: Sequence[int]) -> tuple[int, int]:
        """The sequence that shares most with the prompt, and how much. The last token is left to feed."""
        shared = np.array([shared_length(row, prompt[:-1]) for row in self.ids])
        shared[shared < np.asarray(self.cache.shortest)] = 0
        return int(shared.argmax()), int(shared.max())


def _cut(cache: KVCache, ids: Sequence[Sequence[int]]) -> KVCache:
    """The cache rewound to these ids, or as near as it can be: a sequence that stays longer matches nothing.

    This is done on the host, since each eager operation would be compiled.
    """
    shortest, lengths = jax.device_get((cache.shortest, cache.lengths))
    lengths = np.clip([len(row) for row in ids], shortest, lengths).astype(np.int32)
    return replace(cache, lengths=jax.device_put(lengths, cache.lengths.sharding))


def shared_length(*sequences: Sequence[int]) -> int:
    """The length of their longest common prefix."""
    first, last = min(map(tuple, sequences)), max(map(tuple, sequences))
    return sum(takewhile(bool, map(operator.eq, first, last)))


def remember(
    model: LanguageModel, prompt: Prompt, prefix: Prefix | None = None, *, rewind: int = MOST_DRAFTS
) -> Prefix:
    """Prefill a prompt once, for continuations to share. `rewind` is as for `generate`."""
    ids = [prompt_ids(model, prompt)]
    return Prefix.of(model, feed(Runner.of(model, 1), ids, prefix, model.config.context, rewind)[1], ids)


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def prompt_ids(model: LanguageModel, prompt: Any, context: int | None = None) -> list[int]:
    """Text gets the model's start token, and a chat its template. Ids are taken as they are."""
    if is_chat(prompt):
        ids = chat_prompt(model.tokenizer, prompt)
    else:
        ids = model.encode_prompt(prompt) if isinstance(prompt, str) else _as_ids(prompt)
    context, vocab = context or model.config.context, model.config.vocab_dim
    if not ids:
        raise UserError("The prompt is empty. Give at least one token.")
    if len(ids) > context:
        raise UserError(f"The prompt has {len(ids):,} tokens, but the context holds {context:,}. Shorten it.")
    outside = [id for id in ids if not 0 <= id < vocab]
    if outside:
        raise UserError(
            f"Id {outside[0]} is outside the model's vocabulary of {vocab:,}. Use the model's tokenizer."
        )
    return ids


def _as_ids(prompt: Sequence[int]) -> list[int]:
    ids = np.asarray(prompt)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise UserError("A prompt is neither text nor a list of ids or of messages. Give one of these.")
    return ids.tolist()


def feed(
    runner: Runner,
    prompts: Sequence[Sequence[int]],
    prefix: Prefix | None,
    context: int,
    rewind: int,
    room: int = 0,
) -> tuple[Float[Array, "batch vocab"], KVCache, list[int]]:
    """Prefill: the last logits, a new cache with `room` for more, and how many tokens each prompt reused."""
    model, compiled, params = runner
    capacity = capacity_for(max(map(len, prompts)) + room, context)
    rewind = max(rewind, MOST_DRAFTS)
    rows = reused = np.zeros(len(prompts), np.int32)
    if prefix is not None and prefix.belongs_to(model):
        rows, reused = np.array([prefix.longest_match(prompt) for prompt in prompts], np.int32).T
    if prefix is not None and (reused.any() if prefix.cache.rewindable else reused.all()):
        cache = compiled.copy(prefix.cache, rows, reused, capacity, rewind)
    else:
        cache, reused = compiled.empty(len(prompts), capacity, rewind), np.zeros(len(prompts), np.int32)
    for chunk in _chunks([prompt[done:] for prompt, done in zip(prompts, reused.tolist(), strict=True)]):
        logits, cache = compiled.prefill(params, cache, chunk, chunk >= 0)
    return logits, cache, reused.tolist()


def capacity_for(tokens: int, context: int) -> int:
    """Attention reads every slot, so a cache is only as large as its bucket, whatever the context."""
    return min(bucket(tokens, SMALLEST_CAPACITY), context)


def _chunks(rows: Sequence[Sequence[int]]) -> list[Int[np.ndarray, "batch time"]]:
    """Prefill chunks of one size, padded with -1 on the left, so that every prompt ends in the last."""
    longest, sizes = max(map(len, rows)), decode_forms().prefill_chunks
    size = next((size for size in sizes if longest <= 2 * size), sizes[-1])
    count = math.ceil(longest / size)
    tokens = np.full((len(rows), count * size), -1, np.int32)
    for padded, row in zip(tokens, rows, strict=True):
        padded[-len(row) :] = row
    return np.split(tokens, count, axis=1)
