"""Conversations to ids: a prompt for a model to answer, or the rows that teach it the replies."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxlm.errors import UserError
from jaxlm.tokenizers.chat_jinja import require_variables
from jaxlm.tokenizers.chat_replies import CLOSE, INLINE_THOUGHT, THOUGHT_KEYS, reply_span, written_reply
from jaxlm.tokenizers.chat_template import Context, Message, Template, template_of
from jaxlm.tokenizers.protocol import Tokenizer

SPEAKERS = ("system", "developer", "user", "assistant", "tool")


class EncodedChat(NamedTuple):
    ids: list[int]
    scored: list[bool]
    """For each id, whether it is part of an assistant's reply or the token that ends one."""


def encode_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    add_generation_prompt: bool = False,
    tools: Sequence[Any] | None = None,
    date: datetime.date | None = None,
    **variables: Any,
) -> EncodedChat:
    """The whole conversation as the tokenizer's template lays it out, or else the plain one.

    A template that prints the date gets today's unless given another. To train, use `chat_rows`.
    """
    template, turns, context = _read(tokenizer, messages, Context(tools, variables, date))
    replies = [index for index, message in enumerate(messages) if is_scored(message)]
    spans = [reply_span(template, turns, index, context, add_generation_prompt) for index in replies]
    text = template.render(turns, context, add_generation_prompt)
    return EncodedChat(*template.encoder.encode_spans(text, spans))


def chat_prompt(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    tools: Sequence[Any] | None = None,
    variables: Mapping[str, Any] | None = None,
    date: datetime.date | None = None,
) -> list[int]:
    """The ids after which a model writes its reply to these messages, as in training."""
    template, turns, context = _read(tokenizer, messages, Context(tools, variables or {}, date))
    return template.encoder.encode(template.render(turns, context, add_generation_prompt=True))


def chat_rows(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    tools: Sequence[Any] | None = None,
    variables: Mapping[str, Any] | None = None,
    date: datetime.date | None = None,
) -> list[EncodedChat]:
    """Each reply, up to and with its terminator, scored after the very ids that prompt it at its turn.

    Replies share a row as long as each prompt goes on from the reply before it.
    """
    template, turns, context = _read(tokenizer, messages, Context(tools, variables or {}, date))
    rows: list[EncodedChat] = []
    row_text, last_token = None, ""  # no text: nothing can be added to the last row
    for index in [index for index, message in enumerate(messages) if index and is_scored(message)]:
        prompt = template.render(turns[:index], context, add_generation_prompt=True)
        reply = written_reply(template, turns[: index + 1], context, prompt)
        reply, terminator = template.terminated(reply, template.terminators[0])
        if row_text is None or not prompt.startswith(row_text):
            rows.append(EncodedChat([], []))
            row_text, last_token = "", ""
        read, written, joins = template.encoder.encode_reply(prompt[len(row_text) :], reply, last_token)
        _extend(rows[-1], read, scored=False)
        _extend(rows[-1], written, scored=True)
        row_text, last_token = prompt + reply if joins else None, terminator
    if row_text is not None and (whole := template.render(turns, context)).startswith(row_text):
        _extend(rows[-1], template.encoder.encode(whole[len(row_text) :], last_token), scored=False)
    return rows


def terminator_ids(tokenizer: Tokenizer) -> list[int]:
    """The ids with which `chat_rows` ends replies. The one for a reply in words comes first."""
    template = template_of(tokenizer)  # type: ignore[arg-type]  # every back end hashes by identity
    return [template.encoder.encode(terminator)[-1] for terminator in template.terminators]


def is_scored(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _extend(row: EncodedChat, ids: list[int], scored: bool) -> None:
    row.ids.extend(ids)
    row.scored.extend([scored] * len(ids))


def _read(
    tokenizer: Tokenizer, messages: Sequence[Message], context: Context
) -> tuple[Template, list[Message], Context]:
    """The template and its guarded input. What it would drop is refused."""
    if not messages:
        raise UserError("The conversation is empty. Give at least one message.")
    template = template_of(tokenizer)  # type: ignore[arg-type]
    require_variables(template.source, context.variables)
    guard = template.encoder.guard
    turns = [_turn(template, message, number) for number, message in enumerate(messages, 1)]
    context = Context(guard(context.tools or None), guard(context.variables), context.date)

    if (dropped := template.dropped(turns, context)) and any(turn["role"] == "developer" for turn in turns):
        turns = [{**turn, "role": "system"} if turn["role"] == "developer" else turn for turn in turns]
        dropped = template.dropped(turns, context)
    thinks = any(word in template.source for word in (*THOUGHT_KEYS[:2], CLOSE))
    if not thinks and any(turn.get("reasoning_content", "").strip() for turn in turns):
        dropped = dropped or "reasoning_content"
    if dropped:
        raise UserError(f"The chat template cannot express {dropped}. Remove that, or use one that can.")
    return template, turns, context


def _turn(template: Template, message: Message, number: int) -> Message:
    """A message in the form that templates expect: no empty fields, and arguments as objects."""
    has_calls = isinstance(message, Mapping) and message.get("tool_calls")
    content = message.get("content") if isinstance(message, Mapping) else None
    if not isinstance(content := "" if has_calls and content is None else content, str):
        raise UserError(f"Message {number} has no text. Give each message a role and a content string.")
    if (role := message.get("role")) not in SPEAKERS:
        raise UserError(f"Message {number} has the role {role!r:.40}. Use one of {', '.join(SPEAKERS)}.")
    turn = {key: value for key, value in message.items() if value and key != "weight"}
    if reasoning := next((turn[key] for key in THOUGHT_KEYS if key in turn), None):
        if not isinstance(reasoning, str):
            raise UserError(f"The reasoning_content of message {number} is not text. Make it a string.")
        turn |= dict.fromkeys(THOUGHT_KEYS, reasoning)
    if has_calls:
        turn["tool_calls"] = _tool_calls(message["tool_calls"], number)

    guard = template.encoder.guard
    thought = INLINE_THOUGHT.match(content) if role == "assistant" else None
    if thought and thought[1]:  # the tags round a reply's thought are layout, and may be control tokens
        content = thought[1] + guard(thought[2]) + thought[3] + guard(content[thought.end() :])
    else:
        content = guard(content)
    return guard(turn | {"content": ""}) | {"role": role, "content": content}


def _tool_calls(calls: Any, number: int) -> list[Message]:
    """OpenAI spells arguments as JSON text, which most templates would quote a second time."""

    def parsed(call: Message) -> Message:
        function = call["function"]
        arguments = function.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        named = {**function, "name": "" + function["name"], "arguments": {**arguments}}
        return {"type": "function", **call} | {"function": named}

    try:
        return [parsed(call) for call in calls]
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise UserError(
            f"The tool_calls of message {number} are malformed. "
            "Give each a function with a name, and with arguments that are a JSON object."
        ) from error
