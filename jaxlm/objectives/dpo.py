"""Direct preference optimisation (Rafailov et al. 2023), on packed pairs."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray
from pydantic import NonNegativeFloat, PositiveFloat

from jaxlm.config import Config
from jaxlm.data import Batch
from jaxlm.data.batch import Array as AnyArray
from jaxlm.data.pairs import PreferenceBatch, most_documents
from jaxlm.model import ModelConfig, Params
from jaxlm.model.loss import loss_terms, token_losses, token_losses_and_records

Scalar = Float[Array, ""]


class DpoConfig(Config):
    """The loss of a run whose records are preference pairs."""

    beta: PositiveFloat = 0.1
    """Scales the log-probability ratios. Higher values keep the model closer to its base."""
    sft_weight: NonNegativeFloat = 0.0
    """Adds this much of the chosen reply's loss per token, which keeps both replies from sinking."""


def dpo_loss(
    settings: DpoConfig,
    config: ModelConfig,
    params: Params,
    batch: PreferenceBatch,
    dropout_key: PRNGKeyArray | None = None,
) -> tuple[Scalar, Scalar, dict[str, Scalar]]:
    """The summed loss, the number of pairs, and the sums of the metrics."""
    per_token, recorded = token_losses_and_records(config, params, Batch(*batch[:5]), dropout_key)
    log_probs = -_document_sums(per_token, batch.segment_ids)
    rewards = settings.beta * (log_probs - batch.reference)
    margins = rewards[:, 0::2] - rewards[:, 1::2]
    lengths = _document_sums(batch.weights, batch.segment_ids)
    chosen_lengths, pair_lengths = lengths[:, 0::2], lengths[:, 0::2] + lengths[:, 1::2]
    chosen_losses = -log_probs[:, 0::2] / jnp.maximum(chosen_lengths, 1)
    losses = -jax.nn.log_sigmoid(margins) + settings.sft_weight * chosen_losses

    is_pair = chosen_lengths > 0
    metrics = {"reward_accuracy": margins > 0, "reward_margin": margins, "chosen_loss": chosen_losses}
    sums = {name: jnp.sum(values, where=is_pair, dtype=jnp.float32) for name, values in metrics.items()}
    # A part's term, such as the experts' balancing loss, counts once a pair, as the mean over its replies.
    own_lengths = jnp.take_along_axis(pair_lengths, jnp.maximum(batch.segment_ids - 1, 0) // 2, axis=1)
    terms = loss_terms(recorded, jnp.divide(batch.weights, jnp.maximum(own_lengths, 1)))
    total = jnp.sum(losses, where=is_pair) + (0 if dropout_key is None else sum(terms.values()))
    return total, is_pair.sum(dtype=jnp.float32), sums | terms


def reply_log_probs(config: ModelConfig, params: Params, batch: Batch) -> Float[Array, "batch documents"]:
    return -_document_sums(token_losses(config, params, batch), batch.segment_ids)


def _document_sums(
    values: Float[AnyArray, "batch time"], segment_ids: Int[AnyArray, "batch time"]
) -> Float[Array, "batch documents"]:
    # A masked sum, since a scatter adds in no fixed order on a GPU.
    documents = jnp.arange(1, most_documents(segment_ids.shape[1]) + 1)
    return jnp.where(segment_ids[:, None] == documents[:, None], values[:, None], 0).sum(axis=-1)
