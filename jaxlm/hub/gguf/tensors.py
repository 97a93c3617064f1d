"""Map the decoder's parameters to a GGUF file's tensors, and back."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Float

from jaxlm.errors import UserError
from jaxlm.hub.gguf import delta_net, gemma4
from jaxlm.hub.gguf.architectures import Architecture, query_scale
from jaxlm.hub.gguf.long_context import LONG_FACTORS, SHORT_FACTORS, factor_tensors
from jaxlm.model import ModelConfig, Params, parameter_shapes
from jaxlm.model.layers import rotary_frequencies

# A module's name here → its name in llama.cpp.
NAMES = {
    "embedding": "token_embd",
    "position_embedding": "position_embd",
    "head": "output",
    "final_norm": "output_norm",
    "attention_norm": "attn_norm",
    "attention_output_norm": "post_attention_norm",
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "output": "attn_output",
    "mlp_norm": "ffn_norm",
    "mlp_output_norm": "post_ffw_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
    "router": "ffn_gate_inp",
    "expert_gate": "ffn_gate_exps",
    "expert_up": "ffn_up_exps",
    "expert_down": "ffn_down_exps",
}
ROPE_FACTORS = "rope_freqs.weight"
_QKV = ("attn_q", "attn_k", "attn_v")
_LEAVES = ("kernel", "scale", "bias")
Weights = Float[np.ndarray, "..."]


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], Weights]
    """In float32, and only when asked, so that the host holds one tensor at a time."""


def gguf_tensors(config: ModelConfig, params: Params, architecture: Architecture) -> dict[str, Tensor]:
    if odd := sorted(flatten_dict(params).keys() ^ flatten_dict(parameter_shapes(config)).keys()):
        raise UserError(
            f"The model's parameters and its config disagree on {'/'.join(odd[0])}. Export the decoder alone."
        )
    tensors = dict(_renamed(config, params, architecture))
    if config.rope_scaling:
        tensors[ROPE_FACTORS] = Tensor((config.head_dim // 2,), partial(rope_factors, config))
    if architecture.name == gemma4.NAME:
        divisors = gemma4.rope_factors(config)
        tensors[ROPE_FACTORS] = Tensor(divisors.shape, divisors.copy)
    if architecture.name == "stablelm":  # it has no tied form
        tensors.setdefault("output.weight", tensors["token_embd.weight"])
    for name, factors in factor_tensors(config).items():
        tensors[name] = Tensor((len(factors),), partial(np.array, factors, np.float32))
    if architecture.name == "phi3":
        for name in [name for name in tensors if ".ffn_up." in name]:
            tensors[name] = _stacked([tensors.pop(name.replace("ffn_up", "ffn_gate")), tensors[name]])
    if architecture.name in ("gpt2", "phi3"):
        for name in [name for name in tensors if ".attn_q." in name]:
            parts = [tensors.pop(name.replace("attn_q", part)) for part in _QKV]
            tensors[name.replace("attn_q", "attn_qkv")] = _stacked(parts)
    return tensors


def rope_factors(config: ModelConfig) -> Weights:
    """Llama 3's RoPE scaling as llama.cpp holds it: a divisor for each frequency."""
    return rotary_frequencies(config.model_copy(update={"rope_scaling": None})) / rotary_frequencies(config)


def read_parameters(
    config: ModelConfig, architecture: Architecture, tensors: Mapping[str, Tensor]
) -> dict[str, Callable[[], Weights]]:
    """The inverse of `gguf_tensors`: a reader for each parameter's path. Every tensor must find a place."""
    unfused = _unfused(config, architecture, tensors)
    left = {name: tensor for name, tensor in unfused.items() if not gemma4.is_unused(config, name)}
    readers: dict[str, Callable[[], Weights]] = {}
    for name in (SHORT_FACTORS, LONG_FACTORS) if config.long_rope else (ROPE_FACTORS,):
        left.pop(name, None)  # the config holds it
    for path, leaf in flatten_dict(parameter_shapes(config)).items():
        module, name = _module_and_name(path, architecture)
        if path[-1] == "bias":
            name = name.removesuffix(".weight") + ".bias"
        shape = _stored_shape(path[-1], leaf.shape)
        zeros = Tensor(shape, partial(np.zeros, shape, np.float32))
        tensor = left.pop(name, zeros if path[-1] == "bias" else None)
        if tensor is None or tensor.shape != shape:
            raise UserError(f"it has no tensor {name} of shape {shape}. Fetch it again.")
        readers["/".join(path)] = partial(_restored, config, architecture, module, path[-1], tensor)
    if left:
        raise UserError(f"it has the tensor {min(left)}, which jaxlm's {architecture.name} does not use.")
    return readers


def _module_and_name(path: tuple[str, ...], architecture: Architecture) -> tuple[str, str]:
    """A parameter's module, and the name of that module's weights in llama.cpp."""
    module = path[-2] if path[-1] in _LEAVES else path[-1]
    block = f"blk.{path[0].removeprefix('layer_')}." if path[0].startswith("layer_") else ""
    if (architecture.name, module) == ("qwen35", "mlp_norm"):
        return module, f"{block}post_attention_norm.weight"
    return module, block + ((delta_net.NAMES | gemma4.NAMES).get(module) or f"{NAMES[module]}.weight")


def _stored_shape(kind: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    if kind == "convolution":
        return shape[::2]
    return (*shape[:-2], shape[-1], shape[-2]) if _is_transposed(kind) else shape


def _renamed(config: ModelConfig, params: Params, architecture: Architecture) -> Iterator[tuple[str, Tensor]]:
    flat = flatten_dict(params)
    for path, leaf in flat.items():
        (module, name), shape = _module_and_name(path, architecture), _stored_shape(path[-1], leaf.shape)
        bias = name.removesuffix(".weight") + ".bias"
        read = partial(_converted, config, architecture, module, path[-1], leaf)
        if path[-1] == "bias":
            if module in architecture.biases | architecture.required_biases:
                yield bias, Tensor(shape, read)
            continue
        yield name, Tensor(shape, read)
        if module in architecture.required_biases and (*path[:-1], "bias") not in flat:
            yield bias, Tensor(shape[:1], partial(np.zeros, shape[:1], np.float32))


def _is_transposed(kind: str) -> bool:
    return kind == "kernel" or kind.startswith("expert_")


def _converted(
    config: ModelConfig, architecture: Architecture, module: str, kind: str, leaf: Weights
) -> Weights:
    weights = np.asarray(leaf, np.float32)
    if config.delta_net and module in delta_net.NAMES:
        return delta_net.converted(config.delta_net, module, weights)
    if kind == "scale" and config.norm == "offset_rms":
        weights = weights + 1
    if module == ("query_norm" if config.qk_norm else "query"):
        weights = weights * np.float32(query_scale(config, architecture))
    weights = _rope_order(config, module, weights, config.rope_interleaved, architecture.rope_interleaved)
    return weights.swapaxes(-1, -2) if _is_transposed(kind) else weights


def _restored(
    config: ModelConfig, architecture: Architecture, module: str, kind: str, tensor: Tensor
) -> Weights:
    """The inverse of `_converted`, for a config that has llama.cpp's attention scale."""
    if config.delta_net and module in delta_net.NAMES:
        return delta_net.restored(config.delta_net, module, tensor.read())
    weights = tensor.read().swapaxes(-1, -2) if _is_transposed(kind) else tensor.read()
    weights = _rope_order(config, module, weights, architecture.rope_interleaved, config.rope_interleaved)
    return weights - 1 if kind == "scale" and config.norm == "offset_rms" else weights


def _rope_order(
    config: ModelConfig, module: str, weights: Weights, is_interleaved: bool, interleave: bool
) -> Weights:
    """Permute each head's query or key channels between RoPE's two layouts: in pairs, or in halves."""
    rotates = config.positions == "rotary" and module.removesuffix("_norm") in ("query", "key")
    if not rotates or is_interleaved == interleave:
        return weights
    pairs = (config.rope_dim // 2, 2) if is_interleaved else (2, config.rope_dim // 2)
    order = np.arange(config.head_dim)
    order[: config.rope_dim] = np.arange(config.rope_dim).reshape(pairs).T.ravel()
    return weights.reshape(-1, config.head_dim).take(order, axis=1).reshape(weights.shape)


def _unfused(
    config: ModelConfig, architecture: Architecture, tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The tensors with each fused QKV projection as three, and each fused gate apart from its up."""

    def part(fused: Tensor, start: int, end: int, axis: int = 0) -> Tensor:
        rows = range(start, min(end, fused.shape[axis]))
        shape = (*fused.shape[:axis], len(rows), *fused.shape[axis + 1 :])
        return Tensor(shape, lambda: fused.read().take(rows, axis))

    heads = (0, config.heads, config.num_kv_heads, config.num_kv_heads)
    ends, unfused = (np.cumsum(heads) * config.head_dim).tolist(), dict(tensors)
    for name in [name for name in tensors if ".attn_qkv." in name and not config.delta_net]:
        fused = unfused.pop(name)
        unfused |= {
            name.replace("attn_qkv", each): part(fused, *ends[n : n + 2]) for n, each in enumerate(_QKV)
        }
    for name in [name for name in tensors if ".ffn_up." in name and architecture.name == "phi3"]:
        unfused[name.replace("ffn_up", "ffn_gate")] = part(tensors[name], 0, config.mlp_dim)
        unfused[name] = part(tensors[name], config.mlp_dim, 2 * config.mlp_dim)
    for name in [name for name in tensors if ".ffn_gate_up_exps." in name]:
        fused, size = unfused.pop(name), config.expert_dim
        unfused[name.replace("gate_up", "gate")] = part(fused, 0, size, axis=1)
        unfused[name.replace("gate_up", "up")] = part(fused, size, 2 * size, axis=1)
    return unfused


def _stacked(parts: list[Tensor]) -> Tensor:
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return Tensor(shape, lambda: np.concatenate([part.read() for part in parts]))
