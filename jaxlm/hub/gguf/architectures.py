"""The architectures of llama.cpp that are configs of our decoder, and the settings that each reads."""

from dataclasses import dataclass, field
from typing import Any

from gguf import GGUFWriter, RopeScalingType

from jaxlm.errors import UserError
from jaxlm.hub.families import ATTENTION, MLP, NORMS, QKV
from jaxlm.hub.settings import refuse_own_code
from jaxlm.model import ModelConfig

PROJECTIONS = ATTENTION | MLP


@dataclass(frozen=True)
class Architecture:
    name: str
    traits: dict[str, Any] = field(default_factory=dict)
    """Where it differs from `LLAMA`. `...` stands for any value."""
    biases: frozenset[str] = frozenset()
    """The modules that may have a bias."""
    required_biases: frozenset[str] = frozenset()
    """Those that must have one, if only of zeros."""
    rope_interleaved: bool = False
    has_windows: bool = False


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
    ),
    Architecture(
        "gemma3", _GEMMA | {"qk_norm": True, "local_rope_theta": ..., "logit_soft_cap": ...}, has_windows=True
    ),
    Architecture("command-r", _COHERE | {"qk_norm": "from 64 layers on"}, rope_interleaved=True),
    Architecture("cohere2", _COHERE | {"rope_layers": "windowed"}, rope_interleaved=True, has_windows=True),
    Architecture("gpt2", _GPT | {"positions": "learned"}, required_biases=_ALL),
    Architecture("starcoder2", _GPT, required_biases=_ALL),
    Architecture("stablelm", _EVEN | {"norm": "layer"}, QKV, required_biases=NORMS),
)


def choose_architecture(config: ModelConfig, biased: frozenset[str]) -> Architecture:
    """`biased` names the modules whose biases are not all zero."""
    refuse_own_code(config, "llama.cpp")
    nearest = min(ARCHITECTURES, key=lambda each: len(_misfits(config, biased, each)))
    if misfits := _misfits(config, biased, nearest):
        raise UserError(
            f"llama.cpp has no architecture for this model. The nearest, {nearest.name}, cannot follow its "
            f"{' and '.join(misfits)}. Train without that, or export a folder."
        )
    return nearest


def _misfits(config: ModelConfig, biased: frozenset[str], architecture: Architecture) -> list[str]:
    ours = _traits(config)
    misfits = [
        key
        for key, value in (LLAMA | architecture.traits).items()
        if value is not ... and value not in ours[key]
    ]
    if biased - architecture.biases - architecture.required_biases:
        misfits.append("bias")
    if architecture.has_windows and _window_period(config) is None:
        misfits.append("window_layers")
    if (
        architecture.name == "gemma3"
        and config.window
        and not config.local_rope_theta
        and config.rope_factor != 1
    ):
        misfits.append("rope_factor in layers with a window")
    return misfits


def _traits(config: ModelConfig) -> dict[str, list[Any]]:
    """For each key of `LLAMA`, the values that describe the config."""
    every = config.select(None)
    rotating, expert = config.select(config.rope_layers), config.select(config.expert_layers)
    layer_sets = {
        "all": every,
        "all but each fourth": tuple(n for n in every if (n + 1) % 4),
        "windowed": _windowed(config),
    }
    flags = ("rope_scaling", "local_rope_theta", "attention_soft_cap", "logit_soft_cap")
    cohere_norm = "layer" if config.layers >= 64 else False  # llama.cpp tells Command R+ by its depth
    return {key: [getattr(config, key)] for key in LLAMA} | {
        **{key: [bool(getattr(config, key))] for key in flags},
        "mlp": ["gelu" if config.mlp == "gelu_tanh" else config.mlp],
        "norm": ["rms" if config.norm == "offset_rms" else config.norm],
        "qk_norm": [config.qk_norm] + ["from 64 layers on"] * (config.qk_norm == cohere_norm),
        "experts": ["none" if not config.experts else "all" if expert == every else "some"],
        "normalize_router": [config.normalize_router or not config.experts],
        "rope_layers": [name for name, layers in layer_sets.items() if layers == rotating],
        "logit_scale": [config.logit_scale != 1],
        "head_size": ["width / heads"] * (config.heads * config.head_dim == config.width),
    }


def _windowed(config: ModelConfig) -> tuple[int, ...]:
    return config.select(config.window_layers) if config.window else ()


def _window_period(config: ModelConfig) -> int | None:
    """llama.cpp knows one pattern: each layer has the window, but for the last of every so many."""
    windowed, every = _windowed(config), config.select(None)
    period = next((n for n in every if n not in windowed), config.layers) + 1
    return period if windowed == tuple(n for n in every if (n + 1) % period) else None


def exact_context(config: ModelConfig, architecture: Architecture) -> int:
    """A window that llama.cpp cannot apply makes no difference up to its own length."""
    if architecture.has_windows or not _windowed(config):
        return config.context
    return min(config.context, config.window or config.context)


def query_scale(config: ModelConfig, architecture: Architecture) -> float:
    """What the queries must carry, since llama.cpp takes its own scale from the head size or the depth."""
    is_largest_gemma = (architecture.name, config.layers) in (("gemma2", 46), ("gemma3", 62))
    theirs = config.width // config.heads if is_largest_gemma else config.head_dim
    return (theirs / (config.attention_scalar or config.head_dim)) ** 0.5


def write_settings(writer: GGUFWriter, config: ModelConfig, architecture: Architecture) -> None:
    writer.add_context_length(exact_context(config, architecture))
    writer.add_block_count(config.layers)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.expert_dim if config.experts else config.mlp_dim)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.num_kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    (writer.add_layer_norm_eps if config.norm == "layer" else writer.add_layer_norm_rms_eps)(
        config.norm_epsilon
    )
    if config.positions == "rotary":
        writer.add_rope_dimension_count(config.head_dim)
        writer.add_rope_freq_base(config.rope_theta)
    if config.rope_factor != 1:
        writer.add_rope_scaling_type(RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rope_factor)
    if architecture.has_windows:
        writer.add_sliding_window(config.window or config.context)
        writer.add_sliding_window_pattern(_window_period(config) or 1)
        writer.add_rope_freq_base_swa(config.local_rope_theta or config.rope_theta)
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
