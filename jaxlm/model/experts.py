"""A mixture of experts: a router sends each token to a few of many gated MLPs."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Bool, Float, Int

from jaxlm.kernels.experts import Chosen, Weights, routed_experts
from jaxlm.kernels.products import full_precision
from jaxlm.model.layers import ACTIVATIONS, MLP, Hidden
from jaxlm.model.linear import Linear, init_std
from jaxlm.model.parts import Part
from jaxlm.model.randomness import normal_param


class Experts(MLP):
    @nn.compact
    def __call__(self, x: Hidden, real: Bool[Array, "batch time"] | None = None) -> Hidden:
        return run_experts(self, x, *route(self, x, jnp.ones(x.shape[:2], bool) if real is None else real))


def route(part: Part, x: Hidden, real: Bool[Array, "batch time"]) -> tuple[Chosen, Weights]:
    """Each token's experts, and their weights. The router and its loss are the part's."""
    config = part.config
    assert config.experts is not None
    with full_precision(jnp.float32):  # rounding would change which experts win
        router = Linear(config.experts, False, config.init_std, jnp.float32, name="router")
        probabilities = jax.nn.softmax(router(x))
    weights, chosen = jax.lax.top_k(probabilities, config.experts_per_token)
    if config.normalize_router:
        weights /= weights.sum(axis=-1, keepdims=True)

    imbalance = balancing_loss(probabilities, chosen, real)
    layers = len(config.select(config.expert_layers))
    part.add_loss("balancing_loss", config.balancing_weight * imbalance / layers)
    part.add_metric("expert_imbalance", imbalance / config.experts_per_token)
    return chosen, weights


def run_experts(part: Part, x: Hidden, chosen: Chosen, weights: Weights) -> Hidden:
    """The weighted sum of the chosen experts, whose matrices are the part's."""
    config = part.config

    def matrices(name: str, *shape: int, residual: bool = False) -> Array:
        assert config.experts is not None
        return normal_param(part, name, init_std(config, residual), config.experts, *shape).astype(x.dtype)

    gate = matrices("expert_gate", config.width, config.expert_dim)
    up = matrices("expert_up", config.width, config.expert_dim)
    down = matrices("expert_down", config.expert_dim, config.width, residual=True)
    return routed_experts(ACTIVATIONS[config.mlp], x, chosen, weights, gate, up, down)


def balancing_loss(
    probabilities: Float[Array, "batch time experts"],
    chosen: Int[Array, "batch time k"],
    real: Bool[Array, "batch time"],
) -> Float[Array, " batch"]:
    """Switch Transformer's load-balancing loss: experts × Σ (share of tokens) × (mean probability).

    It is k for an even load, and is taken within each sequence,
    so that micro-batches and devices do not change it.
    """
    experts = probabilities.shape[-1]
    weights = (real / jnp.maximum(real.sum(axis=1, keepdims=True), 1))[..., None]
    sent = (weights * jax.nn.one_hot(chosen, experts).sum(axis=2)).sum(axis=1)
    return experts * (sent * (weights * probabilities).sum(axis=1)).sum(axis=1)
