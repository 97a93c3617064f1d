"""The evaluation suite of a run: all that it will score, read and checked before it trains."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from jaxlm.config import import_object
from jaxlm.corpus import (
    CorpusConfig,
    Document,
    Identifier,
    ParallelCorpus,
    find_among,
    language_label,
    load_identifier,
    load_parallel,
)
from jaxlm.corpus.named import is_named
from jaxlm.evaluate.bits import documents_to_score, searched_texts
from jaxlm.evaluate.config import EvaluationConfig
from jaxlm.evaluate.held_out import HeldOut, read_held_out
from jaxlm.evaluate.replies import ReplyTest, run_reply_test
from jaxlm.evaluate.sources import in_language, read_sources
from jaxlm.evaluate.task import Row, Task
from jaxlm.evaluate.tasks import read_tasks
from jaxlm.fertility import measure_fertility
from jaxlm.prepare import TokenStore, document_texts
from jaxlm.storage import fingerprint
from jaxlm.tokenizers import Tokenizer

SAMPLE, ENGLISH = "sample", "eng_Latn"

Corpora = dict[str, dict[str, list[Document]]]
"""Documents by corpus, and then by source."""


@dataclass(frozen=True, eq=False)
class Suite:
    config: EvaluationConfig
    files: Corpora
    tasks: list[Task]
    parallel: ParallelCorpus | None
    custom: dict[str, Any]
    test_texts: list[str]
    """What training must not see. A default, such as the packaged sample, must not empty a corpus."""
    identifier: Identifier
    held_out: HeldOut | None = None
    replay: HeldOut | None = None
    _premiums: dict[str, list[Row]] = field(default_factory=dict)

    def fingerprint(self, *other_settings: Any) -> str:
        """A fingerprint of the settings, and of the text that they name."""
        texts = [each.text for sources in self.files.values() for own in sources.values() for each in own]
        tasks = [task.fingerprint for task in self.tasks]
        parallel = self.parallel and self.parallel.fingerprint
        return fingerprint([self.config.non_defaults(), *other_settings, texts, tasks, parallel])

    def with_held_out(
        self, store: TokenStore, tokenizer: Tokenizer, replay: TokenStore | None, divided: bool
    ) -> Self:
        """With the run's own held-out text, and that of `replay.files`."""
        return replace(
            self,
            held_out=read_held_out(store, tokenizer, divided),
            replay=read_held_out(replay, tokenizer, divided=False) if replay else None,
        )

    def with_reply_test(self, store: TokenStore, tokenizers: list[Tokenizer], context: int) -> Self:
        """For a run on a chat model, whose replies are measured with no setting. See `run_reply_test`."""
        if self.config.replies == ():
            return self
        given = next((task for task in self.tasks if isinstance(task, ReplyTest)), None)
        test = run_reply_test(self.config, given, store, tokenizers, context, self.identifier)
        others = [task for task in self.tasks if task is not given]
        return replace(self, tasks=[*others, test] if test.prompts else others)

    @cached_property
    def corpora(self) -> Corpora:
        """The documents that are scored in bits per byte."""

        def documents(held_out: HeldOut | None) -> dict[str, list[Document]]:
            texts = held_out.texts if held_out else {}
            return {name: in_language(own, name, self.identifier) for name, own in texts.items()}

        whole = {"held-out": documents(self.held_out), **self.files, "replay": documents(self.replay)}
        return {
            corpus: {name: documents_to_score(own, self.config.max_bytes) for name, own in sources.items()}
            for corpus, sources in whole.items()
        }

    def scored_texts(self) -> list[str]:
        """Every text in which to look for contamination."""
        assert self.held_out is not None
        documents = [each for sources in self.corpora.values() for own in sources.values() for each in own]
        texts = [text for each in documents for text in searched_texts(self.held_out.tokenizer, each)]
        return [
            *texts,
            *self.held_out.scored_texts(),
            *(text for task in self.tasks for text in task.texts()),
        ]

    def premiums(self, tokenizer: Tokenizer) -> list[Row]:
        if self.parallel is None:
            return []
        if tokenizer.fingerprint not in self._premiums:
            keys = ("language", "language_name", "tokens", "bytes", "premium", "lossy")
            self._premiums[tokenizer.fingerprint] = [
                {"corpus": self.parallel.name} | {key: getattr(row, key) for key in keys}
                for row in measure_fertility(self.parallel, {"tokenizer": tokenizer}).rows
            ]
        return self._premiums[tokenizer.fingerprint]


def read_suite(config: EvaluationConfig, reading: Mapping[str, Any], has_base: bool) -> Suite:
    """Read all that `config` names. `reading` holds fields of `CorpusConfig`, for the user's own files."""
    files = {
        file: read_sources([file], config.languages, **({} if is_named(file) else reading))
        for file in config.files
    }
    tasks, parallel = read_tasks(config, reading.get("encoding", "utf-8")), _read_parallel(config)
    documents = [each for sources in files.values() for own in sources.values() for each in own]
    test_texts = [text for each in documents for text in document_texts(each)]
    test_texts += [text for task in tasks for text in task.texts()]
    if parallel and config.premium_on != SAMPLE:
        test_texts += [line for lines in parallel.lines.values() for line in lines]
    if has_base:  # so that forgetting shows, whatever other text is named
        wanted = {ENGLISH} | (set(map(language_label, config.languages)) - {d.language for d in documents})
        sample = {name: own for name, own in read_sources([SAMPLE]).items() if name in wanted}
        files[SAMPLE] = files.get(SAMPLE, {}) | sample
    custom = {name: import_object(name) for name in config.custom}
    identifier = load_identifier(CorpusConfig.parse({"files": SAMPLE, **reading}))
    return Suite(config, files, tasks, parallel, custom, test_texts, identifier)


def _read_parallel(config: EvaluationConfig) -> ParallelCorpus | None:
    name, languages = config.premium_on, config.languages
    if not name:
        return None
    if name == SAMPLE and languages:  # a base brings it in, and it has only a dozen languages
        known = load_parallel(name).lines
        languages = tuple(each for each in languages if find_among(each, known)) or (ENGLISH,)
    return load_parallel(name, languages or None, reference=ENGLISH)
