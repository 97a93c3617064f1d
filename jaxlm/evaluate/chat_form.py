"""How an evaluation puts a question to a chat model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxlm.model import LanguageModel
from jaxlm.prepare import PrepareConfig
from jaxlm.tokenizers import Tokenizer, chat_rows
from jaxlm.tokenizers.chat import chat_prompt, terminator_ids
from jaxlm.tokenizers.chat_jinja import reads_variable
from jaxlm.tokenizers.chat_template import Message

DATE = PrepareConfig().chat_date
"""For templates that print one, so that a score does not depend on the day."""


@dataclass(frozen=True)
class ChatForm:
    system: str | None = None
    """For chats that have no system message."""
    thinking: bool = False
    """The template's `enable_thinking`, if it has one. Reasoning would use up a reply's tokens."""

    def prompt(self, tokenizer: Tokenizer, messages: Sequence[Message]) -> list[int]:
        return chat_prompt(tokenizer, self._messages(messages), None, self._variables(tokenizer), DATE)

    def solved(self, tokenizer: Tokenizer, *turns: str) -> tuple[list[int], list[int]]:
        """For questions and answers in turn: the ids before the last answer, and its own, unterminated."""
        messages: list[Message] = [
            {"role": "assistant" if index % 2 else "user", "content": text, "weight": index == len(turns) - 1}
            for index, text in enumerate(turns)
        ]
        ((ids, scored),) = chat_rows(
            tokenizer, self._messages(messages), None, self._variables(tokenizer), DATE
        )
        start = scored.index(True)
        return ids[:start], ids[start : start + sum(scored) - 1]

    def _messages(self, messages: Sequence[Message]) -> Sequence[Message]:
        if self.system and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.system}, *messages]
        return messages

    def _variables(self, tokenizer: Tokenizer) -> dict[str, Any]:
        can_think = reads_variable(tokenizer.chat_template or "", "enable_thinking")
        return {"enable_thinking": self.thinking} if can_think else {}


def reply_end_ids(model: LanguageModel) -> tuple[int, ...]:
    """Many checkpoints leave the token that closes a turn of their template out of their end ids."""
    return (*model.end_ids, *(terminator_ids(model.tokenizer) if model.tokenizer.chat_template else ()))
