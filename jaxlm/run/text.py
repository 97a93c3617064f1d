"""The stages from a config's text to its tokenizer and its tokens."""

import functools

import filelock

from jaxlm.corpus import NAMED_CORPORA, corpus_fingerprint, load_parallel
from jaxlm.model import LanguageModel
from jaxlm.prepare import TokenStore, open_store, prepare, training_texts
from jaxlm.prepare.store import tokenizer_identity
from jaxlm.run.config import RunConfig
from jaxlm.run.folder import Contents, RunFolder, RunRecord, save_tokenizer
from jaxlm.run.staging import local_store
from jaxlm.run.stores import LostStore, find_store, store_fingerprint
from jaxlm.storage import fingerprint
from jaxlm.storage.places import place_at
from jaxlm.tokenizers import Tokenizer, build_tokenizer, load_tokenizer


class Text:
    """Each stage runs when it is first needed, and once. What it makes is kept in `prepared`."""

    def __init__(self, config: RunConfig, prepared: str) -> None:
        self.config, self.prepared = config, prepared

    @functools.cached_property
    def contents(self) -> Contents:
        """Fingerprints of what the config's paths hold."""
        config, loaded = self.config, self._loaded_tokenizer
        balance_on = config.tokenizer.balance_on if config.tokenizer else None
        if balance_on and balance_on.partition(":")[0] not in NAMED_CORPORA:
            balance_on = load_parallel(balance_on).fingerprint
        return {
            "corpus": corpus_fingerprint(config.corpus) if config.corpus else None,
            "store": store_fingerprint(config.store) if config.store else None,
            "tokenizer": loaded.fingerprint if loaded else None,
            "balance_on": balance_on,
        }

    def make_tokenizer(self, base: LanguageModel | None) -> Tokenizer:
        """The base's, a named one, or one that is trained on the text."""
        config = self.config.tokenizer
        if config is None:
            assert base is not None
            return base.tokenizer
        if config.name and self._loaded_tokenizer:
            return self._loaded_tokenizer
        assert self.config.corpus is not None
        recipe = [
            self.contents,
            self.config.prepare.non_defaults(),
            config.non_defaults("extend", "balance_on"),
        ]
        place = place_at(self.prepared)  # a bucket's is a passing copy: the run folder keeps the tokenizer
        path = place.path / f"tokenizer-{fingerprint(recipe)}"
        place.path.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(place.path / f".{path.name}.lock"):  # the cells of a sweep share it
            if not path.exists():
                save_tokenizer(
                    build_tokenizer(config, training_texts(self.config.corpus, self.config.prepare)), path
                )
        return load_tokenizer(path)

    def make_store(self, tokenizer: Tokenizer) -> TokenStore:
        config = self.config
        if config.corpus is None:
            return open_store(local_store(str(config.store)), tokenizer)
        recipe = [self.contents["corpus"], config.prepare.non_defaults(), tokenizer_identity(tokenizer)]
        make = functools.partial(prepare, config.corpus, config.prepare, tokenizer)
        return open_store(local_store(f"{self.prepared}/store-{fingerprint(recipe)}", make), tokenizer)

    def reopen_store(self, folder: RunFolder, record: RunRecord, tokenizer: Tokenizer) -> TokenStore:
        """The very tokens that a run started on."""
        if store := find_store(folder, record.store, tokenizer, self.prepared, self.config.store):
            return store
        if (store := self.make_store(tokenizer)).fingerprint == record.store:
            return store
        raise LostStore(folder)

    @functools.cached_property
    def _loaded_tokenizer(self) -> Tokenizer | None:
        config = self.config.tokenizer
        return load_tokenizer(name) if config and (name := config.name or config.extend) else None
