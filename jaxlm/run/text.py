"""The stages from a config's text to its tokenizer and its tokens."""

import functools
from collections.abc import Sequence

import filelock

from jaxlm.adapt.defaults import STEP_TOKENS
from jaxlm.corpus import CorpusConfig, corpus_fingerprint, load_parallel
from jaxlm.corpus.named import is_named
from jaxlm.errors import UserError
from jaxlm.evaluate import EvaluationConfig
from jaxlm.evaluate.suite import read_suite
from jaxlm.model import LanguageModel
from jaxlm.prepare import (
    CleanedCorpus,
    TokenStore,
    clean_corpus,
    holds_test_text,
    make_store,
    texts_fingerprint,
    without_test_text,
)
from jaxlm.prepare.store import tokenizer_identity
from jaxlm.run.code import named_code
from jaxlm.run.config import RunConfig
from jaxlm.run.folder import Contents, RunFolder, RunRecord, save_tokenizer
from jaxlm.run.staging import make_shared_store, open_shared_store
from jaxlm.run.stores import LostStore, find_store, store_fingerprint
from jaxlm.storage import fingerprint
from jaxlm.storage.places import place_at
from jaxlm.tokenizers import Tokenizer, build_tokenizer, load_tokenizer
from jaxlm.tokenizers.chat_setup import read_template, with_chat

BYTES_PER_TOKEN = 3
"""A rough figure for an extended tokenizer."""


class Text:
    """A config's cleaned text, tokenizer and token store. Each is made when first needed, in `prepared`.

    `also_scored` is test text that the config does not name, such as a study's.
    """

    def __init__(self, config: RunConfig, prepared: str, also_scored: Sequence[str] = ()) -> None:
        self.config, self.prepared, self.also_scored = config, prepared, also_scored
        self._place = place_at(prepared)  # a bucket's is a passing copy: the run folder keeps the tokenizer

    @functools.cached_property
    def contents(self) -> Contents:
        """Fingerprints of what the config's paths hold."""
        config, loaded = self.config, self._loaded_tokenizer
        balance_on = config.tokenizer.balance_on if config.tokenizer else None
        if balance_on and not is_named(balance_on):
            balance_on = load_parallel(balance_on).fingerprint
        return {
            "corpus": corpus_fingerprint(config.corpus) if config.corpus else None,
            "store": store_fingerprint(config.store) if config.store else None,
            "tokenizer": loaded.fingerprint if loaded else None,
            "balance_on": balance_on,
            "replay": corpus_fingerprint(self._replay_corpus) if config.replay.files else None,
            "template": fingerprint(read_template(config.chat.template)[0]) if config.chat.template else None,
        }

    @functools.cached_property
    def test_texts(self) -> list[str]:
        """The text that will be scored, and that decontamination removes from training."""
        suite = read_suite(self.config.evaluate, self.config.reading, has_base=False)
        return [*suite.test_texts, *self.also_scored]

    @functools.cached_property
    def tests_fingerprint(self) -> str:
        return texts_fingerprint(self.test_texts)

    @functools.cached_property
    def cleaned(self) -> CleanedCorpus:
        config = self.config
        assert config.corpus is not None
        return clean_corpus(config.corpus, config.prepare, self._place.path / ".cleaned", self.test_texts)

    def make_tokenizer(self, base: LanguageModel | None) -> Tokenizer:
        """The run's tokenizer, with the chat template that it trains with."""
        return with_chat(self._bare_tokenizer(base), self.config.chat)

    def _bare_tokenizer(self, base: LanguageModel | None) -> Tokenizer:
        """The base's tokenizer, a named one, or one that is trained on the cleaned text."""
        config = self.config.tokenizer
        if config is None:
            assert base is not None
            return base.tokenizer
        if config.name and self._loaded_tokenizer:
            return self._loaded_tokenizer
        inputs = [self.contents["tokenizer"], self.contents["balance_on"]]
        budget = self._training_bytes if config.vocab_size == "auto" else None
        path = self._place.path / self._name(
            "tokenizer", *inputs, config.non_defaults("extend", "balance_on"), *filter(None, [budget])
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_name(f".{path.name}.lock")):  # the cells of a sweep share it
            if not path.exists():
                is_test_text = holds_test_text(self.test_texts if config.is_parity_aware else ())
                texts = self.cleaned.training_texts()
                save_tokenizer(
                    build_tokenizer(config, texts, budget, unseen=lambda line: not is_test_text(line)), path
                )
        return load_tokenizer(path)

    def make_store(self, tokenizer: Tokenizer) -> TokenStore:
        location = f"{self.prepared}/{self._name('store', tokenizer_identity(tokenizer))}"
        if self.config.store:
            given = open_shared_store(self.config.store, tokenizer)
            copy = functools.partial(without_test_text, given, tokenizer, self.test_texts)
            return open_shared_store(location, tokenizer) if make_shared_store(location, copy) else given
        make_shared_store(location, lambda folder: make_store(self.cleaned, tokenizer, folder))
        return open_shared_store(location, tokenizer)

    def reopen_store(self, folder: RunFolder, record: RunRecord, tokenizer: Tokenizer) -> TokenStore:
        """Find or make again the store that a run started on, whatever `[evaluate]` has become since."""
        if found := find_store(folder, record.store, tokenizer, self.prepared, self.config.store):
            return found
        text = self._as_started(record)
        store = text and text.make_store(tokenizer)
        if store and store.fingerprint == record.store:
            return store
        raise LostStore(folder)

    def replay_store(
        self, folder: RunFolder | None, record: RunRecord, tokenizer: Tokenizer, store: TokenStore
    ) -> TokenStore | None:
        """The tokens of `replay.files`, without the test text or what the run's own `store` holds out."""
        if not self.config.replay.files:
            return None
        wanted = record.replay_store
        if folder and wanted and (found := find_store(folder, wanted, tokenizer, self.prepared, None)):
            return found
        prepare = self.config.prepare.model_copy(update={"keep": (), "filters": ()})  # the corpus's own
        config = self.config.model_copy(
            update={"corpus": self._replay_corpus, "store": None, "prepare": prepare}
        )
        held_out = [text for name in store.validation for text in store.validation_texts(name)]
        made = Text(config, self.prepared, [*self.also_scored, *held_out]).make_store(tokenizer)
        if folder and made.fingerprint != wanted:
            raise LostStore(folder)
        return made

    @property
    def _replay_corpus(self) -> CorpusConfig:
        return CorpusConfig.parse(self.config.reading | {"files": self.config.replay.files})

    @property
    def _training_bytes(self) -> float | None:
        """About how much text the budget covers, before there is a tokenizer to count with."""
        train = self.config.train
        if train.epochs:
            streams = self.cleaned.training_texts().values()
            return train.epochs * sum(len(text.encode()) for texts in streams for text in texts())
        if "steps" in train.model_fields_set:
            given = self.config.data.length and "batch_size" in train.model_fields_set
            return (
                BYTES_PER_TOKEN
                * train.steps
                * (train.batch_size * self.config.row_length if given else STEP_TOKENS)
            )
        return train.tokens and BYTES_PER_TOKEN * train.tokens

    def _as_started(self, record: RunRecord) -> "Text | None":
        """A `Text` with the run's original test text, if today's settings or the stored ones give it."""
        if record.test_texts is None:
            return Text(self.config.model_copy(update={"evaluate": EvaluationConfig()}), self.prepared)
        if self.tests_fingerprint == record.test_texts:
            return self
        config = self.config.model_copy(
            update={"evaluate": record.config.evaluate.model_copy(update={"custom": ()})}
        )
        if set(named_code(config.model_dump())) - set(named_code(self.config.model_dump())):
            return None  # a stored config may not import code that the user has not named
        first = Text(config, self.prepared, self.also_scored)
        try:
            return first if first.tests_fingerprint == record.test_texts else None
        except UserError:
            return None

    def _name(self, kind: str, *inputs: object) -> str:
        prepare = self.config.prepare
        text = [self.contents["corpus"] or self.contents["store"], prepare.non_defaults() | prepare.rules()]
        return f"{kind}-{fingerprint([*text, self.tests_fingerprint, *inputs])}"

    @functools.cached_property
    def _loaded_tokenizer(self) -> Tokenizer | None:
        config = self.config.tokenizer
        return load_tokenizer(name) if config and (name := config.name or config.extend) else None
