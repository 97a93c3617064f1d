"""A reply's training target: the text after its prompt, even if the template rewrites it in later turns."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from jaxlm.errors import UserError
from jaxlm.tokenizers.chat_template import MARK, Context, Message, Template
from jaxlm.tokenizers.chat_tokens import GUARD, any_of, secret

THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")
"""Templates differ in which of these they read, so a thought is given under all."""
OPEN, CLOSE = "<think>", "</think>"
INLINE_THOUGHT = re.compile(rf"(\s*{OPEN})?((?:(?!{OPEN}).)*?)({CLOSE}\s*)", re.DOTALL)
"""At the start of a reply's content. Where the prompt opened the thought, the reply only closes it."""

_EMPTY_THOUGHT = re.compile(rf"^\s*({OPEN})?\s*{CLOSE}\s*")
_IN_THOUGHT = secret()


def written_reply(template: Template, turns: Sequence[Message], context: Context, prompt: str) -> str:
    """The text that follows `prompt`, where the last of `turns` is the reply. It includes any reasoning."""
    *earlier, turn = turns
    field = turn.get("reasoning_content", "").strip()
    inline = None if field else INLINE_THOUGHT.match(turn["content"])
    thought = inline[2].strip() if inline else field
    block = inline[0] if inline else f"{OPEN}\n{thought}\n{CLOSE}\n\n"
    # A later closing tag is only mentioned, and templates would cut the answer at it.
    answer = turn["content"][inline.end() if inline else 0 :].replace(CLOSE, f"<{GUARD}{CLOSE[1:]}")
    bare = {key: value for key, value in turn.items() if key not in THOUGHT_KEYS} | {"content": answer}
    is_open = prompt.rstrip().endswith(OPEN)
    if thought and prompt.rstrip().endswith(CLOSE):
        raise UserError(
            f"Message {len(turns)} has a thought (reasoning_content), but the chat template closes the "
            "thought in the prompt. Turn on enable_thinking, or remove the thought."
        )

    def traced(text: str) -> str:
        return text.replace(thought, thought + _IN_THOUGHT, 1) if thought else text

    given = bare
    if inline:
        given = bare | {"content": f"{inline[1] or ''}{traced(inline[2])}{inline[3]}{answer}"}
    elif field:
        given = bare | dict.fromkeys(THOUGHT_KEYS, traced(turn["reasoning_content"]))
    reply = _after_prompt(template, earlier, given, context, prompt)
    if (not thought or _IN_THOUGHT in reply) and not (is_open and _leaves_open(reply)):
        return reply.replace(_IN_THOUGHT, "")

    # The template cuts thoughts even from the last turn, or leaves it to the content to hold them.
    if not (inline or is_open or CLOSE in template.source):
        raise UserError(
            f"The chat template cannot express the reasoning_content of message {len(turns)}. "
            "Remove it, or use a template that can."
        )
    if is_open:
        block = re.sub(rf"^\s*{OPEN}" + r"\n?" * prompt.endswith("\n"), "", block)
    return block + _EMPTY_THOUGHT.sub("", _after_prompt(template, earlier, bare, context, prompt))


def _leaves_open(reply: str) -> bool:
    return CLOSE not in reply or reply.lstrip().startswith(OPEN)


def _after_prompt(
    template: Template, earlier: Sequence[Message], turn: Message, context: Context, prompt: str
) -> str:
    text = template.render([*earlier, turn], context)
    if text.startswith(prompt):
        return text[len(prompt) :]

    # The reply made the template rewrite what came before, so compare from the end of the last turn on.
    marked = [*earlier[:-1], {**earlier[-1], "content": earlier[-1]["content"] + MARK}]
    opening, text, other = (
        template.render([*marked, *reply], context, add_generation_prompt=not reply).rpartition(MARK)[2]
        for reply in ([], [turn], [{"role": "assistant", "content": GUARD}])
    )
    if text.startswith(opening):
        return text[len(opening) :]
    return text[min(_shared_length(opening, text), _shared_length(opening, other)) :]


def reply_span(
    template: Template, turns: Sequence[Message], index: int, context: Context, add_generation_prompt: bool
) -> tuple[int, int]:
    """A reply's start and end in the whole chat's text, found by replacing it and seeing what changes."""
    text, turn = template.render(turns, context, add_generation_prompt), turns[index]
    other: dict[str, Any] = {"role": "assistant", "content": GUARD}
    if calls := turn.get("tool_calls"):
        other["tool_calls"] = [{**call, "function": {**call["function"], "name": GUARD}} for call in calls]
    swapped = template.render([*turns[:index], other, *turns[index + 1 :]], context, add_generation_prompt)
    if swapped == text:
        return 0, 0
    start = _shared_length(text, swapped)
    end = len(text) - _shared_length(text[start:][::-1], swapped[::-1])
    if index and text.startswith(prompt := template.render(turns[:index], context, True)):
        start = min(start, len(prompt))
    if calls or (template.ending.closing and text.startswith(template.ending.closing, end)):
        closed = re.compile(any_of(template.terminators)).search(text, end)
    else:
        closed = template.encoder.control.match(text, len(text) - len(text[end:].lstrip()))
    return start, closed.end() if closed else end


def _shared_length(first: str, second: str) -> int:
    """How many characters the two have in common at their start."""
    lengths = range(min(len(first), len(second)))
    return bisect_left(lengths, True, key=lambda index: not second.startswith(first[: index + 1]))
