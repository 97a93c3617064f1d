"""Cross-entropy as a sum and a count, so that callers divide once."""

from collections import defaultdict
from typing import Any

import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jaxtyping import Array, PRNGKeyArray

from jaxlm.data import Batch
from jaxlm.errors import UserError
from jaxlm.kernels.loss import PerToken, Scalar, chunked_losses, logits_that_fit, summed_loss
from jaxlm.model.config import ModelConfig
from jaxlm.model.decoder import Decoder, Params, head_matrix
from jaxlm.model.layers import Hidden, Ids
from jaxlm.model.parts import LOSSES, METRICS

Metrics = dict[str, Scalar]
"""Sums, to be divided by the loss's count."""
Records = dict[str, Any]
"""What parts gave to `add_loss` and `add_metric` in one pass."""


def loss_and_metrics(
    config: ModelConfig,
    params: Params,
    batch: Batch,
    dropout_key: PRNGKeyArray | None = None,
    logits_at_once: int | None = None,
) -> tuple[Scalar, Scalar, Metrics]:
    """`cross_entropy`, and what the model's parts log. A loss of your own takes the first four arguments."""
    arguments, weights, recorded = _head_inputs(config, params, batch, dropout_key)
    total = summed_loss(logits_at_once or logits_that_fit(), *arguments, weights)
    terms = loss_terms(recorded, weights)
    metrics: dict[str, Any] = {
        name: sum(sums) / len(sums) for name, sums in _weighted(recorded.get(METRICS, {}), weights).items()
    }
    twice = terms.keys() & metrics.keys()
    if twice:
        raise UserError(f"{twice.pop()} names both a loss and a metric. Rename one: a loss is logged anyway.")
    if terms and dropout_key is not None:
        metrics["cross_entropy"], total = total, total + sum(terms.values())
    return total, weights.sum(), metrics | terms


def cross_entropy(
    config: ModelConfig,
    params: Params,
    batch: Batch,
    dropout_key: PRNGKeyArray | None = None,
    logits_at_once: int | None = None,
) -> tuple[Scalar, Scalar]:
    """The summed loss and the number of scored labels. With a key, as in training, parts' terms count too."""
    return loss_and_metrics(config, params, batch, dropout_key, logits_at_once)[:2]


def token_losses(
    config: ModelConfig,
    params: Params,
    batch: Batch,
    dropout_key: PRNGKeyArray | None = None,
    logits_at_once: int | None = None,
) -> PerToken:
    """Each label's negative log-probability in nats, times its weight."""
    return token_losses_and_records(config, params, batch, dropout_key, logits_at_once)[0]


def token_losses_and_records(
    config: ModelConfig,
    params: Params,
    batch: Batch,
    dropout_key: PRNGKeyArray | None = None,
    logits_at_once: int | None = None,
) -> tuple[PerToken, Records]:
    arguments, weights, recorded = _head_inputs(config, params, batch, dropout_key)
    return weights * chunked_losses(logits_at_once or logits_that_fit(), *arguments), recorded


def hidden_and_records(
    config: ModelConfig,
    params: Params,
    tokens: Ids,
    positions: Ids,
    segment_ids: Ids,
    dropout_key: PRNGKeyArray | None,
) -> tuple[Hidden, Records]:
    rngs = {} if dropout_key is None else {"dropout": dropout_key}
    mutable = [LOSSES, METRICS] if config.experts or config.user_code else []
    output: Any = Decoder(config).apply(
        {"params": params}, tokens, positions, segment_ids, rngs=rngs, mutable=mutable
    )
    (hidden, _), recorded = output
    return hidden, recorded


def loss_terms(recorded: Records, weights: PerToken) -> dict[str, Any]:
    """What parts add to a training loss, by name, summed over tokens with these weights."""
    return {name: sum(sums) for name, sums in _weighted(recorded.get(LOSSES, {}), weights).items()}


def _head_inputs(
    config: ModelConfig, params: Params, batch: Batch, dropout_key: PRNGKeyArray | None
) -> tuple[tuple[float | None, Array, Array, Array], PerToken, Records]:
    """The head's arguments (soft cap, matrix, hidden states and labels), the weights, and parts' records."""
    inputs, labels, positions, segment_ids, weights = map(jnp.asarray, batch)
    hidden, recorded = hidden_and_records(config, params, inputs, positions, segment_ids, dropout_key)
    head = config.logit_soft_cap, head_matrix(config, params), hidden * config.logit_scale
    is_scored = (weights != 0).reshape(weights.shape + (1,) * (labels.ndim - weights.ndim))
    return (*head, jnp.where(is_scored, labels, 0)), weights.astype(jnp.float32), recorded


def _weighted(collection: Any, weights: PerToken) -> dict[str, list[Any]]:
    """Each recorded value, summed over the scored tokens. A sequence's counts for each token."""
    sums = defaultdict(list)
    for (*_, name), values in flatten_dict(collection).items():
        for value in values:
            if value.shape not in ((), weights.shape[:1], weights.shape):
                raise UserError(
                    f"{name} has the shape {value.shape}. Give one number, one a sequence, or one a token."
                )
            spread = value[:, None] if value.ndim == 1 else value
            sums[name].append(jnp.where(weights != 0, weights * spread, 0).sum())
    return sums
