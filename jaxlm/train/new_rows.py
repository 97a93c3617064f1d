"""Fitting new tokens' rows to a frozen body, so that training starts close to the base.

A row that reads a token well does not predict it well, so the embedding and the head are fitted apart.
"""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from jaxlm.kernels.products import full_precision
from jaxlm.model import ModelConfig, Params, hidden_states
from jaxlm.progress import track

Pieces = Mapping[int, Sequence[int]]
"""For each new token, the base's tokens for the same text."""
Streams = Sequence[tuple[Int[np.ndarray, " stream"], float]]
"""Each source's tokens, and its share of the mixture."""
Rows = Float[Array, "rows width"]
Snippets = Int[np.ndarray, "snippets time"]

SNIPPET_TOKENS, SNIPPETS_AT_ONCE = 32, 8
COUNTED_TOKENS = 10_000_000
DISTILLATION_RATE = 0.1
"""As a share of a typical entry of the embedding."""
LOGIT_CHANGE = 2.0
"""How far, as a standard deviation, a fitted logit is expected to lie from its first guess."""
HEAD_STEPS, HEAD_RATE, STATES_AT_ONCE = 100, 0.01, 2048


def fit_new_rows(
    config: ModelConfig, params: Params, pieces: Pieces, streams: Streams, start: int, tokens: int, seed: int
) -> Params:
    """Of a model with an untied head, reading about `tokens` of the text."""
    snippets = functools.partial(draw_snippets, streams, start, tokens // 2)
    counts = sum(
        share
        * np.bincount(stream[:COUNTED_TOKENS], minlength=config.vocab_dim)
        / len(stream[:COUNTED_TOKENS])
        for stream, share in streams
    ) * min(COUNTED_TOKENS, sum(len(stream) for stream, _ in streams))
    with full_precision(config.compute_dtype):
        params = params | {"embedding": distil_embedding(config, params, pieces, snippets(2 * seed))}
        return params | {"head": fit_head(config, params, pieces, snippets(2 * seed + 1), np.asarray(counts))}


def draw_snippets(streams: Streams, start: int, tokens: int, seed: int) -> Snippets:
    """About `tokens` from random places, each snippet after the start token."""
    random, length = np.random.default_rng(seed), SNIPPET_TOKENS - 1
    count = SNIPPETS_AT_ONCE * max(1, tokens // (SNIPPET_TOKENS * SNIPPETS_AT_ONCE))
    snippets = np.full((count, SNIPPET_TOKENS), start, np.int32)
    for snippet in snippets:
        stream, _ = streams[random.choice(len(streams), p=[share for _, share in streams])]
        snippet[1:] = stream.take(random.integers(len(stream)) + np.arange(length), mode="wrap")
    return snippets


def distil_embedding(config: ModelConfig, params: Params, pieces: Pieces, snippets: Snippets) -> Rows:
    """The embedding, with new rows that lead the first layers to the states that the old pieces do.

    This is Token Distillation (arXiv 2505.20133). The states are matched after every token of a snippet.
    """
    new, depth = np.array(sorted(pieces)), -(-config.layers // 4)
    spelt, ends = _spell(snippets, pieces)
    batches = np.arange(len(snippets)).reshape(-1, SNIPPETS_AT_ONCE)
    rate = DISTILLATION_RATE * float(jnp.std(params["embedding"]))
    optimizer = optax.adam(optax.linear_schedule(rate, 0, len(batches)))

    def states(params: Params, tokens: Array) -> Float[Array, "batch time width"]:
        hidden = hidden_states(config, params, tokens, depth=depth)[0].astype(jnp.float32)
        return hidden / jnp.linalg.norm(hidden, axis=-1, keepdims=True)  # or a few huge states would decide

    @jax.jit
    def step(
        params: Params, rows: Rows, moments: optax.OptState, *batch: Array
    ) -> tuple[Rows, optax.OptState]:
        tokens, spelt, ends = batch
        wanted = jnp.take_along_axis(states(params, spelt), ends[..., None], axis=1, mode="clip")

        def error(rows: Rows) -> Array:
            found = states(params | {"embedding": params["embedding"].at[new].set(rows)}, tokens)
            return jnp.square(found - wanted).sum(axis=-1).mean(where=ends < spelt.shape[1])

        updates, moments = optimizer.update(jax.grad(error)(rows), moments)
        return rows + updates, moments

    rows = params["embedding"][new]
    moments = optimizer.init(rows)
    for batch in track(batches, "Distilling the new tokens' rows", len(batches)):
        rows, moments = step(params, rows, moments, snippets[batch], spelt[batch], ends[batch])
    return params["embedding"].at[new].set(rows)


def fit_head(
    config: ModelConfig,
    params: Params,
    pieces: Pieces,
    snippets: Snippets,
    counts: Float[np.ndarray, " vocab"],
) -> Rows:
    """The head, with new rows that predict their tokens from the frozen body's states.

    What the base gives a first piece is shared out by `counts` among the tokens that begin with it. A
    regression then moves those rows as far as the snippets bear out.
    """
    head, parent = params["head"], {id: parts[0] for id, parts in pieces.items()}
    changed = np.array(sorted({*parent, *parent.values()}))
    parents = np.array([parent.get(id, id) for id in changed.tolist()])
    seen = counts[changed] + 0.5
    log_shares = np.log(seen / np.bincount(parents, seen)[parents]).astype(np.float32)

    read = functools.partial(_read, config, params, np.isin(np.arange(len(head)), changed))
    batches = snippets.reshape(-1, SNIPPETS_AT_ONCE, snippets.shape[1])
    found = [read(batch) for batch in track(batches, "Fitting the new tokens' head", len(batches))]
    states, others = (jnp.concatenate(each) for each in zip(*found, strict=True))
    places = np.full(len(head), -1)
    places[changed] = np.arange(len(changed))
    labels = places[snippets[:, 1:].ravel()]
    return head.at[changed].set(_regress(head[parents], log_shares, states, others, labels))


@functools.partial(jax.jit, static_argnums=0)
def _read(config: ModelConfig, params: Params, is_changed: Array, snippets: Array) -> tuple[Array, Array]:
    """The state before each label, and the log-sum of the logits that stay as they are."""
    hidden = hidden_states(config, params, snippets[:, :-1])[0].astype(jnp.float32)
    states = hidden.reshape(-1, config.width) * config.logit_scale
    return states, jax.nn.logsumexp(states @ params["head"].T, axis=1, where=~is_changed)


@jax.jit
def _regress(
    parent_rows: Rows,
    log_shares: Float[Array, " rows"],
    states: Float[Array, "tokens width"],
    others: Float[Array, " tokens"],
    labels: Int[Array, " tokens"],
) -> Rows:
    """Softmax regression with a Gaussian prior. A label of -1 is a token whose row stays."""
    count, width = states.shape
    variances, axes = jnp.linalg.eigh(states.T @ states / count)
    whiten = axes * jax.lax.rsqrt(variances + 1e-2 * jnp.median(variances) + 1e-6 * variances[-1])
    # A head has no bias, but along one direction the states are nearly constant.
    constant = whiten @ (states @ whiten).mean(axis=0)
    guess = parent_rows + log_shares[:, None] * constant
    optimizer = optax.adam(optax.linear_schedule(HEAD_RATE, 0, HEAD_STEPS))

    def loss(change: Rows, batch: Int[Array, " batch"]) -> Array:
        logits = states[batch] @ (guess + change @ whiten.T).T
        right = (logits * jax.nn.one_hot(labels[batch], len(guess))).sum(axis=1)
        surprise = jnp.logaddexp(jax.nn.logsumexp(logits, axis=1), others[batch]) - right
        return surprise.mean() + width / LOGIT_CHANGE**2 * jnp.square(change).sum() / (2 * count)

    def step(carry: tuple[Rows, optax.OptState], batch: Array) -> tuple[tuple[Rows, optax.OptState], None]:
        updates, moments = optimizer.update(jax.grad(loss)(carry[0], batch), carry[1])
        return (carry[0] + updates, moments), None

    change = jnp.zeros_like(guess)
    batches = jnp.arange(HEAD_STEPS * min(count, STATES_AT_ONCE)).reshape(HEAD_STEPS, -1) % count
    (change, _), _ = jax.lax.scan(step, (change, optimizer.init(change)), batches)
    return guess + change @ whiten.T


def _spell(snippets: Snippets, pieces: Pieces) -> tuple[Snippets, Snippets]:
    """The snippets in the base's tokens, cut to one length, and where each of their tokens then ends."""
    spellings = [[pieces.get(id, [id]) for id in snippet] for snippet in snippets.tolist()]
    ends = np.cumsum([[len(parts) for parts in row] for row in spellings], axis=1) - 1
    spelt = np.zeros((len(snippets), int(np.quantile(ends[:, -1], 0.75)) + 1), np.int32)
    for row, spelling in zip(spelt, spellings, strict=True):
        ids = [id for parts in spelling for id in parts][: len(row)]
        row[: len(ids)] = ids
    return spelt, ends
