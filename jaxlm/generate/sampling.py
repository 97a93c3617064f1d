"""From logits to a token. Settings are traced, so a new temperature compiles nothing."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxlm.generate.config import GenerationConfig
from jaxlm.kernels.decoding import cut_off, decode_forms

Scores = Float[Array, "batch vocab"]
Setting = Float[ArrayLike, ""]


class Sampler(NamedTuple):
    """Sampling settings as arrays. Where branches are slow, a stage that is off is None, and not compiled."""

    repetition_penalty: Setting
    temperature: Setting | None
    top_k: Setting | None
    top_p: Setting | None
    min_p: Setting
    seed: Int[ArrayLike, ""]
    is_banned: Bool[Array, " vocab"]
    is_end: Bool[Array, " vocab"]

    @classmethod
    def create(cls, config: GenerationConfig, vocab_size: int, banned_ids: Sequence[int] = ()) -> "Sampler":
        def marked(ids: Sequence[int]) -> Bool[Array, " vocab"]:
            return jax.device_put(np.isin(np.arange(vocab_size), ids))

        def stage(value: float, off: float) -> Setting | None:
            is_off = off == np.float32(value)
            return None if is_off and not decode_forms().branches else np.float32(value)

        is_greedy = config.top_k == 1 or config.temperature < np.finfo(np.float32).smallest_normal
        return cls(
            repetition_penalty=np.float32(config.repetition_penalty),
            temperature=stage(0 if is_greedy else config.temperature, off=0),
            top_k=stage(min(config.top_k, vocab_size), off=0),
            top_p=stage(config.top_p, off=1),
            min_p=np.float32(config.min_p),
            seed=np.uint32(config.seed),
            is_banned=marked(banned_ids),
            is_end=marked(config.end_ids or ()),
        )


def sample(
    sampler: Sampler, logits: Scores, seen: Bool[Array, "batch vocab"], positions: Int[Array, " batch"]
) -> Int[Array, " batch"]:
    """Draw the next tokens. Each depends only on the seed, the index in the batch and the position."""
    scores = jnp.where(sampler.is_banned, -jnp.inf, penalise(sampler, logits, seen))

    def draw(row: Int[Array, ""], position: Int[Array, ""], kept: Float[Array, " vocab"]) -> Int[Array, ""]:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(sampler.seed), row), position)
        return jax.random.categorical(key, jnp.log(kept))

    return _if_on(
        sampler.temperature,
        0,
        lambda _: jax.vmap(draw)(jnp.arange(len(scores)), positions, probabilities(sampler, scores)),
        otherwise=lambda: scores.argmax(axis=-1),
    )


def penalise(sampler: Sampler, logits: Scores, seen: Bool[Array, "batch vocab"]) -> Scores:
    penalty = sampler.repetition_penalty
    return jnp.where(seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)


def probabilities(sampler: Sampler, scores: Scores) -> Scores:
    """The distribution after temperature, top-k, top-p and min-p. Tokens that tie stay or go together."""
    assert sampler.temperature is not None
    full = jax.nn.softmax((scores - scores.max(axis=-1, keepdims=True)) / sampler.temperature)
    top = _if_on(sampler.top_k, 0, lambda k: _keep(full, cut_off(full, 1.0, k)), otherwise=lambda: full)
    nucleus = _if_on(sampler.top_p, 1, lambda p: _keep(top, cut_off(top, top, p)), otherwise=lambda: top)
    return _keep(nucleus, nucleus.max(axis=-1, keepdims=True) * sampler.min_p)


def _keep(probabilities: Scores, least: Float[Array, "batch 1"]) -> Scores:
    """The likeliest token always stays."""
    least = jnp.minimum(least, probabilities.max(axis=-1, keepdims=True))
    kept = jnp.where(probabilities >= least, probabilities, 0)
    return kept / kept.sum(axis=-1, keepdims=True)


def _if_on(
    setting: Setting | None, off: float, stage: Callable[[Setting], Array], otherwise: Callable[[], Array]
) -> Array:
    if setting is None:
        return otherwise()
    if not decode_forms().branches:
        return stage(setting)
    return jax.lax.cond(setting != off, lambda: stage(setting), otherwise)
