"""Tiny models that transformers builds, saves and runs."""

import dataclasses
import functools
import shutil

import jax
import numpy as np
import pytest

from jaxlm.hub import export, load_pretrained, read_model_config
from jaxlm.model.layers import rotary_frequencies
from jaxlm.tokenizers import load_tokenizer, save_for_transformers

pytestmark = pytest.mark.slow

TOLERANCE = 1e-4
SIZES = {"vocab_size": 258, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
ROTARY = {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 64}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 48,
}
CASES = {
    "gpt2": ("gpt2", {"n_positions": 64}),
    "llama 3": ("llama", ROTARY | {"head_dim": 16, "rope_parameters": LLAMA3 | {"rope_theta": 5e5}}),
    "llama with some biases": ("llama", ROTARY | {"attention_bias": True, "tie_word_embeddings": True}),
    "mistral": ("mistral", ROTARY | {"sliding_window": 5}),
    "qwen2": ("qwen2", ROTARY | {"sliding_window": 5}),
    "qwen3": (
        "qwen3",
        ROTARY | {"head_dim": 16, "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 0},
    ),
}


@pytest.fixture(scope="module")
def saved(transformers, tmp_path_factory):
    import torch

    @functools.cache
    def save(case, dtype="float32", **options):
        model_type, settings = CASES[case]
        config = transformers.AutoConfig.for_model(
            model_type, **SIZES, **settings, bos_token_id=256, eos_token_id=257
        )
        theirs = transformers.AutoModelForCausalLM.from_config(config)
        torch.manual_seed(0)
        for parameter in theirs.parameters():
            torch.nn.init.normal_(parameter, std=0.5)
        folder = tmp_path_factory.mktemp("model")
        theirs.to(getattr(torch, dtype)).save_pretrained(folder, **options)
        save_for_transformers(load_tokenizer("bytes"), folder)
        return folder, transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    return save


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers_in_and_out(case, saved, gap, transformers, tmp_path):
    folder, theirs = saved(case)
    ours = load_pretrained(folder, dtype="float32")
    assert gap(ours, theirs) < TOLERANCE
    export(ours, tmp_path)
    assert gap(ours, transformers.AutoModelForCausalLM.from_pretrained(tmp_path)) < TOLERANCE


def test_the_comparison_catches_the_wrong_gelu(saved, gap):
    folder, theirs = saved("gpt2")
    ours = load_pretrained(folder, dtype="float32")
    exact_gelu = dataclasses.replace(ours, config=ours.config.model_copy(update={"mlp": "gelu"}))
    assert gap(exact_gelu, theirs) > 3 * TOLERANCE


def test_the_comparison_catches_the_wrong_rotary_layout(saved, gap):
    folder, theirs = saved("mistral")
    ours = load_pretrained(folder, dtype="float32")

    def pair_neighbours(path, leaf):
        if not any(key.key in ("query", "key") for key in path):
            return leaf
        return np.asarray(leaf).reshape(32, -1, 4, 2).swapaxes(2, 3).reshape(leaf.shape)

    interleaved = dataclasses.replace(ours, params=jax.tree.map_with_path(pair_neighbours, ours.params))
    assert gap(interleaved, theirs) > 0.1


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sharded_half_precision_files_load(dtype, saved, gap):
    folder, theirs = saved("mistral", dtype, max_shard_size="20KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert gap(load_pretrained(folder, dtype="float32"), theirs) < TOLERANCE
    held = load_pretrained(folder, dtype="bfloat16")
    assert {leaf.dtype.name for leaf in jax.tree.leaves(held.params)} == {held.config.dtype} == {"bfloat16"}


def test_both_spellings_of_llama3_scaling_give_their_frequencies(saved, edit_json, tmp_path):
    original, theirs = saved("llama 3")
    folder = shutil.copytree(original, tmp_path / "model")
    new = read_model_config(folder)
    edit_json(folder / "config.json", drop=["rope_parameters"], rope_theta=500000, rope_scaling=LLAMA3)
    assert read_model_config(folder) == new
    np.testing.assert_allclose(rotary_frequencies(new), theirs.model.rotary_emb.inv_freq, rtol=1e-6)
