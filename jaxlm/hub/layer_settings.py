"""Per-layer settings in config.json: which layers have a sliding window, RoPE, experts or a QK norm."""

import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from jaxlm.errors import UserError
from jaxlm.model import ModelConfig

Settings = dict[str, Any]
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
DELTA_KEYS = {
    "key_heads": "linear_num_key_heads",
    "value_heads": "linear_num_value_heads",
    "key_size": "linear_key_head_dim",
    "value_size": "linear_value_head_dim",
    "kernel_size": "linear_conv_kernel_dim",
}


class LayerSettings(NamedTuple):
    read: Callable[[Settings, ModelConfig], dict[str, Any]]
    """The per-layer fields of ModelConfig, given config.json and the config that its other keys make."""
    write: Callable[[ModelConfig], Settings]
    """The family's per-layer keys for a config."""
    checked: tuple[str, ...] = ()
    """The keys that `read` checks itself, where other families allow only one value."""


def unsupported(key: str, value: Any, remedy: str = "Use a model without it") -> UserError:
    return UserError(f"{key} = {json.dumps(value)[:80]} is not supported. {remedy}.")


def _flagged_layers(flags: Iterable[Any]) -> tuple[int, ...] | None:
    flags = list(flags)
    return None if all(flags) else tuple(n for n, flag in enumerate(flags) if flag)


def _interval(settings: Settings, key: str, default: int) -> int:
    interval = settings.get(key, default)
    if type(interval) is not int or interval < 1:
        raise unsupported(key, interval, "Give a whole number above 0")
    return interval


def per_layer_list(
    settings: Settings, key: str, config: ModelConfig, allowed: tuple[Any, ...]
) -> list[Any] | None:
    """A list with an entry for each layer, if there is one."""
    entries = settings.get(key)
    if entries is None:
        return None
    if (
        not isinstance(entries, list)
        or len(entries) < config.layers
        or any(each not in allowed for each in entries)
    ):
        raise unsupported(key, entries, f"Give {' or '.join(map(str, allowed))} for each layer")
    return entries[: config.layers]


def read_windows(settings: Settings, config: ModelConfig, slides: Callable[[int], bool]) -> dict[str, Any]:
    """The layers with a sliding window, from `layer_types` or else from the family's rule."""
    kinds = per_layer_list(settings, "layer_types", config, (SLIDING, FULL))
    layers = _flagged_layers(kinds[n] == SLIDING if kinds else slides(n) for n in range(config.layers))
    return {"window_layers": layers} if config.window and layers != () else {"window": None}


def layer_types(config: ModelConfig) -> Settings:
    """These families build a sliding mask even if no layer uses it, so they always need a window."""
    kinds = [SLIDING if layer.window else FULL for layer in config.layer_configs]
    return {"sliding_window": config.window or config.context, "layer_types": kinds}


def _read_uniform(settings: Settings, config: ModelConfig) -> dict[str, Any]:
    """A window that the type would ignore may be what the checkpoint was trained with, so it is refused."""
    if config.window is None:
        if SLIDING in (per_layer_list(settings, "layer_types", config, (SLIDING, FULL)) or ()):
            raise unsupported("layer_types", settings["layer_types"], "This model_type has no window")
        window = settings.get("use_sliding_window", True) and settings.get("sliding_window")
        if window and window != config.context and not settings.get("layer_types"):
            raise unsupported("sliding_window", window, f"Remove it: {settings['model_type']} has none")
    return {}


def _read_phi3(settings: Settings, config: ModelConfig) -> dict[str, Any]:
    """Some checkpoints state a window that no text can fill."""
    return {"window": None} if (config.window or 0) >= settings["max_position_embeddings"] else {}


def _read_qwen(settings: Settings, config: ModelConfig) -> dict[str, Any]:
    if not settings["use_sliding_window"]:
        return {"window": None}
    first = settings["max_window_layers"]
    if type(first) is not int:
        raise unsupported("max_window_layers", first, "Give a whole number")
    return read_windows(settings, config, lambda n: n >= first)


def _write_qwen(config: ModelConfig) -> Settings:
    sliding = (
        config.select(config.window_layers) if (config.window or config.context) < config.context else ()
    )
    settings: Settings = {"use_sliding_window": bool(sliding), "max_window_layers": min(sliding, default=0)}
    return settings | layer_types(config) if 0 < len(sliding) < config.layers else settings


def _read_qwen_moe(settings: Settings, config: ModelConfig) -> dict[str, Any]:
    step, dense = _interval(settings, "decoder_sparse_step", 1), settings.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        raise unsupported("mlp_only_layers", dense, "Give a list of layers")
    return {
        "expert_layers": _flagged_layers(
            (n + 1) % step == 0 and n not in dense for n in range(config.layers)
        ),
        "window": config.window if settings["use_sliding_window"] else None,
    }


def _write_qwen_moe(config: ModelConfig) -> Settings:
    return {
        "use_sliding_window": (config.window or config.context) < config.context,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [layer.index for layer in config.layer_configs if not layer.experts],
    }


def _read_qwen3_5(settings: Settings, config: ModelConfig) -> dict[str, Any]:
    for key, only in {"attn_output_gate": True, "attention_bias": False}.items():
        if settings.get(key, only) != only:
            raise unsupported(key, settings[key])
    interval = _interval(settings, "full_attention_interval", 4)
    kinds = per_layer_list(settings, "layer_types", config, (LINEAR, FULL))
    layers = _flagged_layers(
        kinds[n] == LINEAR if kinds else (n + 1) % interval for n in range(config.layers)
    )
    sizes = {field: settings[key] for field, key in DELTA_KEYS.items() if key in settings}
    return {} if layers == () else {"delta_net": sizes, "delta_layers": layers}


def _write_qwen3_5(config: ModelConfig) -> Settings:
    sizes = config.delta_net.model_dump() if config.delta_net else {}
    kinds = [LINEAR if layer.delta_net else FULL for layer in config.layer_configs]
    return {DELTA_KEYS[field]: size for field, size in sizes.items()} | {"layer_types": kinds}


def _read_gemma3(settings: Settings, config: ModelConfig) -> dict[str, Any]:
    pattern = _interval(settings, "sliding_window_pattern", 6)
    return read_windows(settings, config, lambda n: (n + 1) % pattern > 0)


def _write_gemma3(config: ModelConfig) -> Settings:
    return layer_types(config) | {"rope_local_base_freq": config.local_rope_theta or config.rope_theta}


def _read_smollm3(settings: Settings, config: ModelConfig) -> dict[str, Any]:
    interval = _interval(settings, "no_rope_layer_interval", 4)
    # In spite of its name, the list has a 1 where a layer does rotate.
    rotates = per_layer_list(settings, "no_rope_layers", config, (0, 1)) or [
        (n + 1) % interval for n in range(config.layers)
    ]
    windows = read_windows(
        settings, config, lambda n: settings.get("use_sliding_window", False) and not rotates[n]
    )
    return windows | {"rope_layers": _flagged_layers(rotates)}


def _write_smollm3(config: ModelConfig) -> Settings:
    rotates = [int(layer.positions == "rotary") for layer in config.layer_configs]
    windows = layer_types(config) | {
        "sliding_window": config.window,
        "use_sliding_window": bool(config.window),
    }
    return windows | {"no_rope_layers": rotates}


def _read_cohere(settings: Settings, config: ModelConfig) -> dict[str, Any]:
    return _read_uniform(settings, config) | {"qk_norm": "layer" if settings.get("use_qk_norm") else False}


def _read_cohere2(settings: Settings, config: ModelConfig) -> dict[str, Any]:
    """Only the layers with a window rotate."""
    pattern = _interval(settings, "sliding_window_pattern", 4)
    windows = read_windows(settings, config, lambda n: (n + 1) % pattern > 0)
    return windows | {"rope_layers": windows.get("window_layers", ())}


UNIFORM = LayerSettings(_read_uniform, lambda config: {})
MISTRAL = LayerSettings(
    lambda settings, config: read_windows(settings, config, lambda n: True), UNIFORM.write
)
PHI3 = LayerSettings(_read_phi3, UNIFORM.write)
QWEN = LayerSettings(_read_qwen, _write_qwen)
QWEN_MOE = LayerSettings(_read_qwen_moe, _write_qwen_moe)
QWEN3_5 = LayerSettings(_read_qwen3_5, _write_qwen3_5)
GEMMA2 = LayerSettings(
    lambda settings, config: read_windows(settings, config, lambda n: n % 2 == 0), layer_types
)
GEMMA3 = LayerSettings(_read_gemma3, _write_gemma3)
SMOLLM3 = LayerSettings(_read_smollm3, _write_smollm3)
COHERE = LayerSettings(_read_cohere, lambda config: {"use_qk_norm": config.qk_norm == "layer"})
COHERE2 = LayerSettings(_read_cohere2, layer_types)
