"""An arm of a study is one tokenizer, with the number of steps that the budget buys it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxlm.corpus import ParallelCorpus, language_code, load_parallel
from jaxlm.errors import UserError
from jaxlm.fertility import FertilityConfig, measure_fertility
from jaxlm.model.cache import cache_bytes_per_token
from jaxlm.prepare import holds_test_text, trained_shares
from jaxlm.run.config import RunConfig
from jaxlm.run.config_files import Settings, merge
from jaxlm.run.folder import PREPARED, RunFolder
from jaxlm.run.plan import Plan, new_plan, resumed_plan
from jaxlm.run.text import Text
from jaxlm.storage.places import place_at
from jaxlm.studies.study.config import StudyConfig
from jaxlm.studies.sweep import Cell, label
from jaxlm.train.throughput import flops_per_token


@dataclass(frozen=True)
class Arm:
    name: str
    plan: Plan
    settings: Settings
    steps: int
    bytes_per_step: float
    held_back_all: bool
    """Whether it started with the test text that the study has now."""

    @property
    def tokens(self) -> int:
        return self.steps * self.plan.config.train.batch_size * self.plan.config.row_length

    def cell(self, seed: int) -> Cell:
        train = {"train": {"steps": self.steps, "seed": seed}}
        return Cell(cell_name(self.name, seed), RunConfig.parse(merge(self.settings, train)))

    def spending(self) -> dict[str, Any]:
        """Both budgets: the one that was made equal, and the other."""
        config = self.plan.config
        return {
            "tokenizer": self.name,
            "vocab_size": self.plan.tokenizer.vocab_size,
            "steps": self.steps,
            "tokens": self.tokens,
            "text_bytes": round(self.steps * self.bytes_per_step),
            "flops": self.tokens * flops_per_token(config.model, config.row_length),
            "most_epochs": max(share.epochs for share in self.plan.mixture.shares(self.steps)),
        }


def cell_name(tokenizer: str, seed: int) -> str:
    return f"{label(tokenizer.replace(' ', '-'))},seed={seed}"


def arm_settings(settings: Settings, study: StudyConfig, name: str) -> Settings:
    if "base" in settings or "store" in settings:
        raise UserError(
            "A study trains every model from nothing, on text. Give [corpus], and no base or store."
        )
    # Mixing by bytes gives every arm the same mixture of text.
    own = {"tokenizer": study.tokenizers[name].model_dump(exclude_unset=True), "data": {"weigh_by": "bytes"}}
    return merge(settings, own)


def plan_arm(
    name: str, settings: Settings, study: StudyConfig, out: str, test_texts: Sequence[str] = ()
) -> Arm:
    plan, text = _plan(name, settings, out, test_texts)
    bytes_per_step = sum(
        share.epochs * plan.store.train[share.source].text_bytes for share in plan.mixture.shares(1)
    )
    config = plan.config
    tokens_per_step = config.train.batch_size * config.row_length
    flops_per_step = tokens_per_step * flops_per_token(config.model, config.row_length)
    steps = round(study.flops / flops_per_step if study.flops else (study.text_bytes or 0) / bytes_per_step)
    if steps <= (warmup := config.optimizer.warmup_steps):
        raise UserError(
            f"The budget buys {name} {steps:,} steps, and the warm-up takes {warmup:,}. "
            "Raise the budget, or lower optimizer.warmup_steps or train.batch_size."
        )
    return Arm(name, plan, settings, steps, bytes_per_step, plan.record.test_texts == text.tests_fingerprint)


def _plan(name: str, settings: Settings, out: str, test_texts: Sequence[str]) -> tuple[Plan, Text]:
    """An arm that has started keeps its tokenizer and tokens, so that later seeds are like the first."""
    opening = cell_name(name, 0).removesuffix("0")
    folders = (RunFolder(f"{out}/{cell}") for cell in place_at(out).names() if cell.startswith(opening))
    if (started := next((folder for folder in folders if folder.is_run), None)) is None:
        text = Text(RunConfig.parse(settings), f"{out}/{PREPARED}", test_texts)
        return new_plan(text), text
    train = started.read_record().config.train.model_dump(include={"steps", "seed"})
    text = Text(RunConfig.parse(merge(settings, {"train": train})), f"{out}/{PREPARED}", test_texts)
    return resumed_plan(text, started, text.contents, None, None), text


def read_parallel(study: StudyConfig) -> ParallelCorpus:
    """The documents of the parallel corpus that the study measures, in every language that it may."""
    corpus = load_parallel(study.parallel, study.languages or None, reference=study.reference)
    names = list(dict.fromkeys(corpus.document_ids))
    count = min(len(names), study.documents or len(names))
    chosen = {names[index * len(names) // count] for index in range(count)}
    kept = [line for line, name in enumerate(corpus.document_ids) if name in chosen]
    lines = {language: [corpus.lines[language][line] for line in kept] for language in corpus.lines}
    return replace(corpus, lines=lines, document_ids=[corpus.document_ids[line] for line in kept])


def in_measured_languages(corpus: ParallelCorpus, study: StudyConfig, plan: Plan) -> ParallelCorpus:
    wanted = {language_code(study.reference), *(corpus.lines if study.languages else plan.store.train)}
    if len(languages := sorted(wanted & set(corpus.lines))) < 2:
        raise UserError(
            f"{study.parallel} has fewer than two of the corpus's languages ({', '.join(plan.store.train)}). "
            "Name files for their languages, or set study.languages."
        )
    return replace(corpus, lines={language: corpus.lines[language] for language in languages})


def sentences(corpus: ParallelCorpus) -> list[str]:
    return [line for lines in corpus.lines.values() for line in lines]


def learnt_from(arm: Arm, parallel: ParallelCorpus) -> bool:
    """Whether the model or its tokenizer saw this text, as it may have if the test text changed later."""
    plan, texts = arm.plan, sentences(parallel)
    if any(trained_shares(plan.store, plan.tokenizer, texts)):
        return True
    tokenizer = plan.config.tokenizer
    if arm.held_back_all or not (tokenizer and tokenizer.is_parity_aware):
        return False
    name = "flores200:dev" if tokenizer.balance_on in (None, "flores200") else str(tokenizer.balance_on)
    return any(map(holds_test_text(texts), sentences(load_parallel(name))))


def count_tokens(arm: Arm, parallel: ParallelCorpus, study: StudyConfig) -> list[dict[str, Any]]:
    """Each language's cost in tokens and cache. A tokenizer that loses any text is refused."""
    tokenizer, store, model = arm.plan.tokenizer, arm.plan.store, arm.plan.config.model
    texts = [(name, parallel.documents(name)) for name in parallel.lines]
    for language, documents in texts + [(name, store.validation_texts(name)) for name in store.validation]:
        if list(map(tokenizer.decode, tokenizer.encode_batch(documents))) != documents:
            raise UserError(
                f"The tokenizer {arm.name} loses text in {language}, so its bits would be for other text. "
                "Use one that round-trips, such as a byte-level BPE without a normaliser."
            )
    rows = measure_fertility(parallel, {arm.name: tokenizer}, FertilityConfig(reference=study.reference)).rows
    bytes_per_token = cache_bytes_per_token(model)
    return [
        {
            "tokenizer": arm.name,
            "language": row.language,
            "language_name": row.language_name,
            "premium": row.premium,
            "tokens_per_sentence": row.tokens / row.lines,
            "kv_bytes_per_sentence": bytes_per_token * row.tokens / row.lines,
        }
        for row in rows
    ]
