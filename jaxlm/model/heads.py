"""Heads other than the language model's: one vector for a text, and a class for it."""

from typing import Literal, NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxlm.data import positions_in_document
from jaxlm.model.config import ModelConfig
from jaxlm.model.decoder import Params, hidden_states
from jaxlm.model.layers import Hidden
from jaxlm.model.loss import hidden_and_records, loss_terms

Pooling = Literal["mean", "last"]


class LabelledBatch(NamedTuple):
    """A batch for classification: one text and one label a sequence."""

    tokens: Int[ArrayLike, "batch time"]
    real: Bool[ArrayLike, "batch time"]
    labels: Int[ArrayLike, " batch"]


def embed(
    config: ModelConfig,
    params: Params,
    tokens: Int[Array, "batch time"],
    real: Bool[Array, "batch time"],
    pooling: Pooling = "mean",
    dropout_key: PRNGKeyArray | None = None,
) -> Float[Array, "batch width"]:
    """A text embedding: the mean hidden state, or the last token's. Padding may be on either side."""
    hidden, _ = hidden_states(
        config, params, tokens, segment_ids=real.astype(jnp.int32), dropout_key=dropout_key
    )
    return _pool(hidden, real, pooling)


def _pool(hidden: Hidden, real: Bool[Array, "batch time"], pooling: Pooling) -> Float[Array, "batch width"]:
    taken = real if pooling == "mean" else real & (real.cumsum(axis=1) == real.sum(axis=1, keepdims=True))
    summed = jnp.where(taken[..., None], hidden, 0).sum(axis=1, dtype=jnp.float32)
    return summed / jnp.maximum(taken.sum(axis=1, keepdims=True), 1)


def add_classifier(config: ModelConfig, params: Params, classes: int) -> Params:
    return params | {"classifier": {"kernel": jnp.zeros((config.width, classes)), "bias": jnp.zeros(classes)}}


def class_logits(
    config: ModelConfig,
    params: Params,
    tokens: Int[Array, "batch time"],
    real: Bool[Array, "batch time"],
    dropout_key: PRNGKeyArray | None = None,
) -> Float[Array, "batch classes"]:
    return _classify(params, embed(config, params, tokens, real, dropout_key=dropout_key))


def _classify(params: Params, pooled: Float[Array, "batch width"]) -> Float[Array, "batch classes"]:
    head = params["classifier"]
    return jnp.dot(pooled, head["kernel"], precision="highest") + head["bias"]


def classification_loss(
    config: ModelConfig, params: Params, batch: LabelledBatch, dropout_key: PRNGKeyArray | None = None
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Cross-entropy over classes, as a sum and a count. A sequence of only padding is not scored."""
    tokens, real, labels = map(jnp.asarray, batch)
    segment_ids = real.astype(jnp.int32)
    positions = jnp.asarray(positions_in_document(segment_ids))
    hidden, recorded = hidden_and_records(config, params, tokens, positions, segment_ids, dropout_key)
    logits = _classify(params, _pool(hidden, real, "mean"))
    weights = real.any(axis=1).astype(jnp.float32)
    total = (weights * optax.softmax_cross_entropy_with_integer_labels(logits, labels)).sum()
    if dropout_key is not None:  # a part's term counts once a text
        total += sum(loss_terms(recorded, real / jnp.maximum(real.sum(axis=1, keepdims=True), 1)).values())
    return total, weights.sum()
