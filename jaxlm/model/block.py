"""One layer of the decoder: attention and an MLP, each added to the residual stream."""

from typing import Any

import jax
from flax import linen as nn

from jaxlm.kernels.masks import Mask
from jaxlm.model.attention import Attention
from jaxlm.model.delta_net import DeltaNet
from jaxlm.model.experts import Experts
from jaxlm.model.experts_beside import ExpertsBeside
from jaxlm.model.layers import MLP, Hidden, Ids, norm
from jaxlm.model.parts import Part, empty_cache_of, make_part
from jaxlm.model.per_layer import PerLayerEmbedding

DROPOUT_KEYS = "dropout_keys"
"""A Flax collection. Keys made outside the block let layers share one trace."""


class Block(Part):
    @nn.compact
    def __call__(self, x: Hidden, positions: Ids, mask: Mask, cache: Any) -> tuple[Hidden, Any]:
        config, layout = self.config, self.config.block_layout
        attention = make_part(config, "attention", DeltaNet if config.delta_net else Attention)
        mlp = make_part(config, "mlp", Experts if config.experts and not config.experts_beside_mlp else MLP)
        dropout = nn.Dropout(config.dropout, deterministic=not self.has_rng("dropout"))

        def read(name: str, x: Hidden) -> Hidden:
            return x if layout == "post_norm" else norm(config, f"{name}_norm")(x)

        def write(name: str, y: Hidden) -> Hidden:
            y = norm(config, f"{name}_output_norm")(y) if layout in ("post_norm", "sandwich") else y
            return dropout(y, rng=self.get_variable(DROPOUT_KEYS, name))

        inputs = read("attention", x)
        attended, cache = attention(inputs, positions, mask, cache)
        x = x + write("attention", attended)
        if layout != "parallel":
            inputs = read("mlp", x)
        real = mask.segment_ids != 0
        transformed = mlp(inputs, real)
        if config.experts_beside_mlp:
            transformed = ExpertsBeside(config, name="experts")(x, transformed, real)
        x = x + write("mlp", transformed)
        if config.per_layer_width:
            x = x + PerLayerEmbedding(config, name="per_layer")(x)
        if config.scale_layers:
            x *= jax.lax.stop_gradient(self.param("layer_scale", nn.initializers.ones, 1)).astype(x.dtype)
        return x, cache

    @nn.nowrap
    def empty_cache(self, batch_size: int, capacity: int) -> Any:
        """The layer's cache, which is its attention's."""
        ours = DeltaNet if self.config.delta_net else Attention
        return empty_cache_of(self.config, "attention", ours, batch_size, capacity)
