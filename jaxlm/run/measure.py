"""What a run measures of a model: premiums, bits per byte, samples and the user's own evaluations."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from jaxlm.config import import_object
from jaxlm.corpus import Document, ParallelCorpus, language_code, load_parallel
from jaxlm.evaluate import bits_per_byte, read_sources
from jaxlm.fertility import measure_fertility
from jaxlm.generate import generate
from jaxlm.generate.prefix import prompt_ids
from jaxlm.model import LanguageModel
from jaxlm.run.config import RunConfig
from jaxlm.run.plan import Plan
from jaxlm.storage import fingerprint
from jaxlm.tokenizers import Tokenizer

Rows = list[dict[str, Any]]


class Measurer:
    """Reads and checks all that it needs at once, so that a wrong path costs no training."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.config = plan, plan.config.evaluate
        config, store = self.config, plan.store
        self.held_out = [name for name, documents in store.validation.items() if documents.scored is None]
        self.sources, self.parallel = _read_files(plan.config), _read_parallel(plan.config)
        if not (config.files or self.held_out):  # a run on chats alone
            self.sources = {}
        self.custom = {name: import_object(name) for name in config.custom}
        self.prompts = [prompt_ids(plan.with_weights({}), prompt) for prompt in config.prompts]
        texts = [d.text for rows in self.sources.values() for documents in rows.values() for d in documents]
        settings = [config.model_dump(), plan.config.generate.model_dump()]
        self.fingerprint = fingerprint([*settings, [texts], self.parallel and self.parallel.fingerprint])

    def premiums(self, tokenizer: Tokenizer) -> Rows:
        if self.parallel is None:
            return []
        keys = ("language", "language_name", "tokens", "bytes", "premium", "lossy")
        rows = measure_fertility(self.parallel, {"tokenizer": tokenizer}).rows
        return [{"corpus": self.parallel.name} | {key: getattr(row, key) for key in keys} for row in rows]

    def scores(self, model: LanguageModel) -> Rows:
        model = in_float32(model)
        held_out = {name: self.plan.store.validation_texts(name) for name in self.held_out}
        context = min(self.config.context or self.plan.config.row_length, model.config.context)
        corpora: list[tuple[str, Mapping[str, Any]]] = [("held-out", held_out), *self.sources.items()]
        return [
            {"corpus": corpus} | asdict(row)
            for corpus, sources in corpora
            for row in bits_per_byte(model, sources, context, self.config.max_bytes)
        ]

    def samples(self, model: LanguageModel) -> Rows:
        if not self.prompts:
            return []
        completions = generate(model, self.prompts, self.plan.config.generate).completions
        pairs = zip(self.config.prompts, completions, strict=True)
        return [{"prompt": prompt, "text": completion.text} for prompt, completion in pairs]

    def measure(self, model: LanguageModel) -> dict[str, Any]:
        return {
            "measured_with": self.fingerprint,
            "premiums": self.premiums(model.tokenizer),
            "scores": self.scores(model),
            "tasks": [],
            "samples": self.samples(model),
            "custom": {name: evaluation(model) for name, evaluation in self.custom.items()},
        }


def scored_texts(config: RunConfig) -> Iterator[str]:
    """Every text that the run will score, which training must therefore not see."""
    for rows in _read_files(config).values():
        yield from (document.text for documents in rows.values() for document in documents)
    if parallel := _read_parallel(config):
        yield from (line for lines in parallel.lines.values() for line in lines)


def in_float32(model: LanguageModel) -> LanguageModel:
    """Computing in float32, however the model was trained, so that scores do not depend on the hardware."""
    return replace(model, config=model.config.model_copy(update={"dtype": "float32", "kernel": "auto"}))


def _read_files(config: RunConfig) -> dict[str, dict[str, list[Document]]]:
    evaluate = config.evaluate
    if config.base and not evaluate.files:  # so that forgetting shows even if no other text is named
        wanted = {"eng_Latn", *map(language_code, evaluate.languages)}
        return {"sample": {name: each for name, each in read_sources(["sample"]).items() if name in wanted}}
    # How files are read carries over from the corpus, but not what it says of its own content.
    reading = config.corpus.model_dump(exclude={"files", "language", "group_by"}) if config.corpus else {}
    return {file: read_sources([file], evaluate.languages, **reading) for file in evaluate.files}


def _read_parallel(config: RunConfig) -> ParallelCorpus | None:
    if not (name := config.evaluate.premium_on):
        return None
    return load_parallel(name, config.evaluate.languages or None, reference="eng_Latn")
