"""Fitting a model to its extended tokenizer, so that training starts close to the base.

The model is distilled from its base across the two tokenizations, and then its head is fitted to the states
that it has come to give. A row that reads a token well does not predict it well, so the head is untied.
"""

import collections
import functools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Float, Int

from jaxlm.adapt.copying import Repeats, draw_repeats, repeat_count, with_copying
from jaxlm.adapt.head_fit import continuations, fit_head
from jaxlm.kernels.products import full_precision
from jaxlm.model import Decoder, ModelConfig, Params
from jaxlm.model.params import overlay, without
from jaxlm.progress import track
from jaxlm.train.config import AdaptConfig, OptimizerConfig
from jaxlm.train.optimizer import make_schedule

Pieces = Mapping[int, Sequence[int]]
"""For each new token, the base's tokens for the same text."""
Streams = Sequence[tuple[Int[np.ndarray, " stream"], float]]
"""Each source's tokens, and its share of the mixture."""
Snippets = Int[np.ndarray, "snippets time"]
States = Float[Array, "snippets time width"]

SNIPPET_TOKENS, SHORT_FIT_SNIPPETS = 64, 512
SNIPPETS_AT_ONCE, MOST_AT_ONCE = 4, 24
COUNTED_TOKENS = 10_000_000
ROW_RATE, LAYER_RATE = 0.2, 1e-3
"""As shares of a parameter's typical entry, since that differs tenfold between models."""
MATCHED_DEPTHS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)
"""Mostly early ones, which say best what a new row should be."""
MOST_HEAD_STATES = 2**17


def fit_extension(
    config: ModelConfig,
    params: Params,
    frozen: frozenset[str],
    pieces: Pieces,
    streams: Streams,
    start: int,
    adapt: AdaptConfig,
    seed: int,
) -> Params:
    """`params` are the base's, with an untied head and first guesses for the new rows."""
    snippets, repeats = draw_fitting_text(config, pieces, streams, start, adapt.fit_tokens, seed)
    with full_precision(config.compute_dtype):
        params, states = distil(config, params, frozen, pieces, snippets)
    with full_precision(jnp.float32):
        params = with_fitted_head(config, params, pieces, snippets, states, streams, adapt.label_tokens, seed)
        return with_copying(config, params, repeats, states)


def with_fitted_head(
    config: ModelConfig,
    params: Params,
    pieces: Pieces,
    snippets: Snippets,
    states: States,
    streams: Streams,
    label_tokens: int,
    seed: int,
) -> Params:
    """`states` are those of the last snippets."""
    corpus = np.concatenate([stream[: math.ceil(share * label_tokens)] for stream, share in streams])
    counts, first_pieces = token_counts(streams, config.vocab_dim), {id: pieces[id][0] for id in pieces}
    labels = continuations(corpus, snippets[-len(states) :], min(pieces), seed)
    return params | {"head": fit_head(config, params["head"], first_pieces, states[:, :-1], labels, counts)}


def draw_fitting_text(
    config: ModelConfig, pieces: Pieces, streams: Streams, start: int, tokens: int, seed: int
) -> tuple[Snippets, Repeats]:
    """About `tokens` in all."""
    length, new = min(SNIPPET_TOKENS, config.context), np.array(sorted(pieces))
    commonest_first = new[np.argsort(-token_counts(streams, config.vocab_dim)[new], kind="stable")]
    repeats = draw_repeats(commonest_first, start, repeat_count(len(new), tokens, length), length, seed)
    return draw_snippets(streams, start, tokens - length * len(repeats), length, seed), repeats


def repeated_tokens(entries: int, tokens: int, context: int) -> int:
    """Those of the `tokens` for fitting that teach the head to copy, and are no text."""
    length = min(SNIPPET_TOKENS, context)
    return length * repeat_count(entries, tokens, length)


def draw_snippets(streams: Streams, start: int, tokens: int, length: int, seed: int) -> Snippets:
    """About `tokens` from random places, each snippet after the start token."""
    random = np.random.default_rng(seed)
    snippets = np.full((max(SNIPPETS_AT_ONCE, tokens // length), length), start, np.int32)
    for snippet in snippets:
        stream, _ = streams[random.choice(len(streams), p=[share for _, share in streams])]
        snippet[1:] = stream.take(random.integers(len(stream)) + np.arange(length - 1), mode="wrap")
    return snippets


def token_counts(streams: Streams, vocab_size: int) -> Float[np.ndarray, " vocab"]:
    """In the streams' first tokens, weighed as in the mixture."""
    counted = [
        (np.bincount(stream[:COUNTED_TOKENS], minlength=vocab_size), share) for stream, share in streams
    ]
    total = sum(counts.sum() for counts, _ in counted)
    return total * np.sum([share * counts / counts.sum() for counts, share in counted], axis=0)


def distil(
    config: ModelConfig, params: Params, frozen: frozenset[str], pieces: Pieces, snippets: Snippets
) -> tuple[Params, States]:
    """Parameters that give, after each token, the states that the base gives after its last old piece.

    Also the final states that the later snippets got. This is Token Distillation (arXiv 2505.20133), but the
    layers learn too: new rows alone leave most of the gap. Replayed snippets hold the layers in place.
    """
    new, names = np.array(sorted(pieces)), flatten_dict(params, sep="/")
    layers = without(params, frozen | {name for name in names if not name.startswith("layer_")})
    learnt = {"rows": params["embedding"][new], "layers": jax.tree.map(jnp.copy, layers)}
    spelt, ends = _spell(snippets, pieces, config.context)
    batches = _batches(len(snippets))
    optimizer = _optimizer(len(batches))

    def student(params: Params, learnt: Params) -> Params:
        return overlay(params, learnt["layers"]) | {
            "embedding": params["embedding"].at[new].set(learnt["rows"])
        }

    @functools.partial(jax.jit, donate_argnums=(1, 2))
    def step(
        params: Params, learnt: Params, moments: optax.OptState, tokens: Array, spelt: Array, ends: Array
    ) -> tuple[Params, optax.OptState, States]:
        wanted = jnp.take_along_axis(
            _states(config, params, spelt), ends[None, ..., None], axis=2, mode="clip"
        )

        def error(learnt: Params) -> tuple[Array, States]:
            found = _states(config, student(params, learnt), tokens)
            # By direction, or a few huge states would decide.
            distances = jnp.square(_unit(found) - _unit(wanted)).sum(axis=(0, -1))
            return distances.mean(where=ends < spelt.shape[1]), found[-1]

        grads, states = jax.grad(error, has_aux=True)(learnt)
        updates, moments = optimizer.update(grads, moments, learnt)
        return optax.tree.add(learnt, updates), moments, states

    moments = optimizer.init(learnt)
    most_kept = min(len(batches) - len(batches) // 4, MOST_HEAD_STATES // snippets[batches[0]].size)
    kept: collections.deque[States] = collections.deque(maxlen=most_kept)
    for batch in track(batches, "Distilling the base into the new tokens", len(batches)):
        learnt, moments, states = step(params, learnt, moments, snippets[batch], spelt[batch], ends[batch])
        kept.append(states)
    return student(params, learnt), jnp.concatenate(list(kept))


def _batches(snippets: int) -> Int[np.ndarray, "steps batch"]:
    """They grow with the root of the fit's length, since the noise of many steps moves the layers far."""
    size = min(MOST_AT_ONCE, SNIPPETS_AT_ONCE * max(1, round(math.sqrt(snippets / SHORT_FIT_SNIPPETS))))
    return np.arange(snippets % size, snippets).reshape(-1, size)


def _optimizer(steps: int) -> optax.GradientTransformation:
    def adam(rate: float, momentum: float) -> optax.GradientTransformation:
        shape = OptimizerConfig(
            learning_rate=rate, schedule="wsd", warmup_steps=4, decay_fraction=0.6, final_fraction=0
        )
        return optax.chain(
            optax.adam(make_schedule(shape, steps), momentum, 0.99), optax.scale_by_param_block_rms()
        )

    parts = {"rows": adam(ROW_RATE, 0.9), "layers": adam(LAYER_RATE, 0.5)}
    return optax.partition(parts, {name: name for name in parts})


def _states(config: ModelConfig, params: Params, tokens: Array) -> Float[Array, "depths snippets time width"]:
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    _, sown = Decoder(config).apply(
        {"params": params}, tokens, positions, jnp.ones_like(tokens), mutable="intermediates"
    )
    depths = sorted({max(1, round(share * config.layers)) for share in MATCHED_DEPTHS})
    return jnp.stack([sown["intermediates"]["hidden"][depth] for depth in depths]).astype(jnp.float32)


def _unit(states: Float[Array, "... width"]) -> Float[Array, "... width"]:
    return states * jax.lax.rsqrt(jnp.square(states).sum(axis=-1, keepdims=True) + 1e-12)


def _spell(snippets: Snippets, pieces: Pieces, context: int) -> tuple[Snippets, Snippets]:
    """The snippets in the base's tokens, cut to one length, and where each of their tokens then ends."""
    spellings = [[pieces.get(id, [id]) for id in snippet] for snippet in snippets.tolist()]
    ends = np.cumsum([[len(parts) for parts in row] for row in spellings], axis=1) - 1
    spelt = np.zeros((len(snippets), min(context, int(np.quantile(ends[:, -1], 0.75)) + 1)), np.int32)
    for row, spelling in zip(spelt, spellings, strict=True):
        ids = [id for parts in spelling for id in parts][: len(row)]
        row[: len(ids)] = ids
    return spelt, ends
