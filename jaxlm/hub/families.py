"""Model families: each `model_type` of transformers as a config of the one decoder, with its tensor names."""

from dataclasses import dataclass, field, replace
from typing import Any

import jaxlm.hub.layer_settings as layer_settings
from jaxlm.hub import gemma4
from jaxlm.hub.layer_settings import LayerSettings

QKV = frozenset({"query", "key", "value"})
ATTENTION = QKV | {"output"}
MLP = frozenset({"gate", "up", "down"})
NORMS = frozenset({"attention_norm", "mlp_norm", "final_norm"})

# A field of ModelConfig → its key in config.json.
LLAMA_KEYS = {
    "vocab_size": "vocab_size",
    "context": "max_position_embeddings",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "mlp_width": "intermediate_size",
    "mlp": "hidden_act",
    "norm_epsilon": "rms_norm_eps",
    "tied_head": "tie_word_embeddings",
}
GPT2_KEYS = {
    "vocab_size": "vocab_size",
    "context": "n_positions",
    "layers": "n_layer",
    "width": "n_embd",
    "heads": "n_head",
    "mlp_width": "n_inner",
    "mlp": "activation_function",
    "norm_epsilon": "layer_norm_epsilon",
    "tied_head": "tie_word_embeddings",
}
WINDOW_KEYS = LLAMA_KEYS | {"window": "sliding_window"}
GEMMA_KEYS = WINDOW_KEYS | {
    "mlp": "hidden_activation",
    "attention_scalar": "query_pre_attn_scalar",
    "logit_soft_cap": "final_logit_softcapping",
}
COHERE_KEYS = LLAMA_KEYS | {"norm_epsilon": "layer_norm_eps", "logit_scale": "logit_scale"}
EXPERT_KEYS = WINDOW_KEYS | {
    "experts": "num_experts",
    "experts_per_token": "num_experts_per_tok",
    "expert_width": "moe_intermediate_size",
    "normalize_router": "norm_topk_prob",
    "balancing_weight": "router_aux_loss_coef",
}

# A module's name in transformers → its path here. A + marks a fused projection, such as GPT-2's QKV.
# With {e}, the checkpoint has a tensor for each expert, which we stack.
LLAMA_MODULES = {
    "lm_head": "head",
    "model.embed_tokens": "embedding",
    "model.norm": "final_norm",
    "model.layers.{n}.input_layernorm": "layer_{n}/attention_norm",
    "model.layers.{n}.self_attn.q_proj": "layer_{n}/attention/query",
    "model.layers.{n}.self_attn.k_proj": "layer_{n}/attention/key",
    "model.layers.{n}.self_attn.v_proj": "layer_{n}/attention/value",
    "model.layers.{n}.self_attn.o_proj": "layer_{n}/attention/output",
    "model.layers.{n}.self_attn.q_norm": "layer_{n}/attention/query_norm",
    "model.layers.{n}.self_attn.k_norm": "layer_{n}/attention/key_norm",
    "model.layers.{n}.post_attention_layernorm": "layer_{n}/mlp_norm",
    "model.layers.{n}.mlp.gate_proj": "layer_{n}/mlp/gate",
    "model.layers.{n}.mlp.up_proj": "layer_{n}/mlp/up",
    "model.layers.{n}.mlp.down_proj": "layer_{n}/mlp/down",
}
GPT2_MODULES = {
    "lm_head": "head",
    "transformer.wte": "embedding",
    "transformer.wpe": "position_embedding",
    "transformer.ln_f": "final_norm",
    "transformer.h.{n}.ln_1": "layer_{n}/attention_norm",
    "transformer.h.{n}.attn.c_attn": "layer_{n}/attention/query+key+value",
    "transformer.h.{n}.attn.c_proj": "layer_{n}/attention/output",
    "transformer.h.{n}.ln_2": "layer_{n}/mlp_norm",
    "transformer.h.{n}.mlp.c_fc": "layer_{n}/mlp/up",
    "transformer.h.{n}.mlp.c_proj": "layer_{n}/mlp/down",
}

STARCODER2_MODULES = {name: ours for name, ours in LLAMA_MODULES.items() if ".mlp." not in name} | {
    "model.layers.{n}.mlp.c_fc": "layer_{n}/mlp/up",
    "model.layers.{n}.mlp.c_proj": "layer_{n}/mlp/down",
}
SANDWICH_MODULES = LLAMA_MODULES | {
    "model.layers.{n}.post_attention_layernorm": "layer_{n}/attention_output_norm",
    "model.layers.{n}.pre_feedforward_layernorm": "layer_{n}/mlp_norm",
    "model.layers.{n}.post_feedforward_layernorm": "layer_{n}/mlp_output_norm",
}
PHI3_MODULES = {
    name: ours
    for name, ours in LLAMA_MODULES.items()
    if not name.endswith(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"))
} | {
    "model.layers.{n}.self_attn.qkv_proj": "layer_{n}/attention/query+key+value",
    "model.layers.{n}.mlp.gate_up_proj": "layer_{n}/mlp/gate+up",
}
DELTA_MODULES = LLAMA_MODULES | {
    f"model.layers.{{n}}.linear_attn.{theirs}": f"layer_{{n}}/attention/{ours}"
    for theirs, ours in {
        "in_proj_qkv": "delta_input",
        "in_proj_z": "delta_gate",
        "in_proj_b": "delta_strength",
        "in_proj_a": "delta_decay",
        "out_proj": "delta_output",
        "conv1d": "convolution",
        "norm": "output_scale",
        "A_log": "log_rate",
        "dt_bias": "decay_offset",
    }.items()
}
GEMMA4_MODULES = SANDWICH_MODULES | {
    "model.embed_tokens_per_layer": "per_layer_embedding",
    "model.per_layer_model_projection": "per_layer_projection",
    "model.per_layer_projection_norm": "per_layer_norm",
    "model.layers.{n}.per_layer_input_gate": "layer_{n}/per_layer/embedding_gate",
    "model.layers.{n}.per_layer_projection": "layer_{n}/per_layer/embedding_output",
    "model.layers.{n}.post_per_layer_input_norm": "layer_{n}/per_layer/embedding_output_norm",
    "model.layers.{n}.layer_scalar": "layer_{n}/layer_scale",
    "model.layers.{n}.router.proj": "layer_{n}/experts/router",
    "model.layers.{n}.router.scale": "layer_{n}/experts/router_norm",
    "model.layers.{n}.router.per_expert_scale": "layer_{n}/experts/per_expert_scale",
    "model.layers.{n}.experts.gate_up_proj": "layer_{n}/experts/expert_gate+expert_up",
    "model.layers.{n}.experts.down_proj": "layer_{n}/experts/expert_down",
    "model.layers.{n}.pre_feedforward_layernorm_2": "layer_{n}/experts/experts_norm",
    "model.layers.{n}.post_feedforward_layernorm_1": "layer_{n}/experts/dense_output_norm",
    "model.layers.{n}.post_feedforward_layernorm_2": "layer_{n}/experts/experts_output_norm",
}
STACKED_EXPERTS = (".experts.gate_up_proj", ".experts.down_proj")
BARE_PARAMETERS = (".A_log", ".dt_bias", ".layer_scalar", ".scale", ".per_expert_scale", *STACKED_EXPERTS)
"""The names that are a tensor's own, and not a module's."""
EXPERT_MODULES = LLAMA_MODULES | {
    "model.layers.{n}.mlp.gate": "layer_{n}/mlp/router",
    "model.layers.{n}.mlp.experts.{e}.gate_proj": "layer_{n}/mlp/expert_gate",
    "model.layers.{n}.mlp.experts.{e}.up_proj": "layer_{n}/mlp/expert_up",
    "model.layers.{n}.mlp.experts.{e}.down_proj": "layer_{n}/mlp/expert_down",
}

GEGLU = {"gelu_pytorch_tanh": "geglu", "gelu_new": "geglu"}
GATED = {"silu": "swiglu", "swish": "swiglu"}
PLAIN = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh"}


@dataclass(frozen=True)
class Family:
    """How one `model_type` maps to a `ModelConfig` and its parameters."""

    architecture: str
    """The class in transformers."""
    keys: dict[str, str]
    modules: dict[str, str]
    activations: dict[str, str]
    """The activation's name in config.json → `ModelConfig.mlp`."""
    defaults: dict[str, Any]
    """What transformers assumes where config.json is silent."""
    fixed: dict[str, Any] = field(default_factory=dict)
    """The fields of ModelConfig that the type itself decides, where they are not our defaults."""
    layers: LayerSettings = layer_settings.UNIFORM
    """How config.json says which layers have a window, rotation or experts."""
    biases: frozenset[str] = frozenset()
    """The modules that always have a bias."""
    bias_switches: dict[str, frozenset[str]] = field(default_factory=dict)
    """A key of config.json → the modules that it gives a bias."""
    transposed: bool = True
    """Whether kernels are stored as [out, in]."""
    needs_even_heads: bool = False
    """Whether transformers insists that the heads divide the width."""
    last_resort: bool = False
    """Whether other programs assume more of the type than config.json says, so that an export avoids it."""
    always_tied: bool = False
    """Whether vLLM and llama.cpp take the embedding for the output layer, whatever the checkpoint holds."""
    rope_types: tuple[str, ...] = ("linear", "llama3")
    """The kinds of RoPE scaling that it takes."""
    bundled_code: str | None = None
    """A module that its checkpoints name in `auto_map`, and that transformers has since taken in."""

    @property
    def norm(self) -> str:
        return self.fixed.get("norm", "rms")

    @property
    def positions(self) -> str:
        return self.fixed.get("positions", "rotary")

    def biased_modules(self, settings: dict[str, Any]) -> frozenset[str]:
        switched = (
            modules for key, modules in self.bias_switches.items() if (self.defaults | settings).get(key)
        )
        return self.biases.union(*switched)


_LLAMA = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "num_key_value_heads": None,
    "head_dim": None,
}
_QWEN = _LLAMA | {"sliding_window": 4096, "use_sliding_window": False, "max_window_layers": 28}
_GPT2 = {
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "tie_word_embeddings": True,
    "n_inner": None,
}
_GEMMA = {
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_COHERE = _LLAMA | {"layer_norm_eps": 1e-5, "logit_scale": 0.0625, "tie_word_embeddings": True}
_MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16_384,
    "attention_factor": 1.0,
    "llama_4_scaling_beta": 0.1,
}
GEMMA_BLOCK = {"norm": "offset_rms", "block_layout": "sandwich", "scale_embedding": True}
COHERE_BLOCK = {"norm": "layer", "block_layout": "parallel", "rope_interleaved": True}
ATTENTION_BIAS = {"attention_bias": ATTENTION}
GEMMA4_BLOCK = GEMMA_BLOCK | {"norm": "rms", "qk_norm": True, "value_norm": True, "scale_layers": True}
_GEMMA4 = Family(
    "Gemma4ForCausalLM",
    {field: key for field, key in GEMMA_KEYS.items() if field != "attention_scalar"},
    GEMMA4_MODULES,
    GEGLU,
    _GEMMA
    | {"sliding_window": 512, "final_logit_softcapping": None, "global_head_dim": 512}
    | {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262_144}
    | {"rope_parameters": gemma4.ROPE, "rope_local_base_freq": 1e4},
    fixed=GEMMA4_BLOCK | {"attention_scalar": 1},
    layers=gemma4.LAYERS,
    bias_switches=ATTENTION_BIAS,
    rope_types=("proportional",),
)

# An export takes the first that fits.
FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        LLAMA_KEYS,
        LLAMA_MODULES,
        GATED,
        _LLAMA | {"max_position_embeddings": 2048},
        bias_switches={"attention_bias": ATTENTION, "mlp_bias": MLP},
        needs_even_heads=True,
    ),
    "mistral": Family(
        "MistralForCausalLM",
        WINDOW_KEYS,
        LLAMA_MODULES,
        GATED,
        _LLAMA | {"sliding_window": 4096},
        layers=layer_settings.MISTRAL,
    ),
    "qwen2": Family(
        "Qwen2ForCausalLM",
        WINDOW_KEYS,
        LLAMA_MODULES,
        GATED,
        _QWEN,
        biases=QKV,
        layers=layer_settings.QWEN,
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        WINDOW_KEYS,
        LLAMA_MODULES,
        GATED,
        _QWEN | {"head_dim": 128},
        fixed={"qk_norm": True},
        layers=layer_settings.QWEN,
        bias_switches=ATTENTION_BIAS,
    ),
    "gpt2": Family(
        "GPT2LMHeadModel",
        GPT2_KEYS,
        GPT2_MODULES,
        PLAIN,
        _GPT2,
        fixed={"norm": "layer", "positions": "learned"},
        biases=ATTENTION | MLP | NORMS,
        transposed=False,
        needs_even_heads=True,
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        EXPERT_KEYS,
        EXPERT_MODULES,
        GATED,
        _QWEN | {"num_key_value_heads": 4, "norm_topk_prob": False, "router_aux_loss_coef": 0.001},
        fixed={"qk_norm": True},
        layers=layer_settings.QWEN_MOE,
        bias_switches=ATTENTION_BIAS,
    ),
    "gemma2": Family(
        "Gemma2ForCausalLM",
        GEMMA_KEYS | {"attention_soft_cap": "attn_logit_softcapping"},
        SANDWICH_MODULES,
        GEGLU,
        _GEMMA | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        fixed=GEMMA_BLOCK,
        layers=layer_settings.GEMMA2,
        always_tied=True,
        bias_switches=ATTENTION_BIAS,
        needs_even_heads=True,
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        GEMMA_KEYS,
        SANDWICH_MODULES,
        GEGLU,
        _GEMMA | {"final_logit_softcapping": None, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
        fixed=GEMMA_BLOCK | {"qk_norm": True},
        layers=layer_settings.GEMMA3,
        bias_switches=ATTENTION_BIAS,
        needs_even_heads=True,
    ),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": replace(
        _GEMMA4,
        architecture="Gemma4UnifiedForCausalLM",
        defaults=_GEMMA4.defaults | {"sliding_window": 1024, "hidden_size_per_layer_input": 0},
    ),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        WINDOW_KEYS,
        LLAMA_MODULES,
        GATED,
        _LLAMA
        | {"tie_word_embeddings": True, "num_key_value_heads": 4, "sliding_window": None, "rope_theta": 2e6},
        layers=layer_settings.SMOLLM3,
        bias_switches={"attention_bias": ATTENTION, "mlp_bias": MLP},
        last_resort=True,
    ),
    "olmo2": Family(
        "Olmo2ForCausalLM",
        LLAMA_KEYS,
        SANDWICH_MODULES,
        GATED,
        _LLAMA | {"rms_norm_eps": 1e-5},
        fixed={"block_layout": "post_norm", "qk_norm": "full"},
        bias_switches=ATTENTION_BIAS,
    ),
    "cohere": Family(
        "CohereForCausalLM",
        COHERE_KEYS,
        LLAMA_MODULES,
        GATED,
        _COHERE | {"rope_theta": 5e5},
        fixed=COHERE_BLOCK,
        layers=layer_settings.COHERE,
        always_tied=True,
        bias_switches=ATTENTION_BIAS,
    ),
    "cohere2": Family(
        "Cohere2ForCausalLM",
        COHERE_KEYS | {"window": "sliding_window"},
        LLAMA_MODULES,
        GATED,
        _COHERE | {"sliding_window": 4096},
        fixed=COHERE_BLOCK,
        layers=layer_settings.COHERE2,
        always_tied=True,
        bias_switches=ATTENTION_BIAS,
    ),
    "phi3": Family(
        "Phi3ForCausalLM",
        {field: key for field, key in WINDOW_KEYS.items() if field != "head_size"}
        | {"rope_share": "partial_rotary_factor"},
        PHI3_MODULES,
        GATED,
        _LLAMA
        | {"rms_norm_eps": 1e-5, "sliding_window": None}
        | {"partial_rotary_factor": 1.0, "original_max_position_embeddings": 4096},
        layers=layer_settings.PHI3,
        needs_even_heads=True,
        rope_types=("longrope",),
        bundled_code="modeling_phi3.",
    ),
    "ministral3": Family(
        "Ministral3ForCausalLM",
        WINDOW_KEYS,
        LLAMA_MODULES,
        GATED,
        _LLAMA
        | {"rms_norm_eps": 1e-5, "num_key_value_heads": 8, "head_dim": 128}
        | {"sliding_window": None, "rope_parameters": _MINISTRAL_ROPE},
        rope_types=("yarn",),
    ),
    "qwen3_5_text": Family(
        "Qwen3_5ForCausalLM",
        LLAMA_KEYS | {"rope_share": "partial_rotary_factor"},
        DELTA_MODULES,
        GATED,
        _LLAMA | {"num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25},
        fixed={"norm": "offset_rms", "qk_norm": True, "attention_gate": True},
        layers=layer_settings.QWEN3_5,
        rope_types=(),
    ),
    # These are here so that rotary models export with any norm and any MLP.
    "arcee": Family(
        "ArceeForCausalLM",
        LLAMA_KEYS,
        LLAMA_MODULES,
        PLAIN,
        _LLAMA | {"hidden_act": "relu2", "rms_norm_eps": 1e-5},
        bias_switches={"attention_bias": ATTENTION, "mlp_bias": MLP},
        needs_even_heads=True,
    ),
    "stablelm": Family(
        "StableLmForCausalLM",
        {field: key for field, key in LLAMA_KEYS.items() if field != "head_size"}
        | {"norm_epsilon": "layer_norm_eps"},
        LLAMA_MODULES,
        GATED,
        _LLAMA | {"layer_norm_eps": 1e-5, "partial_rotary_factor": 0.25},
        fixed={"norm": "layer"},
        biases=NORMS,
        bias_switches={"use_qkv_bias": QKV},
        needs_even_heads=True,
    ),
    "starcoder2": Family(
        "Starcoder2ForCausalLM",
        WINDOW_KEYS | {"norm_epsilon": "norm_epsilon"},
        STARCODER2_MODULES,
        PLAIN,
        {
            "norm_epsilon": 1e-5,
            "tie_word_embeddings": True,
            "use_bias": True,
            "head_dim": None,
            "sliding_window": None,
        },
        fixed={"norm": "layer"},
        biases=NORMS,
        bias_switches={"use_bias": ATTENTION | MLP},
    ),
}
