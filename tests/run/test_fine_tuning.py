"""From a file of chats to a folder that transformers stops in."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from huggingface_hub import ModelCard

import jaxlm
from jaxlm.adapt.control_tokens import control_pieces, controls_must_learn, untrained_controls
from jaxlm.errors import UserError
from jaxlm.prepare import PrepareConfig, prepare
from jaxlm.tokenizers import ChatConfig, with_chat
from jaxlm.tokenizers.chat_setup import with_template

TURN = '{{ "<|im_start|>" ~ m.role ~ "\\n" ~ BODY ~ "<|im_end|>\\n" }}'
CHATML = (
    "{% for m in messages %}" + TURN + "{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
KEEPS_ALL = CHATML.replace("BODY", "m.content")
CUTS_THOUGHTS = CHATML.replace("BODY", "m.content.rpartition('</think>')[2]")
THINKS_LAST = CHATML.replace(
    "BODY",
    "('<think>' ~ m.reasoning_content ~ '</think>' if loop.last and m.reasoning_content else '') ~ m.content",
)
RUN = """
base = "base"
corpus = {files = "chats.jsonl", language = "en"}
optimizer = {learning_rate = 0.02, warmup_steps = 2}
train = {steps = 40, batch_size = 2}
evaluate = {max_bytes = 20, languages = ["en"]}
"""


def write_chats(path, *chats):
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))


def exchange(question, answer, **fields):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer, **fields}]


def scored_rows(tmp_path, template, *chats, **settings):
    tokenizer = with_template(jaxlm.load_tokenizer("bytes"), template)
    tokenizer.pipeline.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer = with_template(tokenizer, template)
    write_chats(tmp_path / "chats.jsonl", *chats)
    corpus = jaxlm.CorpusConfig(files=str(tmp_path / "chats.jsonl"))
    config = PrepareConfig(validation_fraction=0, **settings)
    (rows,) = prepare(corpus, config, tokenizer, tmp_path / "store", workers=1).train.values()
    spans = map(slice, rows.offsets[:-1], rows.offsets[1:])
    return [tokenizer.decode(rows.tokens[span][rows.scored[span]].tolist()) for span in spans]


@pytest.mark.parametrize(
    ("template", "first", "second"),
    [
        (CUTS_THOUGHTS, {"answer": "<think>Hm.</think>A"}, {"answer": "<think>So.</think>B"}),
        (
            THINKS_LAST,
            {"answer": "A", "reasoning_content": "Hm."},
            {"answer": "B", "reasoning_content": "So."},
        ),
    ],
)
def test_every_thought_is_stored_with_its_opening_in_a_row_of_its_own(tmp_path, template, first, second):
    rows = scored_rows(tmp_path, template, exchange("1?", **first) + exchange("2?", **second))
    assert rows == ["<think>Hm.</think>A<|im_end|>", "<think>So.</think>B<|im_end|>"]


def test_a_reply_of_weight_zero_is_not_scored_in_the_store(tmp_path):
    chat = exchange("River?", "No idea.", weight=0) + exchange("Again.", "The Tamsui.", weight=1)
    assert scored_rows(tmp_path, KEEPS_ALL, chat) == ["The Tamsui.<|im_end|>"]


def test_a_chat_that_the_template_refuses_is_malformed(tmp_path):
    template = "{{ raise_exception('no system turn') if messages[0].role == 'system' else '' }}" + KEEPS_ALL
    chats = exchange("1?", "A"), [{"role": "system", "content": "Be brief."}, *exchange("2?", "B")]
    with pytest.raises(UserError, match=r"line 2: .*no system turn"):
        scored_rows(tmp_path, template, *chats)
    assert scored_rows(tmp_path, template, *chats, skip_malformed=True) == ["A<|im_end|>"]


def test_a_template_prints_the_configured_date_whatever_the_day(tmp_path):
    template = CHATML.replace("BODY", "m.content ~ strftime_now(' %F')")
    assert scored_rows(tmp_path, template, exchange("Day?", "On")) == ["On 2026-01-01<|im_end|>"]


@pytest.fixture(scope="module")
def base():
    config = jaxlm.ModelConfig(vocab_size=258, context=64, layers=1, width=32, heads=2)
    params, card = jaxlm.init_params(config, jax.random.key(0)), {"license": "apache-2.0"}
    sampling = {"do_sample": True, "top_k": 1}
    return jaxlm.LanguageModel(config, params, jaxlm.load_tokenizer("bytes"), (257,), True, sampling, card)


def test_only_unused_tokens_of_a_borrowed_template_start_anew(base, tmp_path):
    (tmp_path / "t.jinja").write_text(KEEPS_ALL)
    borrowed = with_chat(base.tokenizer, ChatConfig(template=str(tmp_path / "t.jinja")))
    fresh = {258: list(b"<|im_start|>"), 259: [10, 257]}
    assert control_pieces(base.tokenizer, borrowed, ()) == fresh

    table = base.params["embedding"]
    twins = np.concatenate([table, table[:1], table[:1] * 1.01])
    config, untemplated = base.config.model_copy(update={"vocab_size": 260}), with_template(borrowed, "")
    untrained = untrained_controls(
        replace(base, config=config, params={"embedding": twins}, tokenizer=untemplated)
    )
    assert untrained == (258, 259)
    assert control_pieces(untemplated, borrowed, untrained) == fresh
    assert control_pieces(untemplated, borrowed, ()) == control_pieces(borrowed, borrowed, untrained) == {}
    assert controls_must_learn(untemplated, borrowed, ()) and controls_must_learn(
        borrowed, borrowed, untrained
    )
    assert not controls_must_learn(borrowed, borrowed, ())


@pytest.mark.slow
def test_a_model_tuned_on_prompts_gets_them_alike_from_chat_and_transformers(
    base, transformers, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    jaxlm.export(base, "base")
    (tmp_path / "sft.toml").write_text(RUN)
    records = ({"prompt": f"{n}?", "response": "Yes."} for n in range(20))
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    jaxlm.run_config("sft.toml", "run")

    model, trained = jaxlm.load("run"), [256, *b"3?"]
    (turn,) = jaxlm.Chat(model).send("3?").turns
    assert (turn.text, turn.prompt_tokens, model.encode_prompt("3?")) == ("Yes.", 3, trained)
    jaxlm.export(model, "out")
    peer, question = transformers.AutoTokenizer.from_pretrained("out"), exchange("3?", "")[:1]
    assert peer.apply_chat_template(question, add_generation_prompt=True, return_dict=False) == trained


@pytest.mark.slow
def test_a_chat_model_adapted_on_raw_text_gains_no_start_token(
    base, cli, transformers, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    jaxlm.export(replace(base, tokenizer=with_template(base.tokenizer, KEEPS_ALL), adds_start=False), "base")
    (tmp_path / "adapt.toml").write_text(RUN)
    (tmp_path / "chats.jsonl").write_text(json.dumps({"text": "The river runs to the sea, all day long."}))
    error, out = cli("run", "adapt.toml", "train.steps=3", "replay.share=0", "--out", "run")
    assert not error and "jaxlm chat run" in out
    jaxlm.export(jaxlm.load("run"), "out")
    for folder in "base", "out":
        peer = transformers.AutoTokenizer.from_pretrained(folder)
        text = peer.apply_chat_template(exchange("Hi", "Hello"), tokenize=False)
        assert peer.encode(text) == list(text.encode())


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [[], ["chat.template=chatml.jinja", "adapt.lora_rank=8"]])
def test_a_tuned_base_stops_in_transformers_and_its_folder_says_what_it_is(
    base, overrides, transformers, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    jaxlm.export(base, "base")
    (tmp_path / "chatml.jinja").write_text(KEEPS_ALL)
    (tmp_path / "sft.toml").write_text(RUN)
    write_chats(tmp_path / "chats.jsonl", *(exchange(f"{n}?", "Yes.") for n in range(20)))
    result = jaxlm.run_config("sft.toml", "run", overrides)
    model = jaxlm.load("run")
    jaxlm.export(model, "out")

    question = exchange("3?", "")[:1]
    prompt = transformers.AutoTokenizer.from_pretrained("out").apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    expected = jaxlm.encode_chat(jaxlm.load_tokenizer("run"), question, add_generation_prompt=True).ids
    assert prompt["input_ids"][0].tolist() == expected
    peer = transformers.AutoModelForCausalLM.from_pretrained("out")
    reply = peer.generate(**prompt, max_new_tokens=9)[0, len(expected) :].tolist()
    assert reply == [*b"Yes.", 259 if overrides else 257]
    assert (peer.generation_config.do_sample, peer.generation_config.top_k) == (True, 1)

    card = ModelCard.load("out/README.md")
    assert (card.data.license, card.data.language) == ("apache-2.0", ["en"])
    before, after = (each["replies"][0]["bits_per_byte"] for each in (result["before"], result))
    figures = f"| {before:.3f} | {after:.3f} |"
    assert all(fact in card.text for fact in ("**Base:** base", "chats.jsonl (20 records)", figures))
    assert str(tmp_path) not in card.content
