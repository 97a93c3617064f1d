"""Chats → ids through a chat template: a prompt for a model to answer, or sequences for fine-tuning."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxlm.errors import UserError
from jaxlm.tokenizers.chat_jinja import require_variables
from jaxlm.tokenizers.chat_replies import CLOSE, INLINE_THOUGHT, THOUGHT_KEYS, reply_span, written_reply
from jaxlm.tokenizers.chat_template import MARK, Context, Message, Template, template_of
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
    """The ids of transformers' `apply_chat_template`, in the plain layout if the tokenizer has no template.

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
    """Training sequences: each reply and its terminator are scored after that turn's `chat_prompt`.

    Replies share a sequence as long as each prompt extends the reply before it.
    """
    template, turns, context = _read(tokenizer, messages, Context(tools, variables or {}, date))
    sequences: list[EncodedChat] = []
    so_far, last_token = None, ""  # no text: nothing can be added to the last sequence
    for index in [index for index, message in enumerate(messages) if index and is_scored(message)]:
        prompt = template.render(turns[:index], context, add_generation_prompt=True)
        reply = written_reply(template, turns[: index + 1], context, prompt)
        reply, terminator = template.terminated(reply, template.terminators[0])
        if so_far is None or not prompt.startswith(so_far):
            sequences.append(EncodedChat([], []))
            so_far, last_token = "", ""
        read, written, joins = template.encoder.encode_reply(prompt[len(so_far) :], reply, last_token)
        _extend(sequences[-1], read, scored=False)
        _extend(sequences[-1], written, scored=True)
        so_far, last_token = prompt + reply if joins else None, terminator
    whole = "" if so_far is None else template.render(turns, context)
    if so_far is not None and whole.startswith(so_far):
        _extend(sequences[-1], template.encoder.encode(whole[len(so_far) :], last_token), scored=False)
    return sequences


def terminator_ids(tokenizer: Tokenizer) -> list[int]:
    """The ids with which `chat_rows` ends replies. The one for a reply in words comes first."""
    template = template_of(tokenizer)  # type: ignore[arg-type]  # every back end hashes by identity
    return [template.encoder.encode(terminator)[-1] for terminator in template.terminators]


def last_user_text(tokenizer: Tokenizer, prompt: Sequence[int]) -> str:
    """The user's last message in the ids of a `chat_prompt`."""
    template = template_of(tokenizer)  # type: ignore[arg-type]
    control = template.encoder.control
    before, _, after = template.render([{"role": "user", "content": MARK}], Context(), True).rpartition(MARK)
    first_control = control.search(after)
    closing = after[: first_control.end()] if first_control else after
    text = tokenizer.decode(prompt).rpartition(closing)[0] if closing else tokenizer.decode(prompt)
    return control.split(text)[-1].removeprefix(control.split(before)[-1])


def is_scored(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _extend(sequence: EncodedChat, ids: list[int], scored: bool) -> None:
    sequence.ids.extend(ids)
    sequence.scored.extend([scored] * len(ids))


def _read(
    tokenizer: Tokenizer, messages: Sequence[Message], context: Context
) -> tuple[Template, list[Message], Context]:
    """The template and its escaped input. A field that the template would drop is refused."""
    if not messages:
        raise UserError("The conversation is empty. Give at least one message.")
    template = template_of(tokenizer)  # type: ignore[arg-type]
    require_variables(template.source, context.variables)
    guard = template.encoder.guard
    turns = [_turn(template, message, number) for number, message in enumerate(messages, 1)]
    context = Context(guard(context.tools or None), guard(context.variables), context.date)

    dropped = template.dropped(turns, context)
    if dropped and any(turn["role"] == "developer" for turn in turns):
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
    if has_calls and content is None:
        content = ""
    if not isinstance(content, str):
        raise UserError(f"Message {number} has no text. Give each message a role and a content string.")
    role = message.get("role")
    if role not in SPEAKERS:
        raise UserError(f"Message {number} has the role {role!r:.40}. Use one of {', '.join(SPEAKERS)}.")
    turn = {key: value for key, value in message.items() if value and key != "weight"}
    if reasoning := next((turn[key] for key in THOUGHT_KEYS if key in turn), None):
        if not isinstance(reasoning, str):
            raise UserError(f"The reasoning_content of message {number} is not text. Make it a string.")
        turn |= dict.fromkeys(THOUGHT_KEYS, reasoning)
    if has_calls:
        turn["tool_calls"] = _tool_calls(message["tool_calls"], number)

    guard = template.encoder.guard_reply if role == "assistant" else template.encoder.guard
    thought = INLINE_THOUGHT.match(content) if role == "assistant" else None
    if thought and thought[1]:  # the tags round a reply's thought are layout, and may be control tokens
        content = thought[1] + guard(thought[2]) + thought[3] + guard(content[thought.end() :])
    else:
        content = guard(content)
    return template.encoder.guard(turn | {"content": ""}) | {"role": role, "content": content}


def _tool_calls(calls: Any, number: int) -> list[Message]:
    """The calls with their arguments parsed. Most templates would quote OpenAI's JSON text a second time."""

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
