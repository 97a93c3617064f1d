"""Cross-entropy as a sum and a count, so that callers divide once."""

import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaxlm.data import Batch
from jaxlm.kernels.loss import LOGITS_AT_ONCE, Labels, PerToken, Scalar, chunked_losses, summed_loss
from jaxlm.model.config import ModelConfig
from jaxlm.model.decoder import Hidden, Params, head_matrix, hidden_states


def cross_entropy(
    config: ModelConfig,
    params: Params,
    batch: Batch,
    dropout_key: PRNGKeyArray | None = None,
    logits_at_once: int = LOGITS_AT_ONCE,
) -> tuple[Scalar, Scalar]:
    """The summed loss and the number of scored labels. A loss of your own takes the first four arguments."""
    hidden, labels, weights = _read(config, params, batch, dropout_key)
    return summed_loss(logits_at_once, head_matrix(config, params), hidden, labels, weights), weights.sum()


def token_losses(
    config: ModelConfig,
    params: Params,
    batch: Batch,
    dropout_key: PRNGKeyArray | None = None,
    logits_at_once: int = LOGITS_AT_ONCE,
) -> PerToken:
    """Each label's negative log-probability in nats, times its weight."""
    hidden, labels, weights = _read(config, params, batch, dropout_key)
    return weights * chunked_losses(logits_at_once, head_matrix(config, params), hidden, labels)


def _read(
    config: ModelConfig, params: Params, batch: Batch, dropout_key: PRNGKeyArray | None
) -> tuple[Hidden, Labels, PerToken]:
    inputs, labels, positions, segment_ids, weights = map(jnp.asarray, batch)
    hidden, _ = hidden_states(config, params, inputs, positions, segment_ids, dropout_key=dropout_key)
    return hidden, jnp.where(weights != 0, labels, 0), weights.astype(jnp.float32)
