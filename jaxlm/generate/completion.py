"""Sampled ids to text: end tokens, stop strings and what may be shown already."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from jaxlm.errors import UserError
from jaxlm.generate.config import GenerationConfig
from jaxlm.tokenizers import StreamDecoder, Tokenizer

FinishReason = Literal["end", "stop", "length", "context"]


@dataclass(frozen=True)
class Completion:
    text: str
    """The new text, without the end token or stop string."""
    ids: tuple[int, ...]
    """Every sampled token, the one that ended the reply included."""
    log_probs: tuple[float, ...]
    finish_reason: FinishReason
    """An end id, a stop string, `max_new_tokens`, or a full context."""
    prompt_tokens: int
    reused_tokens: int
    forward_passes: int
    """Passes of the model, with the prompt as one. Without drafts there is one for each token."""


class Reply:
    """One completion while it is being generated."""

    def __init__(
        self, tokenizer: Tokenizer, config: GenerationConfig, prompt: Sequence[int], context: int
    ) -> None:
        self.config, self.prompt = config, prompt
        self.limit = min(config.max_new_tokens, context - len(prompt) + 1)  # the last token needs no slot
        self.decoder = StreamDecoder(tokenizer, prompt)
        self.ids: list[int] = []
        self.log_probs: list[float] = []
        self.passes = 0
        self.shown = self.held = ""
        self.reason: FinishReason | None = None

    @property
    def budget(self) -> int:
        return 0 if self.reason else self.limit - len(self.ids)

    @property
    def fed(self) -> list[int]:
        return [*self.prompt, *self.ids[:-1]]

    def extend(self, ids: Sequence[Sequence[int]], log_probs: Sequence[Sequence[float]]) -> str:
        """Take each pass's tokens until the reply ends, and return the text that can no longer change."""
        for pass_ids, pass_log_probs in zip(ids, log_probs, strict=True):
            self.passes += self.reason is None and pass_ids[0] >= 0
            for id, log_prob in zip(pass_ids, pass_log_probs, strict=True):
                if self.reason is None and id >= 0:
                    self._append(id, log_prob)
        final = len(self.held) if self.reason else self._start_of_possible_stop()
        text, self.held = self.held[:final], self.held[final:]
        self.shown += text
        return text

    def finish(self, reused: int) -> Completion:
        assert self.reason is not None
        ids, log_probs = tuple(self.ids), tuple(self.log_probs)
        return Completion(self.shown, ids, log_probs, self.reason, len(self.prompt), reused, self.passes)

    def _append(self, id: int, log_prob: float) -> None:
        if math.isnan(log_prob):
            raise UserError(
                "The model's output is not finite. Its weights are damaged, or its training diverged."
            )
        self.ids.append(id)
        self.log_probs.append(log_prob)
        if id in (self.config.end_ids or ()):
            self.reason = "end"
        else:
            self.held += self.decoder.push([id])
            if len(self.ids) == self.limit:
                self.reason = "length" if self.limit == self.config.max_new_tokens else "context"
        if self.reason:
            self.held += self.decoder.flush()
        stops = [self.held.index(stop) for stop in self.config.stop if stop in self.held]
        if stops:
            self.held, self.reason = self.held[: min(stops)], "stop"

    def _start_of_possible_stop(self) -> int:
        places = range(len(self.held))
        return next(
            (at for at in places if any(s.startswith(self.held[at:]) for s in self.config.stop)), len(places)
        )
