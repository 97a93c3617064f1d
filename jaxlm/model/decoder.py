"""The one decoder. Training, prefill and decoding share its forward pass."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, PRNGKeyArray

from jaxlm.data import positions_in_document
from jaxlm.errors import UserError
from jaxlm.kernels.fused_attention import unless_misread
from jaxlm.kernels.masks import Mask
from jaxlm.kernels.pointwise import soft_cap
from jaxlm.kernels.products import full_precision, project_to_vocabulary
from jaxlm.model.cache import KVCache
from jaxlm.model.config import ModelConfig
from jaxlm.model.layer_loop import run_layers
from jaxlm.model.layers import Hidden, Ids, Positions, norm
from jaxlm.model.params import Params
from jaxlm.model.part_checks import requiring_own_parts
from jaxlm.model.parts import make_part, own_classes
from jaxlm.model.per_layer import given_to_block, per_layer_embeddings
from jaxlm.model.randomness import draw_together, normal_param
from jaxlm.model.sharding import constrain


class Decoder(nn.Module):
    """Tokens to final hidden states. A head, such as `logits`, decides what they are for."""

    config: ModelConfig
    depth: int | None = None
    """Stop after this many layers, and give the residual stream as it is there."""

    @nn.compact
    def __call__(
        self, tokens: Ids, positions: Ids, segment_ids: Ids, cache: KVCache | None = None
    ) -> tuple[Hidden, KVCache | None]:
        config, real = self.config, segment_ids != 0
        layers = config.layer_configs[: self.depth]
        mask = Mask(segment_ids, None if cache is None else cache.slots_for(real))
        mask, layer_caches = (mask, (None,) * len(layers)) if cache is None else cache.before_pass(mask)
        if config.long_rope:  # it goes by a document's length, which padding must not add to
            positions = jnp.where(real, positions, 0)
        with full_precision(config.compute_dtype):
            x = self.embed(tokens, positions, real)
            given = self.given_to_layers(x, tokens, real)
            x, layer_caches = run_layers(self, layers, x, positions, mask, layer_caches, given)
            if self.depth is None:
                x = constrain(norm(config, "final_norm")(x), "batch")
                self.sow("intermediates", "hidden", x)

        if cache is None:
            return unless_misread(config.kernel, x, segment_ids), None
        cache = cache.after_pass(layer_caches, real)
        invalid_rows = cache.overflowed(config.context) | cache.refuse_packed(segment_ids)
        return jnp.where(invalid_rows[:, None, None], jnp.nan, x), cache

    def embed(self, tokens: Ids, positions: Ids, real: Array) -> Hidden:
        config, first = self.config, self.config.layer(0)

        def table(name: str, rows: int) -> Float[Array, "rows width"]:
            return normal_param(self, name, config.init_std, rows, config.width)

        x = _look_up(table("embedding", config.vocab_dim), tokens, real)
        if config.scale_embedding:
            x *= config.width**0.5
        if first.parts.positions:
            x = make_part(first, "positions", Positions).embed(x, positions)
        elif config.positions == "learned":
            x += _look_up(table("position_embedding", config.context), positions, real)
        if not config.tied_head:
            table("head", config.vocab_dim)
        dropout = nn.Dropout(config.dropout, deterministic=not self.has_rng("dropout"))
        return dropout(x.astype(config.compute_dtype))

    def given_to_layers(self, x: Hidden, tokens: Ids, real: Array) -> list[dict[str, Any]]:
        """Each layer's own embeddings of the tokens, in a model that has them."""
        config = self.config
        if not config.per_layer_width:
            return [{}] * config.layers
        shape = config.vocab_dim, config.layers * config.per_layer_width
        table = normal_param(self, "per_layer_embedding", config.init_std, *shape)
        return list(map(given_to_block, per_layer_embeddings(config, x, _look_up(table, tokens, real))))


def _look_up(table: Float[Array, "rows width"], ids: Ids, real: Array) -> Hidden:
    """Embedding lookup. An id outside the table gives NaN. Padding may hold any id."""
    table = constrain(table, "vocab")  # or XLA gathers every device's part of the batch, and not the table
    return table.at[jnp.where(real, ids, 0)].get(mode="fill", wrap_negative_indices=False)


def init_params(config: ModelConfig, key: PRNGKeyArray) -> Params:
    """Random weights, in float32."""
    own_classes(config)
    return _init_params(config, key)


@functools.partial(jax.jit, static_argnums=0)
def _init_params(config: ModelConfig, key: PRNGKeyArray) -> Params:
    ones = jnp.ones((1, 1), jnp.int32)
    with requiring_own_parts(config):
        variables = Decoder(config).init(key, ones, ones - 1, ones)
    return draw_together(variables, key)


def hidden_states(
    config: ModelConfig,
    params: Params,
    tokens: Ids,
    positions: Ids | None = None,
    segment_ids: Ids | None = None,
    cache: KVCache | None = None,
    dropout_key: PRNGKeyArray | None = None,
    *,
    depth: int | None = None,
) -> tuple[Hidden, KVCache | None]:
    """The decoder's final hidden states, and the cache with these tokens in it.

    By default every token is real, and positions follow from the segments or go on from the cache.
    With a `depth`, only that many layers are computed, and the final norm is left out.
    """
    if depth is not None and (cache is not None or not 0 <= depth <= config.layers):
        raise UserError(f"A depth is from 0 to {config.layers} layers, and goes without a cache.")
    tokens = jnp.asarray(tokens)
    segment_ids = jnp.ones_like(tokens) if segment_ids is None else jnp.asarray(segment_ids)
    if positions is None:
        positions = (
            jnp.asarray(positions_in_document(segment_ids))
            if cache is None
            else cache.slots_for(segment_ids != 0)
        )
    rngs = {} if dropout_key is None else {"dropout": dropout_key}
    output: Any = Decoder(config, depth).apply(
        {"params": params}, tokens, positions, segment_ids, cache, rngs=rngs
    )
    return output


def head_matrix(config: ModelConfig, params: Params) -> Float[Array, "vocab width"]:
    return params["embedding" if config.tied_head else "head"]


def logits(
    config: ModelConfig, params: Params, hidden: Float[Array, "... width"]
) -> Float[Array, "... vocab"]:
    """The language-model head, in float32."""
    scores = project_to_vocabulary(hidden * config.logit_scale, head_matrix(config, params))
    return soft_cap(scores, config.logit_soft_cap)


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
