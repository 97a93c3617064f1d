"""Convert between a checkpoint's config.json and a `ModelConfig`."""

from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict

from jaxlm.errors import UserError
from jaxlm.hub import long_context
from jaxlm.hub.families import FAMILIES, QKV, Family
from jaxlm.hub.fp8 import without_fp8
from jaxlm.hub.layer_settings import FULL, SLIDING, unsupported
from jaxlm.hub.layer_settings import Settings as Settings
from jaxlm.hub.vision import IMAGE_ROPE_KEYS, MULTIMODAL, text_settings
from jaxlm.model import ModelConfig, Params, parameter_shapes
from jaxlm.model.config import HOW_COMPUTED

# Settings that change what a model computes, each with the one value that our decoder follows.
ONLY_VALUES: dict[str, Any] = {
    "add_cross_attention": False,
    "alibi": False,
    "attention_chunk_size": None,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "is_causal": True,
    "is_encoder_decoder": False,
    "partial_rotary_factor": 1.0,
    "per_layer_config": {},
    "pruned_heads": {},
    "qk_layernorm": False,
    "quantization_config": None,
    "rope_interleaved": False,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "use_bidirectional_attention": False,
    "use_parallel_residual": False,
}
LLAMA3_KEYS = {
    "factor": "factor",
    "low_frequency_factor": "low_freq_factor",
    "high_frequency_factor": "high_freq_factor",
    "original_context": "original_max_position_embeddings",
}


def to_model_config(settings: Settings) -> ModelConfig:
    """Read config.json. A setting that the decoder cannot follow is refused by name."""
    settings = without_fp8(text_settings(settings))
    model_type = str(settings.get("model_type"))
    if model_type not in FAMILIES:
        raise unsupported(
            "model_type", settings.get("model_type"), f"Use one of {', '.join([*FAMILIES | MULTIMODAL])}"
        )
    family = FAMILIES[model_type]
    settings = family.defaults | settings
    if "num_local_experts" in settings:  # transformers 5's name
        settings["num_experts"] = settings["num_local_experts"]
    for key, only in ONLY_VALUES.items():
        if settings.get(key) not in (only, None) and key not in (
            *family.keys.values(),
            *family.layers.checked,
        ):
            raise unsupported(key, settings[key])
    if _needs_own_code(settings.get("auto_map"), family):
        raise unsupported("auto_map", settings["auto_map"], "Use a model that needs no code of its own")
    if missing := [key for key in family.keys.values() if key not in settings]:
        raise UserError(f"{missing[0]} is missing. Add it, or fetch the file again.")

    fields = {field: settings[key] for field, key in family.keys.items()} | family.fixed
    if str(fields["mlp"]) not in family.activations:
        raise unsupported(family.keys["mlp"], fields["mlp"])
    fields["mlp"] = family.activations[fields["mlp"]]
    biased = family.biased_modules(settings)
    fields["bias"] = "none" if not biased else "qkv" if biased == QKV else "all"
    if family.positions == "rotary":
        fields |= (
            _read_local_and_global_rope(settings, family)
            if "rope_local_base_freq" in family.defaults
            else _read_rope(settings, family)
        )
    return ModelConfig.parse(fields | family.layers.read(settings, ModelConfig.parse(fields)))


def _needs_own_code(auto_map: Any, family: Family) -> bool:
    if family.bundled_code and isinstance(auto_map, dict):
        auto_map = [name for name, code in auto_map.items() if family.bundled_code not in str(code)]
    return "AutoModel" in str(auto_map)


def _read_local_and_global_rope(settings: Settings, family: Family) -> dict[str, Any]:
    """Gemma's two RoPE bases. Transformers 5 keeps a table for each type of layer."""
    tables = settings.get("rope_parameters") or family.defaults.get("rope_parameters", {})
    if not isinstance(tables, dict) or not tables.keys() <= {FULL, SLIDING}:
        raise unsupported("rope_parameters", tables, f"Give a table for {FULL} and one for {SLIDING}")
    local = _read_rope(
        {"rope_theta": settings["rope_local_base_freq"], "rope_parameters": tables.get(SLIDING)}, family
    )
    if local["rope_scaling"] or local["rope_factor"] != 1 or local.get("rope_frequency_share", 1) != 1:
        raise unsupported(f"rope_parameters.{SLIDING}", tables[SLIDING])
    return _read_rope(settings | {"rope_parameters": tables.get(FULL)}, family) | {
        "local_rope_theta": local["rope_theta"]
    }


def _read_rope(settings: Settings, family: Family) -> dict[str, Any]:
    """RoPE's base and scaling. Transformers 4 has a key for each, and 5 has `rope_parameters`."""
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    if not isinstance(settings.get(key) or {}, dict):
        raise unsupported(key, settings[key])
    rope = dict(settings.get(key) or {})
    theta = rope.pop("rope_theta", settings.get("rope_theta", 10_000.0))
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    if "longrope" in family.rope_types and kind in ("su", "yarn"):  # its names in early checkpoints
        kind = "longrope"
    if kind not in ("default", *family.rope_types):
        raise unsupported(f"{key}.rope_type", kind)
    fields = {"rope_theta": theta, "rope_scaling": None, "rope_factor": 1.0}
    if share := family.keys.get("rope_share"):
        fields["rope_share"] = rope.pop(share, settings[share])
    if settings.get("model_type") == "qwen3_5_text":
        rope = {name: value for name, value in rope.items() if name not in IMAGE_ROPE_KEYS}
    if kind == "linear":
        fields["rope_factor"] = rope.pop("factor", None)
    elif kind == "proportional":
        fields["rope_factor"] = rope.pop("factor", 1.0)
        fields["rope_frequency_share"] = rope.pop("partial_rotary_factor", 1.0)
    elif kind == "yarn":
        fields |= long_context.read_yarn(rope, settings)
    elif kind == "longrope":
        fields |= long_context.read_long_rope(rope, settings)
    elif kind == "llama3":
        scaling = {field: rope.pop(name, None) for field, name in LLAMA3_KEYS.items()}
        scaling["original_context"] = settings.get(
            LLAMA3_KEYS["original_context"],
            scaling["original_context"] or settings.get("max_position_embeddings"),
        )
        fields["rope_scaling"] = scaling
    for name, value in rope.items():
        if value not in (ONLY_VALUES.get(name), None):
            raise unsupported(f"{key}.{name}", value)
    return fields


def to_settings(
    config: ModelConfig,
    zero_biases: frozenset[str] = frozenset(),
    last_resort: str | None = None,
    preferred: str | None = None,
) -> Settings:
    """The config.json of the nearest family that computes just what `config` does.

    The modules in `zero_biases` may lose their bias: loading fills in zeros where a family has none.
    The `preferred` family is taken if it fits.
    """
    refuse_own_code(config)
    config = long_context.as_published(config)
    biased = frozenset() if config.bias == "none" else modules_with_bias(parameter_shapes(config))
    candidates = [
        _family_settings(config, biased, model_type, family)
        for model_type, family in FAMILIES.items()
        if (family.positions, family.norm) == (config.positions, config.norm)
        and config.mlp in family.activations.values()
        and (config.experts or "experts" not in family.keys)
        and (config.yarn or "yarn" not in family.rope_types)
        and all(
            getattr(config, flag) or flag not in family.fixed for flag in ("attention_gate", "value_norm")
        )
    ]
    if not candidates:
        raise UserError(
            f"Nothing exports with model.positions = {config.positions!r}, model.norm = {config.norm!r} "
            f"and model.mlp = {config.mlp!r}. Change one of them, or share the run folder."
        )

    def cost(settings: Settings) -> tuple[int, ...]:
        family = FAMILIES[settings["model_type"]]
        lost, biases = _lost_fields(config, settings, biased - zero_biases), family.biased_modules(settings)
        avoided = family.last_resort, settings["model_type"] == last_resort
        return len(lost), len(biased - biases), settings["model_type"] != preferred, *avoided, len(biases)

    best = min(candidates, key=cost)
    if lost := _lost_fields(config, best, biased - zero_biases):
        named = ", ".join(f"model.{field} = {getattr(config, field)!r}" for field in lost)
        raise UserError(
            f"This architecture would export as {best['model_type']}, which cannot have {named}. "
            "Train without that, or share the run folder."
        )
    return best


def refuse_own_code(config: ModelConfig, runtime: str = "transformers") -> None:
    for own in config.user_code:
        raise UserError(f"{own!r} is your own code, which {runtime} lacks. Share the run folder.")


def _family_settings(
    config: ModelConfig, biased: frozenset[str], model_type: str, family: Family
) -> Settings:
    """The config.json of one family, with as much of `config` as it has keys for."""
    fields = config.model_dump() | _explicit_sizes(config)
    fields["mlp"] = next(name for name, mlp in family.activations.items() if mlp == config.mlp)
    settings: Settings = {"architectures": [family.architecture], "model_type": model_type}
    settings |= {key: fields[field] for field, key in family.keys.items()}
    settings |= {key: bool(modules & biased) for key, modules in family.bias_switches.items()}
    settings |= {
        key: only for key, only in ONLY_VALUES.items() if key in family.defaults.keys() - settings.keys()
    }
    settings |= family.layers.write(config)
    if family.positions == "learned":
        return settings | {"embd_pdrop": config.dropout, "resid_pdrop": config.dropout, "attn_pdrop": 0.0}
    # The older spelling, which transformers 4 and 5 both read.
    settings["rope_theta"] = config.rope_theta
    if config.yarn and "yarn" in family.rope_types:
        settings |= long_context.write_yarn(config.yarn, config.rope_theta)
    if config.long_rope and "longrope" in family.rope_types:
        settings |= long_context.write_long_rope(config.long_rope)
    if config.rope_factor != 1 and "linear" in family.rope_types:
        settings["rope_scaling"] = {"rope_type": "linear", "factor": config.rope_factor}
    scaling = config.rope_scaling
    if scaling and "llama3" in family.rope_types:
        stretch = {key: getattr(scaling, field) for field, key in LLAMA3_KEYS.items()}
        settings["rope_scaling"] = {"rope_type": "llama3", **stretch}
    return settings


def _lost_fields(config: ModelConfig, settings: Settings, needed_biases: frozenset[str]) -> list[str]:
    """The fields that would change on the way to `settings` and back."""
    family = FAMILIES[settings["model_type"]]
    if family.needs_even_heads and config.width % config.heads:
        return ["head_size"]
    ours, theirs = _behaviour(config), _behaviour(to_model_config(settings))
    lost = [field for field in ours if ours[field] != theirs[field]]
    return lost if needed_biases <= family.biased_modules(settings) else [*lost, "bias"]


def _explicit_sizes(config: ModelConfig) -> dict[str, Any]:
    """The sizes that a config may leave unset, with their values."""
    longest = config.long_rope.extended_context if config.long_rope else config.context
    return {
        "kv_heads": config.num_kv_heads,
        "head_size": config.head_dim,
        "mlp_width": config.mlp_dim,
        "expert_width": config.expert_dim,
        "attention_scalar": config.attention_scalar or config.head_dim,
        "window": config.window if config.window and config.window < longest else None,
    }


def _behaviour(config: ModelConfig) -> dict[str, Any]:
    """The fields that decide the logits, biases apart, with a value for each layer."""
    ignored = {"index", "bias", "dropout", "init_std", "dtype", "balancing_weight", *HOW_COMPUTED}
    # These are applied per layer.
    ignored |= {f"{name}_layers" for name in ("window", "rope", "expert", "delta", "global")}
    ignored |= {"local_rope_theta", "global_head_size", "global_kv_heads", "shared_kv_mlp_width", "lends_kv"}
    layers = []
    for layer in config.layer_configs:
        unused = set() if layer.experts else {"experts_per_token", "expert_width", "normalize_router"}
        if layer.positions != "rotary":
            unused |= {"rope_theta", "rope_scaling", "rope_factor", "rope_interleaved"}
        layers.append(layer.model_dump(exclude=ignored) | _explicit_sizes(layer) | dict.fromkeys(unused))
    return {field: [layer[field] for layer in layers] for field in layers[0]}


def modules_with_bias(params: Params) -> frozenset[str]:
    return frozenset(path[-2] for path in flatten_dict(params) if path[-1] == "bias")


def modules_using_bias(params: Params) -> frozenset[str]:
    """The modules whose biases are not all zero."""
    flat = flatten_dict(params)
    return frozenset(path[-2] for path, leaf in flat.items() if path[-1] == "bias" and np.asarray(leaf).any())
