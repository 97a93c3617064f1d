"""A mixture of experts after DeepSeek-V3: sigmoid routing, and one expert that all tokens share."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import linen as nn
from pydantic import NonNegativeFloat, PositiveInt

from jaxlm.model import MLP, dense, routed_experts


class SharedExperts(MLP):
    # Annotated fields are options: a config sets them, and jaxlm checks them against these types.
    experts: PositiveInt = 4
    per_token: PositiveInt = 1
    units: PositiveInt = 128
    balancing_weight: NonNegativeFloat = 0.01

    axes: ClassVar = {
        "gates": ("experts", "width", "mlp"),
        "ups": ("experts", "width", "mlp"),
        "downs": ("experts", "mlp", "width"),
    }

    @nn.compact
    def __call__(self, x, real):
        """`x` is [batch, time, width], and `real` is false at padding."""
        config = self.config
        affinities = jax.nn.sigmoid(dense(config, self.experts, "router")(x).astype(jnp.float32))
        weights, chosen = jax.lax.top_k(affinities, self.per_token)

        def row_mean(values):
            return (values * real[..., None]).sum(axis=1) / jnp.maximum(real.sum(axis=1, keepdims=True), 1)

        # With one value for each row, micro-batches and devices cannot change the result.
        load = row_mean(jax.nn.one_hot(chosen, self.experts).mean(axis=2))
        preference = row_mean(affinities / affinities.sum(axis=-1, keepdims=True))
        imbalance = self.experts * (load * preference).sum(axis=1)
        self.add_loss("balancing_loss", self.balancing_weight * imbalance)
        self.add_metric(f"largest_load/layer_{self.layer_index}", load.max(axis=1))

        def matrices(name, *shape):
            init = nn.initializers.normal(config.init_std)
            return self.param(name, init, (self.experts, *shape)).astype(x.dtype)

        gates, ups = (matrices(name, config.width, self.units) for name in ("gates", "ups"))
        downs = matrices("downs", self.units, config.width)
        routed = routed_experts(jax.nn.silu, x, chosen, weights, gates, ups, downs)

        hidden = jax.nn.silu(dense(config, self.units, "gate")(x)) * dense(config, self.units, "up")(x)
        return routed + dense(config, config.width, "down", residual=True)(hidden)

    def flops_per_token(self, length):
        """A token meets the router, the shared expert and those that it chose, but not the others."""
        return 6 * self.config.width * (self.experts + 3 * self.units * (1 + self.per_token))
