"""Turns and tools, as OpenAI, Anthropic or ShareGPT write them → the one form that chat templates take."""

import json
from typing import Any

from jaxlm.corpus.fields import Fields, first_filled, text_in, well_formed_json

Turn = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
OTHER_ROLES = {
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["function", "observation", "function_response", "tool_response", "ipython"], "tool"),
}
THOUGHTS = ("reasoning_content", "reasoning", "thinking")
WEIGHTS = ("weight", "loss", "train", "training", "loss_mask")
MEDIA = ("image", "images", "image_url", "audio", "audios", "video", "videos")
# Each changes what a turn says or what is learnt from it. Others, such as a timestamp, only describe it.
UNUSABLE = (*MEDIA, "tools", "functions", "channel", "recipient", "mask", "train_detail", "loss_scale")


def read_turns(value: Any, field: str) -> list[Turn]:
    turns = [value] if isinstance(value, dict) else parsed(value, field)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError(f'"{field}" must be a list of objects, each with a "role" and a "content"')
    return [_turn(turn) for turn in turns]


def read_tools(value: Any) -> tuple[Fields, ...]:
    tools = parsed(value, "tools")
    return tuple(_function(tool, "tools") for tool in (tools if isinstance(tools, list) else [tools]))


def read_weight(fields: Fields, name: str) -> int:
    if fields[name] not in (0, 1, "0", "1"):
        raise ValueError(f"the {name} is {fields[name]!r:.20}. Use 1 to train on a reply, or 0 not to")
    return int(fields[name])


def parsed(value: Any, field: str) -> Any:
    """A table's cell, and OpenAI's arguments, hold JSON as text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f'"{field}" holds text that is not JSON ({error.msg}). Mend the record') from error


def refuse_fields(fields: Fields, names: tuple[str, ...], holder: str) -> None:
    if name := first_filled(fields, *names):
        raise ValueError(f'{holder} has "{name}", which jaxlm cannot train on. Remove it, or the record')


def _turn(given: Fields) -> Turn:
    refuse_fields(given, UNUSABLE, "a message")
    speaker = given.get("role") or given.get("from")
    speaker = speaker.strip().lower() if isinstance(speaker, str) else repr(speaker)
    if (role := OTHER_ROLES.get(speaker, speaker)) not in ROLES:
        raise ValueError(f"a message has the role {speaker!r:.40}. Use one of {', '.join(ROLES)}")
    stated = [given[key] for key in ("content", "value", "refusal") if given.get(key) is not None]
    content = next((each for each in stated if each != ""), "" if stated else None)
    calls = [given[name] for name in ("tool_calls", "function_call") if first_filled(given, name)]
    if speaker in ("function_call", "tool_call"):
        content, calls = None, [content]
    content, thought = _parts(content) if isinstance(content, list) else (content, "")
    if name := first_filled(given, *THOUGHTS):
        thought = text_in(given, name) + thought
    if content is None and not calls and not thought:
        raise ValueError('a message has no "content". Mend or remove the record')

    turn: Turn = {"role": role, "content": "" if content is None else _content(content, role)}
    turn |= {name: text_in(given, name) for name in ("name", "tool_call_id") if first_filled(given, name)}
    if (calls or thought) and role != "assistant":
        raise ValueError(f"a {role} message has tool_calls or thoughts. Only the assistant's may")
    if thought:
        turn["reasoning_content"] = thought
    if calls:
        turn["tool_calls"] = [call for each in calls for call in _calls(each)]
    if role == "assistant" and (name := first_filled(given, *WEIGHTS)):
        turn["weight"] = read_weight(given, name)
    return turn


def _content(content: Any, role: str) -> str:
    if role == "tool" and not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return text_in({"content": content}, "content")


def _parts(parts: list[Any]) -> tuple[str, str]:
    """The text and the thoughts of content that comes in parts."""
    text, thought = [], []
    for part in parts:
        part = part if isinstance(part, dict) else {"text": part}
        refuse_fields(part, WEIGHTS, "a part of a message")
        kind = part.get("type") or "text"
        if kind in ("text", "input_text", "output_text", "refusal"):
            text.append(text_in(part, first_filled(part, "refusal", "value", "content") or "text"))
        elif kind in THOUGHTS:
            thought.append(text_in(part, first_filled(part, *THOUGHTS, "value") or "text"))
        else:
            raise ValueError(f"a message has a part of type {kind!r:.40}, which is not text. Remove it")
    return "".join(text), "".join(thought)


def _calls(value: Any) -> list[Fields]:
    calls = parsed(value, "tool_calls")
    return [_call(call) for call in (calls if isinstance(calls, list) else [calls])]


def _call(given: Any) -> Fields:
    function = _function(given, "tool_calls")["function"]
    arguments = parsed(function.get("arguments") or function.get("parameters") or {}, "arguments")
    if not isinstance(arguments, dict):
        raise ValueError(f'the "arguments" of {function["name"]!r:.40} are not a JSON object. Mend them')
    call = {
        "type": "function",
        "function": {"name": function["name"], "arguments": well_formed_json(arguments)},
    }
    return {"id": text_in(given, "id"), **call} if given.get("id") else call


def _function(given: Any, field: str) -> Fields:
    """OpenAI wraps a function in `{"type": "function", "function": …}`; ShareGPT does not."""
    if isinstance(given, dict):
        bare = {key: value for key, value in given.items() if key != "type"}
        wrapped = given if "function" in given else {"type": "function", "function": bare}
        if isinstance(wrapped["function"], dict) and isinstance(wrapped["function"].get("name"), str):
            return well_formed_json(json.loads(json.dumps(wrapped, default=str)))
    raise ValueError(f'"{field}" must hold functions, each with a "name". Mend or remove the record')
