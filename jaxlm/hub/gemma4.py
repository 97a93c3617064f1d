"""Gemma 4 in config.json: its two kinds of layer, per-layer embeddings, shared keys and experts."""

from typing import Any

from jaxlm.hub.layer_settings import (
    FULL,
    SLIDING,
    LayerSettings,
    Settings,
    layer_types,
    per_layer_list,
    read_windows,
    unsupported,
)
from jaxlm.model import ModelConfig

ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
_EXPERT_KEYS = {
    "experts": "num_experts",
    "experts_per_token": "top_k_experts",
    "expert_width": "moe_intermediate_size",
}


def _read(settings: Settings, config: ModelConfig) -> dict[str, Any]:
    if settings.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise unsupported("use_bidirectional_attention", settings["use_bidirectional_attention"])
    kinds = per_layer_list(settings, "layer_types", config, (SLIDING, FULL))
    slides = [kinds[n] == SLIDING if kinds else (n + 1) % 6 > 0 for n in range(config.layers)]
    slides[-1] = False  # as transformers insists
    full = tuple(n for n, each in enumerate(slides) if not each)
    sizes = _global_sizes(settings, full)
    fields = read_windows({}, config, slides.__getitem__) | {
        "global_layers": full,
        "global_head_size": sizes.get("head_dim", config.head_dim),
        "global_kv_heads": sizes.get("num_key_value_heads", config.num_kv_heads),
        "keys_as_values": settings.get("attention_k_eq_v", False),
        "shared_kv_layers": settings.get("num_kv_shared_layers") or None,
        "per_layer_width": settings["hidden_size_per_layer_input"] or None,
    }
    if fields["shared_kv_layers"] and settings.get("use_double_wide_mlp"):
        fields["shared_kv_mlp_width"] = 2 * config.mlp_dim
    if fields["per_layer_width"] and settings["vocab_size_per_layer_input"] != config.vocab_dim:
        raise unsupported("vocab_size_per_layer_input", settings["vocab_size_per_layer_input"])
    if settings.get("enable_moe_block"):
        if missing := [key for key in _EXPERT_KEYS.values() if not settings.get(key)]:
            raise unsupported(missing[0], settings.get(missing[0]), "Give a whole number above 0")
        fields |= {field: settings[key] for field, key in _EXPERT_KEYS.items()}
        fields |= {"experts_beside_mlp": True, "balancing_weight": 0.0}
    return fields


def _global_sizes(settings: Settings, full: tuple[int, ...]) -> Settings:
    """The keys that differ in layers without a window. Newer transformers save a table for each layer."""
    if "per_layer_config" not in settings:
        heads = settings.get("attention_k_eq_v") and settings.get("num_global_key_value_heads")
        return {"head_dim": settings["global_head_dim"]} | ({"num_key_value_heads": heads} if heads else {})
    tables = settings["per_layer_config"] or {}
    try:
        by_layer = {int(n): dict(table) for n, table in tables.items()}
    except (AttributeError, TypeError, ValueError):
        raise unsupported("per_layer_config", tables, "Give a table for each layer's index") from None
    sizes = by_layer.get(full[-1], {})
    is_known = sizes.keys() <= {"head_dim", "num_key_value_heads"}
    if not is_known or by_layer != dict.fromkeys(full if sizes else (), sizes):
        raise unsupported("per_layer_config", tables, f"Only the heads of all {FULL} layers may differ")
    return sizes


def _write(config: ModelConfig) -> Settings:
    last = config.layer(config.layers - 1)
    stretch = {"factor": config.rope_factor} if config.rope_factor != 1 else {}
    full = {"rope_theta": config.rope_theta, "partial_rotary_factor": config.rope_frequency_share}
    settings = layer_types(config) | {
        "rope_parameters": {
            SLIDING: ROPE[SLIDING] | {"rope_theta": config.local_rope_theta or config.rope_theta},
            FULL: ROPE[FULL] | full | stretch,
        },
        "global_head_dim": last.head_dim,
        "num_global_key_value_heads": last.num_kv_heads if config.keys_as_values else None,
        "attention_k_eq_v": config.keys_as_values,
        "num_kv_shared_layers": config.shared_kv_layers or 0,
        "use_double_wide_mlp": config.shared_kv_mlp_width == 2 * config.mlp_dim,
        "hidden_size_per_layer_input": config.per_layer_width or 0,
        "vocab_size_per_layer_input": config.vocab_dim,
        "enable_moe_block": config.experts_beside_mlp,
    }
    if config.experts_beside_mlp:
        sizes = config.experts, config.experts_per_token, config.expert_dim
        settings |= zip(_EXPERT_KEYS.values(), sizes, strict=True)
    return settings


LAYERS = LayerSettings(_read, _write, ("per_layer_config", "use_bidirectional_attention"))
