"""Log-probabilities of preference pairs, for DPO and for losses like it.

In each sequence of a batch, documents 1 and 2 are a pair, with the chosen reply first; so are 3 and 4.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxlm.data import Batch
from jaxlm.data.batch import Array as AnyArray
from jaxlm.model import ModelConfig, Params
from jaxlm.model.loss import loss_terms, token_losses_and_records
from jaxlm.train.step import Metrics


class PairScores(NamedTuple):
    """Along the last axis, the chosen reply and then the rejected one."""

    log_probs: Float[Array, "batch pairs 2"]
    lengths: Float[Array, "batch pairs 2"]
    """Scored tokens, and at least 1."""
    is_pair: Bool[Array, "batch pairs"]
    """False past a sequence's last pair."""
    terms: Metrics
    """What the model's parts add to a training loss, such as the experts' balancing, once for each pair."""


def score_pairs(
    config: ModelConfig, params: Params, batch: Batch, dropout_key: PRNGKeyArray | None = None
) -> PairScores:
    """The summed log-probability of each reply in the batch."""
    losses, recorded = token_losses_and_records(config, params, batch, dropout_key)
    lengths = _reply_sums(batch.weights, batch.segment_ids)
    pair_of_token = jnp.maximum(batch.segment_ids - 1, 0) // 2
    pair_lengths = jnp.take_along_axis(lengths.sum(axis=-1), pair_of_token, axis=1, mode="clip")
    terms = loss_terms(recorded, jnp.divide(batch.weights, jnp.maximum(pair_lengths, 1)))
    return PairScores(
        -_reply_sums(losses, batch.segment_ids), jnp.maximum(lengths, 1), lengths[..., 0] > 0, terms
    )


def most_pairs(length: int) -> int:
    """That a sequence can hold. Each document has a prompt and a reply, so two tokens at least."""
    return (length + 1) // 4


def _reply_sums(
    values: Float[AnyArray, "batch time"], segment_ids: Int[AnyArray, "batch time"]
) -> Float[Array, "batch pairs 2"]:
    # A masked sum, since a scatter adds in no fixed order on a GPU.
    documents = 1 + jnp.arange(2 * most_pairs(segment_ids.shape[1]))
    sums = jnp.where(segment_ids[:, None] == documents[:, None], values[:, None], 0).sum(axis=-1)
    return sums.reshape(len(sums), -1, 2)
