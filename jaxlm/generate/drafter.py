"""Sources of drafts for speculative decoding, and the state of each between two chunks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxlm.errors import UserError
from jaxlm.generate.compiled import Runner, compiled_with_draft_model
from jaxlm.generate.loop import DecodeState, Sampled
from jaxlm.generate.prefix import Prefix, feed
from jaxlm.generate.sampling import Sampler
from jaxlm.generate.speculation import MOST_DRAFTS, NgramState
from jaxlm.kernels.decoding import decode_forms
from jaxlm.model import LanguageModel

Texts = Sequence[Sequence[int]]

MODEL_DRAFTS = 4


@dataclass(frozen=True)
class Drafter:
    """Asks for speculative decoding: from the text's own n-grams, or from a small model."""

    model: LanguageModel | None = None
    """It must have the same tokenizer."""
    tokens: int | None = None
    """Drafts in each pass: 7 from n-grams or 4 from a model, if unset."""

    def __post_init__(self) -> None:
        if self.tokens is not None and not 1 <= self.tokens <= MOST_DRAFTS:
            raise UserError(f"A pass cannot check {self.tokens} drafts. Ask for 1 to {MOST_DRAFTS}.")


class NoDrafts:
    def __init__(self, runner: Runner, sampler: Sampler) -> None:
        self.compiled, self.params, self.sampler = runner.compiled, runner.params, sampler

    def decode(self, state: DecodeState, texts: Texts, steps: int) -> tuple[DecodeState, Sampled]:
        return self.compiled.decode(self.params, self.sampler, state, steps)

    def prefix(self, fed: Texts) -> Prefix | None:
        """The small model's cache, if there is one."""
        return None


class NgramDrafts(NoDrafts):
    def __init__(self, runner: Runner, sampler: Sampler, count: int) -> None:
        super().__init__(runner, sampler)
        self.count, self.shortest_match = count, np.int32(decode_forms().shortest_match)

    def decode(self, state: DecodeState, texts: Texts, steps: int) -> tuple[DecodeState, Sampled]:
        text = np.zeros((len(texts), state.cache.capacity + 1), np.int32)
        for padded, row in zip(text, texts, strict=True):
            padded[: len(row)] = row
        ngrams = NgramState(text, self.shortest_match)  # type: ignore[arg-type]
        state, ngrams, sampled = self.compiled.decode_with_ngrams(
            self.params, self.sampler, state, ngrams, steps, self.count
        )
        self.shortest_match = np.int32(ngrams.shortest_match)
        return state, sampled


class ModelDrafts(NoDrafts):
    """Drafts from a small model, for as long as its context lasts."""

    def __init__(
        self,
        runner: Runner,
        sampler: Sampler,
        prompts: Texts,
        small: Runner,
        count: int,
        prefix: Prefix | None,
        rewind: int,
    ) -> None:
        super().__init__(runner, sampler)
        self.small, self.count = small, count
        self.cache = feed(small, prompts, prefix, small.model.config.context, rewind)[1]

    def decode(self, state: DecodeState, texts: Texts, steps: int) -> tuple[DecodeState, Sampled]:
        capacity = min(state.cache.capacity, self.small.model.config.context)
        room = capacity + 1 - np.array([len(row) for row in texts], np.int32)
        budget = np.clip(room, 0, np.asarray(state.budget))
        if not budget.any():
            return super().decode(state, texts, steps)
        if capacity != self.cache.capacity:
            self.cache = self.small.compiled.resize(self.cache, capacity)
        state, self.cache, sampled = compiled_with_draft_model(self.compiled, self.small.compiled)(
            self.params,
            self.sampler,
            state._replace(budget=budget),  # type: ignore[arg-type]
            self.small.params,
            self.cache,
            steps,
            self.count,
        )
        return state, sampled

    def prefix(self, fed: Texts) -> Prefix:
        read = [row[:length] for row, length in zip(fed, self.cache.lengths.tolist(), strict=True)]
        return Prefix.of(self.small.model, self.cache, read)


def start_drafts(
    drafter: Drafter | None,
    runner: Runner,
    sampler: Sampler,
    prompts: Texts,
    prefix: Prefix | None,
    rewind: int,
) -> NoDrafts:
    """A rejected draft rewinds the cache, so a model with a recurrent state gets none."""
    if (
        drafter
        and drafter.model
        and drafter.model.tokenizer.fingerprint != runner.model.tokenizer.fingerprint
    ):
        raise UserError("The draft model has another tokenizer. Take one of the same family, or n-grams.")
    if drafter is None or not runner.compiled.rewindable:
        return NoDrafts(runner, sampler)
    if drafter.model is None:
        return NgramDrafts(runner, sampler, drafter.tokens or decode_forms().ngram_drafts)
    small = Runner.of(drafter.model, len(prompts), runner.compiled.deterministic)
    if not small.compiled.rewindable or max(map(len, prompts)) >= small.model.config.context:
        return NoDrafts(runner, sampler)
    return ModelDrafts(
        runner, sampler, prompts, small, drafter.tokens or MODEL_DRAFTS, prefix and prefix.draft, rewind
    )
