"""A chat template, probed with sample chats to find how it ends a reply and which fields it drops."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from jaxlm.errors import UserError
from jaxlm.tokenizers.chat_jinja import render
from jaxlm.tokenizers.chat_tokens import TemplateEncoder, any_of, secret
from jaxlm.tokenizers.hugging_face import NAMED_TEMPLATES, HuggingFaceTokenizer
from jaxlm.tokenizers.protocol import Tokenizer

Message = Mapping[str, Any]

PLAIN_TEMPLATE = (
    "{{ bos_token or eos_token }}"
    "{% for message in messages %}{{ message.role + ':\n' + message.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\n' }}{% endif %}"
)
MARK = secret()
"""A sentinel that shows where the template writes a message."""

_QUESTION, _ANSWER = {"role": "user", "content": "?"}, {"role": "assistant", "content": MARK}
_CALL_ID = "call12345"  # Mistral's template wants nine characters
_TAG = re.compile(rf"{MARK}(\d+)_")


@dataclass(frozen=True)
class Context:
    """What a template reads beside the messages."""

    tools: Sequence[Any] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    date: datetime.date | None = None
    """Today if unset."""


class Ending(NamedTuple):
    closing: str
    """What follows a reply's content, up to and with its terminator. Empty if there is no terminator."""
    terminator: str
    trailer: str
    """What the template writes after that, and the model does not."""


class Template:
    def __init__(self, tokenizer: HuggingFaceTokenizer) -> None:
        if not tokenizer.chat_template and tokenizer.eos_id is None:
            raise UserError("This tokenizer has neither a chat template nor an end token. Use one that has.")
        self.tokenizer, self.encoder = tokenizer, TemplateEncoder(tokenizer)
        self.source = tokenizer.chat_template or PLAIN_TEMPLATE
        named = tokenizer.settings.get(NAMED_TEMPLATES, {})
        if named and not tokenizer.chat_template:
            raise UserError(f"None of the chat templates {', '.join(named)} is named default. Name one so.")
        self.tool_source = named.get("tool_use", self.source)  # as transformers chooses
        self.roles = {
            key: each for key, each in tokenizer.settings.items() if key.endswith("_token") and each
        }
        for role, stand_in in (("bos_token", "cls_token"), ("eos_token", "sep_token")):
            if stand_in in self.roles:
                self.roles.setdefault(role, self.roles[stand_in])
        self._first_dropped = lru_cache(maxsize=256)(self._find_dropped)

    def render(self, turns: Sequence[Message], context: Context, add_generation_prompt: bool = False) -> str:
        values = {**context.variables, **self.roles, "add_generation_prompt": add_generation_prompt}
        values |= {"tools": context.tools, "strftime_now": (context.date or datetime.datetime.now()).strftime}
        source = self.tool_source if context.tools else self.source
        try:
            return render(source, values | {"messages": turns})
        except UserError:
            if any("tool_calls" in turn for turn in turns):
                with suppress(UserError):  # a few templates take a call's arguments as text
                    return render(source, values | {"messages": [*map(_arguments_as_text, turns)]})
            raise

    @cached_property
    def ending(self) -> Ending:
        text = self._probe(_ANSWER)
        if MARK not in text:
            raise UserError("The chat template does not write the assistant's turns. Use one that does.")
        tail = text.rpartition(MARK)[2]
        added = [token.content for token in self.tokenizer.pipeline.get_added_tokens_decoder().values()]
        token = re.compile(any_of(spelling for spelling in added if spelling.strip() and spelling in tail))
        last = token.search(tail)
        if not last:
            return Ending("", "", tail[len(tail.rstrip()) :])
        # Some close a reply with several tokens in a row. But others always open the next turn there.
        if text != self._probe(_ANSWER, add_generation_prompt=True):
            while last[0] != self.roles.get("eos_token") and (following := token.match(tail, last.end())):
                last = following
        return Ending(tail[: last.end()], last[0], tail[last.end() :])

    @cached_property
    def terminators(self) -> list[str]:
        """The token that ends a reply, and the one that ends a tool call if that is another."""
        terminator = self.ending.terminator or self.roles.get("eos_token")
        if not terminator:
            raise UserError("Neither the chat template nor the tokenizer has an end token. Use one that has.")
        found = [terminator]
        with suppress(UserError):  # not every template takes tool calls
            text = self._probe(_ANSWER | {"tool_calls": [_call("f")]})
            found.append(self.terminated(text, terminator)[1])
        return list(dict.fromkeys(found))

    def terminated(self, reply: str, terminator: str) -> tuple[str, str]:
        """The reply as the model must write it, and the token with which it stops."""
        reply = reply.removesuffix(self.ending.trailer)
        if self.ending.terminator:
            if reply.endswith(self.ending.terminator):
                return reply, self.ending.terminator
            for control in self.encoder.control.finditer(reply):
                if control.end() == len(reply):
                    return reply, control[0]
        return reply + terminator, terminator

    def dropped(self, turns: Sequence[Message], context: Context) -> str | None:
        """A description of the first field that the template would drop. Cached by the chat's structure."""
        shape = tuple(
            (each["role"], bool(each["content"].strip()), "name" in each, len(each.get("tool_calls", ())))
            for each in turns
        )
        return self._first_dropped(shape, bool(context.tools), json.dumps(context.variables, default=str))

    def _probe(self, reply: Message, add_generation_prompt: bool = False) -> str:
        with suppress(UserError):  # a few templates insist on a system turn
            return self.render([_QUESTION, reply], Context(), add_generation_prompt)
        return self.render(
            [_QUESTION | {"role": "system"}, _QUESTION, reply], Context(), add_generation_prompt
        )

    def _find_dropped(
        self, shape: tuple[tuple[str, bool, bool, int], ...], has_tools: bool, variables: str
    ) -> str | None:
        fields: list[str] = []

        def tag(description: str) -> str:
            fields.append(description)
            return f"{MARK}{len(fields) - 1}_"

        tools = [_tool(tag("the tools"))] if has_tools else None
        turns: list[dict[str, Any]] = []
        for number, (role, has_content, has_name, calls) in enumerate(shape, 1):
            turn: dict[str, Any] = {"role": role, "content": ""}
            if calls:
                which = [f"entry {call + 1} of the tool_calls of message {number}" for call in range(calls)]
                turn["tool_calls"] = [_call(tag(each)) for each in which]
            if has_content:
                beside = "content beside tool_calls" if calls else f"content of a {role} turn"
                turn["content"] = tag(f"the {beside} (message {number})")
            if role == "tool":  # its name and id only repeat the call's
                turn |= {"tool_call_id": _CALL_ID, "name": "f"}
            elif has_name:
                turn["name"] = tag(f"the name of message {number}")
            turns.append(turn)

        context, shown = Context(tools, json.loads(variables)), set()
        speaks = [turn["role"] == "assistant" for turn in turns] + [True]
        for end in range(1, len(turns) + 1):
            if speaks[end - 1] or speaks[end]:  # a reply, or the prompt for one
                shown.update(_TAG.findall(self.render(turns[:end], context, not speaks[end - 1])))
        return next((words for index, words in enumerate(fields) if str(index) not in shown), None)


@lru_cache(maxsize=4)
def template_of(tokenizer: Tokenizer) -> Template:
    return Template(tokenizer.to_hugging_face())


def _tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "description": "?", "parameters": parameters}}


def _call(name: str) -> dict[str, Any]:
    return {"id": _CALL_ID, "type": "function", "function": {"name": name, "arguments": {}}}


def _arguments_as_text(turn: Message) -> Message:
    def respelt(call: Message) -> Message:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": arguments}}

    return {**turn, "tool_calls": [*map(respelt, turn["tool_calls"])]} if "tool_calls" in turn else turn
