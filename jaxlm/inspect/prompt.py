"""Tracing a prompt: tokens, embeddings, attention, hidden states, the logit lens and the KV cache."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxlm.errors import UserError
from jaxlm.generate import prefill
from jaxlm.generate.prefix import capacity_for, prompt_ids
from jaxlm.generate.speculation import MOST_DRAFTS
from jaxlm.inspect.batch_view import pieces_of
from jaxlm.model import Decoder, KVCache, LanguageModel, ModelConfig, Params, logits
from jaxlm.model.layers import norm
from jaxlm.model.slots import has_slots
from jaxlm.progress import track
from jaxlm.tokenizers import decode_after

LONGEST_PROMPT = 512
"""Attention weights grow with the square of this, in every layer and head."""

_prefill = jax.jit(prefill, static_argnums=0)


@dataclass(frozen=True)
class Candidate:
    id: int
    piece: str
    score: float
    """A probability, or for a neighbour its cosine similarity."""


@dataclass(frozen=True)
class Step:
    """One pass of decoding: tokens are fed, the cache takes them in, and the next token is chosen."""

    fed: list[int]
    cache_lengths: list[int]
    cache_bytes: list[int]
    """The cache's tokens and bytes in each layer, counted from the slots that were written."""
    reserved_bytes: int
    """The size of all layers' cache arrays, which grow by buckets."""
    candidates: list[Candidate]
    chosen: Candidate
    """The likeliest token. It joins the cache only in the next step."""


@dataclass(frozen=True)
class Trace:
    ids: list[int]
    pieces: list[str]
    neighbours: list[list[Candidate]]
    """For each token, the nearest others in the embedding."""
    predictions: list[list[Candidate]]
    """For each position, the likeliest next tokens."""
    lens: list[list[Candidate]]
    """The logit lens: what the final norm and the head would make of each hidden state."""
    steps: list[Step]
    continuation: str
    attention: Float[np.ndarray, "layers heads time time"] | None = field(repr=False)
    """Attention weights: zeros in a layer that sows no `weights`, as DeltaNet, and None if none does."""
    hidden: Float[np.ndarray, "layers+1 time width"] = field(repr=False)
    """As in transformers: each layer's input, and then the last one's output after the final norm."""

    @property
    def state_names(self) -> list[str]:
        last = len(self.hidden) - 2
        return ["embedding", *(f"layer {index}" for index in range(last)), f"layer {last}, norm"]


def trace_prompt(
    model: LanguageModel, prompt: str | Sequence[int], new_tokens: int = 8, top: int = 5
) -> Trace:
    """Follow a prompt, as text or ids, through the model and through `new_tokens` of greedy decoding."""
    ids = prompt_ids(model, prompt)
    if len(ids) > LONGEST_PROMPT:
        raise UserError(f"The prompt has {len(ids):,} tokens. Inspect at most {LONGEST_PROMPT} at a time.")
    if not 1 <= top <= 100 or new_tokens < 0:
        raise UserError("Ask for 1 to 100 top tokens, and for 0 or more new tokens.")
    config = model.config
    top = min(top, config.vocab_dim - 1)
    attention, hidden, neighbours, predictions, lens = jax.device_get(
        _look_inside(config, model.params, np.array(ids), top)
    )
    if not np.isfinite(hidden).all():
        raise UserError(
            "The model's output is not finite. Its weights are damaged, or its training diverged."
        )

    steps = _decode(model, ids, new_tokens, top)
    chosen = [step.chosen.id for step in steps]
    return Trace(
        ids=ids,
        pieces=pieces_of(model.tokenizer, ids),
        neighbours=[_candidates(model, *each) for each in zip(*neighbours, strict=True)],
        predictions=[_candidates(model, *each) for each in zip(*predictions, strict=True)],
        lens=[_candidates(model, scores[:, 0], ids[:, 0]) for scores, ids in zip(*lens, strict=True)],
        steps=steps,
        continuation=decode_after(model.tokenizer, ids, [id for id in chosen if id not in model.end_ids]),
        attention=attention,
        hidden=hidden,
    )


@functools.partial(jax.jit, static_argnums=(0, 3))
def _look_inside(config: ModelConfig, params: Params, ids: Int[Array, " time"], top: int) -> Any:
    arguments = ids[None], jnp.arange(len(ids))[None], jnp.ones_like(ids)[None]
    _, kept = Decoder(config).apply({"params": params}, *arguments, mutable="intermediates")
    sown = kept["intermediates"]
    hidden = jnp.concatenate(sown["hidden"])
    weights = [
        sown.get(f"layer_{index}", {}).get("attention", {}).get("weights") for index in range(config.layers)
    ]
    attention = None
    if any(weights):
        blank = jnp.zeros_like(next(filter(None, weights))[0][0])
        attention = jnp.stack([layer[0][0] if layer else blank for layer in weights])

    def likeliest(state: Float[Array, "time width"], count: int = 1) -> Any:
        return jax.lax.top_k(jax.nn.softmax(logits(config, params, state)), count)

    normed = norm(config, "final_norm").apply({"params": params.get("final_norm", {})}, hidden[:-1])
    lens = jax.lax.map(likeliest, jnp.concatenate([normed, hidden[-1:]]))  # type: ignore[list-item]

    table = params["embedding"].astype(jnp.float32)
    lengths = jnp.maximum(jnp.linalg.norm(table, axis=1), 1e-12)
    products = jnp.dot(table[ids], table.T, precision="highest")
    cosines = (products / lengths / lengths[ids, None]).at[jnp.arange(len(ids)), ids].set(-2)
    return (
        attention,
        hidden.astype(jnp.float32),
        jax.lax.top_k(cosines, top),
        likeliest(hidden[-1], top),
        lens,
    )


def _decode(model: LanguageModel, prompt: list[int], new_tokens: int, top: int) -> list[Step]:
    config, tokenizer = model.config, model.tokenizer
    count = min(new_tokens, config.context - len(prompt) + 1)
    cache = KVCache.empty(config, 1, capacity_for(len(prompt), config.context), MOST_DRAFTS)
    fed, text, steps = prompt, [*prompt], []
    for _ in track(range(count), "Decoding", count):
        if len(text) > cache.capacity:
            cache = cache.resize(capacity_for(len(text), config.context))
        scores, cache = _prefill(config, model.params, cache, np.array([fed]))
        probabilities = np.array(jax.nn.softmax(scores[0]))[: tokenizer.vocab_size]
        probabilities[list(tokenizer.unassigned_ids)] = 0
        best = np.argsort(-probabilities, kind="stable")[:top]
        candidates = _candidates(model, probabilities[best], best)
        steps.append(Step(fed, *_filled(cache), cache.nbytes, candidates, candidates[0]))
        fed = [candidates[0].id]
        text += fed
        if fed[0] in model.end_ids:
            break
    # Only the whole text shows which character a lone byte belongs to.
    pieces = pieces_of(tokenizer, text)[len(prompt) :]
    return [
        replace(step, chosen=replace(step.chosen, piece=piece))
        for step, piece in zip(steps, pieces, strict=True)
    ]


def _filled(cache: KVCache) -> tuple[list[int], list[int]]:
    """The tokens and bytes that each layer holds. A new cache has zeros, and no real key is all zeros."""
    lengths, sizes = [], []
    for layer in jax.device_get(cache.layers):
        pieces = jax.tree.leaves(layer, has_slots)
        slotted = [array for piece in pieces if has_slots(piece) for array in piece]
        lengths.append(int((slotted[0] != 0).any(axis=(0, 1, 3)).sum() if slotted else cache.lengths[0]))
        state = sum(piece.nbytes for piece in pieces if not has_slots(piece))
        sizes.append(state + sum(array[:, :, : lengths[-1]].nbytes for array in slotted))
    return lengths, sizes


def _candidates(model: LanguageModel, scores: np.ndarray, ids: np.ndarray) -> list[Candidate]:
    pairs = zip(ids.tolist(), scores.tolist(), strict=True)
    return [Candidate(id, pieces_of(model.tokenizer, [id])[0], score) for id, score in pairs]
