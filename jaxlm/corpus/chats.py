"""What a record's fields hold: prose, a chat, a prompt with its response, or a preference between replies."""

import os
import re
from itertools import takewhile
from typing import Any

from jaxlm.corpus.config import CorpusConfig
from jaxlm.corpus.fields import Fields, first_filled, look_up, require, text_in, well_formed_json
from jaxlm.corpus.turns import MEDIA, Turn, parsed, read_tools, read_turns, read_weight, refuse_fields

CHATS = ("messages", "conversations", "conversation")
RESPONSES = ("response", "completion", "output")
INPUTS = ("input", "context")
SYSTEM = ("system", "system_prompt")
TOOLS = ("tools", "functions")
VARIABLES = ("enable_thinking", "reasoning_effort", "documents")
CONTENT_FIELDS = ("text", "prompt", "instruction", "chosen", "preferred_output", *CHATS)
"""A record has one of these, unless the config names others."""
CHAT_FIELDS = (
    *CONTENT_FIELDS, *RESPONSES, *INPUTS, *SYSTEM, *TOOLS, *VARIABLES, *MEDIA,
    "rejected", "rejected_response", "history", "chat_template_kwargs", "reasoning_content", "weight",
    "label", "kto_tag", "non_preferred_output", "question",
)  # fmt: skip

_TRANSCRIPT = re.compile(r"\n\n(Human|Assistant): ?")

Content = str | list[Turn]


def read_content(fields: Fields, config: CorpusConfig) -> dict[str, Any]:
    """A `Document`'s content, from the fields that the config names, or else a dialogue, or else `text`."""
    if (config.prompt_field, config.response_field) != ("prompt", "response"):
        return _dialogue(fields, _prompt(fields, config.prompt_field), config.response_field)
    if config.text_field != "text":
        if isinstance(turns := look_up(fields, config.text_field), list):
            return _chat(fields, read_turns(turns, config.text_field))
        return {"text": text_in(fields, config.text_field)}
    if fields.get("text") is not None and not _is_whole_dialogue(fields):
        return {"text": text_in(fields, "text")}
    if first_filled(fields, "preferred_output") and isinstance(fields.get("input"), dict):  # OpenAI's DPO
        replies = {"chosen": fields["preferred_output"], "rejected": require(fields, "non_preferred_output")}
        fields = fields["input"] | replies
    if name := next((name for name in CHATS if fields.get(name) not in (None, "")), None):
        turns = read_turns(fields[name], name)
        if _is_preference(fields) or (turns and turns[-1]["role"] == "user" and _response_field(fields)):
            return _dialogue(fields, turns)
        return _chat(fields, turns)
    if name := first_filled(fields, "prompt", "instruction", *["question"] * _is_preference(fields)):
        given = first_filled(fields, *INPUTS) if isinstance(fields[name], str) else None
        return _dialogue(fields, _prompt(fields, f"{name}+{given}" if given else name))
    if _is_preference(fields):
        return _dialogue(fields, _content(fields, "input") if first_filled(fields, "input") else [])
    if "prompt" in fields or "instruction" in fields:
        blank = "prompt" if "prompt" in fields else "instruction"
        return _dialogue(fields, text_in(fields, first_filled(fields, *INPUTS) or blank))
    return {"text": text_in(fields, "text")}


def _is_whole_dialogue(fields: Fields) -> bool:
    """Whether the other fields make a dialogue. Alpaca and others repeat it as `text`, in some template."""
    lists = [fields[name] for name in CHATS if isinstance(fields.get(name), list)]
    has_turns = any(isinstance(turn, dict) for turns in lists for turn in turns)
    has_reply = any(isinstance(fields.get(name), str | list) for name in RESPONSES)
    return bool(
        has_turns
        or first_filled(fields, "messages")
        or (has_reply and first_filled(fields, "prompt", "instruction"))
        or all(isinstance(fields.get(name), str | list) and fields[name] for name in ("chosen", "rejected"))
    )


def _is_preference(fields: Fields) -> bool:
    return bool(first_filled(fields, "chosen", "rejected"))


def _response_field(fields: Fields) -> str | None:
    return first_filled(fields, *RESPONSES) or next((each for each in RESPONSES if each in fields), None)


def _prompt(fields: Fields, name: str) -> Content:
    """The prompt in a field. `instruction+input` joins two, unless a field has that very name."""
    if name in fields or "+" not in name:
        return _content(fields, name)
    return "\n\n".join(text_in(fields, each) for each in name.split("+") if require(fields, each))


def _content(fields: Fields, name: str) -> Content:
    value = require(fields, name)
    return read_turns(value, name) if isinstance(value, list | dict) else text_in(fields, name)


def _as_turns(content: Content, role: str) -> list[Turn]:
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def _unscored(prompt: Content) -> list[Turn]:
    """The prompt as turns, with any replies inside it masked from the loss."""
    return [
        turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in _as_turns(prompt, "user")
    ]


def _dialogue(fields: Fields, prompt: Content, response_field: str = "response") -> dict[str, Any]:
    if response_field == "response" and _is_preference(fields):
        return _preference(fields, prompt)
    if response_field == "response":
        response_field = _response_field(fields) or response_field
    response = _content(fields, response_field)
    reply = _as_turns(response, "assistant")
    if isinstance(response, str):
        reply = read_turns(
            [reply[0] | {"reasoning_content": fields.get("reasoning_content")}], response_field
        )
    chat = _chat(fields, _unscored(prompt) + reply)
    if isinstance(prompt, str) and isinstance(response, str) and _is_plain_exchange(chat):
        return {"text": chat["text"], "prompt": prompt, "response": response}
    return chat


def _is_plain_exchange(chat: dict[str, Any]) -> bool:
    """Whether it is two turns, with no system message, history, tools, reasoning or variables."""
    turn_keys = [set(turn) for turn in chat["messages"]]
    return set(chat) == {"text", "messages"} and turn_keys == [{"role", "content"}] * 2


def _preference(fields: Fields, prompt: Content) -> dict[str, Any]:
    chosen, rejected = _content(fields, "chosen"), _content(fields, "rejected")
    if not prompt and isinstance(chosen, str) and isinstance(rejected, str):
        prompt, chosen, rejected = _split_texts(chosen, rejected)
    given = {"prompt": prompt, "response": chosen}
    is_text = all(isinstance(each, str) for each in (prompt, chosen, rejected))
    chosen, rejected = _as_turns(chosen, "assistant"), _as_turns(rejected, "assistant")
    if isinstance(prompt, list) and prompt[-len(chosen) :] == chosen:  # the chat holds its chosen reply
        prompt = prompt[: -len(chosen)]
    if chosen and rejected and chosen[0]["role"] != "assistant":  # each repeats the prompt
        pairs = zip(chosen[:-1], rejected[:-1], strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    if not prompt or not all(reply and reply[0]["role"] == "assistant" for reply in (chosen, rejected)):
        raise ValueError('"chosen" and "rejected" must be replies to one prompt. Mend or remove the record')
    chat, other = (_chat(fields, _unscored(prompt) + reply) for reply in (chosen, rejected))
    if is_text and _is_plain_exchange(chat):  # so that it is laid out as a prompt and its response are
        chat |= given
    return chat | {"rejected": other["messages"], "text": f"{chat['text']}\n{_text_of(rejected)}"}


def _split_texts(chosen: str, rejected: str) -> tuple[Content, Content, Content]:
    """The prompt and replies in two whole texts: HH-RLHF transcripts, or else a common prefix."""
    if _TRANSCRIPT.match(chosen) and _TRANSCRIPT.match(rejected):
        return [], _transcript(chosen), _transcript(rejected)
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
    prompt = re.sub(r"\s[^\s]{0,40}\Z", "", shared)
    return prompt, chosen[len(prompt) :], rejected[len(prompt) :]


def _transcript(text: str) -> list[Turn]:
    pieces = _TRANSCRIPT.split(text)[1:]
    turns = zip(pieces[::2], pieces[1::2], strict=True)
    return read_turns([{"role": role, "content": content} for role, content in turns], "chosen")


def _chat(fields: Fields, turns: list[Turn]) -> dict[str, Any]:
    """The turns, with the record's system message, history, tools and template variables."""
    refuse_fields(fields, (*MEDIA, "rejected_response"), "the record")
    if first_filled(fields, "reasoning_content") and not any("reasoning_content" in turn for turn in turns):
        raise ValueError('"reasoning_content" stands beside the messages. Move it into the reply it is for')
    if any(str(fields.get(name)).lower() in ("false", "0") for name in ("label", "kto_tag")):
        raise ValueError('the reply is labelled as bad. Remove it, or pair it as "chosen" and "rejected"')
    opening = 1 if turns and turns[0]["role"] in ("system", "developer") else 0
    turns = turns[:opening] + _history(fields) + turns[opening:]
    if name := first_filled(fields, *SYSTEM):
        [system] = read_turns([{"role": "system", "content": fields[name]}], name)
        if not opening:
            turns = [system, *turns]
        elif turns[0]["content"] != system["content"]:
            raise ValueError(f'"{name}" differs from the system message. Keep one of them')
    if first_filled(fields, "weight") and not read_weight(fields, "weight"):
        turns = _unscored(turns)
    name = first_filled(fields, *TOOLS)
    extras = {"tools": name and read_tools(fields[name]), "variables": _variables(fields)}
    return {"text": _text_of(turns), "messages": tuple(turns)} | {k: v for k, v in extras.items() if v}


def _history(fields: Fields) -> list[Turn]:
    """Alpaca's earlier rounds: `[[prompt, response], …]`, or turns."""
    rounds = parsed(fields.get("history") or [], "history")
    if isinstance(rounds, list) and all(isinstance(each, list) and len(each) == 2 for each in rounds):
        roles = ("user", "assistant")
        rounds = [{"role": role, "content": each[i]} for each in rounds for i, role in enumerate(roles)]
    return read_turns(rounds, "history")


def _variables(fields: Fields) -> Fields:
    given = parsed(fields.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(given, dict):
        raise ValueError('"chat_template_kwargs" must be an object. Mend or remove the record')
    variables = {name: fields[name] for name in VARIABLES if first_filled(fields, name)} | given
    if isinstance(thinks := variables.get("enable_thinking"), str):  # a spreadsheet's FALSE is text, so true
        variables["enable_thinking"] = parsed(thinks.lower(), "enable_thinking")
    return well_formed_json(variables)


def _text_of(turns: list[Turn]) -> str:
    return "\n".join(turn[key] for turn in turns for key in ("reasoning_content", "content") if key in turn)
