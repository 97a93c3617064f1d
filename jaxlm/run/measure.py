"""What a run measures of a model: premiums, bits per byte, tasks, samples and the user's own evaluations."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from jaxlm.config import import_object
from jaxlm.corpus import (
    Document,
    Identifier,
    ParallelCorpus,
    find_among,
    language_label,
    load_identifier,
    load_parallel,
)
from jaxlm.corpus.named import is_named
from jaxlm.evaluate import bits_per_byte, read_sources, read_tasks, run_task
from jaxlm.evaluate.bits import first_bytes
from jaxlm.evaluate.chat_form import ChatForm, reply_end_ids
from jaxlm.evaluate.journal import Journal
from jaxlm.evaluate.replies import ReplyTest, run_reply_test
from jaxlm.evaluate.task import Task
from jaxlm.fertility import measure_fertility
from jaxlm.generate import generate
from jaxlm.generate.prefix import prompt_ids
from jaxlm.model import LanguageModel
from jaxlm.prepare import TokenStore
from jaxlm.run.config import RunConfig
from jaxlm.run.plan import Plan
from jaxlm.run.report_card import texts_of, trained_on
from jaxlm.storage import fingerprint
from jaxlm.tokenizers import Tokenizer
from jaxlm.train.hosts import from_first_host

Rows = list[dict[str, Any]]


class Measurer:
    """Reads and checks all that it needs at once, so that a wrong path costs no training."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.config = plan, plan.config.evaluate
        config = self.config
        self.sources, self.parallel = _read_files(plan.config), _read_parallel(plan.config)
        self.custom = {name: import_object(name) for name in config.custom}
        for prompt in config.prompts:
            self._prompt_ids(plan.with_weights({}), prompt)
        self.tasks = _with_replies(_read_tasks(plan.config), plan)
        self._premiums: dict[str, Rows] = {}
        settings = [config.non_defaults(), plan.config.generate.non_defaults()]
        texts = [d.text for rows in self.sources.values() for documents in rows.values() for d in documents]
        tasks = [task.fingerprint for task in self.tasks]
        self.fingerprint = fingerprint([*settings, texts, tasks, self.parallel and self.parallel.fingerprint])

    @cached_property
    def trained_on(self) -> dict[Any, float]:
        """By (corpus, source) or by task's fingerprint. What joined `[evaluate]` late was not removed."""
        texts: dict[Any, list[str]] = {task.fingerprint: list(task.texts()) for task in self.tasks}
        for corpus, rows in self.sources.items():
            for source, documents in rows.items():
                texts[corpus, source] = texts_of(first_bytes(documents, self.config.max_bytes))

        def held_by(store: TokenStore, texts: Mapping[Any, list[str]]) -> dict[Any, float]:
            shares = from_first_host(lambda: trained_on(store, self.plan.tokenizer, [*texts.values()]))
            return dict(zip(texts, shares, strict=True))

        replay_texts = {("replay", name): held_out for name, held_out in _held_out(self.plan.replay).items()}
        shares = held_by(self.plan.store, texts | replay_texts)
        if self.plan.replay and self.plan.config.replay.share:
            shares |= {
                key: max(share, shares[key]) for key, share in held_by(self.plan.replay, texts).items()
            }
        return shares

    def premiums(self, tokenizer: Tokenizer) -> Rows:
        if self.parallel is None:
            return []
        if tokenizer.fingerprint not in self._premiums:
            keys = ("language", "language_name", "tokens", "bytes", "premium", "lossy")
            self._premiums[tokenizer.fingerprint] = [
                {"corpus": self.parallel.name} | {key: getattr(row, key) for key in keys}
                for row in measure_fertility(self.parallel, {"tokenizer": tokenizer}).rows
            ]
        return self._premiums[tokenizer.fingerprint]

    def scores(self, model: LanguageModel) -> Rows:
        corpora: list[tuple[str, Mapping[str, Any]]] = [
            ("held-out", _held_out(self.plan.store)),
            *self.sources.items(),
            ("replay", _held_out(self.plan.replay)),
        ]
        rows = []
        for corpus, sources in corpora:
            for source, whole in sources.items():
                documents = list(first_bytes(whole, self.config.max_bytes))
                window = scoring_window(self.plan, model, (document.text for document in documents))
                (row,) = bits_per_byte(in_float32(model), {source: documents}, window)
                share = self.trained_on.get((corpus, source), 0.0)
                rows.append({"corpus": corpus} | asdict(row) | {"trained_on": share})
        return rows

    def task_scores(self, model: LanguageModel) -> Rows:
        if not self.tasks:
            return []
        model = in_float32(model)
        journal = Journal.of(model, self.fingerprint)
        rows = [
            {key: value for key, value in row.items() if key != "log_probs"}
            | {"trained_on": self.trained_on[task.fingerprint]}
            for task in self.tasks
            for row in run_task(model, task, scoring_window(self.plan, model, task.texts()), journal)
        ]
        journal.discard()
        return rows

    def samples(self, model: LanguageModel) -> Rows:
        prompts = [self._prompt_ids(model, prompt) for prompt in self.config.prompts]
        if not prompts:
            return []
        settings = self.plan.config.generate
        end_ids = reply_end_ids(model) if settings.end_ids is None else settings.end_ids
        completions = generate(model, prompts, settings, end_ids=end_ids).completions
        pairs = zip(self.config.prompts, completions, strict=True)
        return [{"prompt": prompt, "text": completion.text} for prompt, completion in pairs]

    def measure(self, model: LanguageModel) -> dict[str, Any]:
        return {
            "measured_with": self.fingerprint,
            "premiums": self.premiums(model.tokenizer),
            "scores": self.scores(model),
            "tasks": self.task_scores(model),
            "samples": self.samples(model),
            "custom": {name: evaluation(model) for name, evaluation in self.custom.items()},
        }

    def _prompt_ids(self, model: LanguageModel, prompt: str) -> list[int]:
        if not model.tokenizer.chat_template or self.config.chat_template is False:
            return prompt_ids(model, prompt)
        form = ChatForm(self.config.system, bool(self.config.thinking))
        return prompt_ids(model, form.prompt(model.tokenizer, [{"role": "user", "content": prompt}]))


def scoring_window(plan: Plan, model: LanguageModel, texts: Iterable[str]) -> int:
    """An extension reads no more text at once than its base does, or it would win by that."""
    config, base = plan.config, plan.base_tokenizer
    window = min(config.evaluate.context or config.row_length, model.config.context)
    if config.evaluate.context or not base or model.tokenizer.vocab_size < plan.tokenizer.vocab_size:
        return window
    listed = list(texts)
    theirs, ours = (sum(map(len, each.encode_batch(listed))) for each in (base, model.tokenizer))
    gain = max(1, round(8 * theirs / max(1, ours)) / 8)  # in eighths, so that few shapes compile
    return max(2, round(window / gain))


def scored_texts(config: RunConfig) -> Iterator[str]:
    """Every text that the run will score, which training must therefore not see."""
    for rows in _read_files(config).values():
        yield from (text for documents in rows.values() for text in texts_of(documents))
    for task in _read_tasks(config):
        yield from task.texts()
    if parallel := _read_parallel(config):
        yield from (line for lines in parallel.lines.values() for line in lines)


def in_float32(model: LanguageModel) -> LanguageModel:
    """Computing in float32, however the model was trained, so that scores do not depend on the hardware."""
    return replace(model, config=model.config.for_inference().model_copy(update={"dtype": "float32"}))


def _held_out(store: TokenStore | None) -> dict[str, list[str]]:
    """Its raw text, by source."""
    if store is None:
        return {}
    return {
        name: store.validation_texts(name) for name, each in store.validation.items() if each.scored is None
    }


def _read_files(config: RunConfig) -> dict[str, dict[str, list[Document]]]:
    evaluate = config.evaluate
    if config.base and not evaluate.files:  # so that forgetting shows even if no other text is named
        wanted = {"eng_Latn", *map(language_label, evaluate.languages)}
        return {"sample": {name: each for name, each in read_sources(["sample"]).items() if name in wanted}}
    return {
        file: read_sources([file], evaluate.languages, **({} if is_named(file) else config.reading))
        for file in evaluate.files
    }


def _read_tasks(config: RunConfig) -> list[Task]:
    return read_tasks(config.evaluate, config.corpus.encoding if config.corpus else "utf-8")


def _with_replies(tasks: list[Task], plan: Plan) -> list[Task]:
    """A run on a chat model measures its replies, with no setting."""
    config, base = plan.config, plan.record.base
    is_chat_model = plan.tokenizer.chat_template and not config.chat.template
    if not (base and is_chat_model) or config.evaluate.replies == ():
        return tasks
    test = run_reply_test(
        config.evaluate,
        next((task for task in tasks if isinstance(task, ReplyTest)), None),
        plan.store,
        [plan.with_weights({}).tokenizer, plan.base_tokenizer or plan.tokenizer],
        min(config.model.context, base.model.context),
        load_identifier(config.corpus) if config.corpus else Identifier(),
    )
    return [task for task in tasks if not isinstance(task, ReplyTest)] + [test] * bool(test.prompts)


def _read_parallel(config: RunConfig) -> ParallelCorpus | None:
    if not (name := config.evaluate.premium_on):
        return None
    languages = config.evaluate.languages
    if name == "sample" and languages:  # a base brings it in, and it has only a dozen languages
        known = load_parallel(name).lines
        languages = tuple(each for each in languages if find_among(each, known)) or ("eng_Latn",)
    return load_parallel(name, languages or None, reference="eng_Latn")
