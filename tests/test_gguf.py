"""GGUF files against llama.cpp itself."""

import dataclasses
import io
import json
import os
import re
import shutil
import socket
import subprocess
import time
import urllib.request

import gguf
import jax
import numpy as np
import pytest
import tokenizers

from jaxlm.adapt.vocabulary import grow_vocabulary
from jaxlm.corpus import load_parallel
from jaxlm.errors import UserError
from jaxlm.generate import generate
from jaxlm.hub import export, export_obstacles, head_must_stay_tied, load_pretrained
from jaxlm.hub.gguf import export_gguf, write
from jaxlm.hub.gguf.keys import OWN_KEY
from jaxlm.hub.gguf.patterns import PRE_TOKENIZERS
from jaxlm.hub.settings import to_settings
from jaxlm.model import LanguageModel, ModelConfig, forward, parameter_shapes
from jaxlm.tokenizers import (
    ChatConfig,
    TokenizerConfig,
    build_tokenizer,
    encode_chat,
    load_tokenizer,
    new_token_pieces,
    with_chat,
)
from jaxlm.tokenizers.byte_level import byte_level
from jaxlm.tokenizers.chat_setup import with_template
from jaxlm.tokenizers.extend import extend_tokenizer
from jaxlm.tokenizers.hugging_face import HuggingFaceTokenizer
from jaxlm.tokenizers.patterns import PATTERNS
from jaxlm.tokenizers.sentence_piece import SentencePieceTokenizer
from jaxlm.tokenizers.train import finish

PROMPT = "A prompt that is longer than any window"
SAMPLE = load_parallel("sample").lines
AWKWARD = "I'LL don't  a\n\n  b\r\n\tcamelCase 1234567 ๒๕๖๒ x² 🐈‍⬛ e\u0301"
AWKWARD += " (می‌خواهم) a!!\n/b 貓 咪，「貓」\u00a0a\u3000b"
TEXT = "\n".join([*(line for lines in SAMPLE.values() for line in lines[:30]), AWKWARD])
EXACT = "-t 1 -c 256 -ctk f32 -ctv f32 -fa off --no-warmup"

LLAMA3_ROPE = {"factor": 8, "low_frequency_factor": 1, "high_frequency_factor": 4, "original_context": 32}
GEMMA = {"mlp": "geglu", "norm": "offset_rms", "block_layout": "sandwich", "scale_embedding": True}
GEMMA |= {"head_size": 16, "attention_scalar": 5, "window": 8}
COHERE = {"norm": "layer", "block_layout": "parallel", "rope_interleaved": True, "logit_scale": 0.5}
GEMMA4 = GEMMA | {"norm": "rms", "qk_norm": True, "value_norm": True, "attention_scalar": 1, "head_size": 8}
GEMMA4 |= {"layers": 4, "window_layers": "::2", "local_rope_theta": 50, "rope_frequency_share": 0.25}
GEMMA4 |= {"global_layers": "1::2", "global_head_size": 16, "scale_layers": True, "shared_kv_layers": 2}
GPT = {"norm": "layer", "mlp": "gelu_tanh"}
MODELS = [
    ("llama", {"rope_scaling": LLAMA3_ROPE, "tied_head": False, "head_size": 16}),
    ("llama", {"bias": "all", "rope_factor": 4, "attention_scalar": 3}),
    ("llama", {"experts": 4, "expert_width": 64}),
    ("qwen2", {"bias": "qkv"}),
    ("qwen3", {"qk_norm": True, "head_size": 16, "rope_interleaved": True}),
    ("qwen3moe", {"qk_norm": True, "experts": 4, "expert_width": 64}),
    ("smollm3", {"layers": 4, "rope_layers": [0, 1, 2]}),
    ("olmo2", {"block_layout": "post_norm", "qk_norm": "full", "tied_head": False}),
    ("gemma2", GEMMA | {"window_layers": "::2", "attention_soft_cap": 2, "logit_soft_cap": 3}),
    ("gemma3", GEMMA | {"window_layers": [0], "qk_norm": True, "local_rope_theta": 50, "rope_factor": 8}),
    ("command-r", COHERE),
    ("cohere2", COHERE | {"layers": 3, "window": 8, "window_layers": [0, 1], "rope_layers": [0, 1]}),
    ("gpt2", GPT | {"positions": "learned", "bias": "all", "kv_heads": 4}),
    ("starcoder2", GPT),
    ("stablelm", {"norm": "layer", "bias": "qkv"}),
]


@pytest.fixture(scope="module")
def llama_cpp():
    if not shutil.which("llama-tokenize"):
        pytest.skip("needs llama.cpp's programs on the PATH")

    def run(program, path, options, *more, text=""):
        command = [program, "-m", path, *options.split(), *more]
        done = subprocess.run(command, input=text.encode(), capture_output=True, timeout=300)
        assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
        return done

    return run


def random_model(tokenizer=None, **settings):
    """Every parameter is random, norms and biases too, so that a misplaced one shows."""
    tokenizer, random = tokenizer or load_tokenizer("bytes"), np.random.default_rng(0)
    sizes = {"vocab_size": tokenizer.vocab_size + 3, "layers": 2, "width": 32, "heads": 4, "kv_heads": 2}
    config = ModelConfig.parse(sizes | {"mlp_width": 48, "dtype": "float32"} | settings)

    def draw(path, leaf):
        mean = path[-1].key == "scale" and config.norm != "offset_rms"
        return random.normal(mean, 0.25, leaf.shape).astype(np.float32)

    params = jax.tree.map_with_path(draw, parameter_shapes(config))
    return LanguageModel(config, params, tokenizer, (tokenizer.eos_id,))


def last_logits(model):
    ids = np.array([model.encode_prompt(PROMPT)])
    return jax.jit(forward, static_argnums=0)(model.config, model.params, ids)[0][0, -1]


def logit_error(llama_cpp, model, path):
    llama_cpp("llama-debug", path, f"{EXACT} --save-logits --logits-output-dir", path.parent, "-p", PROMPT)
    theirs = np.fromfile(path.with_name(f"llamacpp-{path.stem}.bin"), np.float32)
    ours = last_logits(model)
    return np.abs(theirs - ours).max() / ours.std()


def their_ids(llama_cpp, path, text):
    options = "--stdin --ids --no-bos --no-escape --no-parse-special --log-disable"
    return json.loads(llama_cpp("llama-tokenize", path, options, text=text).stdout)


def assert_same_ids(llama_cpp, tokenizer, folder, text=TEXT):
    export_gguf(random_model(tokenizer), folder / "model.gguf")
    assert their_ids(llama_cpp, folder / "model.gguf", text) == tokenizer.encode(text)
    read = load_pretrained(folder / "model.gguf").tokenizer
    assert read.encode(text) == tokenizer.encode(text) and read.decode(read.encode(text)) == text


def ids_read(llama_cpp, path, options, prompt):
    """From the saved state, since llama.cpp may exit before its log is written."""
    state = path.with_name("state.bin")
    options = f"{EXACT} {options} --temp 0 --prompt-cache-all --prompt-cache"
    llama_cpp("llama-completion", path, options, state, "-p", prompt)
    _magic, _version, count = np.fromfile(state, np.int32, 3)
    ids = np.fromfile(state, np.int32, count, offset=12).tolist()
    state.unlink()
    return ids


def assert_same_greedy_tokens(llama_cpp, model, path, prompt):
    new = generate(model, prompt, max_new_tokens=32, temperature=0).completions[0].ids
    assert len(new) == 32
    assert ids_read(llama_cpp, path, "-n 33 -no-cnv", prompt) == [*model.encode_prompt(prompt), *new]


def trained(vocab_size=3000, **settings):
    streams = {language: lines.copy for language, lines in SAMPLE.items()} | {"und": ([AWKWARD] * 9).copy}
    return build_tokenizer(TokenizerConfig(vocab_size=vocab_size, **{"kind": "bpe"} | settings), streams)


def sentence_piece(**options):
    sentencepiece = pytest.importorskip("sentencepiece", reason="needs the sentencepiece extra")
    like_llama = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SAMPLE["eng_Latn"] + SAMPLE["rus_Cyrl"]),
        model_writer=(model := io.BytesIO()),
        **{"model_type": "bpe", "vocab_size": 600, "byte_fallback": True, "minloglevel": 2}
        | like_llama
        | options,
    )
    return SentencePieceTokenizer(model.getvalue())


def fields(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "settings"), MODELS, ids=[name for name, _ in MODELS])
def test_llama_cpp_gives_our_logits(llama_cpp, architecture, settings, tmp_path):
    model = random_model(**settings)
    assert export_gguf(model, tmp_path / "model.gguf") == architecture
    # llama.cpp looks GELU up in a table of float16.
    assert logit_error(llama_cpp, model, tmp_path / "model.gguf") < (1e-4 if "mlp" not in settings else 1e-2)
    read = load_pretrained(tmp_path / "model.gguf", dtype="float32")
    np.testing.assert_allclose(last_logits(read), last_logits(model), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "stored", "tolerance"),
    [("float16", "F16", 0.02), ("bfloat16", "BF16", 0.1), ("Q8_0", "Q8_0", 0.2)],
)
def test_smaller_types_stay_close(llama_cpp, dtype, stored, tolerance, tmp_path):
    model = random_model()
    export_gguf(model, tmp_path / "model.gguf", dtype)
    types = {each.name: each.tensor_type.name for each in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    assert (types["blk.0.attn_q.weight"], types["output_norm.weight"]) == (stored, "F32")
    assert logit_error(llama_cpp, model, tmp_path / "model.gguf") < tolerance


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"pattern": "deepseek-v3"},
        {"pattern": "bloom"},
        {"kind": "superbpe", "word_share": 0.7},
        {"kind": "char-bpe"},
    ],
    ids=str,
)
def test_llama_cpp_gives_a_trained_tokenizers_ids(llama_cpp, settings, tmp_path):
    assert_same_ids(llama_cpp, trained(**settings), tmp_path)


@pytest.mark.parametrize(("name", "ignore_merges"), [("llama3", True), ("llama3", False), ("qwen2", False)])
def test_llama_cpp_gives_the_ids_of_a_published_pattern(llama_cpp, name, ignore_merges, tmp_path):
    model = trained(pattern="bloom").description()["model"]
    merges = [tuple(merge) for merge in model["merges"][:-500]]
    bpe = tokenizers.models.BPE(model["vocab"], merges, ignore_merges=ignore_merges)
    assert_same_ids(llama_cpp, finish(byte_level(bpe, PATTERNS[name])), tmp_path)


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize("like_gemma", [False, True])
def test_llama_cpp_gives_an_extended_sentencepiece_models_ids(llama_cpp, as_json, like_gemma, tmp_path):
    symbols = {"user_defined_symbols": ["▁▁", "camel"]} if like_gemma and not as_json else {}
    base = sentence_piece(add_dummy_prefix=not like_gemma, **symbols)
    extended = extend_tokenizer(base.to_hugging_face() if as_json else base, SAMPLE["zho_Hant"].copy, 900)
    assert_same_ids(llama_cpp, extended, tmp_path)


@pytest.mark.slow
def test_an_extended_smollm2_gives_our_ids_on_ntrex_and_our_greedy_tokens(
    llama_cpp, hub, shared_data, tmp_path
):
    shared_data("ntrex128")
    lines = load_parallel("ntrex128", ["eng_Latn", "zho_Hant"]).lines
    base = load_pretrained(hub("HuggingFaceTB/SmolLM2-135M"), dtype="float32")
    tokenizer = extend_tokenizer(base.tokenizer, lines["zho_Hant"][:600].copy, size := 49_152 + 2000)
    params = grow_vocabulary(base.params, new_token_pieces(base.tokenizer, tokenizer), size)
    config = base.config.model_copy(update={"vocab_size": size})
    model = dataclasses.replace(base, config=config, params=params, tokenizer=tokenizer)
    export_gguf(model, path := tmp_path / "model.gguf")
    text = "\n".join([*lines["eng_Latn"], *lines["zho_Hant"], TEXT])
    assert their_ids(llama_cpp, path, text) == tokenizer.encode(text)
    for language in lines:
        assert_same_greedy_tokens(llama_cpp, model, path, lines[language][1][:30])
    path.unlink()


@pytest.mark.slow
def test_a_trained_bpe_gives_our_ids_on_ntrex_and_our_greedy_tokens(llama_cpp, shared_data, tmp_path):
    shared_data("ntrex128")
    lines = load_parallel("ntrex128", ["tha_Thai", "hin_Deva"]).lines
    streams = {language: each[:500].copy for language, each in lines.items()}
    tokenizer = build_tokenizer(TokenizerConfig(kind="bpe", vocab_size=4000), streams)
    assert_same_ids(llama_cpp, tokenizer, tmp_path, "\n".join([*lines["tha_Thai"], *lines["hin_Deva"]]))
    for language in lines:
        assert_same_greedy_tokens(
            llama_cpp, random_model(tokenizer), tmp_path / "model.gguf", lines[language][1][:30]
        )


def test_llama_cpp_takes_each_end_id_for_one(llama_cpp, tmp_path):
    ends = (257, 256, 258, 65, 66)
    export_gguf(dataclasses.replace(random_model(), end_ids=ends), tmp_path / "model.gguf")
    log = llama_cpp("llama-tokenize", tmp_path / "model.gguf", "-p a").stderr.decode(errors="replace")
    assert sorted(map(int, re.findall(r"EOG token\s*= (\d+)", log))) == sorted(ends)


def test_the_file_has_the_template_the_end_ids_and_the_sampling_defaults(tmp_path):
    plain = load_tokenizer("bytes").to_hugging_face()
    template = "{% for message in messages %}{{ message.content }}<|endoftext|>{% endfor %}"
    model = dataclasses.replace(
        random_model(HuggingFaceTokenizer(plain.pipeline, plain.settings | {"chat_template": template})),
        end_ids=(256,),
        adds_start=False,
        sampling={"do_sample": True, "temperature": 0.5, "top_k": 20},
        card={"base": "some/base", "license": "apache-2.0"},
    )
    export_gguf(model, tmp_path / "chat.gguf")
    expected = {
        "tokenizer.chat_template": template,
        "tokenizer.ggml.eos_token_id": 257,
        "tokenizer.ggml.eot_token_id": 256,
        "tokenizer.ggml.add_bos_token": False,
        "general.sampling.temp": 0.5,
        "general.sampling.top_k": 20,
        "general.license": "apache-2.0",
    }
    found = fields(tmp_path / "chat.gguf")
    assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}"])
def test_llama_cpp_adds_no_start_token_that_the_template_lacks(opening, tmp_path, capsys):
    template = opening + "{% for message in messages %}{{ message.content }}<|endoftext|>{% endfor %}"
    model = random_model(with_template(load_tokenizer("bytes"), template))
    export_gguf(dataclasses.replace(model, adds_start=True), tmp_path / "chat.gguf")
    assert fields(tmp_path / "chat.gguf")["tokenizer.ggml.add_bos_token"] == bool(opening)
    assert ("open a raw prompt with <|" in capsys.readouterr().err) != bool(opening)


@pytest.mark.parametrize("thinks", [False, True])
def test_llama_cpp_prompts_a_chat_as_training_did(llama_cpp, thinks, tmp_path):
    template = (
        "{% for message in messages %}{{ message.content }}<|endoftext|>{% endfor %}"
        "{% if add_generation_prompt %}A:{% if not enable_thinking %}<think></think>{% endif %}{% endif %}"
    )
    settings = ChatConfig(variables={"enable_thinking": thinks})
    tokenizer = with_chat(with_template(load_tokenizer("bytes"), template), settings)
    export_gguf(dataclasses.replace(random_model(tokenizer), adds_start=True), tmp_path / "chat.gguf")
    expected = encode_chat(tokenizer, [{"role": "user", "content": "Hi"}], True).ids
    assert ids_read(llama_cpp, tmp_path / "chat.gguf", "--jinja -cnv -st -n 1", "Hi") == expected


def test_a_window_that_llama_cpp_would_ignore_limits_the_context(tmp_path):
    export_gguf(random_model(window=16), tmp_path / "mistral.gguf")
    assert fields(tmp_path / "mistral.gguf")["llama.context_length"] == 16


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: trained(400, pattern="joiners"), "no such pattern"),
        (lambda: trained(400, kind="word"), "WordLevel"),
        (lambda: trained(400, kind="char"), "neither works on bytes"),
        (lambda: sentence_piece(normalization_rule_name="nmt_nfkc"), "normalization_rule_name=identity"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_cut_otherwise_is_refused_with_the_remedy(make, cause, tmp_path):
    with pytest.raises(UserError, match=f"{cause}.*default pattern"):
        export_gguf(random_model(make()), tmp_path / "model.gguf")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"positions": "learned"}, "positions"),
        ({"logit_soft_cap": 3}, "logit_soft_cap"),
        ({"qk_norm": True, "experts": 4, "expert_layers": [1]}, "experts"),
        (COHERE | {"tied_head": False}, "tied_head"),
        (GEMMA | {"qk_norm": True, "window_layers": [1]}, "window_layers"),
        (GEMMA4 | {"layers": 6, "shared_kv_layers": 3}, "shared_kv_layers"),
    ],
)
def test_a_model_that_llama_cpp_would_compute_otherwise_is_refused(settings, cause, tmp_path):
    with pytest.raises(UserError, match=f"cannot follow its {cause}"):
        export_gguf(random_model(**settings), tmp_path / "model.gguf")


def test_the_command_writes_a_new_file_only(cli, tmp_path, monkeypatch):
    export(random_model(), tmp_path / "folder")
    monkeypatch.setenv("HOME", str(tmp_path))
    error, out = cli("export", tmp_path / "folder", "~/Model.GGUF", "--dtype", "Q8_0", "--json")
    assert error is None and json.loads(out)["architecture"] == "llama"
    assert fields(tmp_path / "Model.GGUF")["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q8_0
    assert "already exists" in cli("export", tmp_path / "folder", tmp_path / "Model.GGUF")[0]
    assert "is for GGUF" in cli("export", tmp_path / "folder", tmp_path / "other", "--dtype", "q8_0")[0]


def with_pattern(name):
    """A vocabulary whose merges cross every boundary that the pattern draws, so that a missed one shows."""
    model = trained(pattern="bloom").description()["model"]
    bpe = tokenizers.models.BPE(model["vocab"], [tuple(merge) for merge in model["merges"]])
    return finish(
        byte_level(bpe, *next(splits for splits, each in PRE_TOKENIZERS.items() if each.name == name))
    )


@pytest.mark.parametrize("name", ["tiny_aya", "gpt-4o", "tekken"])
def test_a_pattern_that_llama_cpp_approximates_is_noted_and_read_as_it_runs(
    llama_cpp, name, tmp_path, capsys
):
    tokenizer, path = with_pattern(name), tmp_path / "model.gguf"
    export_gguf(random_model(tokenizer), path)
    assert fields(path)["tokenizer.ggml.pre"] == name and "may give other ids" in capsys.readouterr().err
    languages = SAMPLE if name == "tiny_aya" else ["eng_Latn", "zho_Hant", "rus_Cyrl"]
    usual = "\n".join(line for language in languages for line in SAMPLE[language][:30]) + " 1234567 I'LL"
    assert their_ids(llama_cpp, path, usual) == tokenizer.encode(usual)
    assert their_ids(llama_cpp, path, TEXT) == load_pretrained(path).tokenizer.encode(TEXT)


@pytest.mark.parametrize(
    ("words", "clash"),
    [(["大學", "學生會"], True), (["大學生", "生會"], False), (["大學", "學生會", "大學生會"], False)],
)
def test_added_tokens_are_refused_just_when_llama_cpp_would_take_another(llama_cpp, words, clash, tmp_path):
    tokenizer = load_tokenizer("bytes").to_hugging_face()
    tokenizer.pipeline.add_tokens(words)
    tokenizer = HuggingFaceTokenizer(tokenizer.pipeline, tokenizer.settings)
    if clash:
        with pytest.raises(UserError, match="'大學' and '學生會' overlap"):
            export_gguf(random_model(tokenizer), tmp_path / "model.gguf")
    else:
        assert_same_ids(llama_cpp, tokenizer, tmp_path, "在大學生會")


@pytest.mark.parametrize(("name", "strips"), [("my-phi3", False), ("mine", True)])
def test_blanks_after_a_control_token_go_by_the_tokenizer_and_not_by_the_files_name(
    llama_cpp, name, strips, tmp_path
):
    plain, path = load_tokenizer("bytes").to_hugging_face(), tmp_path / f"{name}.gguf"
    stripping = [
        tokenizers.AddedToken(token, rstrip=strips) for token in ("</s>", "<|user|>", "<|startoftext|>")
    ]
    plain.pipeline.add_special_tokens(["<unk>", "<s>", *stripping])
    export_gguf(random_model(HuggingFaceTokenizer(plain.pipeline, plain.settings)), path)
    theirs = llama_cpp(
        "llama-tokenize", path, "--stdin --ids --no-bos --log-disable", text="<|user|>\nHi"
    ).stdout
    assert json.loads(theirs) == [261, *(b"Hi" if strips else b"\nHi")]
    assert load_pretrained(path).tokenizer.pipeline.get_added_tokens_decoder()[261].rstrip == strips


def test_what_stands_in_an_exports_way_is_known_before_training():
    plain, config = load_tokenizer("bytes"), lambda **fields: ModelConfig.parse({"vocab_size": 258} | fields)
    assert export_obstacles(config(), plain) == {}
    assert export_obstacles(config(positions="learned"), plain).keys() == {"transformers", "llama.cpp"}
    ((runtime, reason),) = export_obstacles(config(), trained(400, kind="word")).items()
    assert runtime == "llama.cpp" and "WordLevel" in reason
    gemma2 = GEMMA | {"attention_soft_cap": 2, "logit_soft_cap": 3}
    families = {"llama": {}, "cohere": COHERE, "gemma2": gemma2, "gemma3": GEMMA | {"qk_norm": True}}
    for name, settings in families.items():
        untied = export_obstacles(config(**settings, tied_head=False), plain)
        assert head_must_stay_tied(config(**settings)) == bool(untied) == (name in ("cohere", "gemma2"))


def test_a_file_from_another_converter_is_read_by_its_standard_keys(tmp_path, monkeypatch):
    monkeypatch.setattr(write, "OWN_KEY", "someone.else")
    model = random_model(rope_scaling=LLAMA3_ROPE | {"original_context": 8192}, head_size=32)
    export_gguf(model, tmp_path / "model.gguf")
    read = load_pretrained(tmp_path / "model.gguf")
    assert OWN_KEY not in fields(tmp_path / "model.gguf")
    assert (read.encode_prompt(PROMPT), read.end_ids) == (model.encode_prompt(PROMPT), model.end_ids)
    assert to_settings(read.config) == to_settings(model.config)
    assert jax.tree.all(jax.tree.map(np.array_equal, read.params, model.params))


@pytest.mark.slow
def test_gemma4_is_read_as_its_own_converter_writes_it(llama_cpp, tmp_path, monkeypatch):
    """With fused experts, keys in layers that share them, merges in place of scores, and no soft cap."""
    tokenizer = sentence_piece(add_dummy_prefix=False).to_hugging_face()
    model = random_model(tokenizer, **GEMMA4, experts=4, expert_width=8, experts_beside_mlp=True)
    tensors = write.gguf_tensors(
        model.config, model.params, write.choose_architecture(model.config, frozenset())
    )
    for n in range(4):
        halves = [tensors.pop(f"blk.{n}.ffn_{name}_exps.weight").read() for name in ("gate", "up")]
        tensors[f"blk.{n}.ffn_gate_up_exps.weight"] = write.Tensor((4, 16, 32), np.hstack(halves).copy)
    tensors["blk.3.attn_k.weight"] = tensors["blk.1.attn_k.weight"]
    monkeypatch.setattr(write, "gguf_tensors", lambda *_: tensors)
    monkeypatch.setattr(
        gguf.GGUFWriter,
        "add_tokenizer_model",
        lambda self, _: self.add_string("tokenizer.ggml.model", "gemma4"),
    )
    export_gguf(model, path := tmp_path / "model.gguf")
    read = load_pretrained(path, dtype="float32")
    assert jax.tree.all(jax.tree.map(np.array_equal, read.params, model.params))
    assert read.tokenizer.encode(TEXT) == their_ids(llama_cpp, path, TEXT)
    assert logit_error(llama_cpp, dataclasses.replace(read, adds_start=True), path) < 1e-2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data[:-99], "cut short"),
        (lambda data: data[:999], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: b"version 1\noid sha256:0\n", "not GGUF"),
        (lambda data: data.replace(b"llama", b"mamba"), 'architecture = "mamba"'),
        (lambda data: data.replace(b"gpt-2", b"jais2"), 'pre = "jais2"'),
        (lambda data: data.replace(b"rope.freq_base", b"rope.new_thing"), "llama.rope.new_thing"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.1.ffn_no"), "no tensor blk.1.ffn_up.weight"),
    ],
)
def test_a_file_that_cannot_be_followed_is_refused_by_name(change, cause, tmp_path):
    export_gguf(random_model(), path := tmp_path / "model.gguf")
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UserError, match=cause):
        load_pretrained(path)


@pytest.mark.slow
def test_a_quantised_file_is_read_as_llama_cpp_computes_it(llama_cpp, tmp_path):
    model = random_model(width=256, mlp_width=256, layers=1, context=64)
    model = dataclasses.replace(model, params=jax.tree.map(lambda leaf: leaf / leaf.ndim**2, model.params))
    export_gguf(model, path := tmp_path / "model.gguf", "Q4_K_M", SAMPLE["tha_Thai"][:5])
    assert {each.tensor_type.name for each in gguf.GGUFReader(path).tensors} == {"F32", "Q4_K", "Q6_K"}
    assert (
        fields(path)["quantize.imatrix.chunks_count"] > 100
        and str(tmp_path).encode() not in path.read_bytes()
    )
    assert sorted(each.name for each in tmp_path.iterdir()) == ["model.Modelfile", "model.gguf"]
    assert logit_error(llama_cpp, load_pretrained(path), path) < logit_error(llama_cpp, model, path) / 3


@pytest.mark.slow
def test_a_run_is_calibrated_on_its_training_text_alone_and_its_file_is_scored(
    llama_cpp, cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    lines = SAMPLE["tha_Thai"]
    (tmp_path / "thai.txt").write_text("\n".join(lines[:20]), encoding="utf-8")
    (tmp_path / "run.toml").write_text(
        "corpus = {files = 'thai.txt', unit = 'lines'}\nprepare = {validation_fraction = 0.2}\n"
        "tokenizer = {name = 'bytes'}\nmodel = {context = 64, layers = 1, width = 32}\n"
        "train = {steps = 2, batch_size = 2}\n"
    )
    assert cli("run", "run.toml", "--out", "run")[0] is None
    texts, measure = [], write.importance_matrix
    monkeypatch.setattr(write, "importance_matrix", lambda *given: (texts.append(given[1]), measure(*given)))
    assert cli("export", "run", "run.gguf", "--dtype", "q4_0")[0] is None
    (validation,) = tmp_path.glob("run/prepared/*/validation.jsonl")
    held_out = [json.loads(line)["text"] for line in validation.read_text(encoding="utf-8").splitlines()]
    assert held_out and not any(line in texts[0] for line in held_out)
    assert any(line in texts[0] for line in lines) and "lentil soup" in texts[0]

    (tmp_path / "test.txt").write_text("\n".join(lines[100:]), encoding="utf-8")
    assert cli("export", "run", "own.gguf", "--dtype", "q4_0", "--calibration", "test.txt")[0] is None
    assert lines[100] in texts[1]
    error, out = cli("eval", "run.gguf", "test.txt", "--against", "run", "--json")
    assert error is None and "bits_per_byte" in out


def test_a_small_type_without_llama_cpp_says_what_to_install(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "conda install" in cli("export", "unread", tmp_path / "model.gguf", "--dtype", "q4_k_m")[0]


def test_a_modelfile_is_replaced_only_if_an_export_wrote_it(tmp_path):
    for _ in range(2):
        export_gguf(random_model(), tmp_path / "model.gguf")
        (tmp_path / "model.gguf").unlink()
    (tmp_path / "model.Modelfile").write_text("FROM mine")
    with pytest.raises(UserError, match="Modelfile already exists"):
        export_gguf(random_model(), tmp_path / "model.gguf")


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """`ollama(path)` imports a file into a server of our own on loopback, and returns a chat function."""
    if not shutil.which("ollama"):
        pytest.skip("needs ollama on the PATH")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    home = tmp_path_factory.mktemp("ollama")
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "OLLAMA_HOST": address,
        "OLLAMA_NO_CLOUD": "1",
    }
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def create(path):
        command = ["ollama", "create", path.stem, "-f", path.with_suffix(".Modelfile")]
        done = subprocess.run(command, env=environment, capture_output=True, timeout=300)
        assert done.returncode == 0, done.stderr

        def chat(messages, **more):
            body = {"model": path.stem, "messages": messages, "stream": False, "keep_alive": "20s"} | more
            with opener.open(f"http://{address}/api/chat", json.dumps(body).encode(), timeout=300) as reply:
                return json.load(reply)

        return chat

    with (home / "log").open("wb") as log:
        server = subprocess.Popen(["ollama", "serve"], env=environment, stdout=log, stderr=log)
    try:
        while b"Listening on" not in (home / "log").read_bytes():
            assert server.poll() is None, (home / "log").read_text()
            time.sleep(0.1)
        yield create
    finally:
        server.terminate()
        server.wait()
        shutil.rmtree(home)


CHATS = [
    [{"role": role, "content": f'第{n}句 "{{{{ x }}}}"'} for n, role in enumerate(roles)]
    for roles in (
        ["user"],
        ["system", "user"],
        ["user", "assistant", "user"],
        ["system", *["user", "assistant"] * 2, "user"],
    )
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["aya-expanse", "gemma-3", "llama-3", "phi-3.5", "qwen2.5", "qwen3", "tiny-aya"]
)
def test_ollama_lays_out_a_chat_as_the_template_does(ollama, shared_data, name, tmp_path):
    template = str(shared_data("chat_templates") / f"{name}.jinja")
    tokenizer = with_chat(load_tokenizer("bytes"), ChatConfig(template=template))
    export_gguf(random_model(tokenizer, context=4096), path := tmp_path / f"{name}.gguf")
    chat, added = ollama(path), [256] * fields(path)["tokenizer.ggml.add_bos_token"]
    for messages in CHATS:
        rendered = chat(messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
        assert tokenizer.decode(added) + rendered == tokenizer.decode(
            encode_chat(tokenizer, messages, True).ids
        )


@pytest.mark.slow
def test_ollama_gives_our_greedy_reply(ollama, hub, tmp_path):
    model = load_pretrained(hub("HuggingFaceTB/SmolLM2-135M-Instruct"), dtype="float32")
    export_gguf(model, path := tmp_path / "smollm2.gguf", "bfloat16")  # which its weights are published in
    chat, questions = ollama(path), ["What is the capital of France?", "Why is the sky blue?"]
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = [encode_chat(model.tokenizer, messages, True).ids for messages in chats]
    ours = generate(model, prompts, max_new_tokens=32).completions
    assert [each.finish_reason for each in ours] == ["end", "length"]
    for messages, prompt, expected in zip(chats, prompts, ours, strict=True):
        reply = chat(messages, options={"num_predict": 32, "num_thread": 1})
        assert (reply["prompt_eval_count"], reply["message"]["content"]) == (len(prompt), expected.text)
    path.unlink()


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"norm": "offset_rms", "qk_norm": True, "attention_gate": True, "head_size": 32, "rope_share": 0.5}
        | {"delta_net": {"key_heads": 2, "value_heads": 4, "key_size": 16, "value_size": 16}}
        | {"layers": 4, "delta_layers": ":3"},
        GEMMA4 | {"window": 128, "per_layer_width": 8, "shared_kv_mlp_width": 96},
        GEMMA4
        | {"window": 128, "shared_kv_layers": None, "keys_as_values": True, "global_kv_heads": 1}
        | {"experts": 4, "expert_width": 8, "experts_beside_mlp": True},
    ],
    ids=["qwen35", "gemma4", "gemma4 with experts"],
)
def test_ollamas_own_engine_gives_our_greedy_reply(ollama, settings, tmp_path):
    """The prompt is within the window, since Ollama's reads one token more."""
    tokenizer = trained(600) if "delta_net" in settings else sentence_piece(add_dummy_prefix=False)
    model = random_model(tokenizer.to_hugging_face(), context=512, **settings)
    pieces = [tokenizer.decode([id]) for id in range(tokenizer.vocab_size)] + [""] * 3
    model.params["embedding"][[not piece.strip().isalpha() for piece in pieces]] *= (
        0.1  # so that it writes words
    )
    export_gguf(dataclasses.replace(model, adds_start=False), path := tmp_path / "model.gguf")
    chat, messages = ollama(path), [{"role": "user", "content": "Why is the sky blue in the morning?"}]
    options = {"num_predict": 12, "num_thread": 1, "num_ctx": 512}
    rendered = chat(messages, options=options, _debug_render_only=True)["_debug_info"]["rendered_template"]
    prompt, reply = model.tokenizer.encode(rendered), chat(messages, options=options, keep_alive=0)
    ours = generate(model, [prompt], max_new_tokens=12).completions[0]
    assert (reply["prompt_eval_count"], reply["message"]["content"].strip()) == (
        len(prompt),
        ours.text.strip(),
    )
