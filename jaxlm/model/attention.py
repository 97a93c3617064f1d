"""Multi-head, grouped-query and multi-query attention, with or without a cache."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from jaxlm.kernels import attention as kernels
from jaxlm.kernels.attention import Keys, Queries, Weights, dot_products
from jaxlm.kernels.masks import Mask
from jaxlm.kernels.pointwise import standardise
from jaxlm.kernels.remat import lean
from jaxlm.model.config import ModelConfig
from jaxlm.model.layers import Heads, Hidden, Ids, Positions, Rotary, rms_norm, unit_rms
from jaxlm.model.linear import dense, dense_group
from jaxlm.model.long_context import query_scales
from jaxlm.model.parts import Part, make_part
from jaxlm.model.shared_kv import borrow, lend
from jaxlm.model.slots import LayerCache


def attention_weights(queries: Queries, keys: Keys, mask: Mask) -> Weights:
    """softmax(QKᵀ/√d), over the keys that each query may read."""
    return jax.nn.softmax(mask.apply(dot_products(queries * queries.shape[-1] ** -0.5, keys)))


class Attention(Part):
    """Causal self-attention. For a variant, override `attend`.

    For another cache, override `__call__` and `empty_cache`.
    """

    @nn.compact
    def __call__(self, x: Hidden, positions: Ids, mask: Mask, cache: Any) -> tuple[Hidden, Any]:
        config, size = self.config, self.config.head_dim
        features = {name: heads * size for name, heads in config.projected_heads.items()}
        queries, *own = (
            flat.reshape(*x.shape[:2], -1, size).swapaxes(1, 2)
            for flat in dense_group(config, x, features, bias=config.bias == "qkv")
        )
        if config.attention_gate:  # each head has its query, and then its gate
            queries, gates = queries[:, ::2], queries[:, 1::2]
        if config.qk_norm:
            queries = QKNorm(config, name="query_norm")(queries)
        if config.attention_scalar not in (None, size):  # in the queries, so that every kernel has it
            queries *= (size / config.attention_scalar) ** 0.5

        encoding = make_part(config, "positions", Rotary if config.positions == "rotary" else Positions)
        queries = encoding.rotate(queries, positions)
        if config.yarn:
            queries = (queries * query_scales(config.yarn, positions)).astype(queries.dtype)
        if config.shared_kv_layers:
            keys, values = borrow(self, queries)
        else:
            keys, values = _normed(config, own[0], own[-1])
            keys = encoding.rotate(keys, positions)
            if cache is not None:
                keys, values = cache = cache.write(keys, values, mask.slots)
            lend(self, keys, values)
        bias = encoding.bias(mask.distances(keys.shape[2]))
        if bias is not None:
            mask = dataclasses.replace(mask, bias=bias)

        mixed = self.attend(queries, keys, values, mask)
        if config.attention_gate:
            mixed *= jax.nn.sigmoid(gates)
        mixed = mixed.swapaxes(1, 2).reshape(*x.shape[:2], -1)
        return dense(config, config.width, "output", residual=True)(mixed), cache

    def attend(self, queries: Queries, keys: Keys, values: Keys, mask: Mask) -> Queries:
        """`weighted_values(attention_weights(queries, keys, mask), values)`, by the config's kernel."""
        if self.is_mutable_collection("intermediates"):
            self.sow("intermediates", "weights", attention_weights(queries, keys, mask))
        return kernels.attend(
            "plain" if self.is_initializing() else self.config.kernel, queries, keys, values, mask
        )

    @nn.nowrap
    def empty_cache(self, batch_size: int, capacity: int) -> Any:
        """Arrays with the batch first. Those outside `Slots` or a `LayerCache` are recurrent state."""
        if self.config.shared_kv_layers:
            return ()
        shape = (batch_size, self.config.num_kv_heads, capacity, self.config.head_dim)
        return LayerCache(*(jnp.zeros(shape, self.config.compute_dtype) for _ in range(2)))


def _normed(config: ModelConfig, keys: Keys, values: Keys) -> tuple[Keys, Keys]:
    if config.qk_norm:
        keys = QKNorm(config, name="key_norm")(keys)
    if config.value_norm:
        values = lean(lambda x: unit_rms(x, config.norm_epsilon).astype(x.dtype), values)
    return keys, values


class QKNorm(Part):
    """RMSNorm within each head or over all of them, or LayerNorm with weights for each head."""

    @nn.compact
    def __call__(self, x: Heads) -> Heads:
        config, (batch, heads, time, size) = self.config, x.shape
        if config.qk_norm == "layer":
            scale = self.param("scale", nn.initializers.ones, (heads, size))
            return (standardise(x.astype(jnp.float32), config.norm_epsilon) * scale[:, None]).astype(x.dtype)
        if config.qk_norm == "full":
            joined = x.swapaxes(1, 2).reshape(batch, time, -1)
            return rms_norm(self, joined).reshape(batch, time, heads, size).swapaxes(1, 2)
        return rms_norm(self, x)
