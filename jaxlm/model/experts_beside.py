"""Gemma 4's mixture of experts, which stands beside a dense MLP that every token passes."""

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Bool

from jaxlm.model.experts import route, run_experts
from jaxlm.model.layers import Hidden, norm
from jaxlm.model.parts import Part


class ExpertsBeside(Part):
    @nn.compact
    def __call__(self, stream: Hidden, of_mlp: Hidden, real: Bool[Array, "batch time"]) -> Hidden:
        """The MLP's output and the experts', each normed. Router and experts each norm the stream anew."""
        config = self.config
        chosen, weights = route(self, norm(config, "router_norm")(stream) * config.width**-0.5, real)
        weights *= jnp.asarray(self.param("per_expert_scale", nn.initializers.ones, config.experts))[chosen]
        mixed = run_experts(self, norm(config, "experts_norm")(stream), chosen, weights)
        return norm(config, "dense_output_norm")(of_mlp) + norm(config, "experts_output_norm")(mixed)
