"""Gemma, SmolLM3, OLMo 2, Cohere and Qwen3-MoE beside transformers' eager attention."""

import functools
import json
import shutil

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxlm.hub import export, load_pretrained, read_model_config
from jaxlm.hub.settings import to_model_config, to_settings
from jaxlm.hub.tensors import checkpoint_tensors
from jaxlm.model import KVCache, forward, parameter_shapes
from jaxlm.tokenizers import load_tokenizer, save_for_transformers

pytestmark = pytest.mark.slow

TOLERANCE = 1e-4
IDS = np.random.default_rng(0).integers(0, 258, (1, 16))
SIZES = {
    "vocab_size": 258,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 48,
    "max_position_embeddings": 64,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": None,
}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 24, "sliding_window": 5}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "norm_topk_prob": True}
CASES = {
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA
    | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5},
    "olmo2": {},
    "cohere": {"use_qk_norm": True, "logit_scale": 0.5},
    "cohere2": {"sliding_window": 5, "sliding_window_pattern": 2, "logit_scale": 0.5, "head_dim": 16},
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [0], "head_dim": 16},
    "qwen3": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1, "head_dim": 16},
}
# For each family, configs that lack one of its features.
WITHOUT = {
    "gemma2": [
        {"attention_soft_cap": None},
        {"logit_soft_cap": None},
        {"attention_scalar": None},
        {"scale_embedding": False},
        {"norm": "rms"},
        {"block_layout": "pre_norm"},
        {"mlp": "swiglu"},
        {"window": None},
        {"window_layers": None},
    ],
    "gemma3_text": [{"qk_norm": False}, {"local_rope_theta": None}, {"rope_factor": 1.0}, {"window": 6}],
    "smollm3": [{"rope_layers": None}, {"window": None}],
    "olmo2": [{"qk_norm": False}, {"block_layout": "sandwich"}],
    "cohere": [
        {"logit_scale": 1.0},
        {"rope_interleaved": False},
        {"block_layout": "pre_norm"},
        {"norm": "rms"},
        {"qk_norm": False},
    ],
    "cohere2": [{"rope_layers": None}, {"window": None}],
    "qwen3_moe": [{"normalize_router": False}, {"experts_per_token": 1}],
}
REAL = [
    *("command-r7b", "gemma-2-2b", "gemma-3-1b-it", "llama-3.2-1b-instruct"),
    *("olmo-2-7b-instruct", "qwen3-0.6b", "qwen3-30b-a3b", "smollm3-3b"),
]

run = jax.jit(forward, static_argnums=0)


@pytest.fixture(scope="module")
def eager_logits(transformers):
    import torch

    def compute(folder):
        theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="eager", output_loading_info=True
        )
        assert not any(report.values())
        with torch.no_grad():
            return theirs(torch.tensor(IDS)).logits.numpy()

    return compute


@pytest.fixture(scope="module")
def pair(transformers, eager_logits, tmp_path_factory):
    """Our reading of a model that transformers saved, and its own logits."""
    import torch

    @functools.cache
    def make(model_type):
        config = transformers.AutoConfig.for_model(model_type, **SIZES, **CASES[model_type])
        theirs, folder = (
            transformers.AutoModelForCausalLM.from_config(config),
            tmp_path_factory.mktemp("model"),
        )
        torch.manual_seed(0)
        for name, parameter in theirs.named_parameters():
            torch.nn.init.normal_(parameter, mean=parameter.mean().item() if "norm" in name else 0, std=0.3)
        theirs.save_pretrained(folder)
        save_for_transformers(load_tokenizer("bytes"), folder)
        return load_pretrained(folder, dtype="float32"), eager_logits(folder)

    return make


@pytest.mark.parametrize("model_type", CASES)
def test_logits_match_whole_through_the_cache_and_after_export(
    model_type, pair, eager_logits, transformers, tmp_path
):
    ours, expected = pair(model_type)
    cache, parts = KVCache.empty(ours.config, 1, 16), []
    for tokens in np.split(IDS, range(7, 16), axis=1):
        logits, cache = run(ours.config, ours.params, tokens, cache=cache)
        parts.append(logits)
    assert export(ours, tmp_path)["model_type"] == model_type
    found = run(ours.config, ours.params, IDS)[0], np.concatenate(parts, axis=1), eager_logits(tmp_path)
    gaps = [np.abs(np.asarray(logits) - expected).max() for logits in found]
    print(model_type, gaps)
    assert max(gaps) < TOLERANCE
    text = "Café 猫 12345"
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids == ours.encode_prompt(text)


@pytest.mark.parametrize(
    ("model_type", "change"),
    [(name, change) for name, changes in WITHOUT.items() for change in changes],
    ids=str,
)
def test_leaving_out_any_one_feature_shows(model_type, change, pair):
    ours, expected = pair(model_type)
    config = ours.config.model_copy(update=change)
    ones = jax.tree.map(lambda leaf: np.ones(leaf.shape, np.float32), parameter_shapes(config))
    params = unflatten_dict(flatten_dict(ones) | flatten_dict(ours.params))
    assert np.abs(run(config, params, IDS)[0] - expected).max() > 10 * TOLERANCE


@pytest.mark.parametrize("name", REAL)
def test_a_published_config_has_the_parameters_and_layers_that_transformers_gives_it(
    name, shared_data, transformers, tmp_path
):
    import torch

    shutil.copy(shared_data("model_configs") / f"{name}.json", tmp_path / "config.json")
    ours, config = read_model_config(tmp_path), transformers.AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config)
    count = sum(leaf.size for leaf in jax.tree.leaves(parameter_shapes(ours)))
    print(name, count)
    assert count == theirs.num_parameters()
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * ours.layers
    assert [bool(layer.window) for layer in ours.layer_configs] == [
        kind == "sliding_attention" for kind in kinds
    ]
    assert to_model_config(json.loads(config.to_json_string(use_diff=False))) == ours

    exported = to_settings(ours)
    assert exported["model_type"] == config.model_type
    assert sum(tensor.size for tensor in checkpoint_tensors(exported, ours).values()) == count
