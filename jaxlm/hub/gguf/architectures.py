"""llama.cpp's architectures as configs of the one decoder, and their hyperparameters in a GGUF file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gguf import GGUFWriter, RopeScalingType

from jaxlm.errors import UserError
from jaxlm.hub.families import ATTENTION, COHERE_BLOCK, GEMMA_BLOCK, MLP, NORMS, QKV
from jaxlm.hub.gguf import delta_net, gemma4, long_context
from jaxlm.hub.layer_settings import unsupported
from jaxlm.hub.settings import refuse_own_code
from jaxlm.model import ModelConfig

PROJECTIONS = ATTENTION | MLP


@dataclass(frozen=True)
class Architecture:
    """What llama.cpp computes for one value of `general.architecture`."""

    name: str
    traits: dict[str, Any] = field(default_factory=dict)
    """Where it differs from `LLAMA`. `...` stands for any value."""
    biases: frozenset[str] = frozenset()
    """The modules that may have a bias."""
    required_biases: frozenset[str] = frozenset()
    """The modules that must have one, if only of zeros."""
    rope_interleaved: bool = False
    has_windows: bool = False
    loads_as: dict[str, Any] = field(default_factory=dict)
    """Fields of ModelConfig for a file that is read, in the form that transformers has for the family."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """What llama.cpp assumes where a file is silent, by key."""


LLAMA: dict[str, Any] = {
    "mlp": "swiglu",
    "norm": "rms",
    "block_layout": "pre_norm",
    "positions": "rotary",
    "qk_norm": False,
    "experts": "none",
    "normalize_router": True,
    "rope_layers": "all",
    "rope_scaling": False,
    "rope_share": 1,
    "yarn": False,
    "attention_gate": False,
    "delta_net": False,
    "rope_frequency_share": 1,
    "value_norm": False,
    "global_head_size": None,
    "global_kv_heads": None,
    "keys_as_values": False,
    "shared_kv_layers": None,
    "per_layer_width": None,
    "scale_layers": False,
    "experts_beside_mlp": False,
    "long_rope": False,
    "local_rope_theta": False,
    "scale_embedding": False,
    "attention_soft_cap": False,
    "logit_soft_cap": False,
    "logit_scale": False,
    "tied_head": ...,
    "head_size": ...,
}
_EVEN = {"head_size": "width / heads"}
_GPT = _EVEN | {"mlp": "gelu", "norm": "layer"}
_GEMMA = {"mlp": "geglu", "block_layout": "sandwich", "scale_embedding": True}
_COHERE = _EVEN | {"norm": "layer", "block_layout": "parallel", "logit_scale": ..., "tied_head": True}
_GEMMA4 = _GEMMA | {"qk_norm": True, "value_norm": True}
_GEMMA4 |= dict.fromkeys(("local_rope_theta", "rope_frequency_share", "logit_soft_cap", "scale_layers"), ...)
_GEMMA4 |= dict.fromkeys(("global_head_size", "global_kv_heads", "keys_as_values"), ...)
_GEMMA4 |= dict.fromkeys(("shared_kv_layers", "per_layer_width"), ...)
_PATTERN, _LOCAL_BASE = "attention.sliding_window_pattern", "rope.freq_base_swa"
_ALL = NORMS | PROJECTIONS - {"gate"}

# An export takes the first that fits.
ARCHITECTURES = (
    Architecture("llama", {"rope_scaling": ...}, rope_interleaved=True),
    Architecture("qwen2", _EVEN, required_biases=QKV),
    Architecture("llama", {"rope_scaling": ...}, PROJECTIONS, rope_interleaved=True),
    Architecture("llama", {"rope_scaling": ..., "experts": "all"}, QKV, rope_interleaved=True),
    Architecture("smollm3", {"rope_layers": "all but each fourth"}, rope_interleaved=True),
    Architecture("qwen3", {"qk_norm": True}),
    Architecture("qwen3moe", {"qk_norm": True, "experts": "all"}),
    Architecture("olmo2", _EVEN | {"block_layout": "post_norm", "qk_norm": "full"}),
    Architecture(
        "gemma2",
        _GEMMA | {"attention_soft_cap": True, "logit_soft_cap": True, "tied_head": True},
        has_windows=True,
        loads_as=GEMMA_BLOCK,
        defaults={_PATTERN: 2, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    ),
    Architecture(
        "gemma3",
        _GEMMA | {"qk_norm": True, "local_rope_theta": ..., "logit_soft_cap": ...},
        has_windows=True,
        loads_as=GEMMA_BLOCK,
        defaults={_PATTERN: 6, _LOCAL_BASE: 10_000.0},
    ),
    Architecture(gemma4.NAME, _GEMMA4, has_windows=True, defaults={"final_logit_softcapping": 30.0}),
    Architecture(gemma4.NAME, _GEMMA4 | {"experts": "all", "experts_beside_mlp": True}, has_windows=True),
    Architecture(
        "command-r", _COHERE | {"qk_norm": "from 64 layers on"}, rope_interleaved=True, loads_as=COHERE_BLOCK
    ),
    Architecture(
        "cohere2",
        _COHERE | {"rope_layers": "windowed"},
        rope_interleaved=True,
        has_windows=True,
        loads_as=COHERE_BLOCK,
        defaults={_PATTERN: 4},
    ),
    Architecture("phi3", _EVEN | {"rope_share": ..., "long_rope": ...}),
    Architecture("mistral3", {"yarn": ...}, rope_interleaved=True),
    Architecture(
        "qwen35",
        {"qk_norm": True, "rope_share": ..., "attention_gate": True, "delta_net": "all but each nth"},
        loads_as={"norm": "offset_rms"},
    ),
    Architecture("gpt2", _GPT | {"positions": "learned"}, required_biases=_ALL),
    Architecture("starcoder2", _GPT, required_biases=_ALL),
    Architecture("stablelm", _EVEN | {"norm": "layer"}, QKV, required_biases=NORMS),
)


def choose_architecture(config: ModelConfig, biased: frozenset[str]) -> Architecture:
    """The first that computes what `config` does. `biased` names the modules with nonzero biases."""
    refuse_own_code(config, "llama.cpp")
    nearest = min(ARCHITECTURES, key=lambda each: len(_mismatches(config, biased, each)))
    if mismatches := _mismatches(config, biased, nearest):
        raise UserError(
            f"llama.cpp has no architecture for this model. The nearest, {nearest.name}, cannot follow its "
            f"{' and '.join(mismatches)}. Train without that, or export a folder."
        )
    return nearest


def _mismatches(config: ModelConfig, biased: frozenset[str], architecture: Architecture) -> list[str]:
    ours = _traits(config)
    mismatches = [
        key
        for key, value in (LLAMA | architecture.traits).items()
        if value is not ... and value not in ours[key]
    ]
    if biased - architecture.biases - architecture.required_biases:
        mismatches.append("bias")
    if config.attention_gate and config.rope_interleaved:
        mismatches.append("rope_interleaved")
    if architecture.name == gemma4.NAME:
        mismatches += gemma4.mismatches(config)
    elif architecture.has_windows and _window_period(config) is None:
        mismatches.append("window_layers")
    if (
        architecture.name == "gemma3"
        and config.window
        and not config.local_rope_theta
        and config.rope_factor != 1
    ):
        mismatches.append("rope_factor in layers with a window")
    return mismatches


def _traits(config: ModelConfig) -> dict[str, list[Any]]:
    """For each key of `LLAMA`, the values that describe the config."""
    every = config.select(None)
    rotating, expert = config.select(config.rope_layers), config.select(config.expert_layers)
    layer_sets = {
        "all": every,
        "all but each fourth": tuple(n for n in every if (n + 1) % 4),
        "windowed": _windowed(config),
    }
    flags = ("rope_scaling", "yarn", "long_rope", "local_rope_theta", "attention_soft_cap", "logit_soft_cap")
    cohere_norm = "layer" if config.layers >= 64 else False  # llama.cpp tells Command R+ by its depth
    return {key: [getattr(config, key)] for key in LLAMA} | {
        **{key: [bool(getattr(config, key))] for key in flags},
        "mlp": ["gelu" if config.mlp == "gelu_tanh" else config.mlp],
        "norm": ["rms" if config.norm == "offset_rms" else config.norm],
        "qk_norm": [config.qk_norm] + ["from 64 layers on"] * (config.qk_norm == cohere_norm),
        "experts": ["none" if not config.experts else "all" if expert == every else "some"],
        "normalize_router": [config.normalize_router or not config.experts],
        "rope_layers": [name for name, layers in layer_sets.items() if layers == rotating],
        "delta_net": ["all but each nth" if delta_net.interval(config) else bool(config.delta_net)],
        "logit_scale": [config.logit_scale != 1],
        "head_size": ["width / heads"] * (config.heads * config.head_dim == config.width),
    }


def _windowed(config: ModelConfig) -> tuple[int, ...]:
    return config.select(config.window_layers) if config.window else ()


def _window_period(config: ModelConfig) -> int | None:
    """The period n of llama.cpp's one pattern of windows, where each nth layer has full attention."""
    windowed, every = _windowed(config), config.select(None)
    period = next((n for n in every if n not in windowed), config.layers) + 1
    return period if windowed == tuple(n for n in every if (n + 1) % period) else None


def exact_context(config: ModelConfig, architecture: Architecture) -> int:
    """The longest context that llama.cpp gets right: the window's length, if it ignores the window."""
    if architecture.has_windows or not _windowed(config):
        return config.context
    return min(config.context, config.window or config.context)


def query_scale(config: ModelConfig, architecture: Architecture) -> float:
    """The factor to fold into the queries, since a file cannot state its own attention scale."""
    return (_attention_scalar(config, architecture) / (config.attention_scalar or config.head_dim)) ** 0.5


def _attention_scalar(config: ModelConfig, architecture: Architecture) -> int:
    if architecture.name == gemma4.NAME:
        return 1
    is_largest_gemma = (architecture.name, config.layers) in (("gemma2", 46), ("gemma3", 62))
    return config.width // config.heads if is_largest_gemma else config.head_dim


def write_settings(writer: GGUFWriter, config: ModelConfig, architecture: Architecture) -> None:
    def by_layer(sizes: list[int]) -> int | list[int]:
        return sizes[0] if len(set(sizes)) == 1 else sizes

    layers, has_mlp = config.layer_configs, config.experts_beside_mlp or not config.experts
    writer.add_context_length(exact_context(config, architecture))
    writer.add_block_count(config.layers)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(
        by_layer([each.mlp_dim for each in layers]) if has_mlp else config.expert_dim
    )
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(by_layer([each.num_kv_heads for each in layers]))
    writer.add_key_length(layers[-1].head_dim)
    writer.add_value_length(layers[-1].head_dim)
    (writer.add_layer_norm_eps if config.norm == "layer" else writer.add_layer_norm_rms_eps)(
        config.norm_epsilon
    )
    if config.positions == "rotary":
        writer.add_rope_dimension_count(layers[-1].rope_dim)
        writer.add_rope_freq_base(config.rope_theta)
    long_context.write_settings(writer, config)
    delta_net.write_settings(writer, config)
    if config.rope_factor != 1:
        writer.add_rope_scaling_type(RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rope_factor)
    if architecture.has_windows:
        writer.add_sliding_window(config.window or config.context)
        writer.add_rope_freq_base_swa(config.local_rope_theta or config.rope_theta)
    if architecture.name == gemma4.NAME:
        gemma4.write_settings(writer, config)
    elif architecture.has_windows:
        writer.add_sliding_window_pattern(_window_period(config) or 1)
    if config.experts:
        writer.add_expert_count(config.experts)
        writer.add_expert_used_count(config.experts_per_token)
        writer.add_expert_feed_forward_length(config.expert_dim)
    if "logit_scale" in architecture.traits:
        writer.add_logit_scale(config.logit_scale)
    if config.attention_soft_cap:
        writer.add_attn_logit_softcapping(config.attention_soft_cap)
    if config.logit_soft_cap:
        writer.add_final_logit_softcapping(config.logit_soft_cap)


# A key of the file, after the architecture's name → the field of ModelConfig that it is.
_FIELDS = {
    "context_length": "context",
    "block_count": "layers",
    "embedding_length": "width",
    "feed_forward_length": "mlp_width",
    "attention.head_count": "heads",
    "attention.head_count_kv": "kv_heads",
    "attention.key_length": "head_size",
    "attention.layer_norm_epsilon": "norm_epsilon",
    "attention.layer_norm_rms_epsilon": "norm_epsilon",
    "rope.freq_base": "rope_theta",
    "rope.scaling.factor": "rope_factor",
    "expert_count": "experts",
    "expert_used_count": "experts_per_token",
    "expert_feed_forward_length": "expert_width",
    "logit_scale": "logit_scale",
    "attn_logit_softcapping": "attention_soft_cap",
    "final_logit_softcapping": "logit_soft_cap",
}
_IGNORED = ("vocab_size", "use_parallel_residual", "rope.scaling.finetuned")


def read_settings(
    name: str, stated: dict[str, Any], tensors: Mapping[str, Any], vocab_size: int
) -> tuple[ModelConfig, Architecture]:
    """The config that computes what llama.cpp does with a file's keys. Any other key is refused by name."""
    known = {each.name: each for each in reversed(ARCHITECTURES)}
    if name not in known:
        raise unsupported("general.architecture", name, f"Use one of {', '.join(sorted(known))}")
    architecture = known[name]
    stated, traits = architecture.defaults | stated, LLAMA | architecture.traits
    fields = {key: traits[key] for key in ("norm", "block_layout", "positions", "scale_embedding")}
    if name == gemma4.NAME:
        fields |= gemma4.read_settings(stated, tensors)
    fields |= {field: value for key, field in _FIELDS.items() if (value := stated.pop(key, None))}
    if missing := [key for key in ("block_count", "embedding_length") if _FIELDS[key] not in fields]:
        raise UserError(f"{name}.{missing[0]} is missing. Fetch the file again.")
    fields |= {"vocab_size": vocab_size, "tied_head": "output.weight" not in tensors}
    fields["mlp"] = "gelu_tanh" if traits["mlp"] == "gelu" else traits["mlp"]
    biased = {tensor.split(".")[-2] for tensor in tensors if tensor.endswith(".bias")} - {"ssm_dt"}
    fields["bias"] = "none" if not biased else "qkv" if biased <= {"attn_q", "attn_k", "attn_v"} else "all"
    config = ModelConfig.parse(fields | architecture.loads_as)

    is_cohere = traits["qk_norm"] == "from 64 layers on"
    fields["qk_norm"] = (config.layers >= 64 and "layer") if is_cohere else traits["qk_norm"]
    fields["attention_scalar"] = _attention_scalar(config, architecture)
    if architecture.has_windows and name != gemma4.NAME:
        fields |= _read_windows(stated, config, traits)
    if traits["rope_layers"] != "all":
        each_fourth = tuple(n for n in range(config.layers) if (n + 1) % 4)
        fields["rope_layers"] = fields.get("window_layers", ()) if architecture.has_windows else each_fourth
    if traits["delta_net"]:
        fields |= delta_net.read_settings(stated, config)
    if traits["yarn"]:
        fields |= long_context.read_yarn(stated, config)
    if traits["long_rope"]:
        fields |= long_context.read_phi3(stated, config, tensors)
    only: dict[str, list[Any]] = {
        "attention.value_length": [config.head_dim],
        "rope.dimension_count": [config.head_dim],
    }
    only |= {"rope.scaling.type": ["none", "linear"], "attention.causal": [True]}
    for key, value in stated.items():
        if key not in _IGNORED and value not in only.get(key, ()):
            raise unsupported(f"{name}.{key}", value)
    config = ModelConfig.parse(fields | architecture.loads_as)
    if name == gemma4.NAME and (odd := gemma4.mismatches(config)):
        raise UserError(f"its {odd[0]} is not Gemma 4's. Use the model's Hugging Face folder.")
    return config, architecture


def _read_windows(stated: dict[str, Any], config: ModelConfig, traits: dict[str, Any]) -> dict[str, Any]:
    """The sliding window and its layers. Takes their keys out of `stated`."""
    window, period = stated.pop("attention.sliding_window", 0), stated.pop(_PATTERN)
    local_base = stated.pop(_LOCAL_BASE, None)
    if not isinstance(period, int) or period < 1:
        raise unsupported(_PATTERN, period)
    layers = tuple(n for n in range(config.layers) if (n + 1) % period)
    if not (window and layers):
        return {}
    has_own_base = traits["local_rope_theta"] or local_base != config.rope_theta
    return {
        "window": window,
        "window_layers": layers,
        "local_rope_theta": local_base if has_own_base else None,
    }
