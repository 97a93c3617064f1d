import json

import pytest

from jaxlm.corpus import CorpusConfig, read_documents
from jaxlm.errors import UserError


def turn(role, content, **rest):
    return {"role": role, "content": content, **rest}


SYSTEM, ASK, GOOD, BAD = (
    turn("system", "Be brief."),
    turn("user", "A river?"),
    turn("assistant", "The Tamsui."),
    turn("assistant", "No idea."),
)
SCHEMA = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
CALL = {"name": "weather", "arguments": {"city": "臺北"}}


@pytest.fixture
def read(tmp_path):
    def read(record, **settings):
        (tmp_path / "a.jsonl").write_text(json.dumps(record))
        [document] = read_documents(CorpusConfig(files=tmp_path / "a.jsonl", **settings))
        return document

    return read


def sharegpt(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [SYSTEM, ASK, GOOD | {"timestamp": 3, "tool_calls": None}]},
        {"messages": json.dumps([SYSTEM, ASK, GOOD])},
        {"system": "Be brief.", "messages": [ASK, GOOD]},
        {"messages": [SYSTEM, turn("user", [{"type": "text", "text": t} for t in ("A ", "river?")]), GOOD]},
        {"conversations": sharegpt(("system", "Be brief."), ("human", "A river?"), ("gpt", "The Tamsui."))},
        {"system": "Be brief.", "prompt": "A river?", "response": "The Tamsui."},
        {"system": "Be brief.", "instruction": "A river?", "input": "", "output": "The Tamsui."},
        {"prompt": [SYSTEM, ASK], "completion": [GOOD]},
        {"system": "Be brief.", "instruction": "A river?", "output": "The Tamsui.", "text": "### A river?"},
        {"conversations": [SYSTEM, ASK, GOOD], "text": "### A river?"},
        {"messages": [SYSTEM, ASK, turn("assistant", "", refusal="The Tamsui.")]},
    ],
)
def test_every_layout_gives_the_same_chat(read, record):
    assert read(record).messages == (SYSTEM, ASK, GOOD)


@pytest.mark.parametrize(
    "record",
    [{"instruction": "Add.", "input": "1, 1", "output": "2"}, {"prompt": "Add.\n\n1, 1", "completion": "2"}],
)
def test_a_plain_pair_stays_a_pair(read, record):
    document = read(record)
    assert (document.prompt, document.response, document.messages) == ("Add.\n\n1, 1", "2", None)


def test_history_is_learnt_and_a_prompts_replies_are_not(read):
    alpaca = read({"history": [["A river?", "No idea."]], "instruction": "A river?", "output": "The Tamsui."})
    assert alpaca.messages == (ASK, BAD, ASK, GOOD)
    unscored = (ASK, BAD | {"weight": 0}, ASK, GOOD)
    assert read({"prompt": [ASK, BAD, ASK], "completion": [GOOD]}).messages == unscored
    assert read({"messages": unscored}).messages == unscored


@pytest.mark.parametrize(
    "record",
    [
        {
            "tools": [{"type": "function", "function": SCHEMA}],
            "messages": [
                ASK,
                turn("assistant", None, tool_calls=[{"function": CALL | {"arguments": '{"city": "臺北"}'}}]),
                turn("tool", "Rain"),
            ],
        },
        {
            "functions": [SCHEMA],
            "messages": [ASK, {"role": "assistant", "function_call": CALL}, turn("function", "Rain")],
        },
        {
            "tools": json.dumps([SCHEMA]),
            "conversations": sharegpt(
                ("human", "A river?"), ("function_call", json.dumps(CALL)), ("observation", "Rain")
            ),
        },
    ],
)
def test_tools_and_their_calls_take_one_form(read, record):
    document, call = read(record), turn("assistant", "", tool_calls=[{"type": "function", "function": CALL}])
    assert document.messages == (ASK, call, turn("tool", "Rain"))
    assert document.tools == ({"type": "function", "function": SCHEMA},)


def test_thoughts_and_template_variables_are_kept(read):
    record = {"messages": [ASK, GOOD | {"thinking": "Taipei's."}], "chat_template_kwargs": {"style": "a"}}
    document = read(record | {"enable_thinking": False})
    assert document.messages[1]["reasoning_content"] == "Taipei's." and "Taipei's." in document.text
    assert document.variables == {"enable_thinking": False, "style": "a"}


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "A river?", "chosen": "The Tamsui.", "rejected": "No idea."},
        {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"messages": [ASK, GOOD], "chosen": "The Tamsui.", "rejected": "No idea."},
        {"prompt": "A river?", "chosen": [ASK, GOOD], "rejected": [ASK, BAD], "messages": [ASK, GOOD]},
        {"conversations": sharegpt(("human", "A river?")), "chosen": GOOD, "rejected": BAD},
        {"input": {"messages": [ASK]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        {
            "chosen": "\n\nHuman: A river?\n\nAssistant: The Tamsui.",
            "rejected": "\n\nHuman: A river?\n\nAssistant: No idea.",
        },
    ],
)
def test_every_layout_gives_the_same_preference(read, record):
    document = read(record)
    assert (document.messages, document.rejected) == ((ASK, GOOD), (ASK, BAD))


def test_naming_the_chosen_reply_as_the_response_makes_a_plain_pair(read):
    document = read(
        {"prompt": "A river?", "chosen": "The Tamsui.", "rejected": "No."}, response_field="chosen"
    )
    assert (document.response, document.rejected) == ("The Tamsui.", None)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [turn("user", [{"type": "image_url", "image_url": {}}]), GOOD]}, "image_url"),
        ({"messages": [ASK, GOOD], "images": ["a.png"]}, "images"),
        ({"messages": [ASK, GOOD | {"weight": 0.5}]}, "weight is 0.5"),
        ({"messages": [turn("narrator", "Hi"), GOOD]}, "narrator"),
        ({"messages": [SYSTEM, ASK, GOOD], "system": "Ramble."}, "differs"),
        ({"messages": [ASK, GOOD | {"tool_calls": [CALL | {"arguments": "{"}]}]}, "not JSON"),
        ({"prompt": "A river?", "completion": "No idea.", "label": False}, "labelled as bad"),
        ({"prompt": "A river?", "chosen": "The Tamsui."}, "no field 'rejected'"),
        ({"chosen": [ASK, GOOD], "rejected": [turn("user", "A hill?"), BAD]}, "one prompt"),
    ],
)
def test_what_cannot_be_used_is_refused_and_never_dropped(read, record, cause):
    with pytest.raises(UserError, match=f"line 1: .*{cause}"):
        read(record)


def test_text_gives_way_to_a_whole_dialogue_only(read):
    assert read({"text": "A river?", "prompt": "A river?", "chosen": "a", "rejected": "b"}).rejected
    prose = read({"text": "The Tamsui.", "prompt": "A river?", "conversation": "17", "rejected": False})
    assert (prose.text, prose.prompt, prose.messages) == ("The Tamsui.", None, None)


def test_a_thought_beside_the_messages_is_not_dropped(read):
    with pytest.raises(UserError, match="reasoning_content"):
        read({"messages": [ASK, GOOD], "reasoning_content": "In Taipei, then."})
