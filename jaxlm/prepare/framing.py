"""Documents → ids, with their boundary tokens and a flag for each token that is scored."""

from collections.abc import Sequence
from itertools import takewhile
from operator import eq

from jaxlm.corpus import Document
from jaxlm.corpus.documents import MalformedRecord
from jaxlm.errors import UserError
from jaxlm.prepare.config import PrepareConfig
from jaxlm.tokenizers import EncodedChat, Tokenizer, chat_rows, start_id
from jaxlm.tokenizers.chat import is_scored
from jaxlm.tokenizers.chat_template import Message


def encode_dialogue(document: Document, tokenizer: Tokenizer, config: PrepareConfig) -> list[EncodedChat]:
    """Rows in which only replies and what ends them are scored. A preference gives chosen, then rejected."""
    prompt, response = document.prompt or "", document.response or ""
    if document.messages is None and not (config.chat_template and tokenizer.chat_template):
        start, end = boundaries(tokenizer)
        read, answer = start + tokenizer.encode(prompt), tokenizer.encode(response) + end
        return [EncodedChat(read + answer, [False] * len(read) + [True] * len(answer))]

    def rows(messages: Sequence[Message]) -> list[EncodedChat]:
        return chat_rows(tokenizer, messages, document.tools, document.variables, config.chat_date)

    pair = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
    try:
        if document.rejected is None:
            return rows(document.messages or pair)
        sides = [rows(side) for side in _from_where_they_differ(document.messages or pair, document.rejected)]
        if any(len(side) != 1 for side in sides):
            raise UserError(
                "Chosen and rejected must differ in replies that the chat template lays out as one row each. "
                "End each with one reply of its own."
            )
        return sides[0] + sides[1]
    except UserError as error:
        raise MalformedRecord(f"{document.source}, line {document.line}: {error}") from error


def has_reply(document: Document) -> bool:
    """Whether a dialogue has anything to train on. An opening greeting answers no prompt."""
    if document.messages is None:
        return bool(document.response and document.response.strip())
    return any(
        is_scored(turn) and (turn["content"].strip() or turn.get("tool_calls"))
        for turn in document.messages[1:]
    )


def boundaries(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """What opens and what closes a text that no template lays out."""
    start, end = start_id(tokenizer), tokenizer.eos_id
    return [] if start is None else [start], [] if end is None else [end]


def _from_where_they_differ(*sides: Sequence[Message]) -> list[list[Message]]:
    """The turns that both share are the prompt, whoever spoke them."""
    shared = [
        {**turn, "weight": 0} for turn, _ in takewhile(lambda both: eq(*both), zip(*sides, strict=False))
    ]
    return [[*shared, *side[len(shared) :]] for side in sides]
