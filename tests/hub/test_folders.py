"""Whatever in a model's folder changes its behaviour is obeyed and exported, or refused by name."""

import errno
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
from safetensors import SafetensorError
from tokenizers import decoders

from jaxlm.errors import UserError
from jaxlm.generate import generate
from jaxlm.hub import export, files, load_pretrained
from jaxlm.hub.destination import exporting
from jaxlm.hub.gguf import export_gguf
from jaxlm.tokenizers import encode_chat, load_tokenizer
from jaxlm.tokenizers.chat_template import Context, Template
from jaxlm.tokenizers.hugging_face import NAMED_TEMPLATES, HuggingFaceTokenizer
from jaxlm.tokenizers.record import RECORD_FILE

TEMPLATE = "{% for m in messages %}<|turn|>{{ m.content }}<|end|>{% endfor %}<think>"
MESSAGES = [{"role": "user", "content": "a b"}]
ADDED = {"258": ("<|turn|>", True), "259": ("<|end|>", True), "260": ("<think>", False)}
LISTED = {
    id: {"content": token, "special": special, "normalized": False} for id, (token, special) in ADDED.items()
}


@pytest.fixture
def published(tiny, tmp_path):
    """`published(vocab_size)` is a model's folder as others save it."""

    def make(vocab_size=264, tokenizer=None):
        export(tiny(tokenizer, vocab_size=vocab_size), folder := tmp_path / "published")
        (folder / RECORD_FILE).unlink()
        return folder

    return make


def exported(folder):
    export(load_pretrained(folder), folder.with_name("exported"))
    return folder.with_name("exported")


@pytest.mark.parametrize(
    "stated",
    [
        {"added_tokens_decoder": LISTED},
        {"additional_special_tokens": ["<|turn|>", "<|end|>"]},
        {"extra_special_tokens": {"turn_token": "<|turn|>"}, "eos_token": "<|end|>"},
    ],
    ids=lambda stated: next(iter(stated)),
)
def test_tokens_that_only_the_config_lists_get_transformers_ids(stated, published, edit_json, transformers):
    folder = published()
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE, **stated)
    expected = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(MESSAGES)["input_ids"]
    assert {258, 259} <= set(expected)
    assert encode_chat(load_tokenizer(folder), MESSAGES).ids == expected
    again = transformers.AutoTokenizer.from_pretrained(exported(folder))
    assert again.apply_chat_template(MESSAGES)["input_ids"] == expected


def test_an_added_token_at_an_id_that_it_cannot_have_is_refused(published, edit_json):
    edit_json((folder := published()) / "tokenizer_config.json", added_tokens_decoder={"263": LISTED["258"]})
    with pytest.raises(UserError, match=r"added token '<\|turn\|>' the id 263"):
        load_tokenizer(folder)


def test_a_sentencepiece_model_gets_the_tokens_and_template_beside_it(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece", reason="needs the sentencepiece extra")
    options = {"model_type": "bpe", "vocab_size": 270, "byte_fallback": True, "minloglevel": 2}
    sentences, model = iter(["a bad cab", "a dab"]), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=sentences, model_writer=model, **options)
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    plain = load_tokenizer(tmp_path).encode("a cab")
    (tmp_path / "added_tokens.json").write_text('{"<|turn|>": 270, "<|end|>": 271}')
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    ids = encode_chat(load_tokenizer(tmp_path), [{"role": "user", "content": "a cab"}]).ids
    assert [id for id in ids if id >= 270] == [270, 271] and load_tokenizer(tmp_path).encode("a cab") == plain


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
def test_a_template_added_to_an_export_is_obeyed(file, tiny, edit_json, tmp_path):
    export(tiny(), folder := tmp_path / "model")
    template = "{{ messages[0].content }}:"
    if file.endswith(".jinja"):
        (folder / file).write_text(template)
    else:
        edit_json(folder / file, chat_template=template)
    assert encode_chat(load_tokenizer(exported(folder)), MESSAGES).ids == list(b"a b:")
    (folder / "tokenizer.json").unlink()
    with pytest.raises(UserError, match="chat template"):
        load_tokenizer(folder)


def test_a_control_token_past_the_embeddings_is_left_out_as_in_gemma_3(published, edit_json, tmp_path):
    plain = load_tokenizer("bytes").to_hugging_face()
    plain.pipeline.add_special_tokens(["<image>"])
    whole = HuggingFaceTokenizer(plain.pipeline, plain.settings | {"image_token": "<image>"})
    folder = published(258, whole)
    model = load_pretrained(folder)
    assert (whole.vocab_size, model.tokenizer.vocab_size, model.config.vocab_size) == (259, 258, 258)
    assert model.tokenizer.fingerprint == load_tokenizer(exported(folder)).fingerprint == whole.fingerprint
    assert export_gguf(model, tmp_path / "model.gguf") == "llama"
    edit_json(folder / "tokenizer_config.json", chat_template="<image>")
    assert load_tokenizer(folder).vocab_size == 259


@pytest.mark.parametrize("as_files", [False, True])
def test_every_named_template_is_exported(as_files, published, edit_json, transformers, tmp_path):
    folder, templates = published(), {"default": TEMPLATE, "tool_use": "T" + TEMPLATE, "rag": "R" + TEMPLATE}
    listed = [{"name": name, "template": each} for name, each in templates.items()]
    edit_json(folder / "tokenizer_config.json", chat_template=listed)
    if as_files:
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
        assert (folder / "additional_chat_templates/rag.jinja").exists()
    theirs = transformers.AutoTokenizer.from_pretrained(exported(folder))
    assert theirs.chat_template == templates
    tools = [{"type": "function", "function": {"name": "f"}}]
    ours = Template(load_tokenizer(folder)).render(MESSAGES, Context(tools))
    assert ours == theirs.apply_chat_template(MESSAGES, tools=tools, tokenize=False) and ours.startswith("T")
    export_gguf(load_pretrained(folder), tmp_path / "model.gguf")
    read = load_pretrained(tmp_path / "model.gguf").tokenizer
    assert {"default": read.chat_template} | read.settings[NAMED_TEMPLATES] == templates


@pytest.mark.parametrize(
    "steps",
    [
        [decoders.ByteLevel(), decoders.Replace("_", " "), decoders.Strip("x", left=1)],
        [decoders.Replace("_", "Ġ"), decoders.Sequence([decoders.Replace("y", "Ċ"), decoders.ByteLevel()])],
        [decoders.Replace("_", " "), decoders.Replace("y", "\n"), decoders.ByteFallback(), decoders.Fuse()],
        [decoders.ByteFallback(), decoders.Fuse(), decoders.Replace(tokenizers.Regex("_+"), " ")],
    ],
)
def test_every_step_of_a_decoder_is_run_and_gguf_refuses_it(steps, tiny, tmp_path):
    plain = load_tokenizer("bytes").to_hugging_face()
    plain.pipeline.decoder = decoders.Sequence(steps)
    tokenizer, ids = HuggingFaceTokenizer(plain.pipeline, plain.settings), list(b"xa__by")
    assert tokenizer.decode(ids) == plain.pipeline.decode(ids) != "xa__by"
    with pytest.raises(UserError, match="Replace decoder step"):
        export_gguf(tiny(tokenizer), tmp_path / "model.gguf")


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_generation_settings_are_obeyed_and_exported(file, published, edit_json):
    folder = published()
    (first,) = generate(load_pretrained(folder), "Hi", max_new_tokens=1).completions[0].ids
    stated = {"suppress_tokens": [first], "no_repeat_ngram_size": 3, "max_new_tokens": 9, "top_k": 5}
    edit_json(folder / file, num_beams=1, use_cache=True, **stated)
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    model = load_pretrained(exported(folder))
    assert model.sampling == stated
    assert generate(model, "Hi", max_new_tokens=1).completions[0].ids != (first,)


def test_a_chat_follows_the_generation_settings_or_names_the_one_it_cannot(
    published, edit_json, cli, monkeypatch
):
    folder = published()
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE, added_tokens_decoder=LISTED)

    def reply(**stated):
        edit_json(folder / "generation_config.json", **stated)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hi\n")))
        error, out = cli("chat", folder, "--max-new-tokens", 4, "--json")
        return error or json.loads(out.splitlines()[-1])

    only_a = [id for id in range(264) if id != ord("a")]
    assert reply(suppress_tokens=only_a, max_new_tokens=2048)["text"] == "aaaa"
    assert reply(stop_strings="aa")["text"] == ""
    assert "sets num_beams" in reply(num_beams=4)


def test_the_padding_side_and_the_start_token_are_stated(published, edit_json, transformers):
    edit_json((folder := published()) / "tokenizer_config.json", padding_side="left", drop=["add_bos_token"])
    out = exported(folder)
    assert transformers.AutoTokenizer.from_pretrained(out).padding_side == "left"
    assert json.loads((out / "tokenizer_config.json").read_text())["add_bos_token"] is True


IN_TRANSFORMERS_4 = """
import json, sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
ids = model.generate(**tokenizer("Hi there", return_tensors="pt"), max_new_tokens=8)[0].tolist()
print(json.dumps([transformers.__version__, ids, tokenizer.chat_template, tokenizer.turn_token]))
"""


@pytest.mark.slow
def test_transformers_4_gives_our_reply_and_advises_no_fix(tiny, transformers, tmp_path):
    packages = Path(os.environ.get("JAXLM_TRANSFORMERS_4", "/nonexistent"))
    if not packages.exists():
        pytest.skip("needs transformers 4 in the folder $JAXLM_TRANSFORMERS_4")
    plain = load_tokenizer("bytes").to_hugging_face()
    vocabulary = plain.pipeline.get_vocab()  # the advice comes only with over 100,000 entries
    plain.pipeline.model = tokenizers.models.BPE(
        vocabulary | {f"w{id}": id for id in range(258, 100_300)}, []
    )
    named = {"chat_template": TEMPLATE, NAMED_TEMPLATES: {"rag": "R"}, "turn_token": "<|endoftext|>"}
    model = tiny(HuggingFaceTokenizer(plain.pipeline, plain.settings | named))
    export(model, tmp_path)
    command, environment = [sys.executable, "-c", IN_TRANSFORMERS_4, tmp_path], os.environ | {"USE_FLAX": "0"}
    done = subprocess.run(command, env=environment | {"PYTHONPATH": packages}, capture_output=True, text=True)
    assert done.returncode == 0 and "regex" not in done.stderr, done.stderr
    version, ids, templates, token = json.loads(done.stdout)
    reply = generate(model, "Hi there", max_new_tokens=8).completions[0].ids
    assert version.startswith("4.") and ids == [*model.encode_prompt("Hi there"), *reply]
    assert (templates, token) == ({"default": TEMPLATE, "rag": "R"}, "<|endoftext|>")


def test_a_full_disk_is_named_and_nothing_is_left(tiny, tmp_path, monkeypatch):
    def fail(*_):
        raise SafetensorError(f"I/O error: {os.strerror(errno.ENOSPC)}")

    monkeypatch.setattr(files, "save_file", fail)
    with pytest.raises(UserError, match="No space left"):
        export(tiny(), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_what_a_killed_export_left_is_cleared_but_a_running_one_is_left_alone(tiny, tmp_path):
    with exporting(tmp_path / "out") as scratch:
        scratch.mkdir()
        with pytest.raises(UserError, match="Another export"):
            export(tiny(), tmp_path / "out")
        assert scratch.exists()
    scratch.mkdir(parents=True)
    (scratch / "half.safetensors").touch()
    export(tiny(), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"] and not list(tmp_path.glob("out/half*"))
