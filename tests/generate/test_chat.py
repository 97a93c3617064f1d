import io
import json
import os
import sys
from dataclasses import replace

import pytest

from jaxlm.errors import UserError
from jaxlm.generate import Chat, GenerationConfig, generate
from jaxlm.hub import export
from jaxlm.tokenizers import encode_chat
from jaxlm.tokenizers.chat_setup import with_template

SHORT = GenerationConfig(max_new_tokens=3)


@pytest.fixture(scope="module")
def two_turns(model):
    return Chat(model, SHORT).send("one").send("two")


@pytest.fixture
def chat_lines(cli, model, monkeypatch):
    def run(data, *flags, **changes):
        monkeypatch.setattr("jaxlm.cli.chat.load_model", lambda *_: replace(model, **changes))
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        error, out = cli("chat", "tiny", "--max-new-tokens", 3, "--json", *flags)
        return error, [json.loads(line) for line in out.split("\n")[:-1]]

    return run


def laid_out(model, *texts, system=None):
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return encode_chat(model.tokenizer, messages, add_generation_prompt=True).ids


def test_a_kept_cache_computes_only_what_is_new_and_a_dropped_one_gives_the_same_reply(model, two_turns):
    first, second = two_turns.turns
    assert first.reused_tokens == 0
    assert second.reused_tokens >= first.prompt_tokens
    assert second.reused_tokens + second.computed_tokens == second.prompt_tokens
    assert second.cache_bytes == two_turns.prefix.cache.nbytes

    dropped = two_turns.undo().without_cache().send("two").turns[-1]
    (cold,) = generate(model, laid_out(model, "one", first.text, "two"), SHORT).completions
    assert dropped.reused_tokens == 0
    assert second.ids == dropped.ids == cold.ids


def test_after_an_edit_reuse_stops_just_before_it(model, two_turns):
    (edited,) = two_turns.edit(1, "onX").turns
    assert edited.reused_tokens == laid_out(model, "onX").index(*model.tokenizer.encode("X"))
    assert edited.ids == Chat(model, SHORT).send("onX").turns[0].ids
    assert [turn.message for turn in two_turns.turns] == ["one", "two"]


def test_the_streamed_pieces_make_the_reply(two_turns):
    pieces = []
    assert two_turns.send("three", pieces.append).turns[-1].text == "".join(pieces) != ""


def test_a_message_that_spells_the_end_token_stays_text(model):
    spelling = model.tokenizer.decode([model.tokenizer.eos_id])
    spelt, plain = (Chat(model, SHORT).send(text) for text in (spelling, "x" * len(spelling)))
    assert spelt.turns[0].prompt_tokens == plain.turns[0].prompt_tokens


def test_the_token_that_closes_a_turn_ends_a_reply_though_the_model_does_not_list_it(scripted, tokenizer):
    said = [*tokenizer.encode("ok"), tokenizer.eos_id, *tokenizer.encode("user")]
    model = replace(scripted(said, after=len(laid_out(scripted([]), "one"))), end_ids=())
    (turn,) = Chat(model).send("one").turns
    assert (turn.text, turn.finish_reason) == ("ok", "end")
    (turn,) = Chat(model, GenerationConfig(max_new_tokens=7, end_ids=())).send("one").turns
    assert list(turn.ids) == said


def test_a_full_context_forgets_the_oldest_turns_and_keeps_the_system_message(model):
    config = GenerationConfig(max_new_tokens=3, context=128)
    chat = Chat(model, config, system="S")
    for number in range(9):
        chat = chat.send(str(number))
        last, remembered = chat.turns[-1], chat.turns[chat.turns[-1].forgotten_turns :]
        texts = [text for turn in remembered for text in (turn.message, turn.text)][:-1]
        (cold,) = generate(model, laid_out(model, *texts, system="S"), config).completions
        assert (last.ids, last.prompt_tokens, last.finish_reason) == (cold.ids, cold.prompt_tokens, "length")
    forgotten = [turn.forgotten_turns for turn in chat.turns]
    assert forgotten == sorted(forgotten)
    assert 1 < len(set(forgotten)) <= 4, "several turns are forgotten at once, so that the cache lasts"


def test_a_turn_that_cannot_be_taken_is_refused(two_turns):
    with pytest.raises(UserError, match=r"The conversation has .* tokens, but the context holds 256"):
        replace(two_turns, when_full="error").send("x" * 200)
    with pytest.raises(UserError, match="but the context holds 256"):
        two_turns.send("x" * 300)
    with pytest.raises(UserError, match="no turn 3 among 2"):
        two_turns.edit(3, "x")
    with pytest.raises(UserError, match="no turn to undo"):
        two_turns.undo().undo().undo()


def test_the_chat_command_prints_a_line_per_turn_and_obeys_commands(chat_lines):
    lines = [
        "\ufeffone",
        "",
        "two",
        "/undo",
        "/drop",
        "two",
        "/history",
        "/edit 1 /usr is?",
        "/quit",
        "unread",
    ]
    error, turns = chat_lines("\r\n".join(lines).encode())
    assert error is None
    assert [(turn["turn"], turn["message"]) for turn in turns] == [
        *[(1, "one"), (2, "two"), (2, "two"), (1, "/usr is?")]
    ]
    assert turns[1]["reused_tokens"] >= turns[0]["prompt_tokens"]
    assert (turns[2]["reused_tokens"], turns[2]["text"]) == (0, turns[1]["text"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("貓".encode("cp950"), "Line 2 of the input is not UTF-8"),
        (b"/edit x", "/edit needs"),
        (b"x" * 300, "Shorten"),
    ],
)
def test_a_bad_line_ends_a_piped_chat_after_the_earlier_turns(chat_lines, line, message):
    error, turns = chat_lines(b"one\n" + line)
    assert message in error
    assert len(turns) == 1


def test_the_chat_command_follows_the_checkpoints_sampling_unless_told_otherwise(chat_lines):
    def said(*flags, **sampling):
        error, (turn,) = chat_lines(b"one", *flags, sampling=sampling)
        assert error is None
        return turn["ids"]

    stated = {"do_sample": True, "temperature": 9.0, "top_k": 50}
    assert said(**stated) == said("--temperature", 9, "--top-k", 50) != said()
    assert said("--temperature", 0, **stated) == said("--top-k", 1, **stated) == said()
    assert said(temperature=9.0) == said(), "as in transformers, only do_sample samples"


def test_the_chat_command_gives_the_template_its_variables(chat_lines, tokenizer):
    source = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}{{ 'think' if deep }}"
    lengths = [
        chat_lines(b"one", "--variable", f"deep={value}", tokenizer=with_template(tokenizer, source))[1][0]
        for value in ("false", "true")
    ]
    assert [turn["prompt_tokens"] for turn in lengths] == [4, 9]
    assert "no variable 'deep'" in chat_lines(b"one", "--variable", "deep=1")[0]


def test_the_generate_command_passes_on_every_setting(cli, model, monkeypatch):
    monkeypatch.setattr("jaxlm.cli.generate.load_model", lambda *_: model)
    settings = {"max_new_tokens": 9, "temperature": 2, "top_k": 9, "top_p": 0.9, "min_p": 0.2, "seed": 5}
    settings |= {"repetition_penalty": 2, "stop": "a", "context": 128}
    flags = [part for name, value in settings.items() for part in ("--" + name.replace("_", "-"), value)]
    (expected,) = generate(model, "猫", end_ids=[3], **settings).completions
    error, out = cli("generate", "tiny", "猫", *flags, "--end-id", 3, "--json")
    (completion,) = json.loads(out)["completions"]
    assert (error, completion["text"], completion["ids"]) == (None, expected.text, list(expected.ids))
    assert completion["finish_reason"] == expected.finish_reason


def test_the_generate_command_prints_each_prompt_with_its_reply(cli, scripted, tokenizer, monkeypatch):
    model = scripted([*tokenizer.encode("牠\x1b睡"), tokenizer.eos_id], after=3)
    monkeypatch.setattr("jaxlm.cli.generate.load_model", lambda *_: model)
    assert cli("generate", "scripted", "a ", "b ") == (None, "a 牠\\x1b睡\n\nb 牠\\x1b睡\n")


def test_a_prompt_longer_than_the_context_gives_one_line_and_no_output(cli, model, tmp_path):
    export(model, tmp_path)
    error, out = cli("generate", tmp_path, "x" * 300)
    assert (error, out) == ("jaxlm: The prompt has 301 tokens, but the context holds 256. Shorten it.", "")


def test_a_prompt_in_another_encoding_is_refused(cli):
    error, _ = cli("generate", "unread", "cat", os.fsdecode("貓".encode("cp950")))
    assert "Prompt 2 is not UTF-8" in error
