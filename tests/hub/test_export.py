import dataclasses
import json

import jax
import numpy as np
import pytest
from huggingface_hub import ModelCard
from safetensors.numpy import load_file

from jaxlm.errors import UserError
from jaxlm.generate import generate
from jaxlm.hub import export, load_pretrained, save
from jaxlm.hub.settings import to_settings
from jaxlm.model import ModelConfig
from jaxlm.tokenizers import encode_chat, load_tokenizer
from jaxlm.tokenizers.hugging_face import HuggingFaceTokenizer

GPT2 = {"positions": "learned", "norm": "layer", "mlp": "gelu"}
TEXT = "Cafe\u0301 猫 12345"


@pytest.mark.parametrize(
    ("fields", "model_type"),
    [
        ({}, "llama"),
        (GPT2 | {"tied_head": False}, "gpt2"),
        ({"bias": "qkv", "kv_heads": 1}, "llama"),
        ({"width": 30, "head_size": 8}, "mistral"),
        ({"qk_norm": True, "bias": "qkv", "window": 4}, "qwen3"),
        ({"mlp": "gelu_tanh", "bias": "all"}, "arcee"),
        ({"norm": "layer", "bias": "qkv", "kv_heads": 2}, "stablelm"),
        ({"norm": "layer", "mlp": "gelu", "window": 4, "head_size": 16}, "starcoder2"),
    ],
)
def test_transformers_gives_the_same_logits_and_ids(fields, model_type, tiny, gap, transformers, tmp_path):
    ours = tiny(**fields)
    assert export(ours, tmp_path)["model_type"] == model_type
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert gap(ours, theirs) < 1e-4
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXT).input_ids == ours.encode_prompt(TEXT)
    export(load_pretrained(tmp_path, dtype="float32"), tmp_path / "again")
    first, second = (load_file(folder / "model.safetensors") for folder in (tmp_path, tmp_path / "again"))
    assert all(np.array_equal(tensor, second[name]) for name, tensor in first.items())


def test_a_model_is_qwen2_when_its_tokenizer_is_qwens(tiny, transformers, tmp_path):
    vocabulary = load_tokenizer("bytes").to_hugging_face().pipeline.get_vocab()
    transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(tmp_path / "tokenizer")
    ours = dataclasses.replace(tiny(load_tokenizer(tmp_path / "tokenizer"), bias="qkv"), adds_start=False)
    assert export(ours, tmp_path / "out")["model_type"] == "qwen2"
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert theirs(TEXT).input_ids == ours.encode_prompt(TEXT)


def test_qwen2_with_another_tokenizer_says_how_to_load_it(tiny, gap, transformers, tmp_path, capsys):
    ours = tiny(bias="qkv", window=4)
    assert export(ours, tmp_path)["model_type"] == "qwen2"
    assert "PreTrainedTokenizerFast" in capsys.readouterr().err
    assert gap(ours, transformers.AutoModelForCausalLM.from_pretrained(tmp_path)) < 1e-4
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    assert theirs(TEXT).input_ids == ours.encode_prompt(TEXT)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"positions": "learned"}, "model.positions = 'learned'"),
        (GPT2 | {"kv_heads": 2}, "model.kv_heads = 2"),
        (GPT2 | {"window": 8}, "model.window = 8"),
        (GPT2 | {"width": 30, "head_size": 8}, "model.head_size = 8"),
        ({"qk_norm": True, "mlp": "gelu"}, "model.qk_norm = True"),
        ({"norm": "layer", "bias": "all"}, "model.bias = 'all'"),
        ({"attention": "mine:Attention"}, "mine:Attention"),
    ],
)
def test_an_architecture_without_an_equivalent_is_refused_by_name(fields, named):
    with pytest.raises(UserError, match=named):
        to_settings(ModelConfig(vocab_size=258, **fields))


def test_a_bias_that_is_not_zero_is_never_dropped(tiny, tmp_path):
    with pytest.raises(UserError, match="bias = 'all'"):
        export(tiny(norm="layer", bias="all"), tmp_path)


def test_settings_that_only_shape_training_do_not_hinder_export():
    trained = ModelConfig(
        vocab_size=258, dropout=0.1, init_std=1, dtype="bfloat16", kernel="plain", remat=True
    )
    assert to_settings(trained) == to_settings(ModelConfig(vocab_size=258))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_transposed_kernel_is_stored_exactly(dtype, tiny, same_weights, tmp_path):
    ours = tiny()
    export(ours, tmp_path, dtype)
    rounded = jax.tree.map(lambda leaf: np.asarray(leaf).astype(dtype), ours.params)
    stored = load_file(tmp_path / "model.safetensors")["model.layers.0.mlp.up_proj.weight"]
    assert stored.dtype.name == dtype
    assert np.array_equal(stored, rounded["layer_0"]["mlp"]["up"]["kernel"].T)
    assert same_weights(load_pretrained(tmp_path, dtype=dtype).params, rounded)


def test_a_large_model_is_written_in_shards(tiny, gap, transformers, same_weights, tmp_path):
    ours = tiny()
    export(ours, tmp_path, shard_bytes=20_000)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert gap(ours, transformers.AutoModelForCausalLM.from_pretrained(tmp_path)) < 1e-4
    assert same_weights(load_pretrained(tmp_path, dtype="float32").params, ours.params)


def test_weights_are_as_readable_as_the_other_files(tiny, tmp_path):
    export(tiny(), tmp_path)
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize("adds_start", [True, False])
@pytest.mark.parametrize("kind", ["bytes", "ranks"])
def test_framing_survives_whatever_the_tokenizer_would_add(kind, adds_start, tiny, transformers, tmp_path):
    from jaxlm.tokenizers.ranks import RankTokenizer

    without_start = RankTokenizer(r"[\s\S]", {bytes([n]): n for n in range(256)}, {"<|endoftext|>": 256})
    tokenizer = load_tokenizer("bytes") if kind == "bytes" else without_start
    ours = dataclasses.replace(tiny(tokenizer), adds_start=adds_start)
    expected = [256] * adds_start + list(TEXT.encode())
    export(ours, tmp_path)
    again = load_pretrained(tmp_path)
    assert again.encode_prompt(TEXT) == expected
    assert again.tokenizer.fingerprint == tokenizer.fingerprint
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXT).input_ids == expected


def test_end_ids_and_a_chat_template_survive_and_either_id_stops(tiny, transformers, tmp_path):
    plain = load_tokenizer("bytes").to_hugging_face()
    template = "{% for m in messages %}«{{ m.role }}» {{ m.content }}{{ eos_token }}{% endfor %}"
    ours = tiny(HuggingFaceTokenizer(plain.pipeline, plain.settings | {"chat_template": template}))
    prompts = ["one", "2"]
    export(ours, tmp_path / "plain")
    ours = load_pretrained(tmp_path / "plain")  # a loaded config spells out its sizes, so compile only that
    ends = tuple(done.ids[0] for done in generate(ours, prompts, max_new_tokens=1).completions)
    assert len(set(ends)) == 2

    export(dataclasses.replace(ours, end_ids=ends), tmp_path / "first")
    export(load_pretrained(tmp_path / "first"), tmp_path / "second")
    again = load_pretrained(tmp_path / "second")
    stopped = generate(again, prompts, max_new_tokens=8).completions
    assert [(done.ids, done.finish_reason) for done in stopped] == [((end,), "end") for end in ends]
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "second").eos_token_id == [*ends, 257]

    messages = [{"role": "user", "content": "hi"}]
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "second")
    assert theirs.apply_chat_template(messages, tokenize=False) == "«user» hi<|endoftext|>"
    assert encode_chat(again.tokenizer, messages).ids == theirs.apply_chat_template(messages)["input_ids"]


def test_sampling_defaults_and_the_licence_survive(tiny, transformers, tmp_path):
    sampling = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}
    card = {"base": "org/base", "license": "other", "license_name": "own-terms", "data": "a<b>[c].jsonl"}
    export(dataclasses.replace(tiny(), sampling=sampling, card=card), tmp_path / "first")
    export(load_pretrained(tmp_path / "first"), tmp_path / "second")
    theirs = transformers.GenerationConfig.from_pretrained(tmp_path / "second")
    assert {key: getattr(theirs, key) for key in sampling} == sampling

    first, second = (ModelCard.load(tmp_path / name / "README.md") for name in ("first", "second"))
    assert (first.data.base_model, second.data.license_name) == ("org/base", "own-terms")
    assert r"a\<b\>\[c\].jsonl" in first.text


def test_what_a_killed_export_leaves_is_no_model(tiny, tmp_path, monkeypatch):
    """A kill leaves the scratch folder as it is at that moment: here, just after the last weights."""
    write, left = save.write_tensors, []

    def write_and_look(tensors, path):
        write(tensors, path)
        left.extend(each.name for each in (*tmp_path.iterdir(), *path.parent.iterdir()))

    monkeypatch.setattr(save, "write_tensors", write_and_look)
    export(tiny(), tmp_path / "out")
    assert "model.safetensors" in left and not {"out", "config.json"} & set(left)


def test_spare_parameters_are_not_dropped_and_nothing_is_left_behind(tiny, tmp_path):
    ours = tiny()
    with pytest.raises(UserError, match="reward_head"):
        export(dataclasses.replace(ours, params=ours.params | {"reward_head": np.ones(3)}), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_the_command_never_writes_over_files(cli, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    error, _ = cli("export", tmp_path / "unread", tmp_path)
    assert "already exists" in error
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_trained_run_exports_with_its_logits_and_framing_unless_it_has_own_code(
    cli, gap, transformers, tmp_path
):
    from jaxlm.run import load

    config = tmp_path / "run.toml"
    (tmp_path / "text.txt").write_text("\n".join(f"Line {n} says {n * n} and no more." for n in range(60)))
    config.write_text(
        f"corpus = {{files = {json.dumps(str(tmp_path / 'text.txt'))}, unit = 'lines'}}\n"
        "tokenizer = {kind = 'bpe', vocab_size = 280}\n"
        "model = {context = 32, layers = 1, width = 16}\n"
        "train = {steps = 2, batch_size = 2}\n"
    )
    assert cli("run", config, "--out", tmp_path / "run")[0] is None
    error, output = cli("export", tmp_path / "run", tmp_path / "out", "--json")
    assert error is None and json.loads(output)["architecture"] == "LlamaForCausalLM"

    ours = load(tmp_path / "run", dtype="float32")
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(TEXT).input_ids
    assert ids == ours.encode_prompt(TEXT) and ids[0] == ours.tokenizer.bos_id
    assert gap(ours, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), [ids]) < 1e-5

    record = tmp_path / "run/run.json"
    record.write_text(record.read_text().replace('"block": null', '"block": "mine:Block"', 1))
    assert "'mine:Block' is your own code" in cli("export", tmp_path / "run", tmp_path / "refused")[0]
