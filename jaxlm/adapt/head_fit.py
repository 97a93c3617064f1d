"""Output embeddings for new tokens, fitted to a model's final states by softmax regression."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxlm.kernels.pointwise import soft_cap
from jaxlm.model import ModelConfig, logits

Rows = Float[Array, "rows width"]

LABELS_PER_STATE = 64
CONTEXT_TOKENS, ID_BITS = 3, 21
"""The length of an n-gram's context, and the bits of each id, so that a context fits in one integer."""
BACK_OFF = 10
"""A context that was seen this often gives half of the labels, and a shorter one the rest."""
OLD_TEXT_WEIGHT = 30.0
"""The prior's weight on snippets with no new token, whose labels are too few to hold their logits."""
LOGIT_CHANGE = (5.0, 15.0)
"""A fitted logit's expected distance from its first guess: with no such text, and with enough to hold it."""
STEPS, RATE, STATES_AT_ONCE = 100, 0.02, 2048


def continuations(
    corpus: Int[np.ndarray, " corpus"], snippets: Int[np.ndarray, "snippets time"], first_new: int, seed: int
) -> Int[np.ndarray, "snippets time-1 labels"]:
    """For each token but the last, tokens that follow the same context elsewhere in the corpus.

    They are draws from an interpolated n-gram model. A state costs a pass through the model and a label costs
    nothing, so a few states can stand for all of the text. After old tokens alone the base knows better than
    an n-gram, and the labels stay the snippet's own.
    """
    labels = np.repeat(snippets[:, 1:, None], LABELS_PER_STATE, axis=-1)
    if len(corpus) < 2:
        return labels
    random, seen, wanted = np.random.default_rng(seed), _contexts(corpus[:-1]), _contexts(snippets[:, :-1])
    order = np.argsort(seen, kind="stable")
    seen, following = seen[order], corpus[1:][order]
    is_new = _contexts(snippets[:, :-1] >= first_new) > 0
    for length in range(1, CONTEXT_TOKENS + 1):
        ignored = ID_BITS * (CONTEXT_TOKENS - length)
        known, asked = seen >> ignored, wanted[..., None] >> ignored
        first = np.searchsorted(known, asked)
        count = np.searchsorted(known, asked, "right") - first
        drawn = following.take(first + random.integers(count.clip(1), size=labels.shape), mode="clip")
        is_taken = random.random(labels.shape) * (count + BACK_OFF * (length > 1)) < count
        labels = np.where(is_taken & is_new[..., None], drawn, labels)
    return labels


def _contexts(tokens: Int[np.ndarray, "... time"]) -> Int[np.ndarray, "... time"]:
    """Pack each token and then those before it into an integer, so that sorting groups every length."""
    keys = np.zeros(tokens.shape, np.int64)
    for back in range(min(CONTEXT_TOKENS, tokens.shape[-1])):
        earlier = tokens[..., : tokens.shape[-1] - back].astype(np.int64)
        keys[..., back:] |= earlier << ID_BITS * (CONTEXT_TOKENS - 1 - back)
    return keys


def fit_head(
    config: ModelConfig,
    head: Rows,
    first_pieces: Mapping[int, int],
    states: Float[Array, "snippets time width"],
    labels: Int[np.ndarray, "snippets time labels"],
    counts: Float[np.ndarray, " vocab"],
) -> Rows:
    """The head, with new embeddings that predict the labels from the states.

    What the base gives a first piece is shared out by `counts` among the tokens that begin with it. A
    regression then moves those embeddings as far as the labels bear out.
    """
    changed = np.array(sorted({*first_pieces, *first_pieces.values()}))
    parents = np.array([first_pieces.get(id, id) for id in changed.tolist()])
    seen = counts[changed] + 0.5
    log_shares = np.log(seen / np.bincount(parents, seen)[parents]).astype(np.float32)
    places = np.full(len(head), -1)
    places[changed] = np.arange(len(changed))

    others = _log_sum(config, head, places < 0, states).ravel()
    inputs = states.reshape(-1, config.width) * config.logit_scale
    wanted = places[labels.reshape(len(inputs), -1)]
    is_old = np.repeat((labels < min(first_pieces)).all(axis=(1, 2)), states.shape[1])
    weights = np.where(is_old, OLD_TEXT_WEIGHT, 1) / np.bincount(is_old)[is_old.astype(int)]
    spread = np.interp(is_old.sum(), [0, 2 * config.width], LOGIT_CHANGE)
    rows = _regress(config.logit_soft_cap, head[parents], log_shares, inputs, others, wanted, weights, spread)
    return head.at[changed].set(rows)


@functools.partial(jax.jit, static_argnums=0)
def _log_sum(
    config: ModelConfig, head: Rows, among: Bool[Array, " vocab"], states: Float[Array, "snippets time width"]
) -> Float[Array, "snippets time"]:
    def of_snippet(states: Rows) -> Array:
        return jax.nn.logsumexp(logits(config, {"head": head}, states), axis=-1, where=among)

    return jax.lax.map(of_snippet, states, batch_size=4)


@functools.partial(jax.jit, static_argnums=0)
def _regress(
    cap: float | None,
    parent_rows: Rows,
    log_shares: Float[Array, " rows"],
    states: Float[Array, "tokens width"],
    others: Float[Array, " tokens"],
    labels: Int[Array, "tokens labels"],
    weights: Float[Array, " tokens"],
    spread: float,
) -> Rows:
    """Softmax regression, with a Gaussian prior of this `spread` on how far the weighted states' logits move.

    A label of -1 is a token whose embedding stays.
    """
    count, width = states.shape
    variances, axes = jnp.linalg.eigh(states.T * weights @ states)
    whiten = axes * jax.lax.rsqrt(variances + 1e-2 * jnp.median(variances) + 1e-6 * variances[-1])
    # A head has no bias, but along one direction the states are nearly constant.
    constant = whiten @ (weights @ states @ whiten)
    guess = parent_rows + log_shares[:, None] * constant
    optimizer = optax.adam(optax.linear_schedule(RATE, 0, STEPS))

    def loss(change: Rows, batch: Int[Array, " batch"]) -> Array:
        logits = soft_cap(states[batch] @ (guess + change @ whiten.T).T, cap)
        right = jnp.take_along_axis(logits, labels[batch], axis=1) * (labels[batch] >= 0)
        surprise = jnp.logaddexp(jax.nn.logsumexp(logits, axis=1), others[batch]) - right.mean(axis=1)
        return surprise.mean() + width / spread**2 * jnp.square(change).sum() / (2 * count)

    def step(carry: tuple[Rows, optax.OptState], batch: Array) -> tuple[tuple[Rows, optax.OptState], None]:
        updates, moments = optimizer.update(jax.grad(loss)(carry[0], batch), carry[1])
        return (carry[0] + updates, moments), None

    change = jnp.zeros_like(guess)
    batches = jnp.arange(STEPS * min(count, STATES_AT_ONCE)).reshape(STEPS, -1) % count
    (change, _), _ = jax.lax.scan(step, (change, optimizer.init(change)), batches)
    return guess + change @ whiten.T
