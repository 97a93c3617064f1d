"""Our parameters as llama.cpp's tensors."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Float

from jaxlm.errors import UserError
from jaxlm.hub.gguf.architectures import Architecture, query_scale
from jaxlm.model import ModelConfig, Params, parameter_shapes
from jaxlm.model.layers import rotary_frequencies

# A module of ours → theirs.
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
        plain = rotary_frequencies(config.model_copy(update={"rope_scaling": None}))
        tensors["rope_freqs.weight"] = Tensor(plain.shape, lambda: plain / rotary_frequencies(config))
    if architecture.name == "stablelm":  # it has no tied form
        tensors.setdefault("output.weight", tensors["token_embd.weight"])
    if architecture.name == "gpt2":
        for name in [name for name in tensors if ".attn_q." in name]:
            parts = [tensors.pop(name.replace("attn_q", part)) for part in ("attn_q", "attn_k", "attn_v")]
            tensors[name.replace("attn_q", "attn_qkv")] = _stacked(parts)
    return tensors


def _renamed(config: ModelConfig, params: Params, architecture: Architecture) -> Iterator[tuple[str, Tensor]]:
    flat = flatten_dict(params)
    for path, leaf in flat.items():
        module = path[-2] if path[-1] in _LEAVES else path[-1]
        block = f"blk.{path[0].removeprefix('layer_')}." if path[0].startswith("layer_") else ""
        name, shape = block + NAMES[module], leaf.shape
        read = partial(_converted, config, architecture, module, path[-1], leaf)
        if path[-1] == "bias":
            if module in architecture.biases | architecture.required_biases:
                yield f"{name}.bias", Tensor(shape, read)
            continue
        if _is_transposed(path[-1]):
            shape = (*shape[:-2], shape[-1], shape[-2])
        yield f"{name}.weight", Tensor(shape, read)
        if module in architecture.required_biases and (*path[:-1], "bias") not in flat:
            yield f"{name}.bias", Tensor(shape[:1], partial(np.zeros, shape[:1], np.float32))


def _is_transposed(kind: str) -> bool:
    return kind == "kernel" or kind.startswith("expert_")


def _converted(
    config: ModelConfig, architecture: Architecture, module: str, kind: str, leaf: Weights
) -> Weights:
    weights = np.asarray(leaf, np.float32)
    if kind == "scale" and config.norm == "offset_rms":
        weights = weights + 1
    if module == ("query_norm" if config.qk_norm else "query"):
        weights = weights * np.float32(query_scale(config, architecture))
    rotates = config.positions == "rotary" and module.removesuffix("_norm") in ("query", "key")
    if rotates and config.rope_interleaved != architecture.rope_interleaved:
        pairs = (config.head_dim // 2, 2) if config.rope_interleaved else (2, config.head_dim // 2)
        weights = weights.reshape(-1, *pairs).swapaxes(1, 2).reshape(weights.shape)
    return weights.swapaxes(-1, -2) if _is_transposed(kind) else weights


def _stacked(parts: list[Tensor]) -> Tensor:
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return Tensor(shape, lambda: np.concatenate([part.read() for part in parts]))
