"""Multi-turn chat with KV cache reuse. Each step returns a new `Chat`, so a failed turn loses nothing."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Any, Literal

from jaxlm.errors import UserError
from jaxlm.generate.completion import FinishReason
from jaxlm.generate.config import GenerationConfig
from jaxlm.generate.drafter import Drafter
from jaxlm.generate.engine import generate
from jaxlm.generate.prefix import Prefix
from jaxlm.generate.speculation import MOST_DRAFTS
from jaxlm.model import LanguageModel
from jaxlm.tokenizers.chat import chat_prompt, terminator_ids

OnText = Callable[[str], None] | None

LONGEST_REWOUND_REPLY = 1024
"""Layers with a window keep the last reply too, since the next turn may spell it in other tokens."""


@dataclass(frozen=True)
class Turn:
    message: str
    text: str
    """The model's reply."""
    ids: tuple[int, ...]
    finish_reason: FinishReason
    prompt_tokens: int
    """The length of the whole conversation as the model read it."""
    reused_tokens: int
    computed_tokens: int
    forgotten_turns: int
    """How many of the oldest turns the model no longer read."""
    cache_bytes: int
    seconds_to_first_token: float
    tokens_per_second: float | None
    forward_passes: int


@dataclass(frozen=True, eq=False)
class Chat:
    """A conversation with a model. Each turn lays all of it out again, so the cache affects only speed."""

    model: LanguageModel = field(repr=False)
    config: GenerationConfig = field(default_factory=lambda: GenerationConfig(max_new_tokens=256))
    system: str | None = None
    when_full: Literal["forget", "error"] = "forget"
    """`forget` leaves the oldest turns out, never the system message. `error` refuses the turn."""
    turns: tuple[Turn, ...] = ()
    prefix: Prefix | None = field(default=None, repr=False)
    drafter: Drafter | None = field(default=None, repr=False)
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the chat template, such as `enable_thinking`."""

    def send(self, message: str, on_text: OnText = None) -> "Chat":
        """The conversation with this message and the model's reply, which `on_text` receives as it grows."""
        forgotten = self._turns_to_forget(message)
        # Many checkpoints leave the token that closes a turn of their template out of their end ids.
        end_ids = (*self.model.end_ids, *terminator_ids(self.model.tokenizer))
        generation = generate(
            replace(self.model, end_ids=end_ids),
            [self._prompt(message, forgotten)],
            self.config,
            prefix=self.prefix,
            drafter=self.drafter,
            rewind=MOST_DRAFTS + min(self.config.max_new_tokens, LONGEST_REWOUND_REPLY),
            on_text=(lambda _, text: on_text(text)) if on_text else None,
        )
        (reply,) = generation.completions
        turn = Turn(
            message=message,
            text=reply.text,
            ids=reply.ids,
            finish_reason=reply.finish_reason,
            prompt_tokens=reply.prompt_tokens,
            reused_tokens=reply.reused_tokens,
            computed_tokens=reply.prompt_tokens - reply.reused_tokens,
            forgotten_turns=forgotten,
            cache_bytes=generation.prefix.cache.nbytes,
            seconds_to_first_token=generation.seconds_to_first_token,
            tokens_per_second=generation.tokens_per_second,
            forward_passes=reply.forward_passes,
        )
        return replace(self, turns=(*self.turns, turn), prefix=generation.prefix)

    def undo(self) -> "Chat":
        if not self.turns:
            raise UserError("There is no turn to undo. Send a message first.")
        return replace(self, turns=self.turns[:-1])

    def edit(self, number: int, message: str, on_text: OnText = None) -> "Chat":
        """Send another message in place of turn `number`, counted from 1. Later turns are dropped."""
        if not 1 <= number <= len(self.turns):
            raise UserError(f"There is no turn {number} among {len(self.turns)}. Turns count from 1.")
        return replace(self, turns=self.turns[: number - 1]).send(message, on_text)

    def without_cache(self) -> "Chat":
        return replace(self, prefix=None)

    def _prompt(self, message: str, forgotten: int) -> list[int]:
        earlier = (text for turn in self.turns[forgotten:] for text in (turn.message, turn.text))
        spoken = [] if self.system is None else [("system", self.system)]
        spoken += zip(cycle(("user", "assistant")), (*earlier, message))
        messages = [{"role": role, "content": content} for role, content in spoken]
        return chat_prompt(self.model.tokenizer, messages, variables=self.variables)

    def _turns_to_forget(self, message: str) -> int:
        context = self.config.context_of(self.model)
        forgotten = self.turns[-1].forgotten_turns if self.turns else 0
        length = len(self._prompt(message, forgotten))
        if self.when_full == "error":
            if length > context:
                raise UserError(
                    f"The conversation has {length:,} tokens, but the context holds {context:,}. "
                    "Undo or edit a turn, or let it forget the oldest."
                )
            return forgotten
        if length + min(self.config.max_new_tokens, context // 4) <= context:
            return forgotten

        def fits_half(count: int) -> bool:
            return len(self._prompt(message, count)) <= context // 2

        # Forgetting moves every token and so costs the cache. Freeing half the context makes that rare.
        return bisect_left(range(len(self.turns)), True, lo=forgotten, key=fits_half)


def sampling_defaults(model: LanguageModel) -> dict[str, Any]:
    """The checkpoint's sampling defaults, as settings of `GenerationConfig`. Greedy unless `do_sample`."""
    stated = dict(model.sampling)
    for key in ("suppress_tokens", "max_length", "max_new_tokens"):  # the engine bans; the caller limits
        stated.pop(key, None)
    if "stop_strings" in stated:
        stops = stated.pop("stop_strings")
        stated["stop"] = [stops] if isinstance(stops, str) else stops
    if unknown := sorted(stated.keys() - {"do_sample", *GenerationConfig.model_fields}):
        raise UserError(
            f"The model's generation_config.json sets {unknown[0]}, which jaxlm cannot follow. "
            "Remove it from a copy of the folder."
        )
    if "top_k" in stated:
        stated["top_k"] = max(0, stated["top_k"])  # some write -1 for no limit
    samples = stated.pop("do_sample", False)
    return {"temperature": 1.0} | stated if samples else stated | {"temperature": 0.0}
