"""Prefill and the decode loop, as pure functions for use under `jit`."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxlm.generate.sampling import Sampler, sample
from jaxlm.kernels.decoding import decode_forms, only_if
from jaxlm.model import KVCache, ModelConfig, Params, hidden_states, logits
from jaxlm.model.layout import lay_out


class DecodeState(NamedTuple):
    cache: KVCache
    token: Int[Array, " batch"]
    """Sampled but not fed yet, so not in the cache."""
    budget: Int[Array, " batch"]
    """How many more tokens each sequence may sample. It is done at 0."""
    seen: Bool[Array, "batch vocab"]
    """For the repetition penalty."""


class Sampled(NamedTuple):
    ids: Int[Array, "*steps batch"]
    """-1 for a sequence that was done already."""
    log_probs: Float[Array, "*steps batch"]
    """Under the model itself, before penalty, temperature and filters."""

    @classmethod
    def nothing(cls, *shape: int) -> "Sampled":
        return cls(jnp.full(shape, -1, jnp.int32), jnp.zeros(shape))


def prefill(
    config: ModelConfig,
    params: Params,
    cache: KVCache,
    tokens: Int[Array, "batch time"],
    real: Bool[Array, "batch time"] | None = None,
) -> tuple[Float[Array, "batch vocab"], KVCache]:
    """Feed tokens, padded on either side. Only each sequence's last real token gets logits."""
    real = jnp.ones(tokens.shape, bool) if real is None else jnp.asarray(real, bool)
    hidden, filled = hidden_states(config, params, tokens, segment_ids=real.astype(jnp.int32), cache=cache)
    assert filled is not None
    last = jnp.where(real, jnp.arange(real.shape[1]), 0).max(axis=1)
    return logits(config, params, hidden[jnp.arange(len(last)), last]), filled


def first_token(
    sampler: Sampler,
    cache: KVCache,
    logits: Float[Array, "batch vocab"],
    budget: Int[Array, "#batch"] | int,
    seen: Bool[Array, "batch vocab"] | None = None,
) -> tuple[DecodeState, Sampled]:
    """Sample from the logits of a prefill, which gives the state that `decode` goes on from."""
    seen = jnp.zeros(logits.shape, bool) if seen is None else seen
    rows, live = jnp.arange(len(logits)), jnp.asarray(budget) > 0
    token = sample(sampler, logits, seen, cache.lengths)
    budget = jnp.where(live & ~sampler.is_end[token], budget - 1, 0)
    log_probs = logits[rows, token] - jax.nn.logsumexp(logits, axis=-1)
    sampled = Sampled(jnp.where(live, token, -1), jnp.where(live, log_probs, 0))
    return DecodeState(cache, token, budget, seen.at[rows, token].max(live)), sampled


def decode_step(
    config: ModelConfig, params: Params, sampler: Sampler, state: DecodeState
) -> tuple[DecodeState, Sampled]:
    """Feed a token and sample the next. Sequences that are done feed padding."""
    live = state.budget > 0
    logits, cache = prefill(config, params, state.cache, state.token[:, None], live[:, None])
    after, sampled = first_token(sampler, cache, logits, state.budget, state.seen)
    return after._replace(token=jnp.where(live, after.token, state.token)), sampled


def decode(
    config: ModelConfig, params: Params, sampler: Sampler, state: DecodeState, steps: int
) -> tuple[DecodeState, Sampled]:
    """`decode_step`, `steps` times."""
    params = lay_out(config, params)

    def step(state: DecodeState, _: None) -> tuple[DecodeState, Sampled]:
        feed = functools.partial(decode_step, config, params, sampler)
        if not decode_forms().branches:
            return feed(state)
        resting = state, Sampled.nothing(len(state.token))
        return only_if(state.budget.any(), lambda each: feed(each[0]), resting)

    state, sampled = jax.lax.scan(step, state, length=steps)
    state.cache.overflowed(config.context)  # the scan is traced, so only here can it be an error
    return state, sampled


def decode_without_cache(
    config: ModelConfig, params: Params, sampler: Sampler, prompt: Int[Array, "batch time"], steps: int
) -> Int[Array, "batch steps"]:
    """The reference: read the whole text again for every token, and never stop early."""
    batch, start = prompt.shape

    def step(
        tokens: Int[Array, "batch total"], length: Int[Array, ""]
    ) -> tuple[Int[Array, "batch total"], None]:
        real = jnp.broadcast_to(jnp.arange(start + steps) < length, tokens.shape)
        hidden, _ = hidden_states(config, params, tokens, segment_ids=real.astype(jnp.int32))
        scores = logits(config, params, hidden[:, length - 1])
        seen = jnp.zeros(scores.shape, bool).at[jnp.arange(batch)[:, None], tokens].max(real)
        return tokens.at[:, length].set(sample(sampler, scores, seen, jnp.full(batch, length))), None

    return jax.lax.scan(step, jnp.pad(prompt, ((0, 0), (0, steps))), start + jnp.arange(steps))[0][:, start:]
