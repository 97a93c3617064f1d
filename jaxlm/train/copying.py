"""Head rows that let a model copy a new token from its context, as it copies the old ones.

A name costs little the second time, because attention carries it forward and the head knows it again. A row
that was fitted to n-grams does not, and most of what a distilled model loses to its base is lost there.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxlm.model import ModelConfig, Params, hidden_states
from jaxlm.progress import track

COPIES_PER_TOKEN, MOST_SHARE = 8, 1 / 6
"""The second is of the tokens for fitting. More copies gain little."""
LOGIT_SPREAD = 0.4
"""How far the rows move a logit in ordinary text. A token that is being copied gains three times as much."""

Repeats = Int[np.ndarray, "snippets time"]


def repeat_count(entries: int, tokens: int, length: int) -> int:
    """How many snippets of `length` go to copying, out of `tokens` for fitting this many new entries."""
    if entries < 2 or length < 4:  # nothing to tell apart, or no room
        return 0
    return min(math.ceil(COPIES_PER_TOKEN * entries / (length // 2)), int(MOST_SHARE * tokens / length))


def draw_repeats(new: Int[np.ndarray, " new"], start: int, tokens: int, length: int, seed: int) -> Repeats:
    """Snippets of the start token and then new tokens in a random order, twice. The last is only a label."""
    random, period, count = np.random.default_rng(seed), length // 2, repeat_count(len(new), tokens, length)
    rounds = [random.permutation(new) for _ in range(count * period // len(new) + 1)]
    spans = np.concatenate(rounds)[: count * period].reshape(count, period)
    return np.column_stack([np.full(count, start), spans, spans]).astype(np.int32)


def with_copying(
    config: ModelConfig, params: Params, repeats: Repeats, ordinary: Float[Array, "snippets time width"]
) -> Params:
    """Each new token's row gains the direction that tells its copies from the `ordinary` final states."""
    if not len(repeats):
        return params
    second = repeats.shape[1] // 2 + 1  # where the span begins again
    read = jax.jit(lambda params, tokens: hidden_states(config, params, tokens[None])[0][0, second:])
    snippets = track(repeats[:, :-1], "Teaching the head to copy the new tokens", len(repeats))
    states = np.concatenate([np.asarray(read(params, tokens), np.float32) for tokens in snippets])
    ids, places, counts = np.unique(repeats[:, second + 1 :].ravel(), return_inverse=True, return_counts=True)
    means = jax.ops.segment_sum(states - states.mean(axis=0), places, len(ids)) / counts[:, None]
    rows = discriminants(means, ordinary.reshape(-1, config.width) * config.logit_scale)
    return params | {"head": params["head"].at[ids].add(LOGIT_SPREAD * rows)}


def discriminants(
    means: Float[Array, "rows width"], states: Float[Array, "tokens width"]
) -> Float[Array, "rows width"]:
    """Fisher's, with a ridge. Each gives the states logits whose mean square is 1."""
    moments = states.T @ states / len(states)
    variances = jnp.linalg.eigvalsh(moments)
    ridge = (jnp.median(variances) + 1e-6 * variances[-1]) * jnp.eye(len(moments))
    rows = jnp.linalg.solve(moments + ridge, means.T).T
    return rows * jax.lax.rsqrt((rows @ moments * rows).sum(axis=1, keepdims=True) + 1e-12)
