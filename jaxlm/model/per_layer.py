"""Per-layer embeddings, as in the small Gemma 4: each layer is given the token again, through a gate."""

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from jaxlm.model.config import ModelConfig
from jaxlm.model.layers import ACTIVATIONS, Hidden, norm
from jaxlm.model.linear import dense
from jaxlm.model.parts import GIVEN, Part

Embeddings = Float[Array, "batch time per_layer_width"]


def per_layer_embeddings(
    config: ModelConfig, x: Hidden, looked_up: Float[Array, "batch time all_layers"]
) -> tuple[Embeddings, ...]:
    """For each layer, its part of the token's own entry, mixed with a projection of the main embedding."""
    by_layer = (*x.shape[:2], config.layers, -1)
    projected = dense(config, looked_up.shape[-1], "per_layer_projection")(x) * config.width**-0.5
    projected = norm(config, "per_layer_norm")(projected.reshape(by_layer))
    mixed = (projected + looked_up.reshape(by_layer) * projected.shape[-1] ** 0.5) * 0.5**0.5
    return jnp.unstack(mixed.astype(x.dtype), axis=2)


def given_to_block(embeddings: Embeddings) -> dict[str, dict[str, Embeddings]]:
    return {"per_layer": {"embeddings": embeddings}}


class PerLayerEmbedding(Part):
    @nn.compact
    def __call__(self, x: Hidden) -> Hidden:
        """What the layer's embedding adds to the residual stream."""
        config = self.config
        assert config.per_layer_width
        gate = ACTIVATIONS[config.mlp](dense(config, config.per_layer_width, "embedding_gate")(x))
        embeddings = 1 if self.is_initializing() else self.variables[GIVEN]["embeddings"]
        added = dense(config, config.width, "embedding_output", residual=True)(gate * embeddings)
        return norm(config, "embedding_output_norm")(added)
