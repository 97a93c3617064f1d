"""Phi-3, Phi-4-mini, Ministral 3, Qwen3.5 and multimodal Gemma 3, beside transformers and llama.cpp."""

import dataclasses
import functools
import json
import shutil
import subprocess

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors.numpy import load_file

import jaxlm
from jaxlm.errors import UserError
from jaxlm.generate import generate
from jaxlm.hub import export, load_pretrained, read_model_config
from jaxlm.hub.gguf import export_gguf
from jaxlm.hub.peft import export_adapter
from jaxlm.hub.settings import to_model_config, to_settings
from jaxlm.model import KVCache, ModelConfig, forward, parameter_shapes
from jaxlm.model.layout import lay_out
from jaxlm.tokenizers import load_tokenizer, save_for_transformers

slow = pytest.mark.slow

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
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 24, "sliding_window": 5, "sliding_window_pattern": 2}
GEMMA |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 2}
QWEN = {"head_dim": 16, "num_hidden_layers": 4, "full_attention_interval": 2}
QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
QWEN |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
QWEN |= {"rope_parameters": {"rope_theta": 50.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}}
CASES = {
    "qwen3_5_text": SIZES | QWEN | {"model_type": "qwen3_5_text", "linear_value_head_dim": 4},
    "qwen3_5": {
        "model_type": "qwen3_5",
        "text_config": SIZES | QWEN,
        "vision_config": {
            "depth": 1,
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_heads": 2,
            "patch_size": 2,
        }
        | {"out_hidden_size": 32, "num_position_embeddings": 4},
    },
    "phi3": SIZES | {"model_type": "phi3", "sliding_window": 5},
    "phi4": SIZES | PHI4 | {"model_type": "phi3", "original_max_position_embeddings": 256},
    "ministral3": SIZES | MINISTRAL,
    "mistral3": {
        "model_type": "mistral3",
        "text_config": SIZES | MINISTRAL | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
        "vision_config": VISION | {"model_type": "pixtral", "head_dim": 4},
        "image_token_index": 255,
        "tie_word_embeddings": False,
    },
    "gemma3": {
        "model_type": "gemma3",
        "text_config": SIZES | GEMMA,
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
    },
}
RUN = """
corpus.files = "text.jsonl"
prepare = {filter = false, validation_fraction = 0.25}
data.length = 32
adapt.lora_rank = 2
replay.share = 0
evaluate.max_bytes = 200
optimizer = {learning_rate = 0.01, warmup_steps = 1}
train = {steps = 3, batch_size = 2}
"""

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


@pytest.fixture(scope="module")
def reopen(transformers):
    def load(folder):
        theirs, report = auto_class(
            transformers, transformers.AutoConfig.from_pretrained(folder)
        ).from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
        assert not any(report.values())
        return theirs

    return load


@pytest.fixture(scope="module")
def saved(transformers, reopen, tmp_path_factory):
    """Our reading of a model that transformers saved, its own, and the folder."""
    import torch

    @functools.cache
    def make(case):
        config = transformers.AutoConfig.for_model(**json.loads(json.dumps(CASES[case])))
        theirs, folder = auto_class(transformers, config).from_config(config), tmp_path_factory.mktemp(case)
        torch.manual_seed(0)
        for name, parameter in theirs.named_parameters():
            torch.nn.init.normal_(parameter, mean=parameter.mean().item() if "norm" in name else 0, std=0.25)
            if name.endswith("A_log"):  # so that the state lasts
                parameter.data -= 3
        theirs.save_pretrained(folder)
        save_for_transformers(load_tokenizer("bytes"), folder)
        (folder / "preprocessor_config.json").write_text('{"size": 8}')
        return load_pretrained(folder, dtype="float32"), reopen(folder), folder

    return make


@slow
@pytest.mark.parametrize("case", CASES)
def test_logits_match_whole_packed_through_the_cache_and_after_export(
    case, saved, reopen, transformers, tmp_path
):
    ours, theirs, _ = saved(case)
    expected, scanned = their_logits(theirs), ours.config.model_copy(update={"layer_loop": "scan"})
    cache, parts = KVCache.empty(ours.config, 1, 24), []
    for tokens in np.split(IDS, range(7, 24), axis=1):
        logits, cache = run(ours.config, ours.params, tokens, cache=cache)
        parts.append(logits)
    segments = np.repeat([[1, 2, 0]], [9, 24, 3], axis=1)
    packed = run(scanned, ours.params, np.hstack([IDS[:, -9:], IDS, IDS[:, :3]]), segment_ids=segments)[0]
    assert export(ours, tmp_path)["model_type"] == CASES[case]["model_type"]
    found = [run(ours.config, ours.params, IDS)[0], packed[:, 9:33], np.concatenate(parts, axis=1)]
    gaps = [gap(logits, expected) for logits in (*found, their_logits(reopen(tmp_path)))]
    print(case, gaps)
    assert max(gaps) < TOLERANCE
    assert load_pretrained(tmp_path, dtype="float32").config == ours.config
    text = "Café 猫 12345"
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids == ours.encode_prompt(text)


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
def test_delta_net_generates_for_prompts_of_unequal_length(saved):
    (ours, theirs, _), prompts = saved("qwen3_5"), [IDS[0, :2].tolist(), IDS[0, 5:].tolist()]
    replies = generate(ours, prompts, max_new_tokens=8, temperature=0).completions
    for prompt, reply in zip(prompts, replies, strict=True):
        logits = their_logits(theirs, np.array([[*prompt, *reply.ids]]))
        assert (
            list(reply.ids) == logits[0, len(prompt) - 1 : -1].argmax(axis=-1).tolist()
            and len(reply.ids) == 8
        )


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
@pytest.mark.parametrize(
    ("case", "field", "change"),
    [
        ("phi3", "window", None),
        ("phi4", "long_rope", {"short_factors": (1.0, 1.0, 1.0)}),
        ("phi4", "long_rope", {"attention_factor": 1.0}),
        ("phi4", "context", 1024),
        ("ministral3", "yarn", {"factor": 1.0}),
        ("ministral3", "yarn", {"beta_slow": 1.0}),
        ("ministral3", "yarn", {"attention_factor": 1.0}),
        ("ministral3", "yarn", {"query_scaling": 0.0}),
        ("gemma3", "rope_factor", 1.0),
        ("phi3", "rope_share", 0.5),
        ("qwen3_5", "rope_share", 1.0),
        ("qwen3_5", "qk_norm", False),
        ("qwen3_5", "norm", "rms"),
    ],
    ids=str,
)
def test_leaving_out_any_one_feature_shows(case, field, change, saved):
    ours, theirs, _ = saved(case)
    value = getattr(ours.config, field).model_copy(update=change) if isinstance(change, dict) else change
    config = ours.config.model_copy(update={field: value})
    assert gap(run(config, ours.params, IDS)[0], their_logits(theirs)) > 10 * TOLERANCE


@slow
@pytest.mark.parametrize("case", ["gemma3", "mistral3", "qwen3_5"])
def test_a_vision_tower_is_exported_untouched(case, saved, tmp_path):
    def tower(folder):
        tensors = {
            key: each for file in folder.glob("*.safetensors") for key, each in load_file(file).items()
        }
        return {
            key: each.tobytes()
            for key, each in tensors.items()
            if "language_model" not in key and "lm_head" not in key
        }

    ours, _, folder = saved(case)
    export(ours, tmp_path, "bfloat16", shard_bytes=20_000)
    assert tower(tmp_path) == tower(folder) and len(tower(folder)) > 10
    assert (tmp_path / "preprocessor_config.json").read_text() == '{"size": 8}'
    assert not any(str(folder) in (tmp_path / file).read_text() for file in ("README.md", "config.json"))


@slow
@pytest.mark.parametrize("case", ["mistral3", "qwen3_5"])
def test_a_run_exports_in_the_form_of_its_base(case, saved, reopen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    records = (json.dumps({"text": f"Line {n} has the number {n**9}."}) for n in range(1, 13))
    (tmp_path / "text.jsonl").write_text("\n".join(records))
    (tmp_path / "run.toml").write_text(RUN)
    jaxlm.run_config("run.toml", "run", [f"base={saved(case)[2]}"])
    trained = jaxlm.load("run", dtype="float32")
    assert export(trained, "out")["model_type"] == CASES[case]["model_type"]
    found = their_logits(reopen("out"))
    assert (
        gap(run(trained.config, trained.params, IDS)[0], found)
        < TOLERANCE
        < gap(their_logits(saved(case)[1]), found)
    )


@slow
def test_without_its_base_a_model_exports_as_text_only(saved, reopen, tmp_path, capsys):
    _, theirs, folder = saved("gemma3")
    ours = load_pretrained(shutil.copytree(folder, tmp_path / "base"))
    shutil.rmtree(tmp_path / "base")
    assert export(ours, tmp_path / "out")["model_type"] == "gemma3_text"
    assert "text only" in "".join(capsys.readouterr())
    assert gap(their_logits(reopen(tmp_path / "out")), their_logits(theirs)) < TOLERANCE


@slow
@pytest.mark.parametrize("case", ["phi3", "gemma3"])
def test_an_adapter_fits_a_fused_or_multimodal_base(case, saved, reopen, tmp_path):
    peft = pytest.importorskip("peft", reason="needs PEFT")
    (ours, _, folder), random = saved(case), np.random.default_rng(0)
    flat, factors = flatten_dict(ours.params, sep="/"), {}
    for path in (f"layer_0/{name}/kernel" for name in ("attention/query", "attention/value", "mlp/up")):
        inputs, outputs = flat[path].shape
        factors[path] = random.normal(0, 0.3, (inputs, 2)), random.normal(0, 0.3, (2, outputs))
        flat[path] += np.matmul(*factors[path])
    merged = ours.with_params(unflatten_dict(flat, sep="/"))
    export_adapter(merged, factors, 1.0, [], str(folder), tmp_path, "float32")
    expected = run(ours.config, merged.params, IDS)[0]
    assert gap(their_logits(peft.PeftModel.from_pretrained(reopen(folder), tmp_path)), expected) < TOLERANCE
    assert gap(run(ours.config, load_pretrained(tmp_path).params, IDS)[0], expected) < TOLERANCE


@slow
@pytest.mark.parametrize(
    ("case", "context", "architecture"),
    [
        ("phi4", 256, "phi3"),
        ("phi4", 512, "phi3"),
        ("ministral3", 256, "mistral3"),
        ("gemma3", 256, "gemma3"),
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
    tolerance = 2e-2 if case == "gemma3" else TOLERANCE  # llama.cpp looks GELU up in a table of float16
    assert gap(last, np.fromfile(tmp_path / "llamacpp-model.bin", np.float32)) < tolerance


@slow
@pytest.mark.parametrize("name", ["phi-4-mini", "ministral-3-3b", "gemma-3-multimodal", "qwen3.5-27b"])
def test_a_published_config_has_the_parameters_that_transformers_gives_its_text_model(
    name, shared_data, transformers, tmp_path
):
    import torch

    shutil.copy(shared_data("model_configs") / f"{name}.json", tmp_path / "config.json")
    ours, stated = read_model_config(tmp_path), json.loads((tmp_path / "config.json").read_text())
    stated.pop("auto_map", None)
    config = transformers.AutoConfig.for_model(**stated.get("text_config", stated))
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config)
    count = sum(leaf.size for leaf in jax.tree.leaves(parameter_shapes(ours)))
    print(name, count)
    assert count == theirs.num_parameters()
    assert to_model_config(json.loads(config.to_json_string(use_diff=False))) == ours
    assert to_settings(ours)["model_type"] == config.model_type


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (CASES["phi4"] | {"partial_rotary_factor": 1.0}, "4 short and long factors"),
        (CASES["phi4"] | {"rope_scaling": LONG_ROPE | {"long_mscale": 1.2}}, "long_mscale"),
        (CASES["phi3"] | {"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map"),
        (CASES["ministral3"] | {"rope_parameters": YARN | {"factor": "big"}}, "factor"),
        (CASES["mistral3"] | {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        (CASES["gemma3"] | {"text_config": None}, "text_config"),
        ({"model_type": "qwen3_5_moe", "text_config": SIZES}, "qwen3_5_moe"),
        ({"model_type": "gemma4", "text_config": SIZES}, "gemma4"),
    ],
)
def test_what_is_not_followed_is_refused_by_name(settings, named):
    with pytest.raises(UserError, match=named):
        to_model_config(settings)


def test_a_mix_of_features_that_no_family_has_is_not_exported():
    config = ModelConfig(vocab_size=258, rope_share=0.5, yarn={"factor": 4, "original_context": 64})
    with pytest.raises(UserError, match="cannot have model"):
        to_settings(config)
