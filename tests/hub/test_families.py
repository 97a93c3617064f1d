"""Each family beside transformers and llama.cpp, as a tiny random model and as a published config."""

import dataclasses
import json
import shutil
import subprocess

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxlm.errors import UserError
from jaxlm.generate import generate
from jaxlm.hub import export, load_pretrained, read_model_config
from jaxlm.hub.gguf import export_gguf
from jaxlm.hub.settings import to_model_config, to_settings
from jaxlm.hub.tensors import checkpoint_tensors
from jaxlm.model import KVCache, ModelConfig, parameter_shapes
from jaxlm.model.layers import rotary_frequencies
from jaxlm.model.layout import lay_out
from tests.hub.family_cases import (
    CASES,
    IDS,
    LLAMA3,
    LONG_ROPE,
    SIZES,
    TOLERANCE,
    YARN,
    gap,
    run,
    their_logits,
)

slow = pytest.mark.slow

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
    "phi3": [{"window": None}, {"rope_share": 0.5}],
    "phi4": [
        {"long_rope": {"short_factors": (1.0, 1.0, 1.0)}},
        {"long_rope": {"attention_factor": 1.0}},
        {"context": 1024},
    ],
    "ministral3": [
        {"yarn": {"factor": 1.0}},
        {"yarn": {"beta_slow": 1.0}},
        {"yarn": {"attention_factor": 1.0}},
        {"yarn": {"query_scaling": 0.0}},
    ],
    "qwen3_5": [{"rope_share": 1.0}, {"qk_norm": False}, {"norm": "rms"}],
    "gemma4": [{"per_layer_width": None}, {"shared_kv_layers": None}],
    "gemma4_dense": [
        {"value_norm": False},
        {"keys_as_values": False},
        {"scale_layers": False},
        {"rope_frequency_share": 1.0},
        {"local_rope_theta": None},
        {"attention_scalar": None},
        {"logit_soft_cap": None},
        {"window": 6},
    ],
    "gemma4_experts": [{"experts": None, "experts_beside_mlp": False}, {"experts_per_token": 1}],
}
PUBLISHED = [
    *("command-r7b", "gemma-2-2b", "gemma-3-1b-it", "gemma-3-multimodal", "gemma-4-26b-a4b"),
    *("llama-3.2-1b-instruct", "ministral-3-3b", "olmo-2-7b-instruct", "phi-4-mini"),
    *("qwen3-0.6b", "qwen3-30b-a3b", "qwen3.5-27b", "smollm3-3b"),
]
# Gemma 4 E2B's sizes, as changes to those of 26B-A4B.
E2B = {"hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 35, "num_attention_heads": 8}
E2B |= {"num_key_value_heads": 1, "attention_k_eq_v": False, "enable_moe_block": False, "sliding_window": 512}
E2B |= {"num_kv_shared_layers": 20, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 256}
E2B |= {"layer_types": [*["sliding_attention"] * 4, "full_attention"] * 7}


@slow
@pytest.mark.parametrize("case", CASES)
def test_logits_match_whole_packed_through_the_cache_and_after_export(
    case, saved, reopen, transformers, tmp_path
):
    ours, theirs, _ = saved(case)
    expected, scanned = their_logits(theirs), ours.config.model_copy(update={"layer_loop": "scan"})
    cache, parts = KVCache.empty(ours.config, 1, 24, rewind=1), []
    for tokens in np.split(IDS, range(7, 24), axis=1):
        logits, cache = run(ours.config, ours.params, tokens, cache=cache)
        parts.append(logits)
    segments = np.repeat([[1, 2, 0]], [9, 24, 3], axis=1)
    packed = run(scanned, ours.params, np.hstack([IDS[:, -9:], IDS, IDS[:, :3]]), segment_ids=segments)[0]
    # With its own type, transformers would give Qwen2 another tokenizer than this one.
    assert export(ours, tmp_path)["model_type"] == ("llama" if case == "qwen2" else CASES[case]["model_type"])
    found = [run(ours.config, ours.params, IDS)[0], packed[:, 9:33], np.concatenate(parts, axis=1)]
    gaps = [gap(logits, expected) for logits in (*found, their_logits(reopen(tmp_path)))]
    print(case, gaps)
    assert max(gaps) < TOLERANCE
    assert case == "qwen2" or to_settings(load_pretrained(tmp_path).config) == to_settings(ours.config)
    text = "Café 猫 12345"
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids == ours.encode_prompt(text)


@slow
@pytest.mark.parametrize(
    ("case", "change"), [(case, change) for case, changes in WITHOUT.items() for change in changes], ids=str
)
def test_leaving_out_any_one_feature_shows(case, change, saved):
    ours, theirs, _ = saved(case)
    nested = {
        field: getattr(ours.config, field).model_copy(update=value)
        for field, value in change.items()
        if isinstance(value, dict)
    }
    config, held = ours.config.model_copy(update=change | nested), flatten_dict(ours.params)
    params = {
        path: held[path] if path in held and held[path].shape == leaf.shape else np.ones(leaf.shape, "f")
        for path, leaf in flatten_dict(parameter_shapes(config)).items()
    }
    assert gap(run(config, unflatten_dict(params), IDS)[0], their_logits(theirs)) > 10 * TOLERANCE


@slow
@pytest.mark.parametrize("feature", ["output_gate", "convolution", "decay"])
def test_leaving_out_a_part_of_qwen3_5_shows(feature, saved):
    """No setting turns these off alone, so weights do."""
    ours, theirs, _ = saved("qwen3_5")
    params = jax.tree.map(np.array, ours.params)
    delta_net, attention = params["layer_0"]["attention"], params["layer_1"]["attention"]
    if feature == "output_gate":  # 2 × sigmoid(0) is 1
        attention["query"]["kernel"].reshape(ours.config.width, ours.config.heads, 2, -1)[:, :, 1] = 0
        attention["output"]["kernel"] *= 2
    elif feature == "convolution":
        delta_net["convolution"][..., :-1] = 0
    else:
        delta_net["log_rate"][:] = -np.inf
    assert gap(run(ours.config, params, IDS)[0], their_logits(theirs)) > 10 * TOLERANCE


@slow
def test_the_comparison_catches_the_wrong_gelu(saved):
    ours, theirs, _ = saved("gpt2")
    exact_gelu = ours.config.model_copy(update={"mlp": "gelu"})
    assert gap(run(exact_gelu, ours.params, IDS)[0], their_logits(theirs)) > 3 * TOLERANCE


@slow
@pytest.mark.parametrize("case", ["gemma4", "qwen3_5"])
def test_gradients_match_in_a_packed_sequence_with_remat(case, saved):
    import torch

    (ours, theirs, _), ids = saved(case), torch.tensor(IDS)
    config = ours.config.model_copy(update={"remat": True})
    tokens, segments = np.hstack([IDS[:, -9:], IDS]), np.repeat([[1, 2]], [9, 24], axis=1)

    def loss(params):
        return run(config, params, tokens, segment_ids=segments)[0][:, 9:, 0].sum()

    (expected,) = torch.autograd.grad(
        theirs(input_ids=ids).logits[..., 0].sum(), theirs.get_input_embeddings().weight
    )
    assert (
        gap(jax.jit(jax.grad(loss))(ours.params)["embedding"], expected.numpy()) < 1e-4 * expected.abs().max()
    )


@slow
def test_delta_net_skips_padding_and_keeps_its_state_from_chunk_to_chunk(saved):
    (ours, theirs, _), ids = saved("qwen3_5"), np.random.default_rng(1).integers(0, 250, (2, 160))
    real = np.random.default_rng(2).random(ids.shape) < np.array([[0.9], [0.5]])
    config, cache, parts = (
        ours.config.model_copy(update={"products": "fused"}),
        KVCache.empty(ours.config, 2, 160),
        [],
    )
    for part in np.split(np.arange(160), [78, 79, 80, 81, 82]):
        logits, cache = run(
            config, lay_out(config, ours.params), ids[:, part], segment_ids=real[:, part] * 1, cache=cache
        )
        parts.append(logits)
    for logits, tokens, kept in zip(np.hstack(parts), ids, real, strict=True):
        assert gap(logits[kept], their_logits(theirs, tokens[None, kept])[0]) < TOLERANCE


@slow
@pytest.mark.parametrize("case", ["gemma4", "qwen3_5"])
def test_prompts_of_unequal_length_get_the_greedy_tokens(case, saved):
    (ours, theirs, _), prompts = saved(case), [IDS[0, :2].tolist(), IDS[0, 5:].tolist()]
    replies = generate(ours, prompts, max_new_tokens=8, temperature=0).completions
    for prompt, reply in zip(prompts, replies, strict=True):
        logits = their_logits(theirs, np.array([[*prompt, *reply.ids]]))
        assert list(reply.ids) == logits[0, len(prompt) - 1 : -1].argmax(axis=-1).tolist()
        assert len(reply.ids) == 8


@slow
def test_long_rope_takes_the_long_factors_for_a_long_document_or_a_long_context(saved, reopen, tmp_path):
    (ours, theirs, _), ids = saved("phi4"), np.tile(IDS, 11)[:, :257]
    expected, segments = their_logits(theirs, ids), np.repeat([[1, 2]], [24, 257], axis=1)
    assert ours.config.context == 256
    packed = run(ours.config, ours.params, np.hstack([IDS, ids]), segment_ids=segments)[0]
    assert gap(packed, np.hstack([their_logits(theirs), expected])) < TOLERANCE

    long = dataclasses.replace(ours, config=ours.config.model_copy(update={"context": 512}))
    first, cache = run(long.config, long.params, ids[:, :250], cache=KVCache.empty(long.config, 1, 257))
    assert (
        gap(np.hstack([first, run(long.config, long.params, ids[:, 250:], cache=cache)[0]]), expected)
        < TOLERANCE
    )
    export(long, tmp_path)
    assert gap(their_logits(reopen(tmp_path)), expected[:, :24]) < TOLERANCE
    assert read_model_config(tmp_path).context == 1024


@slow
def test_both_spellings_of_llama3_scaling_give_their_frequencies(saved):
    ours, theirs, _ = saved("llama")
    older = SIZES | {"model_type": "llama", "head_dim": 16, "rope_theta": 500_000}
    older["rope_scaling"] = {key: value for key, value in LLAMA3.items() if key != "rope_theta"}
    assert to_model_config(older) == ours.config.model_copy(update={"dtype": "auto"})
    np.testing.assert_allclose(rotary_frequencies(ours.config), theirs.model.rotary_emb.inv_freq, rtol=1e-6)


@slow
@pytest.mark.parametrize(
    ("case", "context", "architecture"),
    [
        ("phi4", 256, "phi3"),
        ("phi4", 512, "phi3"),
        ("ministral3", 256, "mistral3"),
        ("gemma3", 256, "gemma3"),
        ("gemma4", 256, "gemma4"),
        ("gemma4_dense", 256, "gemma4"),
        ("gemma4_experts", 256, "gemma4"),
        ("qwen3_5", 256, "qwen35"),
    ],
)
def test_llama_cpp_gives_the_same_greedy_tokens(case, context, architecture, saved, tmp_path):
    if not shutil.which("llama-completion"):
        pytest.skip("needs llama.cpp's programs on the PATH")
    ours, path, state = saved(case)[0], tmp_path / "model.gguf", tmp_path / "state.bin"
    ours = dataclasses.replace(ours, config=ours.config.model_copy(update={"context": context}))
    assert export_gguf(ours, path) == architecture
    options = "-t 1 -c 256 -ctk f32 -ctv f32 -fa off --no-warmup -n 20 -no-cnv --temp 0 --prompt-cache-all"
    command = ["llama-completion", "-m", path, *options.split(), "--prompt-cache", state, "-p", "Once"]
    subprocess.run(command, input=b"", capture_output=True, timeout=300, check=True)
    ids = np.fromfile(state, np.int32, np.fromfile(state, np.int32, 3)[2], offset=12)[None]
    prompt, logits = len(ours.encode_prompt("Once")), run(ours.config, ours.params, ids)[0]
    assert ids.shape[1] == prompt + 19
    np.testing.assert_array_equal(logits[0, prompt - 1 : -1].argmax(axis=-1), ids[0, prompt:])
    read = load_pretrained(path, dtype="float32")
    assert gap(run(read.config, read.params, ids)[0], logits) < TOLERANCE

    options = "-t 1 -c 256 -ctk f32 -ctv f32 -fa off --no-warmup --save-logits --logits-output-dir"
    text = "A prompt that is longer than the window"[: ids.shape[1] - prompt + 4]
    command = ["llama-debug", "-m", path, *options.split(), tmp_path, "-p", text]
    subprocess.run(command, input=b"", capture_output=True, timeout=300, check=True)
    last = run(ours.config, ours.params, np.array([ours.encode_prompt(text)]))[0][0, -1]
    tolerance = 2e-2 if "gemma" in case else TOLERANCE  # llama.cpp looks GELU up in a table of float16
    assert gap(last, np.fromfile(tmp_path / "llamacpp-model.bin", np.float32)) < tolerance


@slow
@pytest.mark.parametrize(("name", "change"), [*((name, {}) for name in PUBLISHED), ("gemma-4-26b-a4b", E2B)])
def test_a_published_config_has_the_parameters_and_layers_that_transformers_gives_its_text_model(
    name, change, shared_data, transformers
):
    import torch

    stated = json.loads((shared_data("model_configs") / f"{name}.json").read_text())
    text = stated.get("text_config", stated)
    text |= change
    ours = to_model_config(stated)
    text.pop("auto_map", None)
    config = transformers.AutoConfig.for_model(**text)
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config)
    count = sum(leaf.size for leaf in jax.tree.leaves(parameter_shapes(ours)))
    buffers = sum(name.endswith("layer_scalar") for name, _ in theirs.named_buffers())
    print(name, theirs.num_parameters(), buffers)
    assert count == theirs.num_parameters() + buffers
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * ours.layers
    assert [bool(layer.window) for layer in ours.layer_configs] == [
        kind == "sliding_attention" for kind in kinds
    ]
    assert to_model_config(json.loads(config.to_json_string(use_diff=False))) == ours

    exported = to_settings(ours)
    assert exported["model_type"] == config.model_type
    assert sum(tensor.size for tensor in checkpoint_tensors(exported, ours).values()) == count


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (CASES["phi4"] | {"partial_rotary_factor": 1.0}, "4 short and long factors"),
        (CASES["phi4"] | {"rope_scaling": LONG_ROPE | {"long_mscale": 1.2}}, "long_mscale"),
        (CASES["phi3"] | {"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map"),
        (CASES["ministral3"] | {"rope_parameters": YARN | {"factor": "big"}}, "factor"),
        (CASES["mistral3"] | {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        (CASES["gemma3"] | {"text_config": None}, "text_config"),
        ({"model_type": "qwen3_5_moe", "text_config": SIZES}, "qwen3_5_moe"),
        (CASES["gemma4_dense"] | {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (CASES["gemma4_dense"] | {"per_layer_config": {"0": {"head_dim": 4}}}, "per_layer_config"),
        (CASES["gemma4_dense"] | {"per_layer_config": {"1": {"intermediate_size": 4}}}, "per_layer_config"),
        (CASES["gemma4_dense"] | {"hidden_size_per_layer_input": 4}, "vocab_size_per_layer_input"),
        (CASES["gemma4_dense"] | {"num_kv_shared_layers": 1}, "earlier layer of each kind"),
        (CASES["gemma4_dense"] | {"enable_moe_block": True}, "num_experts"),
    ],
)
def test_what_is_not_followed_is_refused_by_name(settings, named):
    with pytest.raises(UserError, match=named):
        to_model_config(settings)


def test_a_mix_of_features_that_no_family_has_is_not_exported():
    config = ModelConfig(vocab_size=258, rope_share=0.5, yarn={"factor": 4, "original_context": 64})
    with pytest.raises(UserError, match="cannot have model"):
        to_settings(config)
