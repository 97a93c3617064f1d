"""Unlikelihood training (Welleck et al. 2020): next-token prediction that also learns what not to say."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaxlm.data import Batch
from jaxlm.model import ModelConfig, Params
from jaxlm.model.loss import loss_terms, token_losses_and_records
from jaxlm.objectives.next_token import NextToken
from jaxlm.train.step import LossResult

MARGIN = 5.0
"""In nats. The paper's loss has none, and lets go of a token that greedy decoding would still choose."""
LEAST_DOUBT = 1e-5
"""Added to 1 − p, so that the loss of a sure token is finite."""


class Unlikelihood(NextToken):
    """−log p for a label of positive weight, and log(1 + exp(MARGIN)·p ÷ (1 − p)) for a negative one."""

    def loss(
        self, config: ModelConfig, params: Params, frozen: Any, batch: Batch, key: PRNGKeyArray | None
    ) -> LossResult:
        weights, is_scored = jnp.abs(batch.weights), batch.weights != 0
        losses, recorded = token_losses_and_records(config, params, batch._replace(weights=is_scored), key)
        log_odds = -losses - jnp.log(LEAST_DOUBT - jnp.expm1(-jnp.maximum(losses, 0)))
        unlikely = jax.nn.softplus(log_odds + MARGIN)
        total = jnp.sum(weights * jnp.where(batch.weights < 0, unlikely, losses))
        terms = loss_terms(recorded, weights)
        return total + sum(terms.values()) * (key is not None), weights.sum(), terms
