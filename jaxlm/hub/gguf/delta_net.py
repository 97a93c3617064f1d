"""Qwen3.5's gated DeltaNet layers in a GGUF file."""

from typing import Any

import numpy as np
from gguf import GGUFWriter
from jaxtyping import Float

from jaxlm.hub.layer_settings import unsupported
from jaxlm.model import ModelConfig
from jaxlm.model.part_configs import DeltaNetConfig

# A module's name here → its tensor's whole name in llama.cpp.
NAMES = {
    "delta_input": "attn_qkv.weight",
    "delta_gate": "attn_gate.weight",
    "delta_strength": "ssm_beta.weight",
    "delta_decay": "ssm_alpha.weight",
    "delta_output": "ssm_out.weight",
    "convolution": "ssm_conv1d.weight",
    "log_rate": "ssm_a",
    "decay_offset": "ssm_dt.bias",
    "output_scale": "ssm_norm.weight",
}
_SECTIONS = "rope.dimension_sections"
Weights = Float[np.ndarray, "..."]


def interval(config: ModelConfig) -> int | None:
    """The n for which each nth layer has full attention, if llama.cpp can run the layers at all."""
    linear, every = config.select(config.delta_layers), config.select(None)
    period = next((n for n in every if n not in linear), config.layers) + 1
    is_regular = linear == tuple(n for n in every if (n + 1) % period)
    sizes = config.delta_net
    return period if sizes and sizes.key_size == sizes.value_size and is_regular else None


def _sections(config: ModelConfig) -> list[int]:
    """The pairs that rotate by time, height and width, in turn. In text the three are the same."""
    return [len(range(first, config.rope_dim // 2, 3)) for first in range(3)] + [0]


def write_settings(writer: GGUFWriter, config: ModelConfig) -> None:
    if sizes := config.delta_net:
        writer.add_ssm_conv_kernel(sizes.kernel_size)
        writer.add_ssm_state_size(sizes.key_size)
        writer.add_ssm_group_count(sizes.key_heads)
        writer.add_ssm_time_step_rank(sizes.value_heads)
        writer.add_ssm_inner_size(sizes.value_width)
        writer.add_full_attention_interval(interval(config) or 1)
        writer.add_rope_dimension_sections(_sections(config))


def read_settings(stated: dict[str, Any], config: ModelConfig) -> dict[str, Any]:
    """The fields of ModelConfig. Takes their keys out of `stated`."""
    share = stated.pop("rope.dimension_count", config.head_dim) / config.head_dim
    sections, period = stated.pop(_SECTIONS), stated.pop("full_attention_interval", 4)
    if sections != _sections(config.model_copy(update={"rope_share": share})):
        raise unsupported(_SECTIONS, sections)
    if not isinstance(period, int) or period < 1:
        raise unsupported("full_attention_interval", period)
    stated.pop("ssm.inner_size", None)  # the tensors' shapes are checked
    sizes = dict.fromkeys(("key_size", "value_size"), stated.pop("ssm.state_size")) | {
        "kernel_size": stated.pop("ssm.conv_kernel"),
        "key_heads": stated.pop("ssm.group_count"),
        "value_heads": stated.pop("ssm.time_step_rank"),
    }
    layers = tuple(n for n in range(config.layers) if (n + 1) % period)
    return {"rope_share": share, "attention_gate": True, "delta_net": sizes, "delta_layers": layers}


def converted(sizes: DeltaNetConfig, module: str, weights: Weights) -> Weights:
    """A parameter as llama.cpp holds it."""
    weights = _regrouped(sizes, module, weights, sizes.key_heads)
    if module == "convolution":
        return weights[:, 0]
    return -np.exp(weights) if module == "log_rate" else weights.T


def restored(sizes: DeltaNetConfig, module: str, weights: Weights) -> Weights:
    """The inverse of `converted`."""
    if module == "convolution":
        weights = weights[:, None]
    else:
        weights = np.log(-weights) if module == "log_rate" else weights.T
    return _regrouped(sizes, module, weights, sizes.value_heads // sizes.key_heads)


def _regrouped(sizes: DeltaNetConfig, module: str, weights: Weights, groups: int) -> Weights:
    """Value heads that share a key are neighbours here. In llama.cpp they take the keys in turn."""
    if module == "output_scale":
        return weights
    axis = 0 if module in ("convolution", "delta_output") else -1
    first = 2 * sizes.key_width if module in ("convolution", "delta_input") else 0
    order = np.arange(weights.shape[axis])
    order[first:] = order[first:].reshape(groups, sizes.value_heads // groups, -1).swapaxes(0, 1).flatten()
    return weights.take(order, axis)
