"""FLOPs per token, for MFU and forecasts."""

import functools
from typing import Any

from flax.traverse_util import flatten_dict

from jaxlm.model.config import LayerConfig, ModelConfig
from jaxlm.model.decoder import Params
from jaxlm.model.parts import Part, own_classes, unbound_part
from jaxlm.model.shapes import parameter_shapes


def flops_per_token(config: ModelConfig, length: int) -> int:
    """PaLM's count, forward and backward: 6 a weight in a product, and 12·H·Q·T a layer for scores."""
    return _of_model(config, length, own_classes(config))


@functools.lru_cache(maxsize=64)
def _of_model(config: ModelConfig, length: int, classes: tuple[Any, ...]) -> int:
    shapes = parameter_shapes(config) if config.user_code else {}
    layers = (
        _of_layer(layer, shapes.get(f"layer_{layer.index}", {}), length) for layer in config.layer_configs
    )
    per_layer = 3 * config.layers * (config.per_layer_width or 0)  # the projection, the gate and the output
    return sum(layers) + 6 * (config.vocab_dim + per_layer) * config.width


def _of_layer(config: LayerConfig, shapes: Params, length: int) -> int:
    def declared(role: str) -> int | None:
        part = unbound_part(config, role, Part)
        return part.flops_per_token(length) if isinstance(part, Part) else None

    def count(role: str, weights: int, scores: int = 0) -> int:
        if role in config.own_parts:
            weights = _matrix_weights(config, shapes.get(role, {}))
        own = declared(role)
        return 6 * weights + scores if own is None else own

    whole = declared("block")
    if whole is not None:
        return whole
    attention = config.width * config.head_dim * (config.heads + sum(config.projected_heads.values()))
    scores = 12 * config.heads * config.head_dim * min(length, config.window or length)
    if sizes := config.delta_net:
        attention = config.width * (sizes.channels + 2 * sizes.value_width + 2 * sizes.value_heads)
        scores = 18 * sizes.value_width * sizes.key_size  # three products with the state
    mlp = config.width * ((3 if config.is_gated else 2) * config.active_mlp_dim + (config.experts or 0))
    # A user's block may hold matrices of its own, and may lack either of the usual parts.
    ours = {"experts": config.experts_beside_mlp, "per_layer": config.per_layer_width}
    counted = {"attention", "mlp", *filter(ours.get, ours)}
    rest = _matrix_weights(config, {name: shapes[name] for name in shapes.keys() - counted})
    parts = {"attention": count("attention", attention, scores), "mlp": count("mlp", mlp)}
    return 6 * rest + sum(flops for role, flops in parts.items() if not config.parts.block or role in shapes)


def _matrix_weights(config: ModelConfig, shapes: Params) -> int:
    """The number of matrix weights that a token uses. Of experts, only the chosen ones count."""
    return sum(
        leaf.size // config.experts * config.experts_per_token
        if config.experts and name in ("expert_gate", "expert_up", "expert_down")
        else leaf.size
        for (*_, name), leaf in flatten_dict(shapes).items()
        if leaf.ndim >= 2
    )
