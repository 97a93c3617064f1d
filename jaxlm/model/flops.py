"""How much arithmetic a token takes."""

import functools

import jax

from jaxlm.model.config import LayerConfig, ModelConfig
from jaxlm.model.decoder import Params
from jaxlm.model.parts import Part, unbound_part
from jaxlm.model.shapes import parameter_shapes


@functools.lru_cache(maxsize=64)
def flops_per_token(config: ModelConfig, length: int) -> int:
    """PaLM's count, forward and backward: 6 a weight in a product, and 12·H·Q·T a layer for scores."""
    shapes = parameter_shapes(config) if config.user_code else {}
    layers = (
        _of_layer(layer, shapes.get(f"layer_{layer.index}", {}), length) for layer in config.layer_configs
    )
    return sum(layers) + 6 * config.vocab_dim * config.width


def _of_layer(config: LayerConfig, shapes: Params, length: int) -> int:
    def declared(role: str) -> int | None:
        part = unbound_part(config, role, Part)
        return part.flops_per_token(length) if isinstance(part, Part) else None

    def count(role: str, weights: int, scores: int = 0) -> int:
        if role in config.own_parts:
            weights = _matrix_weights(shapes.get(role, {}))
        return 6 * weights + scores if (own := declared(role)) is None else own

    if (whole := declared("block")) is not None:
        return whole
    attention = 2 * config.width * config.head_dim * (config.heads + config.num_kv_heads)
    scores = 12 * config.heads * config.head_dim * min(length, config.window or length)
    mlp = config.width * ((3 if config.is_gated else 2) * config.active_mlp_dim + (config.experts or 0))
    # A user's block may hold matrices of its own, and may lack either of the usual parts.
    rest = _matrix_weights({name: part for name, part in shapes.items() if name not in ("attention", "mlp")})
    parts = {"attention": count("attention", attention, scores), "mlp": count("mlp", mlp)}
    return 6 * rest + sum(flops for role, flops in parts.items() if not config.parts.block or role in shapes)


def _matrix_weights(shapes: Params) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(shapes) if leaf.ndim >= 2)
