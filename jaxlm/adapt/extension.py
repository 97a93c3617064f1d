"""Vocabulary expansion: fitting a model to its extended tokenizer, so that training starts close to the base.

The model is distilled from its base across the two tokenizations, and then its head is fitted to its final
states. Good input embeddings make poor output embeddings, so the head is untied.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Float, Int

from jaxlm.adapt.copying import Repeats, draw_repeats, repeat_count, with_copying
from jaxlm.adapt.head_fit import continuations, fit_head
from jaxlm.data.mixture import Mixture
from jaxlm.kernels.products import full_precision
from jaxlm.model import Decoder, ModelConfig, Params
from jaxlm.model.params import overlay, without
from jaxlm.model.sharding import devices_along
from jaxlm.progress import stage
from jaxlm.tokenizers import start_id
from jaxlm.train.config import OptimizerConfig
from jaxlm.train.context import RunContext
from jaxlm.train.loop import Feed
from jaxlm.train.objective import Objective, Shard
from jaxlm.train.stacking import is_stacked
from jaxlm.train.step import LossResult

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
OPTIMIZER = OptimizerConfig(
    name=f"{__name__}:relative_adam",
    learning_rate=1,
    schedule="wsd",
    warmup_steps=4,
    decay_fraction=0.6,
    final_fraction=0,
    clip=0,
)


@stage("Fitting the new embeddings")
def fit_extension(
    run: RunContext, config: ModelConfig, params: Params, frozen: frozenset[str], pieces: Pieces
) -> Params:
    """Fitted weights, from the base's with an untied head and first guesses for the new embeddings."""
    streams, adapt, seed = mixture_streams(run.mixture), run.config.adapt, run.config.train.seed
    start = start_id(run.tokenizer) or 0
    snippets, repeats = draw_fitting_text(config, pieces, streams, start, adapt.fit_tokens, seed)
    params, states = distil(run, config, params, frozen, pieces, snippets)
    with full_precision(jnp.float32):
        params = with_fitted_head(config, params, pieces, snippets, states, streams, adapt.label_tokens, seed)
        return with_copying(config, params, repeats, states)


def mixture_streams(mixture: Mixture) -> Streams:
    """Without sources that weigh their tokens. A fit would learn the loops that synthetic chats penalise."""
    streams, rest = [], 1.0
    for source, share in zip(mixture.sources, mixture.shares(1), strict=True):
        scored = source.documents.scored
        if scored is not None and scored.dtype.kind == "f":
            rest -= share.share
        elif share.share:
            streams.append((source.documents.tokens, share.share))
    return [(tokens, share / rest) for tokens, share in streams]


def base_tokens_per_token(mixture: Mixture, pieces: Pieces, vocab_size: int) -> float:
    """How many tokens the base needs for each that the mixture draws."""
    counts = token_counts(mixture_streams(mixture), vocab_size)
    return float(1 + sum(counts[id] * (len(parts) - 1) for id, parts in pieces.items()) / counts.sum())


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
    """The weights with new output embeddings, fitted to `states`, which are those of the last snippets."""
    corpus = np.concatenate([stream[: math.ceil(share * label_tokens)] for stream, share in streams])
    counts, first_pieces = token_counts(streams, config.vocab_dim), {id: pieces[id][0] for id in pieces}
    labels = continuations(corpus, snippets[-len(states) :], min(pieces), seed)
    return params | {"head": fit_head(config, params["head"], first_pieces, states[:, :-1], labels, counts)}


def draw_fitting_text(
    config: ModelConfig, pieces: Pieces, streams: Streams, start: int, tokens: int, seed: int
) -> tuple[Snippets, Repeats]:
    """Snippets of the corpus to distil on, and repeats to learn copying from: about `tokens` in all."""
    length, new = min(SNIPPET_TOKENS, config.context), np.array(sorted(pieces))
    commonest_first = new[np.argsort(-token_counts(streams, config.vocab_dim)[new], kind="stable")]
    repeats = draw_repeats(commonest_first, start, repeat_count(len(new), tokens, length), length, seed)
    return draw_snippets(streams, start, tokens - length * len(repeats), length, seed), repeats


def repeated_tokens(entries: int, tokens: int, context: int) -> int:
    """How many of the `tokens` for fitting teach the head to copy, and are no text."""
    length = min(SNIPPET_TOKENS, context)
    return length * repeat_count(entries, tokens, length)


def draw_snippets(streams: Streams, start: int, tokens: int, length: int, seed: int) -> Snippets:
    """Draw about `tokens` from random places of the mixture, each snippet after the start token."""
    random = np.random.default_rng(seed)
    snippets = np.full((max(SNIPPETS_AT_ONCE, tokens // length), length), start, np.int32)
    for snippet in snippets:
        stream, _ = streams[random.choice(len(streams), p=[share for _, share in streams])]
        snippet[1:] = stream.take(random.integers(len(stream)) + np.arange(length - 1), mode="wrap")
    return snippets


def token_counts(streams: Streams, vocab_size: int) -> Float[np.ndarray, " vocab"]:
    """Count each id among the streams' first tokens, weighed as in the mixture."""
    counted = [
        (np.bincount(stream[:COUNTED_TOKENS], minlength=vocab_size), share) for stream, share in streams
    ]
    total = sum(counts.sum() for counts, _ in counted)
    return total * np.sum([share * counts / counts.sum() for counts, share in counted], axis=0)


def distil(
    run: RunContext,
    config: ModelConfig,
    params: Params,
    frozen: frozenset[str],
    pieces: Pieces,
    snippets: Snippets,
) -> tuple[Params, States]:
    """The weights after `TokenDistillation`, and the final states that they give the last snippets."""
    new, names = np.array(sorted(pieces)), flatten_dict(params, sep="/")
    layers = without(params, frozen | {name for name in names if not name.startswith("layer_")})
    spelt, ends = _spell(snippets, pieces, config.context)
    batches = _batches(len(snippets), devices_along(run.mesh, "batch"))

    def read(step: int, shard: Shard, _: object) -> tuple[Snippets, ...]:
        chosen = np.split(batches[step], shard.parts)[shard.part]
        return snippets[chosen], spelt[chosen], ends[chosen]

    learnt = run.fit(
        TokenDistillation(),
        {"rows": params["embedding"][new], **layers},
        len(batches),
        name="extension",
        optimizer=OPTIMIZER,
        batch_size=batches.shape[1],
        model=config,
        feed=Feed(read, (params, new)),
    )
    params = _student(params, new, learnt)
    kept = min(len(batches) - len(batches) // 4, MOST_HEAD_STATES // snippets[batches[0]].size)
    student = replace(run.model, config=config, params=params)
    states = run.map(lambda *arguments: _states(*arguments)[-1], student, list(snippets[batches[-kept:]]))
    return params, jnp.asarray(np.concatenate(list(states)))


class TokenDistillation(Objective):
    """After each token, give the hidden states that the base gives after its last old piece.

    This is Token Distillation (arXiv 2505.20133), but the layers learn too: new embeddings alone leave most
    of the gap. Replayed snippets hold the layers in place.
    """

    def loss(self, config: ModelConfig, params: Params, frozen: Any, batch: Any, key: Any) -> LossResult:
        (base, new), (tokens, spelt, ends) = frozen, batch
        wanted = jnp.take_along_axis(_states(config, base, spelt), ends[None, ..., None], axis=2, mode="clip")
        found = _states(config, _student(base, new, params), tokens)
        # By direction, or a few huge states would decide.
        distances = jnp.square(_unit(found) - _unit(wanted)).sum(axis=(0, -1))
        is_read = ends < spelt.shape[1]
        return distances.sum(where=is_read), is_read.sum(dtype=jnp.float32)


def _student(base: Params, new: Int[Array, " new"] | np.ndarray, learnt: Params) -> Params:
    layers = {name: each for name, each in learnt.items() if name != "rows"}
    return overlay(base, layers) | {"embedding": base["embedding"].at[new].set(learnt["rows"])}


def _batches(snippets: int, devices: int = 1) -> Int[np.ndarray, "steps batch"]:
    """Each step's snippets. A longer fit takes more at once, since many noisy steps move the layers far."""
    size = min(MOST_AT_ONCE, SNIPPETS_AT_ONCE * max(1, round(math.sqrt(snippets / SHORT_FIT_SNIPPETS))))
    size = devices * math.ceil(size / devices)
    return np.arange(snippets - max(1, snippets // size) * size, snippets).reshape(-1, size) % snippets


def relative_adam(config: OptimizerConfig, schedule: optax.Schedule) -> optax.GradientTransformation:
    """Adam with steps relative to each parameter's size, and its own rate for the new embeddings."""

    def times_size(path: jax.tree_util.KeyPath, update: Array, param: Array) -> Array:
        square = jnp.square(param).mean(axis=tuple(range(is_stacked(path), param.ndim)), keepdims=True)
        return update * jnp.maximum(jnp.sqrt(square), 1e-3)

    def adam(rate: float, momentum: float) -> optax.GradientTransformation:
        scaled = optax.adam(lambda step: rate * schedule(step), momentum, 0.99)
        return optax.chain(scaled, optax.stateless(functools.partial(jax.tree.map_with_path, times_size)))

    parts = {"rows": adam(ROW_RATE, 0.9), "layers": adam(LAYER_RATE, 0.5)}
    return optax.partition(
        parts, lambda tree: {name: "rows" if name == "rows" else "layers" for name in tree}
    )


relative_adam.takes_stacks = True  # type: ignore[attr-defined]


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
