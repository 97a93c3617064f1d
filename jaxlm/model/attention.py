"""Multi-head, grouped-query and multi-query attention, with or without a cache."""

from flax import linen as nn
from jaxtyping import Array, Float, Int

from jaxlm.kernels.attention import Keys, Queries, attend, attention_weights
from jaxlm.kernels.masks import Mask
from jaxlm.model.cache import LayerCache
from jaxlm.model.config import ModelConfig
from jaxlm.model.layers import apply_rope, as_matrix
from jaxlm.model.linear import dense


class Attention(nn.Module):
    """For a variant, subclass this and override `attend`. It may make parameters of its own."""

    config: ModelConfig

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch time width"],
        positions: Int[Array, "batch time"],
        mask: Mask,
        cache: LayerCache | None,
    ) -> tuple[Float[Array, "batch time width"], LayerCache | None]:
        config = self.config

        def project(name: str, heads: int) -> Queries:
            flat = dense(config, heads * config.head_dim, name, bias=config.bias == "qkv")(as_matrix(x))
            return flat.reshape(*x.shape[:2], heads, config.head_dim).swapaxes(1, 2)

        queries = project("query", config.heads)
        keys = project("key", config.num_kv_heads)
        values = project("value", config.num_kv_heads)
        if config.qk_norm:
            queries = nn.RMSNorm(config.norm_epsilon, dtype=x.dtype, name="query_norm")(queries)
            keys = nn.RMSNorm(config.norm_epsilon, dtype=x.dtype, name="key_norm")(keys)
        if config.positions == "rotary":
            queries, keys = apply_rope(config, queries, positions), apply_rope(config, keys, positions)
        if cache is not None:
            assert mask.slots is not None
            keys, values = cache = cache.write(keys, values, mask.slots)
        mixed = self.attend(queries, keys, values, mask).swapaxes(1, 2).reshape(*x.shape[:2], -1)
        return dense(config, config.width, "output", residual=True)(as_matrix(mixed)).reshape(x.shape), cache

    def attend(self, queries: Queries, keys: Keys, values: Keys, mask: Mask) -> Queries:
        if self.is_mutable_collection("intermediates"):
            self.sow("intermediates", "weights", attention_weights(queries, keys, mask))
        return attend("plain" if self.is_initializing() else self.config.kernel, queries, keys, values, mask)
