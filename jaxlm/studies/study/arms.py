"""An arm is one tokenizer or way to adapt, at one size, with the steps that each budget buys it."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jaxlm.adapt.defaults import ROW_TOKENS, values_of
from jaxlm.adapt.extension import base_tokens_per_token, repeated_tokens
from jaxlm.config import Trust
from jaxlm.errors import UserError
from jaxlm.model import flops_per_token
from jaxlm.report.study_results import CONTROL, MAIN
from jaxlm.run.base import describe_base, load_base
from jaxlm.run.config import RunConfig
from jaxlm.run.config_files import Settings, merge, nest
from jaxlm.run.folder import PREPARED, RunFolder
from jaxlm.run.plan import Plan, new_plan, resumed_plan
from jaxlm.run.text import BYTES_PER_TOKEN, Text
from jaxlm.storage.places import place_at
from jaxlm.studies.study.config import Budget, Size
from jaxlm.studies.sweep import label
from jaxlm.tokenizers import new_token_pieces

CONTROL_SEEDS = 2**31
"""How far the control's seeds lie from the baseline's."""
FORWARD_SHARE = 1 / 3
"""Of the operations of a forward and a backward pass."""
CHOSEN_ONCE = (
    *("data.length", "train.batch_size", "adapt.fit_tokens"),
    *("optimizer.learning_rate", "optimizer.warmup_steps", "optimizer.beta1", "optimizer.interpolation"),
)
"""With a base, these follow from the length of a run. All of an arm's runs keep what its first plan chose."""


@dataclass(frozen=True)
class Arm:
    name: str
    size: Size
    plan: Plan
    settings: Settings
    held_back_all: bool
    """Whether it started with the test text that the study has now."""
    base_tokens_per_token: float = 1.0
    """Of its text, if it distils an extended tokenizer from the base."""
    repeated: int = 0
    """Tokens of `adapt.fit_tokens` that are no text, and are read forward only."""
    steps: dict[Budget, int] = field(default_factory=dict)
    """The study's own budget comes first."""

    def config(self, seed: int, budget: Budget) -> RunConfig:
        seed = (seed + CONTROL_SEEDS) % 2**32 if self.is_control else seed
        return RunConfig.parse(merge(self.settings, {"train": {"steps": self.steps[budget], "seed": seed}}))

    @property
    def is_control(self) -> bool:
        return self.size.study.control and self.name == CONTROL

    def folder(self, out: str, seed: int, budget: Budget) -> RunFolder:
        """Budgets that buy the same steps share a run."""
        is_own = self.steps[budget] == self.steps[self.size.study.budget]
        name = cell_name(self.name, self.size.name, seed)
        return RunFolder(f"{out}/{name}" if is_own else f"{out}/{name},equal={budget}")

    def spent(self, budget: Budget, steps: int) -> float:
        """Bytes or operations. Replay is compute and not text, and distillation is both."""
        config, sources = self.plan.config, self.plan.store.train
        if budget == "text":
            return sum(epochs * sources[name].text_bytes for name, epochs in self._epochs(steps).items())
        # The base reads the distilled text too, forward only and in its own tokens.
        replay = config.replay.share
        taught = self._tokens(0) * (replay + (1 - replay) * self.base_tokens_per_token)
        return (self._tokens(steps) + FORWARD_SHARE * (taught + self.repeated)) * flops_per_token(
            config.model, config.row_length
        )

    def _tokens(self, steps: int) -> int:
        config = self.plan.config
        return steps * config.train.batch_size * config.row_length + config.adapt.fit_tokens - self.repeated

    def _epochs(self, steps: int) -> dict[str, float]:
        """Of each source. Distillation draws from the same mixture as training, replay included."""
        config = self.plan.config
        batches = self._tokens(steps) / (config.train.batch_size * config.row_length)
        drawn = batches * (1 - config.replay.share)
        return {share.source: drawn * share.epochs for share in self.plan.mixture.shares(1)}

    def buying(self, budget: Budget, amount: float) -> "Arm":
        fixed = self.spent(budget, 0)
        steps = round((amount - fixed) / (self.spent(budget, 1) - fixed))
        if steps <= (warmup := self.plan.config.optimizer.warmup_steps):
            raise UserError(
                f"The budget buys {self.name} {steps:,} steps, and the warm-up takes {warmup:,}. "
                "Raise the budget, or lower optimizer.warmup_steps or train.batch_size."
            )
        return replace(self, steps=self.steps | {budget: steps})

    def spending(self, budget: Budget) -> dict[str, Any]:
        """Both quantities: the one that was made equal, and the other."""
        steps = self.steps[budget]
        return {
            "vocab_size": self.plan.tokenizer.vocab_size,
            "steps": steps,
            "tokens": self._tokens(steps),
            "text_bytes": round(self.spent("text", steps)),
            "flops": round(self.spent("compute", steps)),
            "most_epochs": max(self._epochs(steps).values()),
        }


def cell_name(arm: str, size: str, seed: int) -> str:
    at_size = "" if size == MAIN else f",size={label(size.replace(' ', '-'))}"
    return f"{label(arm.replace(' ', '-'))}{at_size},seed={seed}"


def one_for_each_store(arms: Iterable[Arm]) -> list[Arm]:
    """Sizes and the control share an arm's tokens, which need checking only once."""
    first: dict[str, Arm] = {}
    return [arm for arm in arms if first.setdefault(arm.plan.store.fingerprint, arm) is arm]


def started_runs(out: str, arm: str, size: str) -> list[RunFolder]:
    opening = cell_name(arm, size, 0).removesuffix("0")
    folders = (
        RunFolder(f"{out}/{name}") for name in sorted(place_at(out).names()) if name.startswith(opening)
    )
    return [folder for folder in folders if folder.is_run]


def plan_arms(size: Size, out: str, test_texts: Sequence[str] = (), trust_code: Trust = False) -> list[Arm]:
    study = size.study
    arms = {
        name: _plan_arm(name, size, out, test_texts, trust_code).buying(
            study.budget, study.flops or study.text_bytes or 0
        )
        for name in study.names
    }
    baseline = arms[study.baseline_name]
    control = [replace(baseline, name=CONTROL)] if study.control else []
    if study.both_budgets:
        other: Budget = "compute" if study.budget == "text" else "text"
        amount = baseline.spent(other, baseline.steps[study.budget])
        arms = {name: arm.buying(other, amount) for name, arm in arms.items()}
    return [*arms.values(), *control]


def _plan_arm(name: str, size: Size, out: str, test_texts: Sequence[str], trust_code: Trust) -> Arm:
    """An arm that has started keeps its tokenizer and tokens, so that later seeds are like the first."""
    # Arms are compared at their budgets of text, so none stops before its own or reads any as chats.
    fixed: Settings = {"train": {"early_stopping": False}, "synthetic": {"share": 0}}
    settings, study = merge(size.arms[name], fixed), size.study
    config = RunConfig.parse(settings)
    base = load_base(config, trust_code) if config.base else None
    origin = describe_base(base, config) if base else None

    if base and (study.text_bytes or study.both_budgets):  # n-grams would bring in text beyond the budget
        settings = merge({"adapt": {"label_tokens": 0}}, settings)

    def text_with(settings: Settings, train: Settings) -> Text:
        return Text(RunConfig.parse(merge(settings, {"train": train})), f"{out}/{PREPARED}", test_texts)

    def with_choices(config: RunConfig) -> Settings:
        chosen = values_of(config, CHOSEN_ONCE) if base else {}
        return functools.reduce(merge, [*(nest(*each) for each in chosen.items()), settings], {})

    if started := started_runs(out, name, size.name):
        stored = started[0].read_record()
        text = text_with(
            with_choices(stored.config), stored.config.train.model_dump(include={"steps", "seed"})
        )
        text = Text(stored.pin(text.config), text.prepared, test_texts)
        plan = resumed_plan(text, started[0], text.contents, base, origin)
    elif base:  # its recipe, and an extension's size, need to know about how long the run will be
        per_token = flops_per_token(base.config, ROW_TOKENS) if study.flops else BYTES_PER_TOKEN
        tokens = max(1, round((study.flops or study.text_bytes or 0) / per_token))
        plan = new_plan(text := text_with(settings, {"tokens": tokens}), base, origin)
    else:
        plan = new_plan(text := text_with(settings, {}))
    held_back_all = plan.record.test_texts == text.tests_fingerprint
    arm = Arm(name, size, plan, with_choices(plan.config), held_back_all)
    if not (base and (fitted := plan.config.adapt.fit_tokens)):
        return arm
    pieces = new_token_pieces(base.tokenizer, plan.tokenizer)
    ratio = base_tokens_per_token(plan.mixture, pieces, plan.tokenizer.vocab_size)
    repeated = repeated_tokens(len(pieces), fitted, base.config.context)
    return replace(arm, base_tokens_per_token=ratio, repeated=repeated)
