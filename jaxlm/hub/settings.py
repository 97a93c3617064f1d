"""config.json to a `ModelConfig`, and back."""

import json
from typing import Any

from jaxlm.errors import UserError
from jaxlm.hub.families import ATTENTION, FAMILIES, MLP, NORMS, QKV, WINDOW_SWITCHES, Family
from jaxlm.model import ModelConfig

Settings = dict[str, Any]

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
    "use_parallel_residual": False,
}
LLAMA3_KEYS = {
    "factor": "factor",
    "low_frequency_factor": "low_freq_factor",
    "high_frequency_factor": "high_freq_factor",
    "original_context": "original_max_position_embeddings",
}


def to_model_config(settings: Settings) -> ModelConfig:
    if (model_type := str(settings.get("model_type"))) not in FAMILIES:
        raise _unsupported("model_type", settings.get("model_type"), f"Use one of {', '.join(FAMILIES)}")
    family = FAMILIES[model_type]
    settings = family.defaults | settings
    for key, only in ONLY_VALUES.items():
        if settings.get(key) not in (only, None):
            raise _unsupported(key, settings[key])
    if "AutoModel" in str(settings.get("auto_map")):
        raise _unsupported("auto_map", settings["auto_map"], "Use a model that needs no code of its own")
    if missing := [key for key in family.keys.values() if key not in settings]:
        raise UserError(f"{missing[0]} is missing. Add it, or fetch the file again.")

    fields = {field: settings[key] for field, key in family.keys.items()}
    fields |= {"norm": family.norm, "positions": family.positions, "qk_norm": family.qk_norm}
    if str(fields["mlp"]) not in family.activations:
        raise _unsupported(family.keys["mlp"], fields["mlp"])
    fields["mlp"] = family.activations[fields["mlp"]]
    biased = family.biased_modules(settings)
    fields["bias"] = "none" if not biased else "qkv" if biased == QKV else "all"
    if family.positions == "rotary":
        fields |= _read_rope(settings)
    config = ModelConfig.parse(fields)
    slides = _slides(settings, family, config)
    if slides and "window" not in family.keys and settings["sliding_window"] != config.context:
        raise _unsupported("sliding_window", settings["sliding_window"], f"Remove it: {model_type} has none")
    return config if slides else config.model_copy(update={"window": None})


def _read_rope(settings: Settings) -> dict[str, Any]:
    """Transformers 4 writes `rope_theta` and `rope_scaling`; 5 puts both in `rope_parameters`."""
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    if not isinstance(settings.get(key) or {}, dict):
        raise _unsupported(key, settings[key])
    rope = dict(settings.get(key) or {})
    theta = rope.pop("rope_theta", settings.get("rope_theta", 10_000.0))
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    scaling = None
    if kind == "llama3":
        scaling = {field: rope.pop(name, None) for field, name in LLAMA3_KEYS.items()}
        scaling["original_context"] = settings.get(
            LLAMA3_KEYS["original_context"],
            scaling["original_context"] or settings["max_position_embeddings"],
        )
    elif kind != "default":
        raise _unsupported(f"{key}.rope_type", kind)
    for name, value in rope.items():
        if value not in (ONLY_VALUES.get(name), None):
            raise _unsupported(f"{key}.{name}", value)
    return {"rope_theta": theta, "rope_scaling": scaling}


def _slides(settings: Settings, family: Family, config: ModelConfig) -> bool:
    """Whether a window applies. Transformers can choose layer by layer, and our decoder has one for all."""
    if "window" in family.keys:  # a converted checkpoint may keep switches that its new type does not obey
        ignored = WINDOW_SWITCHES - family.window_switches
        settings = {key: value for key, value in settings.items() if key not in ignored}
    enabled = bool(settings.get("sliding_window") and settings.get("use_sliding_window", True))
    if kinds := settings.get("layer_types"):
        if kinds not in (["full_attention"] * config.layers, ["sliding_attention"] * config.layers):
            raise _unsupported("layer_types", kinds, "Use a model whose layers are alike")
        return enabled and kinds[0] == "sliding_attention"
    first_sliding = settings.get("max_window_layers", 0)
    if enabled and first_sliding in range(1, config.layers):
        raise _unsupported("max_window_layers", first_sliding, "Use a model whose layers are alike")
    return enabled and first_sliding == 0


def _unsupported(key: str, value: Any, remedy: str = "Use a model without it") -> UserError:
    return UserError(f"{key} = {json.dumps(value)[:80]} is not supported. {remedy}.")


def to_settings(
    config: ModelConfig, zero_biases: frozenset[str] = frozenset(), last_resort: str | None = None
) -> Settings:
    """The config.json of the nearest family that computes just what `config` does.

    If need be, the modules in `zero_biases` lose their bias, as those that gained one in loading must.
    """
    refuse_own_code(config)
    candidates = [
        _describe(config, model_type, family)
        for model_type, family in FAMILIES.items()
        if (family.positions, family.norm) == (config.positions, config.norm)
        and config.mlp in family.activations.values()
    ]
    if not candidates:
        raise UserError(
            f"Nothing exports with model.positions = {config.positions!r}, model.norm = {config.norm!r} "
            f"and model.mlp = {config.mlp!r}. Train with rotary positions, or share the run folder."
        )

    def cost(settings: Settings) -> tuple[int, int, bool, int]:
        biases = FAMILIES[settings["model_type"]].biased_modules(settings)
        lost, dropped = _lost(config, settings, zero_biases), _biased(config) - biases
        return len(lost), len(dropped), settings["model_type"] == last_resort, len(biases)

    best = min(candidates, key=cost)
    if lost := _lost(config, best, zero_biases):
        named = ", ".join(f"model.{field} = {getattr(config, field)!r}" for field in lost)
        raise UserError(
            f"This architecture would export as {best['model_type']}, which cannot have {named}. "
            "Train without that, or share the run folder."
        )
    return best


def refuse_own_code(config: ModelConfig) -> None:
    for own in config.user_code:
        raise UserError(f"{own} is your own code, which transformers lacks. Share the run folder.")


def _describe(config: ModelConfig, model_type: str, family: Family) -> Settings:
    """As much of `config` as the family can say."""
    fields = _behaviour(config)
    fields["mlp"] = next(name for name, mlp in family.activations.items() if mlp == config.mlp)
    settings: Settings = {"architectures": [family.architecture], "model_type": model_type}
    settings |= {key: fields[field] for field, key in family.keys.items()}
    settings |= {key: bool(modules & _biased(config)) for key, modules in family.bias_switches.items()}
    settings |= {key: only for key, only in ONLY_VALUES.items() if key in family.defaults}
    if "use_sliding_window" in family.defaults:
        settings |= {"use_sliding_window": fields["window"] is not None, "max_window_layers": 0}
    if family.positions == "learned":
        return settings | {"embd_pdrop": config.dropout, "resid_pdrop": config.dropout, "attn_pdrop": 0.0}
    # The older spelling, which transformers 4 and 5 both read.
    settings["rope_theta"] = config.rope_theta
    if scaling := config.rope_scaling:
        stretch = {key: getattr(scaling, field) for field, key in LLAMA3_KEYS.items()}
        settings["rope_scaling"] = {"rope_type": "llama3", **stretch}
    return settings


def _lost(config: ModelConfig, settings: Settings, zero_biases: frozenset[str]) -> list[str]:
    """The fields that would change on the way to `settings` and back. A bias of zeros changes nothing."""
    family = FAMILIES[settings["model_type"]]
    if family.needs_even_heads and config.width % config.heads:
        return ["head_size"]
    ours, theirs = _behaviour(config), _behaviour(to_model_config(settings))
    lost = [field for field in ours if ours[field] != theirs[field]]
    return lost if _biased(config) - zero_biases <= family.biased_modules(settings) else [*lost, "bias"]


def _behaviour(config: ModelConfig) -> dict[str, Any]:
    """The fields that decide the logits, biases apart, with every size spelt out."""
    idle = {"bias", "dropout", "init_std", "dtype", "kernel", "remat"}
    if config.positions == "learned":
        idle |= {"rope_theta", "rope_scaling"}
    window = config.window if config.window and config.window < config.context else None
    sizes = {"kv_heads": config.num_kv_heads, "head_size": config.head_dim, "mlp_width": config.mlp_dim}
    return config.model_dump(exclude=idle) | sizes | {"window": window}


def _biased(config: ModelConfig) -> frozenset[str]:
    mlp = MLP if config.mlp == "swiglu" else MLP - {"gate"}
    every = ATTENTION | mlp | (NORMS if config.norm == "layer" else frozenset())
    return {"none": frozenset[str](), "qkv": QKV, "all": every}[config.bias]
