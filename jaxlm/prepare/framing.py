"""Documents → ids, with their boundary tokens and a flag for each token that is scored.

A corpus has one layout for all its conversations, and `with_trained_layout` gives it to the trained model.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile
from operator import eq

from jaxlm.corpus import Document
from jaxlm.corpus.documents import MalformedRecord
from jaxlm.errors import UserError
from jaxlm.prepare.config import PrepareConfig
from jaxlm.tokenizers import EncodedChat, Tokenizer, chat_rows, start_id
from jaxlm.tokenizers.chat import is_scored
from jaxlm.tokenizers.chat_bare import bare_template, has_bare_template
from jaxlm.tokenizers.chat_setup import with_template
from jaxlm.tokenizers.chat_template import PLAIN_TEMPLATE, Message
from jaxlm.tokenizers.chat_tokens import CONTROL_SPELLING, any_of

FEWEST_SEPARATORS = 3
"""A text with this many lines that end in the end token is several documents."""
_NAMES_USER = re.compile(r"(?i)(?<![a-z])(user|human|inst)(?![a-z])")


def encode_dialogue(
    document: Document, tokenizer: Tokenizer, config: PrepareConfig, has_chats: bool = False
) -> list[EncodedChat]:
    """Sequences in which only replies and their terminators are scored; of a preference, chosen and rejected.

    `has_chats` is whether any record of its corpus is given as turns.
    """
    try:
        if document.prompt is None:
            return _chat_sequences(document, document.messages or (), tokenizer, config)
        require_unframed(document.prompt, tokenizer)
        responses = [document.response or "", *(turn["content"] for turn in (document.rejected or ())[1:])]
        if _is_bare(tokenizer, config, has_chats):
            return [_bare_sequence(tokenizer, document.prompt, response) for response in responses]
        turns = [{"role": "user", "content": document.prompt}, {"role": "assistant", "content": responses[0]}]
        return _chat_sequences(document, turns, tokenizer, config)
    except UserError as error:
        raise MalformedRecord(f"{document.source}, line {document.line}: {error}") from error


def with_trained_layout(tokenizer: Tokenizer, config: PrepareConfig, has_chats: bool) -> Tokenizer:
    """The tokenizer with the chat template that reproduces how `encode_dialogue` laid out a corpus."""
    if not has_chats and _is_bare(tokenizer, config, has_chats):
        return with_template(tokenizer, bare_template(tokenizer))
    return tokenizer if tokenizer.chat_template else with_template(tokenizer, PLAIN_TEMPLATE)


def require_unframed(text: str, tokenizer: Tokenizer) -> None:
    """Refuse text that is already laid out in control tokens, which would be learnt letter by letter.

    Text that only mentions one passes, and stays text.
    """
    opening, turn_marker, end = _control_patterns(tokenizer)  # type: ignore[arg-type]
    marks = turn_marker.finditer(text) if opening.match(text) else ()
    if marker := next((mark[1] for mark in marks if _NAMES_USER.search(mark[0])), None):
        raise MalformedRecord(
            f"The text {text.lstrip()[:50]!r} is already laid out as a chat, but a control token such as "
            f'{marker} stays text. Give its turns as "messages", each with a "role" and a "content".'
        )
    if end and text.count(f"{end}\n") >= FEWEST_SEPARATORS:
        raise MalformedRecord(
            f"The text {text.lstrip()[:50]!r} has {end} between its documents, but a control token stays "
            'text. Split it there, and write each document as a line of JSON: {"text": "…"}.'
        )


def has_reply(document: Document) -> bool:
    """Whether a dialogue has anything to train on. An opening greeting answers no prompt."""
    if document.messages is None:
        return bool(document.response and document.response.strip())
    return any(
        is_scored(turn) and (turn["content"].strip() or turn.get("tool_calls"))
        for turn in document.messages[1:]
    )


def boundaries(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that open and close a text that no template lays out."""
    start, end = start_id(tokenizer), tokenizer.eos_id
    return [] if start is None else [start], [] if end is None else [end]


def _is_bare(tokenizer: Tokenizer, config: PrepareConfig, has_chats: bool) -> bool:
    """Whether a prompt and its response, given as text, are laid out without roles."""
    has_roles = not has_bare_template(tokenizer) if tokenizer.chat_template else has_chats
    return not (config.chat_template and has_roles)


def _bare_sequence(tokenizer: Tokenizer, prompt: str, response: str) -> EncodedChat:
    start, end = boundaries(tokenizer)
    read, scored = start + tokenizer.encode(prompt), tokenizer.encode(response) + end
    return EncodedChat(read + scored, [False] * len(read) + [True] * len(scored))


def _chat_sequences(
    document: Document, turns: Sequence[Message], tokenizer: Tokenizer, config: PrepareConfig
) -> list[EncodedChat]:
    def sequences(messages: Sequence[Message]) -> list[EncodedChat]:
        return chat_rows(tokenizer, messages, document.tools, document.variables, config.chat_date)

    if document.rejected is None:
        return sequences(turns)
    chosen, rejected = map(sequences, _with_shared_turns_unscored(turns, document.rejected))
    if len(chosen) != 1 or len(rejected) != 1:
        raise UserError(
            "Chosen and rejected must differ in replies that the chat template lays out as one sequence "
            "each. End each with one reply of its own."
        )
    return chosen + rejected


def _with_shared_turns_unscored(*sides: Sequence[Message]) -> list[list[Message]]:
    """The turns that both sides share are the prompt, whoever spoke them."""
    shared = [
        {**turn, "weight": 0} for turn, _ in takewhile(lambda both: eq(*both), zip(*sides, strict=False))
    ]
    return [[*shared, *side[len(shared) :]] for side in sides]


@lru_cache(maxsize=4)
def _control_patterns(tokenizer: Tokenizer) -> tuple[re.Pattern[str], re.Pattern[str], str]:
    """A control token at a text's start; one with the word after it; and the end token's spelling."""
    control = any_of(tokenizer.control_tokens)
    if tokenizer.chat_template:  # then another model's layout is a mistake too
        control += f"|{CONTROL_SPELLING.pattern}"
    end = tokenizer.decode(boundaries(tokenizer)[1])
    return re.compile(rf"\s*(?:{control})"), re.compile(rf"({control}) ?\w*"), end
