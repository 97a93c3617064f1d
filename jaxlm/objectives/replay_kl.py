"""A KL penalty to the base on its own samples, estimated from cached labels, beside any other objective.

The base draws many labels for each replayed token, and their mean cross-entropy is the KL divergence up to a
constant. One label would add noise even where the model equals its base, and so could not weigh much.
"""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from jaxlm.data import Batch
from jaxlm.data.layouts import in_batches, places_of
from jaxlm.model import LanguageModel, ModelConfig, Params, cross_entropy, hidden_states, logits
from jaxlm.objectives.next_token import NextToken
from jaxlm.objectives.unlikelihood import Unlikelihood
from jaxlm.progress import stage
from jaxlm.storage import fingerprint
from jaxlm.train.context import RunContext
from jaxlm.train.objective import Objective, Shard
from jaxlm.train.step import COUNT, LossResult

REPLAY = "replay"
"""The name of the base's samples in the mixture."""
LABELS_PER_TOKEN, LOGIT_ROWS_AT_ONCE = 64, 64

Labels = Int[np.ndarray, "stream labels"]
"""For each token of the samples, the base's draws of the next one."""


class ReplayKL(Objective):
    """`objective` on the corpus, and the penalty on the replayed sequences of each batch."""

    objective: Objective
    weight: float

    @property
    def on_policy(self) -> bool:  # type: ignore[override]
        return self.objective.on_policy

    @property
    def reads_kernels(self) -> bool:  # type: ignore[override]
        return self.objective.reads_kernels

    @property
    def method(self) -> str:
        return self.objective.method

    @property
    def validates_likelihood(self) -> bool:
        return self.objective.validates_likelihood

    @property
    def teachers(self) -> tuple[str, ...]:
        return self.objective.teachers

    def check(self, run: RunContext) -> None:
        self.objective.check(run)

    def setup(self, run: RunContext) -> PyTree:
        cached_labels(run)
        return self.objective.setup(replace(run, unscored=REPLAY))

    def batch(self, run: RunContext, step: int, shard: Shard, policy: LanguageModel | None) -> PyTree:
        """Cross-entropy takes both terms in one pass. Another objective needs a pass of its own."""
        text, drawn = run.batch(step, shard), cached_labels(run)
        labels, weights = np.repeat(text.labels[..., None], drawn.shape[1], axis=-1), np.array(text.weights)
        is_replay = run.mixture.is_from(REPLAY, step, *shard)
        sequences = run.mixture.rows(step)[shard.part * len(labels) :]
        for row in np.flatnonzero(is_replay):
            scored = np.flatnonzero(weights[row])
            labels[row, scored] = drawn[places_of(sequences[row][1])[scored]]
            if (labels[row, scored] != text.labels[row, scored, None]).any():  # or it has no drawn labels
                weights[row] *= self.weight
        if self.objective in (NextToken(), Unlikelihood()):
            return text._replace(labels=labels, weights=weights), None
        own = self.objective.batch(replace(run, unscored=REPLAY), step, shard, policy)
        own_tokens = (text.weights * ~is_replay[:, None]).sum(axis=1)
        return own, (text._replace(labels=labels, weights=weights * is_replay[:, None]), own_tokens)

    def validation(self, run: RunContext, held_out: Iterable[Batch]) -> Iterable[PyTree]:
        return ((batch, None) for batch in self.objective.validation(run, held_out))

    def loss(
        self, config: ModelConfig, params: Params, frozen: Any, batch: Any, key: PRNGKeyArray | None
    ) -> LossResult:
        own, replayed = batch
        result = self.objective.loss(config, params, frozen, own, key)
        if replayed is None:
            return result
        (total, count, *metrics), (samples, own_tokens) = result, replayed
        penalty, weight = cross_entropy(config, params, samples, key)
        # The objective may count sequences and not tokens, so the penalty is put in its units.
        tokens = jnp.where(own_tokens.sum() > 0, own_tokens.sum(), samples.weights.size)
        unit = jax.lax.stop_gradient(jnp.where(count > 0, count / tokens, 1))
        return total + unit * penalty, count + unit * weight, dict(*metrics) | {COUNT: count}


def cached_labels(run: RunContext) -> Labels:
    """They stay in the run, which then resumes without its base. A branch takes its trunk's."""
    tokens = run.mixture.source(REPLAY).documents.tokens

    def key() -> dict[str, str]:
        return {"tokens": fingerprint(tokens.astype("<i4").tobytes())}

    return run.cached.get("replay_labels", lambda: {"labels": draw_labels(run)}, key, inherit=True)["labels"]


@stage("Labelling the replay")
def draw_labels(run: RunContext) -> Labels:
    """The base reads each sequence as training will. One with a new token keeps its plain labels."""
    base, mixture, size = run.base(), run.mixture, run.forward_batch_size
    source, random = mixture.source(REPLAY), np.random.default_rng(mixture.seed)
    tokens = source.documents.tokens
    labels = np.repeat(np.roll(tokens, -1)[:, None], LABELS_PER_TOKEN, axis=1)
    # Backwards, so that where windows overlap, the labels that stay come from the most context.
    rows = [source.layout[row] for row in reversed(range(len(source.layout)))]
    rows = [spans for spans in rows if tokens[places_of(spans)].max() < base.tokenizer.vocab_size]
    batches = in_batches(
        [(source.documents, spans) for spans in rows], size, mixture.length, mixture.config.isolate
    )
    with_offsets = [(batch, random.random(batch.inputs.shape, np.float32)) for batch in batches]
    results = run.map(functools.partial(_draw, base.tokenizer.vocab_size), base, with_offsets)
    drawn = [row for result in results for row in zip(*result, strict=True)]
    for spans, (draws, weights) in zip(rows, drawn, strict=False):
        scored = np.flatnonzero(weights)
        labels[places_of(spans)[scored]] = draws[scored]
    return labels


def _draw(
    vocab_size: int, config: ModelConfig, params: Params, inputs: tuple[Any, Float[Array, "batch time"]]
) -> tuple[Int[Array, "batch time labels"], Float[Array, "batch time"]]:
    """Systematic sampling, at evenly spaced quantiles, so that a token's count is within one of its share."""
    batch, offsets = inputs
    hidden, _ = hidden_states(config, params, batch.inputs, batch.positions, batch.segment_ids)

    def of_token(token: tuple[Array, Array]) -> Array:
        state, offset = token
        below = jnp.cumsum(jax.nn.softmax(logits(config, params, state)[:vocab_size]))
        return jnp.searchsorted(below, below[-1] * (offset + jnp.arange(LABELS_PER_TOKEN)) / LABELS_PER_TOKEN)

    tokens = hidden.reshape(-1, config.width), offsets.ravel()
    drawn = jax.lax.map(of_token, tokens, batch_size=LOGIT_ROWS_AT_ONCE)
    return drawn.clip(max=vocab_size - 1).reshape(*offsets.shape, -1), batch.weights
