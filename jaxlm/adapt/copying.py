"""Output embeddings that let a model copy a new token from its context, as it copies old ones.

A base predicts a word cheaply once it has appeared: attention carries it forward, and the head knows it
again. Embeddings that were fitted to n-grams do not.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxlm.adapt.head_fit import Rows
from jaxlm.model import ModelConfig, Params, hidden_states
from jaxlm.progress import track

FEWEST_COPIES, MOST_COPIES = 2, 8
"""Repeats of each token. One cannot be checked against another, and more gain little."""
MOST_SHARE = 1 / 6
"""The most of `adapt.fit_tokens` that goes to copying."""
LOGIT_SPREAD = 0.4
"""How far the embeddings move a logit in ordinary text, if they raise a copy's by at least as much."""

Repeats = Int[np.ndarray, "snippets time"]


def repeat_count(entries: int, tokens: int, length: int) -> int:
    """How many snippets of `length` go to copying, out of `tokens` for fitting this many new entries."""
    if entries < 2 or length < 4:  # nothing to tell apart, or no room
        return 0
    return min(math.ceil(MOST_COPIES * entries / (length // 2)), int(MOST_SHARE * tokens / length))


def draw_repeats(new: Int[np.ndarray, " new"], start: int, count: int, length: int, seed: int) -> Repeats:
    """Snippets of the start token and then new tokens in a random order, twice. The last is only a label.

    Where there is no room for all, the first of `new` are taken.
    """
    random, period = np.random.default_rng(seed), length // 2
    new = np.sort(new[: max(1, count * period // FEWEST_COPIES)])
    rounds = [random.permutation(new) for _ in range(count * period // len(new) + 1)]
    spans = np.concatenate(rounds)[: count * period].reshape(count, period)
    return np.column_stack([np.full(count, start), spans, spans]).astype(np.int32)


def with_copying(
    config: ModelConfig, params: Params, repeats: Repeats, ordinary: Float[Array, "snippets time width"]
) -> Params:
    """Add to each new output embedding the direction that tells its copies from `ordinary` states."""
    if not len(repeats):
        return params
    second = repeats.shape[1] // 2 + 1  # where the span begins again
    read = jax.jit(lambda params, tokens: hidden_states(config, params, tokens[None])[0][0, second:])
    snippets = track(repeats[:, :-1], "Teaching the head to copy the new tokens", len(repeats))
    states = jnp.concatenate([read(params, tokens) for tokens in snippets]).astype(jnp.float32)
    states = (states - states.mean(axis=0)) * config.logit_scale
    ordinary = ordinary.reshape(-1, config.width) * config.logit_scale

    ids, places, counts = np.unique(repeats[:, second + 1 :].ravel(), return_inverse=True, return_counts=True)
    sums = jax.ops.segment_sum(states, places, len(ids))
    # Each copy is tried on an embedding made from the others, so a base that cannot copy gets no noise.
    directions = jnp.concatenate([sums, sums[places] - states])
    rows, from_others = jnp.split(discriminants(directions, ordinary), [len(ids)])
    gains = (from_others * states).sum(axis=1)
    trust = jnp.clip(gains.sum() / max(1, counts[counts > 1].sum()), 0, 1)
    return params | {"head": params["head"].at[ids].add(trust * LOGIT_SPREAD * rows)}


def discriminants(directions: Rows, states: Float[Array, "tokens width"]) -> Rows:
    """Fisher's linear discriminants, with a ridge, scaled to give the states logits of mean square 1."""
    moments = states.T @ states / len(states)
    variances = jnp.linalg.eigvalsh(moments)
    ridge = (jnp.median(variances) + 1e-6 * variances[-1]) * jnp.eye(len(moments))
    rows = jnp.linalg.solve(moments + ridge, directions.T).T
    return rows * jax.lax.rsqrt((rows @ moments * rows).sum(axis=1, keepdims=True) + 1e-12)
