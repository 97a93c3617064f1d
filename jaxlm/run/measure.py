"""A run's plan, as the plain values that `jaxlm.evaluate` measures with."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, cast

from jaxlm.data import TokenizedDocuments
from jaxlm.evaluate import measure as measures
from jaxlm.evaluate.seen import Seen
from jaxlm.evaluate.suite import read_suite
from jaxlm.model import LanguageModel
from jaxlm.run.plan import Plan
from jaxlm.run.stores import inherited_stores
from jaxlm.storage import fingerprint
from jaxlm.train.cache import RunCache
from jaxlm.train.hosts import from_first_host


class Measurer:
    """Reads and checks all that it needs at once, so that a wrong path costs no training."""

    def __init__(self, plan: Plan, cached: RunCache | None = None) -> None:
        config, base = plan.config, plan.record.base
        suite = read_suite(config.evaluate, config.reading, has_base=bool(config.base))
        model = plan.with_weights({})
        measures.sample_prompts(model, config.evaluate)
        if base and plan.tokenizer.chat_template and not config.chat.template:
            tokenizers = [model.tokenizer, plan.base_tokenizer or plan.tokenizer]
            context = min(config.model.context, base.model.context)
            suite = suite.with_reply_test(plan.store, tokenizers, context)
        self.plan, self._cached, self.premiums = plan, cached, suite.premiums
        self.suite = suite.with_held_out(plan.store, plan.tokenizer, plan.replay, config.train.early_stopping)
        self.fingerprint = suite.fingerprint(config.generate.non_defaults())

    @cached_property
    def seen(self) -> Seen:
        """Kept in the run, so that the base and the model lose the same text even if an ancestor goes."""
        plan, config = self.plan, self.plan.config

        def find() -> dict[str, Any]:
            replayed = [plan.replay] if plan.replay and config.replay.share else []
            own = [(store, plan.tokenizer) for store in (plan.store, *replayed)]
            return dict(measures.find_seen(self.suite, [*own, *inherited_stores(plan.record)]))

        def once() -> dict[str, Any]:
            return from_first_host(find)

        key = {"texts": fingerprint(self.suite.scored_texts())}
        return cast(Seen, self._cached.get("seen", once, lambda: key) if self._cached else once())

    def selection(self) -> dict[str, TokenizedDocuments]:
        """The held-out text that chooses the best step, and that the verdict does not score."""
        assert self.suite.held_out is not None
        return self.suite.held_out.selection(self.seen)

    def measure(self, model: LanguageModel) -> dict[str, Any]:
        plan, config = self.plan, self.plan.config
        found = measures.measure(
            model,
            self.suite,
            self.seen,
            config.row_length,
            plan.base_tokenizer,
            config.generate,
            config.train.deterministic,
        )
        return found | self.comparable_with()

    def comparable_with(self) -> dict[str, Any]:
        """What the base's stored scores must say too, or they were taken on other bytes."""
        assert self.suite.held_out is not None
        stretches, chats = self.seen["stretches"], self.suite.held_out.chats
        differs = stretches or self.seen["leaked"] or chats
        return {"scored_without": fingerprint([stretches, self.seen["leaked"]])} if differs else {}


def scoring_window(plan: Plan, model: LanguageModel, texts: Iterable[str]) -> int:
    config = plan.config
    return measures.scoring_window(
        model, texts, config.evaluate.context, config.row_length, plan.tokenizer, plan.base_tokenizer
    )
