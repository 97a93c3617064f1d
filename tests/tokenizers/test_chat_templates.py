"""Published templates against transformers: each prompt's ids, and what is scored after them."""

import datetime
import json
import re
from functools import cache
from itertools import groupby

import pytest

from jaxlm.errors import UserError
from jaxlm.tokenizers import ChatConfig, chat_rows, encode_chat, with_chat
from jaxlm.tokenizers.chat import terminator_ids

EOS = "<|endoftext|>"
TERMINATORS = {
    "aya-expanse": "<|END_OF_TURN_TOKEN|>",
    "deepseek-r1": "<｜end▁of▁sentence｜>",
    "gemma-2": "<end_of_turn>",
    "gemma-3": "<end_of_turn>",
    "glm-4.5": EOS,  # the template has none
    "gpt-oss": "<|return|>",
    "lfm2": "<|im_end|>",
    "llama-3": "<|eot_id|>",
    "llama-3.1": "<|eot_id|>",
    "llama-3.2": "<|eot_id|>",
    "mistral-7b-instruct-v0.3": EOS,
    "phi-3": "<|end|>",
    "phi-3.5": "<|end|>",
    "qwen2.5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "qwen3-instruct-2507": "<|im_end|>",
    "smollm2": "<|im_end|>",
    "smollm3": "<|im_end|>",
    "tiny-aya": "<|END_OF_TURN_TOKEN|>",
}
THINK = {"deepseek-r1", "glm-4.5", "gpt-oss", "qwen3", "smollm3"}
CALL = {"glm-4.5", "gpt-oss", "llama-3.1", "llama-3.2", "mistral-7b-instruct-v0.3"}
CALL |= {"qwen2.5", "qwen3", "qwen3-instruct-2507"}


def user(content):
    return {"role": "user", "content": content}


def reply(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def with_tools(text="Tainan"):
    city = {"type": "object", "properties": {"city": {"type": "string", "description": text}}}
    tools = [{"type": "function", "function": {"name": "weather", "description": text, "parameters": city}}]
    call = {
        "id": "abc123xyz",
        "type": "function",
        "function": {"name": "weather", "arguments": {"city": text}},
    }
    result = {"role": "tool", "tool_call_id": "abc123xyz", "content": f"31 in {text}"}
    return [
        user(text),
        reply("", tool_calls=[call]),
        result,
        reply("Hot."),
        user("So?"),
        reply("Swim."),
    ], tools


TURNS = [
    user("貓在哪裡？"),
    reply("在沙發上 🐈"),
    user("Sure?"),
    reply("Yes."),
    user("Why?"),
    reply("I saw it."),
]
CHATS = {
    "turns": (TURNS, None),
    "system": ([{"role": "system", "content": "Be brief."}, *TURNS], None),
    "thoughts": (
        [
            user("2+2?"),
            reply("Four.", reasoning_content="Add."),
            user("×2?"),
            reply("Eight.", reasoning_content="Double."),
        ],
        None,
    ),
    "inline thoughts": (
        [
            user("2+2?"),
            reply("<think>\nAdd.\n</think>\n\nFour."),
            user("×2?"),
            reply("<think>\nDouble.\n</think>\n\nEight."),
        ],
        None,
    ),
    "tools": with_tools(),
}


@pytest.fixture(scope="module")
def borrowed(made, shared_data):
    folder = shared_data("chat_templates")
    assert {path.stem for path in folder.glob("*.jinja")} == set(TERMINATORS)
    return cache(
        lambda name, base="bpe": with_chat(made(base), ChatConfig(template=f"{folder}/{name}.jinja"))
    )


@pytest.fixture(scope="module")
def peer(transformers, tmp_path_factory):
    @cache
    def load(tokenizer):
        tokenizer.save(folder := tmp_path_factory.mktemp("peer"))
        return transformers.AutoTokenizer.from_pretrained(folder)

    return load


def exchanges(rows):
    """For each scored stretch, the ids before it in its row, and its own."""
    for ids, scored in rows:
        start = 0
        for flag, run in groupby(scored):
            stop = start + len(list(run))
            if flag:
                yield ids[:start], ids[start:stop]
            start = stop


def replies(tokenizer, *arguments):
    return [tokenizer.decode(ids) for _, ids in exchanges(chat_rows(tokenizer, *arguments))]


def refusal(name, kind):
    if kind == "system" and name == "gemma-2":
        return "System role"
    if kind == "thoughts" and name not in THINK:
        return "reasoning_content"
    return "tools|roles must alternate|tool_calls" if kind == "tools" and name not in CALL else None


@pytest.mark.parametrize("kind", CHATS)
@pytest.mark.parametrize("name", TERMINATORS)
def test_each_reply_is_scored_after_transformers_prompt_or_the_field_is_refused(borrowed, peer, name, kind):
    tokenizer, (messages, tools) = borrowed(name), CHATS[kind]
    if cause := refusal(name, kind):
        with pytest.raises(UserError, match=cause):
            chat_rows(tokenizer, messages, tools)
        return

    def theirs(turns, prompt):
        return peer(tokenizer).apply_chat_template(
            turns, tools, add_generation_prompt=prompt, return_dict=False
        )

    assert encode_chat(tokenizer, messages, tools=tools).ids == theirs(messages, False)
    places = [index for index, turn in enumerate(messages) if turn["role"] == "assistant"]
    for index, (prompt, ids) in zip(places, exchanges(chat_rows(tokenizer, messages, tools)), strict=True):
        turn, text = messages[index], tokenizer.decode(ids)
        assert prompt == theirs(messages[:index], True)
        assert prompt == encode_chat(tokenizer, messages[:index], True, tools).ids
        said = re.split(r"\s*</?think>\s*", f"{turn.get('reasoning_content', '')}<think>{turn['content']}")
        assert re.search(
            ".*".join(map(re.escape, said + ["weather", "Tainan"] * ("tool_calls" in turn))), text, re.S
        )
        assert text.endswith("<|call|>" if name == "gpt-oss" and "tool_calls" in turn else TERMINATORS[name])
        assert [id for id in ids if id in terminator_ids(tokenizer)] == ids[-1:]
        finished = tokenizer.decode(theirs(messages[: index + 1], False))
        if kind != "thoughts" and finished.startswith(opening := tokenizer.decode(prompt)):
            assert finished.startswith(opening + text.removesuffix(EOS))


@pytest.mark.parametrize(
    ("name", "turn", "variables", "expected"),
    [
        ("qwen3", reply("4"), {}, "<think>\n\n</think>\n\n4<|im_end|>"),
        ("qwen3", reply("4"), {"enable_thinking": False}, "4<|im_end|>"),
        ("qwen3", reply("4", reasoning_content="4"), {}, "<think>\n4\n</think>\n\n4<|im_end|>"),
        (
            "qwen3",
            reply("Use <think> and </think>."),
            {"enable_thinking": False},
            "Use <think> and </think>.<|im_end|>",
        ),
        ("smollm3", reply("4", reasoning_content="Add."), {}, "<think>\nAdd.\n</think>\n\n4<|im_end|>"),
        ("smollm3", reply("4"), {"enable_thinking": False}, "4<|im_end|>"),
        ("deepseek-r1", reply("<t"), {}, "\n</think>\n\n<t<｜end▁of▁sentence｜>"),
        ("deepseek-r1", reply("4", reasoning_content="Add."), {}, "Add.\n</think>\n\n4<｜end▁of▁sentence｜>"),
        ("deepseek-r1", reply("<think>Add.</think>4"), {}, "Add.</think>4<｜end▁of▁sentence｜>"),
        ("glm-4.5", reply("4", reasoning_content="Add."), {}, f"\n<think>Add.</think>\n4{EOS}"),
        ("glm-4.5", reply("4"), {"enable_thinking": False}, f"\n4{EOS}"),
        ("mistral-7b-instruct-v0.3", reply("4"), {}, f" 4{EOS}"),
        ("phi-3", reply("4"), {}, "4<|end|>"),
        ("tiny-aya", reply("4"), {}, "4<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
        (
            "gpt-oss",
            reply("4", reasoning_content="Add."),
            {},
            "<|channel|>analysis<|message|>Add.<|end|><|start|>assistant<|channel|>final<|message|>4<|return|>",
        ),
    ],
)
def test_what_the_model_must_write(borrowed, name, turn, variables, expected):
    messages = [{"role": "system", "content": "Be brief."}, user("2+2?"), turn]
    assert replies(borrowed(name), messages, None, variables) == [expected]


@pytest.mark.parametrize(("name", "rows"), [("llama-3.2", 1), ("phi-3", 1), ("qwen3", 3), ("gpt-oss", 3)])
def test_replies_share_a_row_unless_the_template_rewrites_them(borrowed, name, rows):
    assert len(chat_rows(borrowed(name), TURNS)) == rows


@pytest.mark.parametrize("name", ["llama-3", "phi-3", "mistral-7b-instruct-v0.3", "gemma-3"])
def test_prompts_are_transformers_with_a_tokenizer_that_adds_a_space_too(borrowed, peer, name):
    tokenizer, messages = borrowed(name, "sentencepiece-bpe"), TURNS[2:]
    found = [prompt for prompt, _ in exchanges(chat_rows(tokenizer, messages))]
    prompts = [messages[:1], messages[:3]]
    assert found == peer(tokenizer).apply_chat_template(
        prompts, add_generation_prompt=True, return_dict=False
    )


@pytest.mark.parametrize("name", TERMINATORS)
def test_no_field_can_spell_a_control_token(borrowed, name):
    tokenizer = borrowed(name)

    def controls(text):
        thought = {"reasoning_content": text} if name in THINK else {}
        chat = with_tools(text) if name in CALL else ([user(text), reply(text)], None)
        rows = chat_rows(tokenizer, [*chat[0], user(text), reply(text, **thought)], chat[1])
        assert not re.search(r"\d{31}", "".join(tokenizer.decode(row.ids) for row in rows))
        return [[id for id in row.ids if id in tokenizer.control_tokens.values()] for row in rows]

    assert controls("".join(tokenizer.control_tokens) + " <") == controls("plain")


def test_arguments_spelt_as_json_text_give_the_same_rows(borrowed):
    messages, tools = with_tools()
    spelt = json.loads(json.dumps(messages))
    spelt[1]["tool_calls"][0]["function"]["arguments"] = '{"city":"Tainan"}'
    assert chat_rows(borrowed("qwen2.5"), spelt, tools) == chat_rows(borrowed("qwen2.5"), messages, tools)


def test_a_template_that_wants_arguments_as_text_gets_them(borrowed):
    call, _, _ = replies(borrowed("deepseek-r1"), with_tools()[0])
    assert 'weather\n```json\n{"city": "Tainan"}\n```' in call


def test_a_reply_keeps_its_place_when_the_template_drops_an_earlier_thought(borrowed):
    messages, tools = with_tools()
    messages[1]["content"] = "Look it up."
    assert replies(borrowed("gpt-oss"), messages, tools)[1] == "<|channel|>final<|message|>Hot.<|return|>"


def two_calls():
    messages, _ = with_tools()
    return [messages[0], messages[1] | {"tool_calls": messages[1]["tool_calls"] * 2}]


@pytest.mark.parametrize(
    ("name", "messages", "variables", "cause"),
    [
        ("gpt-oss", two_calls(), {}, "entry 2 of the tool_calls of message 2"),
        (
            "llama-3.1",
            [user("?"), with_tools()[0][1] | {"content": "Wait."}],
            {},
            "content beside tool_calls",
        ),
        ("qwen2.5", [user("?") | {"name": "Mei"}, reply("4")], {}, "the name of message 1"),
        ("phi-3", [user("?"), {"role": "tool", "content": "31"}, reply("4")], {}, "content of a tool turn"),
        ("qwen3", CHATS["thoughts"][0], {"enable_thinking": False}, "closes the thought in the prompt"),
        ("qwen3", TURNS, {"enable_thinkng": False}, "no variable 'enable_thinkng'"),
        ("qwen3", TURNS, {"messages": []}, "no variable 'messages'"),
    ],
)
def test_what_a_template_would_drop_is_refused_by_name(borrowed, name, messages, variables, cause):
    with pytest.raises(UserError, match=cause):
        chat_rows(borrowed(name), messages, None, variables)


def test_a_developer_turn_is_the_system_turn_of_a_template_that_has_none(borrowed):
    rows = chat_rows(borrowed("qwen3"), [{"role": "developer", "content": "Be brief."}, *TURNS])
    assert rows == chat_rows(borrowed("qwen3"), CHATS["system"][0])


@pytest.mark.parametrize("name", ["qwen3", "smollm3", "glm-4.5"])
def test_configured_variables_are_the_defaults_in_transformers_too(borrowed, peer, name):
    plain = borrowed(name)
    tokenizer = with_chat(plain, ChatConfig.from_options(None, ["enable_thinking=False"]))
    for given, meant in (({}, False), ({"enable_thinking": True}, True)):
        ask = {"conversation": TURNS[:1], "add_generation_prompt": True, "return_dict": False}
        expected = peer(plain).apply_chat_template(**ask, enable_thinking=meant)
        assert encode_chat(tokenizer, TURNS[:1], True, **given).ids == expected
        assert peer(tokenizer).apply_chat_template(**ask, **given) == expected


@pytest.mark.parametrize(("name", "printed"), [("llama-3.2", "29 Feb 2024"), ("gpt-oss", "2024-02-29")])
def test_a_template_prints_the_date_that_it_is_given(borrowed, name, printed):
    (row,) = chat_rows(borrowed(name), TURNS[:2], date=datetime.date(2024, 2, 29))
    assert printed in borrowed(name).decode(row.ids)
