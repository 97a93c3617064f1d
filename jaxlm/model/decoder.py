"""The one decoder. Training, prefill and decoding share its forward pass."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxlm.config import import_object
from jaxlm.data import positions_in_document
from jaxlm.errors import UserError
from jaxlm.kernels.masks import Mask
from jaxlm.kernels.products import project_to_vocabulary
from jaxlm.model.attention import Attention
from jaxlm.model.cache import KVCache, LayerCache
from jaxlm.model.config import ModelConfig
from jaxlm.model.layers import MLP, norm
from jaxlm.model.sharding import constrain

Params = dict[str, Any]
Hidden = Float[Array, "batch time width"]
Ids = Int[Array, "batch time"]


class Block(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(
        self, x: Hidden, positions: Ids, mask: Mask, cache: LayerCache | None
    ) -> tuple[Hidden, LayerCache | None]:
        config = self.config
        attention = (import_object(config.attention) if config.attention else Attention)(
            config, name="attention"
        )
        dropout = nn.Dropout(config.dropout, deterministic=not self.has_rng("dropout"))
        attended, cache = attention(norm(config, "attention_norm")(x), positions, mask, cache)
        x = x + dropout(attended)
        x = x + dropout(MLP(config, name="mlp")(norm(config, "mlp_norm")(x)))
        return x, cache


class Decoder(nn.Module):
    """Tokens to final hidden states. A head, such as `logits`, decides what they are for."""

    config: ModelConfig

    @nn.compact
    def __call__(
        self, tokens: Ids, positions: Ids, segment_ids: Ids, cache: KVCache | None = None
    ) -> tuple[Hidden, KVCache | None]:
        config, real = self.config, segment_ids != 0
        init = nn.initializers.normal(config.init_std)
        x = _look_up(self.param("embedding", init, (config.vocab_dim, config.width)), tokens, real)
        if config.positions == "learned":
            x += _look_up(
                self.param("position_embedding", init, (config.context, config.width)), positions, real
            )
        if not config.tied_head:
            self.param("head", init, (config.vocab_dim, config.width))
        x = nn.Dropout(config.dropout, deterministic=not self.has_rng("dropout"))(
            x.astype(config.compute_dtype)
        )

        mask = Mask(segment_ids, None if cache is None else cache.slots_for(real), config.window)
        block = import_object(config.block) if config.block else Block
        if config.remat and cache is None:
            block = nn.remat(block)
        records_intermediates = self.is_initializing() or self.is_mutable_collection("intermediates")
        can_share_trace = cache is not None and not (
            config.block or config.attention or config.dropout or records_intermediates
        )
        written: list[Any] = []
        for index, layer in enumerate([None] * config.layers if cache is None else cache.layers):
            x = constrain(x, "batch")
            self.sow("intermediates", "hidden", x)
            name = f"layer_{index}"
            if can_share_trace:
                x, layer = _apply_block(config, self.get_variable("params", name), x, positions, mask, layer)
            else:
                x, layer = block(config, name=name)(x, positions, mask, layer)
            written.append(layer)
        x = constrain(norm(config, "final_norm")(x), "batch")
        self.sow("intermediates", "hidden", x)

        if cache is None:
            return x, None
        cache = KVCache(tuple(written), cache.lengths + real.sum(axis=1))
        invalid_rows = cache.overflowed(config.context) | _packed_rows(segment_ids)
        return jnp.where(invalid_rows[:, None, None], jnp.nan, x), cache


def _packed_rows(segment_ids: Ids) -> Bool[Array, " batch"]:
    """Which rows hold several documents, which a cache cannot keep apart. Outside `jit`, that is an error."""
    packed = ((segment_ids != 0) & (segment_ids != segment_ids.max(axis=1, keepdims=True))).any(axis=1)
    if not isinstance(packed, jax.core.Tracer) and packed.any():
        raise UserError("A cache holds one document a row. Give each its own row, or leave the cache out.")
    return packed


@functools.partial(jax.jit, static_argnums=0)
def _apply_block(config: ModelConfig, params: Params, *inputs: Any) -> Any:
    """Traced once for all layers, which saves seconds whenever a process starts to generate."""
    return Block(config, parent=None).apply({"params": params}, *inputs)


def _look_up(table: Float[Array, "rows width"], ids: Ids, real: Array) -> Hidden:
    """An id outside the table gives NaN, not a neighbour's row. Padding may hold any id."""
    table = constrain(table, "vocab")  # or XLA gathers every device's rows of the batch, and not the table
    return table.at[jnp.where(real, ids, 0)].get(mode="fill", wrap_negative_indices=False)


@functools.partial(jax.jit, static_argnums=0)
def init_params(config: ModelConfig, key: PRNGKeyArray) -> Params:
    ones = jnp.ones((1, 1), jnp.int32)
    return Decoder(config).init(key, ones, ones - 1, ones)["params"]


def hidden_states(
    config: ModelConfig,
    params: Params,
    tokens: Ids,
    positions: Ids | None = None,
    segment_ids: Ids | None = None,
    cache: KVCache | None = None,
    dropout_key: PRNGKeyArray | None = None,
) -> tuple[Hidden, KVCache | None]:
    """By default every token is real, and positions follow from the segments or go on from the cache."""
    tokens = jnp.asarray(tokens)
    segment_ids = jnp.ones_like(tokens) if segment_ids is None else jnp.asarray(segment_ids)
    if positions is None:
        positions = (
            jnp.asarray(positions_in_document(segment_ids))
            if cache is None
            else cache.slots_for(segment_ids != 0)
        )
    rngs = {} if dropout_key is None else {"dropout": dropout_key}
    output: Any = Decoder(config).apply({"params": params}, tokens, positions, segment_ids, cache, rngs=rngs)
    return output


def head_matrix(config: ModelConfig, params: Params) -> Float[Array, "vocab width"]:
    return params["embedding" if config.tied_head else "head"]


def logits(
    config: ModelConfig, params: Params, hidden: Float[Array, "... width"]
) -> Float[Array, "... vocab"]:
    """The language-model head, in float32."""
    return project_to_vocabulary(hidden, head_matrix(config, params))


def forward(
    config: ModelConfig,
    params: Params,
    tokens: Ids,
    positions: Ids | None = None,
    segment_ids: Ids | None = None,
    cache: KVCache | None = None,
) -> tuple[Float[Array, "batch time vocab"], KVCache | None]:
    """Logits for every position, and the cache with these tokens in it."""
    hidden, cache = hidden_states(config, params, tokens, positions, segment_ids, cache)
    return logits(config, params, hidden), cache
