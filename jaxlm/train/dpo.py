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
from jaxlm.model.loss import token_losses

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
    log_probs = reply_log_probs(config, params, Batch(*batch[:5]), dropout_key)
    rewards = settings.beta * (log_probs - batch.reference)
    margins = rewards[:, 0::2] - rewards[:, 1::2]
    chosen_lengths = _document_sums(batch.weights, batch.segment_ids)[:, 0::2]
    chosen_losses = -log_probs[:, 0::2] / jnp.maximum(chosen_lengths, 1)
    losses = -jax.nn.log_sigmoid(margins) + settings.sft_weight * chosen_losses

    is_pair = chosen_lengths > 0
    metrics = {"reward_accuracy": margins > 0, "reward_margin": margins, "chosen_loss": chosen_losses}
    sums = {name: jnp.sum(values, where=is_pair, dtype=jnp.float32) for name, values in metrics.items()}
    return jnp.sum(losses, where=is_pair), is_pair.sum(dtype=jnp.float32), sums


def reply_log_probs(
    config: ModelConfig, params: Params, batch: Batch, dropout_key: PRNGKeyArray | None = None
) -> Float[Array, "batch documents"]:
    return -_document_sums(token_losses(config, params, batch, dropout_key), batch.segment_ids)


def _document_sums(
    values: Float[AnyArray, "batch time"], segment_ids: Int[AnyArray, "batch time"]
) -> Float[Array, "batch documents"]:
    # A masked sum, since a scatter adds in no fixed order on a GPU.
    documents = jnp.arange(1, most_documents(segment_ids.shape[1]) + 1)
    return jnp.where(segment_ids[:, None] == documents[:, None], values[:, None], 0).sum(axis=-1)
