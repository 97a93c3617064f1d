"""Direct preference optimisation (Rafailov et al. 2023), on packed pairs.

The reference is the model before training. It scores each reply once, so only one model is ever in memory.
"""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from jaxlm.data import Batch
from jaxlm.data.layouts import in_batches
from jaxlm.data.sources import every_sequence
from jaxlm.errors import UserError
from jaxlm.model import LanguageModel, ModelConfig, Params
from jaxlm.objectives.config import DpoConfig
from jaxlm.objectives.pairs import most_pairs, score_pairs
from jaxlm.progress import stage
from jaxlm.train.context import RunContext
from jaxlm.train.objective import Objective, Shard
from jaxlm.train.step import LossResult

PreferenceBatch = tuple[Batch, Float[np.ndarray, "batch pairs 2"]]
"""Pairs, and the reference's log-probability of each reply."""


class Dpo(Objective, DpoConfig):
    """−log σ(β · margin), where a reply's reward is its log-probability less the reference's."""

    reads_kernels = False

    @property
    def method(self) -> str:
        return "DPO"

    def check(self, run: RunContext) -> None:
        if not run.has_pairs:
            raise UserError("DPO needs records with a chosen and a rejected reply. Leave objective.name out.")
        if not run.config.base:
            raise UserError("Preference pairs need a model to stay close to. Name a base.")

    def setup(self, run: RunContext) -> None:
        _reference(run)

    def batch(
        self, run: RunContext, step: int, shard: Shard, policy: LanguageModel | None
    ) -> PreferenceBatch:
        return with_reference(run.batch(step, shard), _reference(run))

    def validation(self, run: RunContext, held_out: Iterable[Batch]) -> Iterable[PreferenceBatch]:
        return (with_reference(batch, _reference(run)) for batch in held_out)

    def loss(
        self,
        config: ModelConfig,
        params: Params,
        frozen: Any,
        batch: PreferenceBatch,
        key: PRNGKeyArray | None,
    ) -> LossResult:
        pairs, reference = batch
        log_probs, lengths, is_pair, terms = score_pairs(config, params, pairs, key)
        rewards = self.beta * (log_probs - reference)
        margins = rewards[..., 0] - rewards[..., 1]
        chosen_losses = -log_probs[..., 0] / lengths[..., 0]
        losses = -jax.nn.log_sigmoid(margins) + self.sft_weight * chosen_losses

        metrics = {"reward_accuracy": margins > 0, "reward_margin": margins, "chosen_loss": chosen_losses}
        sums = {name: jnp.sum(values, where=is_pair, dtype=jnp.float32) for name, values in metrics.items()}
        total = jnp.sum(losses, where=is_pair) + (0 if key is None else sum(terms.values()))
        return total, is_pair.sum(dtype=jnp.float32), sums | terms


def with_reference(batch: Batch, reference: Mapping[str, float]) -> PreferenceBatch:
    """The batch with its replies' stored log-probabilities."""
    rows, length = batch.inputs.shape
    log_probs = np.zeros((rows, 2 * most_pairs(length)), np.float32)
    for row in range(rows):
        keys = document_keys(batch, row)
        log_probs[row, : len(keys)] = [reference[key] for key in keys]
    return batch, log_probs.reshape(rows, -1, 2)


def document_keys(batch: Batch, row: int) -> list[str]:
    """A hash of each document of a sequence, which is the same wherever that document is packed."""
    inputs, labels, _, segment_ids, weights = (np.asarray(array[row]) for array in batch)
    keys = []
    for segment in range(1, segment_ids.max() + 1):
        (places,) = np.nonzero(segment_ids == segment)
        used = slice(places[0], places[weights[places] != 0][-1] + 1)
        content = b"".join(array[used].astype("<i4").tobytes() for array in (inputs, labels, weights))
        keys.append(hashlib.blake2b(content, digest_size=12).hexdigest())
    return keys


def _reference(run: RunContext) -> dict[str, float]:
    return run.cached("reference", lambda: {"log_probs": _score_reference(run)})["log_probs"]


@stage("Scoring the pairs with the reference")
def _score_reference(run: RunContext) -> dict[str, float]:
    """Each reply that is held out or will be drawn, by its key. A later epoch's are not scored again."""
    config, size, model = run.config, run.forward_batch_size, run.initial()
    model = replace(model, config=config.model)  # in training's dtype, so that the margins start at 0
    drawn = (each for step in range(config.train.steps) for each in run.mixture.rows(step))
    distinct = {(documents, spans.tobytes()): (documents, spans) for documents, spans in drawn}
    sequences = [*every_sequence(run.store.validation, config.data, config.row_length), *distinct.values()]
    batches = list(in_batches(sequences, size, config.row_length))
    scores = run.map(lambda *arguments: score_pairs(*arguments).log_probs, model, batches)
    found: dict[str, float] = {}
    for batch, log_probs in zip(batches, scores, strict=True):
        for row in range(size):
            found.update(zip(document_keys(batch, row), log_probs[row].ravel().tolist(), strict=False))
    return found
