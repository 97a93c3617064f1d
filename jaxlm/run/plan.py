"""All that is settled before training. In a folder that holds a run, each stage must agree with that run."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from jaxlm.data import Batch
from jaxlm.data.mixture import Mixture
from jaxlm.data.sources import single_pass
from jaxlm.hub.card import LICENSE_KEYS
from jaxlm.model import LanguageModel, Params
from jaxlm.prepare import TokenStore
from jaxlm.run.chats import controls_must_learn
from jaxlm.run.config import RunConfig
from jaxlm.run.folder import Base, Contents, RunFolder, RunRecord
from jaxlm.run.identity import (
    code_identity,
    contents_as_stored,
    require_same,
    require_same_code,
    settings_identity,
)
from jaxlm.run.resolve import resolve
from jaxlm.tokenizers import Tokenizer, new_token_pieces, start_id
from jaxlm.tokenizers.chat import terminator_ids
from jaxlm.tokenizers.protocol import without_document_start

if TYPE_CHECKING:  # it asks the measurements for their text, and they take a plan
    from jaxlm.run.text import Text


@dataclass(frozen=True)
class Plan:
    record: RunRecord
    tokenizer: Tokenizer
    store: TokenStore
    mixture: Mixture

    @property
    def config(self) -> RunConfig:
        return self.record.config

    def validation(self, rows: int) -> Iterator[Batch]:
        return single_pass(self.store.validation, self.config.data, self.config.row_length, rows)

    def with_weights(self, params: Params) -> LanguageModel:
        model = self.config.model.model_copy(update={"kernel": "auto"})  # a named one is for training
        return LanguageModel(model, params, self.tokenizer, self.record.end_ids, self.record.adds_start)


def new_plan(text: "Text", base: LanguageModel | None = None, origin: Base | None = None) -> Plan:
    """For a run that starts. `origin` describes the base."""
    tokenizer = text.make_tokenizer(base)
    # A foreign tokenizer is refused here, before any text is read.
    is_extended = bool(base and new_token_pieces(base.tokenizer, tokenizer))
    config = resolve(text.config, tokenizer.vocab_size, origin, is_extended)
    code = code_identity(config)
    store = text.make_store(tokenizer)
    if store.start_id not in (
        None,
        start_id(tokenizer),
    ):  # an older store opened its texts with another token
        tokenizer = without_document_start(tokenizer)
    end_ids, records = {*(base.end_ids if base else ()), tokenizer.eos_id}, _kind_of_records(store)
    if records != "text" and tokenizer.chat_template:
        end_ids.update(terminator_ids(tokenizer))
        if base and origin and controls_must_learn(base.tokenizer, tokenizer, origin.untrained):
            config = resolve(text.config, tokenizer.vocab_size, origin, is_extended=True)
    record = RunRecord(
        config=config,
        contents=text.contents,
        store=store.fingerprint,
        test_texts=text.tests_fingerprint,
        code=code,
        base=origin,
        end_ids=tuple(sorted(id for id in end_ids if id is not None)),
        adds_start=base.adds_start if base and _has_only_templated_chats(config, tokenizer, store) else True,
        records=records,
        sampling=dict(base.sampling) if base else {},
        card={key: base.card[key] for key in ("base", *LICENSE_KEYS) if key in base.card} if base else {},
    )
    return _with_batches(record, tokenizer, store)


def resumed_plan(
    text: "Text", folder: RunFolder, contents: Contents, base: LanguageModel | None, origin: Base | None
) -> Plan:
    """For the run in `folder`, with the settings that are free to change. It needs no `base` once saved."""
    stored = folder.read_record()
    contents = contents_as_stored(stored, text.config, contents)
    require_same(_inputs(stored.contents, stored.base), _inputs(contents, origin), folder)
    tokenizer = folder.read_tokenizer() if folder.has_tokenizer else text.make_tokenizer(base)
    config = resolve(text.config, tokenizer.vocab_size, origin, _was_extended(stored))
    require_same(settings_identity(stored.config), settings_identity(config), folder)
    require_same_code(stored.code, code_identity(config), folder)
    store = text.reopen_store(folder, stored, tokenizer)
    return _with_batches(stored.model_copy(update={"config": config}), tokenizer, store)


def sibling_plan(plan: Plan, config: RunConfig, folder: RunFolder) -> Plan:
    """For a run on the same text, tokenizer and base as `plan`, such as another seed or rate."""
    record = plan.record
    config = resolve(config, plan.tokenizer.vocab_size, record.base, _was_extended(record))
    record = record.model_copy(update={"config": config, "code": code_identity(config)})
    if folder.is_run:
        stored = folder.read_record()
        theirs, ours = (
            _inputs(each.contents, each.base) | {"store": each.store} for each in (stored, record)
        )
        require_same(theirs, ours, folder)
        require_same(settings_identity(stored.config), settings_identity(config), folder)
        require_same_code(stored.code, record.code or {}, folder)
    return _with_batches(record, plan.tokenizer, plan.store)


def _was_extended(record: RunRecord) -> bool:
    return "embedding" in (record.config.adapt.unfreeze or ())


def _inputs(contents: Contents, base: Base | None) -> Contents:
    return contents | {"base": base.weights if base else None}


def _kind_of_records(store: TokenStore) -> Literal["text", "prompts", "chats", "pairs"]:
    if any(documents.paired for documents in store.train.values()):
        return "pairs"
    if all(documents.scored is None for documents in store.train.values()):
        return "text"
    return "chats" if store.has_chats else "prompts"


def _has_only_templated_chats(config: RunConfig, tokenizer: Tokenizer, store: TokenStore) -> bool:
    """Raw text is trained after a start token. Chats have their template, and leave the base's habit."""
    has_only_chats = all(documents.scored is not None for documents in store.train.values())
    return has_only_chats and bool(tokenizer.chat_template) and config.prepare.chat_template


def _with_batches(record: RunRecord, tokenizer: Tokenizer, store: TokenStore) -> Plan:
    config = record.config
    mixture = Mixture(store.train, config.data, config.row_length, config.train.batch_size, config.train.seed)
    return Plan(record, tokenizer, store, mixture)
