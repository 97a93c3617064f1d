"""Gemma 4 in a GGUF file."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gguf import GGUFWriter
from jaxtyping import Float

from jaxlm.errors import UserError
from jaxlm.hub.gguf.vocabulary import Vocabulary
from jaxlm.hub.layer_settings import unsupported
from jaxlm.model import ModelConfig
from jaxlm.model.layers import rotary_frequencies
from jaxlm.tokenizers import Tokenizer
from jaxlm.tokenizers.merges import own_merges

NAME = "gemma4"
# A module's name here → its tensor's whole name in llama.cpp.
NAMES = {
    "per_layer_embedding": "per_layer_token_embd.weight",
    "per_layer_projection": "per_layer_model_proj.weight",
    "per_layer_norm": "per_layer_proj_norm.weight",
    "embedding_gate": "inp_gate.weight",
    "embedding_output": "proj.weight",
    "embedding_output_norm": "post_norm.weight",
    "layer_scale": "layer_output_scale.weight",
    "router_norm": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
    "experts_norm": "pre_ffw_norm_2.weight",
    "dense_output_norm": "post_ffw_norm_1.weight",
    "experts_output_norm": "post_ffw_norm_2.weight",
}
STILL = 1e30
"""The divisor of a rotation that does not turn."""
_PATTERN = "attention.sliding_window_pattern"


def mismatches(config: ModelConfig) -> list[str]:
    """The keys that llama.cpp cannot follow, beyond the architecture's traits."""
    layers = config.layer_configs
    last, first_shared = layers[-1], config.layers - (config.shared_kv_layers or 0)
    sources = {n: first_shared - (2 if layers[n].window else 1) for n in config.kv_sources}
    fits = {
        "window_layers": not last.window,
        "global_layers": all(each.head_dim == (config if each.window else last).head_dim for each in layers),
        "shared_kv_layers": config.kv_sources == sources and first_shared >= 2,
        "attention_scalar": config.attention_scalar == 1,
        "rope_factor": config.rope_factor == 1,
        "rope_interleaved": not config.rope_interleaved,
        "rope_frequency_share": all(each.rope_frequency_share == 1 for each in layers if each.window),
    }
    return [key for key, does_fit in fits.items() if not does_fit]


def write_settings(writer: GGUFWriter, config: ModelConfig) -> None:
    writer.add_sliding_window_pattern([bool(layer.window) for layer in config.layer_configs])
    writer.add_key_length_swa(config.head_dim)
    writer.add_value_length_swa(config.head_dim)
    writer.add_rope_dimension_count_swa(config.head_dim)
    writer.add_shared_kv_layers(config.shared_kv_layers or 0)
    writer.add_embedding_length_per_layer_input(config.per_layer_width or 0)
    if not config.logit_soft_cap:  # llama.cpp would assume one
        writer.add_final_logit_softcapping(0.0)


def write_for_ollama(writer: GGUFWriter, tokenizer: Tokenizer, vocabulary: Vocabulary) -> list[str]:
    """Ollama assumes Gemma 4's kind of tokenizer and its chat layout. Returns notes on where these differ."""
    notes = []
    if vocabulary.pre_tokenizer or vocabulary.adds_space:
        notes.append("Ollama splits text as Gemma 4's tokenizer does, and so otherwise than this one.")
    else:  # it goes by merges, where llama.cpp goes by scores
        merges = own_merges(tokenizer.to_hugging_face().description())
        writer.add_token_merges([" ".join(merge) for merge in merges])
    if "<|turn>" not in (tokenizer.chat_template or ""):
        notes.append("Ollama lays out every chat in Gemma 4's own template. Send it raw prompts.")
    return notes


def rope_factors(config: ModelConfig) -> Float[np.ndarray, " pairs"]:
    """The divisor of each frequency in the layers without a window."""
    return np.where(rotary_frequencies(config.layer(config.layers - 1)) > 0, 1, STILL).astype(np.float32)


def read_settings(stated: dict[str, Any], tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that differ by layer. Takes their keys out of `stated`."""
    slides, layers = stated.pop(_PATTERN), stated["block_count"]
    if not isinstance(slides, list) or len(slides) != layers or slides[-1]:
        raise unsupported(_PATTERN, slides)
    full = tuple(n for n in range(layers) if not slides[n])
    shared = stated.pop("attention.shared_kv_layers", 0)

    def of_each_kind(key: str, is_second: list[bool]) -> tuple[int, int]:
        """A size that may be listed by layer: its value in the layers of each of two kinds."""
        listed = stated.pop(key)
        sizes: list[int] = listed if isinstance(listed, list) else [listed] * layers
        kinds = dict(zip(is_second, sizes, strict=False))
        if sizes != [kinds.get(kind) for kind in is_second]:
            raise unsupported(key, sizes)
        return kinds.get(False, sizes[0]), kinds.get(True, sizes[0])

    def head_size(suffix: str) -> int:
        size = stated.pop(f"attention.key_length{suffix}")
        for key in f"attention.value_length{suffix}", f"rope.dimension_count{suffix}":
            if stated.get(key, size) != size:
                raise unsupported(key, stated[key])
            stated.pop(key, None)
        return size

    global_kv_heads, kv_heads = of_each_kind("attention.head_count_kv", slides)
    mlp_width, shared_width = of_each_kind(
        "feed_forward_length", [n >= layers - shared for n in range(layers)]
    )
    return {
        "window": stated.pop("attention.sliding_window"),
        "window_layers": tuple(n for n in range(layers) if slides[n]),
        "local_rope_theta": stated.pop("rope.freq_base_swa", 10_000.0),
        "rope_frequency_share": _turning_share(tensors["rope_freqs.weight"].read()),
        "head_size": head_size("_swa"),
        "kv_heads": kv_heads,
        "mlp_width": mlp_width,
        "global_layers": full,
        "global_head_size": head_size(""),
        "global_kv_heads": global_kv_heads,
        "keys_as_values": f"blk.{full[0]}.attn_v.weight" not in tensors,
        "shared_kv_layers": shared or None,
        "shared_kv_mlp_width": shared_width if shared_width != mlp_width else None,
        "per_layer_width": stated.pop("embedding_length_per_layer_input", 0) or None,
        "experts_beside_mlp": bool(stated.get("expert_count")),
        "scale_layers": f"blk.0.{NAMES['layer_scale']}" in tensors,
        "value_norm": True,
        "balancing_weight": 0.0,
    }


def _turning_share(factors: Float[np.ndarray, " pairs"]) -> float:
    share = float((factors == 1).mean())
    turning = int(share * len(factors))
    if not ((factors[:turning] == 1).all() and (factors[turning:] >= STILL / 2).all()):
        raise UserError("its rope_freqs.weight is not Gemma 4's. Use the model's Hugging Face folder.")
    return share


def is_unused(config: ModelConfig, name: str) -> bool:
    """Whether it is a key or value tensor that a published file has for a layer that shares them."""
    return name.startswith(tuple(f"blk.{n}.attn_{kind}" for n in config.kv_sources for kind in "kv"))
