"""GGUF files against llama.cpp itself."""

import dataclasses
import io
import json
import re
import shutil
import subprocess

import gguf
import jax
import numpy as np
import pytest
import tokenizers

from jaxlm.adapt.vocabulary import grow_vocabulary
from jaxlm.corpus import load_parallel
from jaxlm.errors import UserError
from jaxlm.generate import generate
from jaxlm.hub import export, load_pretrained
from jaxlm.hub.gguf import export_gguf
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
