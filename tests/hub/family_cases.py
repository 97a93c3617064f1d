"""The config.json of a tiny model of each family, and what compares one with transformers."""

import jax
import numpy as np

from jaxlm.model import forward

TOLERANCE = 1e-4
IDS = np.random.default_rng(0).integers(0, 250, (1, 24))
SIZES = {
    "vocab_size": 258,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 48,
    "max_position_embeddings": 1024,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": None,
}
LONG_ROPE = {"type": "longrope", "short_factor": [1.1, 1.5, 2.0], "long_factor": [1.3, 4.0, 9.0]}
PHI4 = {"partial_rotary_factor": 0.75, "rope_scaling": LONG_ROPE, "tie_word_embeddings": True}
YARN = {"rope_type": "yarn", "rope_theta": 20.0, "factor": 128.0, "original_max_position_embeddings": 8}
YARN |= {"beta_fast": 0.9, "beta_slow": 0.2, "llama_4_scaling_beta": 0.3}
MINISTRAL = {"model_type": "ministral3", "head_dim": 16, "rope_parameters": YARN}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 24, "sliding_window": 5}
GEMMA3 = GEMMA | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 2}
QWEN = {"head_dim": 16, "num_hidden_layers": 4, "full_attention_interval": 2}
QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
QWEN |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
QWEN |= {"rope_parameters": {"rope_theta": 50.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 48}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
EXPERTS = {"num_experts": 6, "moe_intermediate_size": 24}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
GEMMA4 = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 5, "final_logit_softcapping": 3.0}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"], "pad_token_id": 256}
GEMMA4_DENSE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_SMALL = GEMMA4 | {"num_hidden_layers": 6, "layer_types": GEMMA4["layer_types"] * 3}
GEMMA4_SMALL |= {
    "num_kv_shared_layers": 4,
    "use_double_wide_mlp": True,
    "use_bidirectional_attention": "vision",
}
GEMMA4_SMALL |= {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 258}
GEMMA4_EXPERTS = GEMMA4_DENSE | EXPERTS | {"enable_moe_block": True, "top_k_experts": 2}
TEXT_ONLY = {
    "gpt2": {},
    "llama": {"head_dim": 16, "rope_parameters": LLAMA3},
    "biased_llama": {"model_type": "llama", "attention_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 5},
    "qwen2": {"sliding_window": 5},
    "qwen3": WINDOW | {"max_window_layers": 1, "head_dim": 16},
    "qwen3_moe": EXPERTS
    | {"num_experts_per_tok": 2, "norm_topk_prob": True, "mlp_only_layers": [0], "head_dim": 16},
    "qwen3_5_text": QWEN | {"linear_value_head_dim": 4},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA3,
    "gemma4_dense": GEMMA4_DENSE | {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0},
    "gemma4_experts": GEMMA4_EXPERTS | {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0},
    "smollm3": WINDOW | {"no_rope_layer_interval": 2},
    "olmo2": {},
    "cohere": {"use_qk_norm": True, "logit_scale": 0.5},
    "cohere2": {"sliding_window": 5, "sliding_window_pattern": 2, "logit_scale": 0.5, "head_dim": 16},
    "phi3": {"sliding_window": 5},
    "phi4": PHI4 | {"model_type": "phi3", "original_max_position_embeddings": 256},
    "ministral3": MINISTRAL,
}
MULTIMODAL = {
    "gemma4": {
        "text_config": SIZES | GEMMA4_SMALL,
        "vision_config": VISION | {"num_key_value_heads": 2, "head_dim": 4, "position_embedding_size": 4},
        "audio_config": {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        | {"output_proj_dims": 8, "subsampling_conv_channels": [4, 4]},
    },
    "gemma4_unified": {
        "text_config": SIZES | GEMMA4_DENSE,
        "vision_config": {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8},
        "audio_config": {"audio_embed_dim": 8},
    },
    "qwen3_5": {
        "text_config": SIZES | QWEN,
        "vision_config": {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
        | {"patch_size": 2, "out_hidden_size": 32, "num_position_embeddings": 4},
    },
    "mistral3": {
        "text_config": SIZES | MINISTRAL | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
        "vision_config": VISION | {"model_type": "pixtral", "head_dim": 4},
        "image_token_index": 255,
        "tie_word_embeddings": False,
    },
    "gemma3": {
        "text_config": SIZES | GEMMA3,
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
    },
}
CASES = {name: {"model_type": name} | SIZES | own for name, own in TEXT_ONLY.items()}
CASES |= {name: {"model_type": name} | own for name, own in MULTIMODAL.items()}

run = jax.jit(forward, static_argnums=0)


def gap(found, expected):
    return np.abs(np.asarray(found) - expected).max()


def their_logits(model, ids=IDS):
    import torch

    with torch.no_grad():
        return model(input_ids=torch.tensor(ids)).logits.numpy()


def auto_class(transformers, config):
    has_tower = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
