"""Speculative decoding: guess the next few tokens, and check them all in one pass of the model.

The model samples at every drafted position, with the random key that the position always has, and a draft
stands if it is what was sampled. So the tokens are those of `decode`, whether greedy or seeded.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxlm.generate.loop import DecodeState, Sampled, decode_step, prefill
from jaxlm.generate.sampling import Sampler, sample
from jaxlm.kernels.decoding import decode_forms, only_if
from jaxlm.model import KVCache, ModelConfig, Params, forward

Drafts = Int[Array, "batch drafts"]
Text = Int[Array, "batch slots"]
"""Each sequence's prompt and reply so far, the token that is not fed yet included."""

LONGEST_MATCH, MOST_DRAFTS = 16, 64


class NgramState(NamedTuple):
    text: Text
    shortest_match: Int[Array, ""]
    """Rises when drafts are rejected, so that text which seldom repeats soon stops paying for them."""


def verify(
    config: ModelConfig, params: Params, sampler: Sampler, state: DecodeState, drafts: Drafts
) -> tuple[DecodeState, Sampled]:
    """Feed a token and its drafts. Gives [drafts + 1, batch] tokens, with -1 after the first rejection."""
    tokens = jnp.column_stack([state.token, drafts])
    rows, offsets = jnp.arange(len(tokens)), jnp.arange(tokens.shape[1])
    real = offsets < state.budget[:, None]
    logits, cache = forward(config, params, tokens, segment_ids=real.astype(jnp.int32), cache=state.cache)
    assert cache is not None

    fed = jnp.full(state.seen.shape, len(offsets)).at[rows[:, None], tokens].min(offsets)
    seen = state.seen[:, None] | (fed[:, None] <= offsets[:, None])
    positions = state.cache.lengths[:, None] + 1 + offsets
    ids = jax.vmap(sample, in_axes=(None, 1, 1, 1), out_axes=1)(sampler, logits, seen, positions)

    accepted = (ids[:, :-1] == drafts) & ~sampler.is_end[drafts]
    count = jnp.minimum(1 + jnp.cumprod(accepted, axis=1).sum(axis=1), state.budget)
    last, kept = jnp.maximum(count - 1, 0), offsets < count[:, None]
    token = jnp.where(count > 0, ids[rows, last], state.token)
    after = DecodeState(
        cache=cache.rewind(state.cache.lengths + count),
        token=token,
        budget=jnp.where(sampler.is_end[token], 0, state.budget - count),
        seen=seen[rows, last].at[rows, token].set(True),
    )
    log_probs = jnp.take_along_axis(logits, ids[..., None], -1)[..., 0] - jax.nn.logsumexp(logits, axis=-1)
    return after, Sampled(jnp.where(kept, ids, -1).T, jnp.where(kept, log_probs, 0).T)


def ngram_drafts(
    text: Text, lengths: Int[Array, " batch"], count: int
) -> tuple[Drafts, Int[Array, " batch"]]:
    """Prompt-lookup drafts: what followed the longest earlier match of the text's end, and its length."""
    slots, back = jnp.arange(text.shape[1]), jnp.arange(1, LONGEST_MATCH + 1)

    def look_up(row: Int[Array, " slots"], length: Int[Array, ""]) -> tuple[Array, Array]:
        before = slots[:, None] - back
        agrees = (row[before] == row[length - back]) & (before >= 0) & (slots[:, None] < length)
        matched = jnp.cumprod(agrees, axis=1).sum(axis=1)
        start = jnp.argmax(jnp.where(slots < length, matched * len(slots) + slots, 0))
        # A match that runs into the end of the text goes round again, as a loop in the text would.
        return row[start + jnp.arange(count) % (length - start)], matched[start]

    return jax.vmap(look_up)(text, lengths)


def decode_with_ngrams(
    config: ModelConfig,
    params: Params,
    sampler: Sampler,
    state: DecodeState,
    ngrams: NgramState,
    steps: int,
    count: int,
) -> tuple[DecodeState, NgramState, Sampled]:
    """`steps` passes, each with `count` drafts from the text. Gives [steps, count + 1, batch] tokens."""
    forms = decode_forms()

    def step(carry: tuple[DecodeState, NgramState], _: None) -> tuple[Any, Sampled]:
        state, (text, shortest) = carry
        live, lengths = state.budget > 0, state.cache.lengths + 1
        drafts, matched = ngram_drafts(text, lengths, count)

        def with_drafts(state: DecodeState) -> tuple[DecodeState, Sampled]:
            return verify(config, params, sampler, state, drafts)

        def without_drafts(state: DecodeState) -> tuple[DecodeState, Sampled]:
            state, sampled = decode_step(config, params, sampler, state)
            return state, jax.tree.map(lambda rest, first: rest.at[0].set(first), nothing, sampled)

        if forms.branches:  # a batch goes at its slowest sequence's pace, so each needs a match
            nothing = Sampled.nothing(count + 1, len(text))
            worthwhile = live.any() & (~live | (matched >= shortest)).all()
            plain = only_if(live.any() & ~worthwhile, lambda each: without_drafts(each[0]), (state, nothing))
            state, sampled = only_if(worthwhile, lambda each: with_drafts(each[0]), plain)
            shortest = jnp.where(worthwhile, next_shortest_match(shortest, sampled.ids >= 0, live), shortest)
        else:
            state, sampled = with_drafts(state)
        return (state, NgramState(_append(text, lengths, sampled.ids), shortest)), sampled

    (state, ngrams), sampled = jax.lax.scan(step, (state, ngrams), length=steps)
    return state, ngrams, sampled


def next_shortest_match(
    shortest: Int[Array, ""], kept: Bool[Array, "tokens batch"], live: Bool[Array, " batch"]
) -> Int[Array, ""]:
    """On a CPU a pass with drafts costs two to three plain ones, so it pays from three tokens on."""
    paid = (~live | (kept.sum(axis=0) >= 3)).all()
    return jnp.where(paid, jnp.maximum(shortest - 1, 3), jnp.minimum(2 * shortest, LONGEST_MATCH))


def decode_with_model(
    config: ModelConfig,
    params: Params,
    sampler: Sampler,
    state: DecodeState,
    draft_config: ModelConfig,
    draft_params: Params,
    draft_cache: KVCache,
    steps: int,
    count: int,
) -> tuple[DecodeState, KVCache, Sampled]:
    """`steps` passes, each with `count` drafts from a small model, whose cache holds the same tokens.

    It draws with the same keys as the large one, so the two agree about as often as any coupling could.
    """
    rows = jnp.arange(len(state.token))

    def speculate(state: DecodeState, cache: KVCache) -> tuple[tuple[DecodeState, KVCache], Sampled]:
        def draft(carry: tuple[KVCache, Array, Array], index: Int[Array, ""]) -> tuple[Any, Array]:
            cache, token, seen = carry
            real = (index < state.budget)[:, None]
            logits, cache = prefill(draft_config, draft_params, cache, token[:, None], real)
            token = sample(sampler, _with_vocabulary(logits, config.vocab_dim), seen, cache.lengths)
            return (cache, token, seen.at[rows, token].set(True)), token

        # One step more than there are drafts, so that the cache holds the last of them too.
        (cache, _, _), drafts = jax.lax.scan(draft, (cache, state.token, state.seen), jnp.arange(count + 1))
        state, sampled = verify(config, params, sampler, state, drafts[:-1].T)
        return (state, cache.rewind(state.cache.lengths)), sampled

    def step(carry: tuple[DecodeState, KVCache], _: None) -> tuple[Any, Sampled]:
        if not decode_forms().branches:
            return speculate(*carry)
        nothing = Sampled.nothing(count + 1, len(rows))
        return only_if(carry[0].budget.any(), lambda each: speculate(*each[0]), (carry, nothing))

    (state, draft_cache), sampled = jax.lax.scan(step, (state, draft_cache), length=steps)
    return state, draft_cache, sampled


def _append(text: Text, lengths: Int[Array, " batch"], ids: Int[Array, "tokens batch"]) -> Text:
    slots = jnp.where(ids >= 0, lengths + jnp.arange(len(ids))[:, None], text.shape[1])
    return text.at[jnp.arange(len(text)), slots].set(ids, mode="drop")


def _with_vocabulary(logits: Float[Array, "batch _"], size: int) -> Float[Array, "batch size"]:
    """Models that share a tokenizer may pad their tables differently."""
    missing = max(0, size - logits.shape[1])
    return jnp.pad(logits[:, :size], ((0, 0), (0, missing)), constant_values=-jnp.inf)
