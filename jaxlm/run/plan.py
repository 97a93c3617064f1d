"""A run's plan: its full config, tokenizer and tokens. It must match any run that its folder holds."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jaxlm.adapt.control_tokens import controls_must_learn
from jaxlm.adapt.defaults import DatasetStats, fill_defaults, values_of
from jaxlm.adapt.exchanges import around_prompt
from jaxlm.adapt.synthetic import SYNTHETIC
from jaxlm.data.mixture import Mixture
from jaxlm.errors import UserError
from jaxlm.hub import head_must_stay_tied
from jaxlm.hub.card import INHERITED
from jaxlm.model import LanguageModel, Params
from jaxlm.objectives import Objective, make_objective
from jaxlm.objectives.replay_kl import REPLAY
from jaxlm.prepare import TokenStore
from jaxlm.run.config import RunConfig
from jaxlm.run.folder import Base, Contents, RunFolder, RunRecord
from jaxlm.run.identity import (
    code_identity,
    contents_as_stored,
    require_same,
    require_same_code,
    settings_identity,
)
from jaxlm.run.loading import find_run
from jaxlm.run.resolve import computes_as_base, resolve
from jaxlm.tokenizers import Tokenizer, new_token_pieces, start_id
from jaxlm.tokenizers.chat import terminator_ids
from jaxlm.tokenizers.chat_bare import has_bare_template
from jaxlm.tokenizers.protocol import without_document_start

if TYPE_CHECKING:  # it asks the measurements for their text, and they take a plan
    from jaxlm.run.text import Text

CHOSEN_AGAIN = ("adapt.fit_tokens", "train.steps", "train.early_stopping", "train.validate_every")
"""A branch's new embeddings are fitted already, and it has a length of its own."""
EPOCH_SAMPLE = 1000
"""Steps over which to average the tokens that a step draws."""


@dataclass(frozen=True)
class Plan:
    """All that is settled before training."""

    record: RunRecord
    tokenizer: Tokenizer
    store: TokenStore
    mixture: Mixture
    """The corpus's sequences, without replay."""
    replay: TokenStore | None = None
    base_tokenizer: Tokenizer | None = None
    """If the run's own extends it."""

    @property
    def config(self) -> RunConfig:
        return self.record.config

    @property
    def objective(self) -> Objective:
        return make_objective(self.config, self.record.records == "pairs")

    def with_weights(self, params: Params) -> LanguageModel:
        record = self.record
        tokenizer = record.trained_tokenizer(self.tokenizer)
        return LanguageModel(
            self.config.model.for_inference(), params, tokenizer, record.end_ids, record.adds_start
        )


def new_plan(text: "Text", base: LanguageModel | None = None, origin: Base | None = None) -> Plan:
    """Plan a run that starts. `origin` describes the base."""
    tokenizer = text.make_tokenizer(base)
    # A foreign tokenizer is refused here, before any text is read.
    is_extended = bool(base and new_token_pieces(base.tokenizer, tokenizer))
    config = resolve(text.config, tokenizer.vocab_size, origin, is_extended)
    code = code_identity(config)
    store = text.make_store(tokenizer)
    if store.start_id not in (None, start_id(tokenizer)):  # the model must be scored as it is trained
        tokenizer = without_document_start(tokenizer)
    end_ids, records = {*(base.end_ids if base else ()), tokenizer.eos_id}, _kind_of_records(store)
    if records != "text" and tokenizer.chat_template:
        end_ids.update(terminator_ids(tokenizer))
        if base and origin and controls_must_learn(base.tokenizer, tokenizer, origin.untrained):
            config = resolve(text.config, tokenizer.vocab_size, origin, is_extended=True)
    config, chosen = fill_plan_defaults(config, tokenizer, store, origin)
    objective = make_objective(config, records == "pairs")
    record = RunRecord(
        config=config,
        chosen=chosen,
        contents=text.contents,
        store=store.fingerprint,
        test_texts=text.tests_fingerprint,
        code=code,
        base=origin,
        end_ids=tuple(sorted(id for id in end_ids if id is not None)),
        has_chats=store.has_chats,
        method=objective.method,
        teachers=_teachers(config, objective),
        records=records,
        sampling=dict(base.sampling) if base else {},
        card={key: base.card[key] for key in INHERITED if key in base.card} if base else {},
    )
    trained = record.trained_tokenizer(tokenizer)
    if (
        base and trained.chat_template and not has_bare_template(trained)
    ):  # a chat model keeps its base's habit
        record = record.model_copy(update={"adds_start": base.adds_start})
    if replay := text.replay_store(None, record, tokenizer, store):
        record = record.model_copy(update={"replay_store": replay.fingerprint})
    return Plan(record, tokenizer, store, _mixture(config, store), replay, _extended_by(tokenizer, base))


def resumed_plan(
    text: "Text", folder: RunFolder, contents: Contents, base: LanguageModel | None, origin: Base | None
) -> Plan:
    """Plan the run in `folder` again, with the settings that are free to change. It needs no `base`."""
    stored = folder.read_record()
    contents = contents_as_stored(stored, text.config, contents)
    require_same(_inputs(stored.contents, stored.base), _inputs(contents, origin), folder)
    tokenizer = folder.read_tokenizer() if folder.has_tokenizer else text.make_tokenizer(base)
    config = resolve(text.config, tokenizer.vocab_size, origin, _was_extended(stored))
    require_same(_text_settings(stored.config), _text_settings(config), folder)
    require_same_code(stored.code, code_identity(config), folder)
    store = text.reopen_store(folder, stored, tokenizer)
    config, _ = fill_plan_defaults(config, tokenizer, store, origin, stored)
    require_same(settings_identity(stored.config), settings_identity(config), folder)
    replay = text.replay_store(folder, stored, tokenizer, store)
    base_tokenizer = _extended_by(tokenizer, base) if base else folder.read_base_tokenizer()
    record = stored.model_copy(update={"config": config})
    return Plan(record, tokenizer, store, _mixture(config, store), replay, base_tokenizer)


def sibling_plan(plan: Plan, config: RunConfig, folder: RunFolder) -> Plan:
    """Plan a run on the same text, tokenizer and base as `plan`, such as another seed or rate."""
    record = plan.record
    config = resolve(record.pin(config), plan.tokenizer.vocab_size, record.base, _was_extended(record))
    stored = folder.read_record() if folder.is_run else None
    config, chosen = fill_plan_defaults(config, plan.tokenizer, plan.store, record.base, stored)
    objective = make_objective(config, record.records == "pairs")
    own = {
        "code": code_identity(config),
        "method": objective.method,
        "teachers": _teachers(config, objective),
    }
    record = record.model_copy(update={"config": config, "chosen": chosen, **own})
    if stored:
        theirs, ours = (
            _inputs(each.contents, each.base) | {"store": each.store} for each in (stored, record)
        )
        require_same(theirs, ours, folder)
        require_same(settings_identity(stored.config), settings_identity(config), folder)
        require_same_code(stored.code, record.code or {}, folder)
    return replace(plan, record=record, mixture=_mixture(config, plan.store))


def _teachers(config: RunConfig, objective: Objective) -> tuple[str, ...]:
    """So that a teacher's run is found from any working folder."""
    writer = config.synthetic.writer
    names = [*objective.teachers, *([writer] if writer and config.synthetic.share else [])]
    return tuple(str(found[0]) if (found := find_run(name)) else name for name in names)


def trunk_choices(config: RunConfig) -> dict[str, Any]:
    """With `optimizer.from_base`, what was chosen for the trunk."""
    trunk = find_trunk(config)
    if not trunk:
        return {}
    record = trunk.read_record()
    return values_of(record.config, tuple(key for key in record.chosen if key not in CHOSEN_AGAIN))


def find_trunk(config: RunConfig) -> RunFolder | None:
    found = find_run(str(config.base)) if config.optimizer.from_base else None
    return found[0] if found else None


def fill_plan_defaults(
    config: RunConfig,
    tokenizer: Tokenizer,
    store: TokenStore,
    base: Base | None,
    stored: RunRecord | None = None,
    scale: float = 1,
) -> tuple[RunConfig, tuple[str, ...]]:
    """Fill in the defaults that depend on the tokens. A `stored` run keeps those that it began with.

    The store may be a sample of a corpus that is `scale` times as large.
    """

    def epoch_steps(config: RunConfig) -> float:
        drawn = [share for share in _mixture(config, store).shares(EPOCH_SAMPLE) if share.share]
        return (
            scale
            * EPOCH_SAMPLE
            * sum(each.tokens for each in drawn)
            / sum(each.tokens_drawn for each in drawn)
        )

    sources = store.train.values()
    has_new_tokens = bool(base and tokenizer.vocab_size > (base.tokenizer_size or base.model.vocab_dim))
    is_chat_model = bool(base and base.is_chat_model and not config.chat.template)
    stats = DatasetStats(
        tokens=round(scale * sum(len(each.tokens) for each in sources)),
        epoch_steps=epoch_steps,
        longest_chat=_longest_chat(store, config.data.drop_long_chats),
        has_pairs=any(each.paired for each in sources),
        has_new_tokens=has_new_tokens,
        may_untie=not (base and head_must_stay_tied(base.model)),
        is_chat_model=is_chat_model,
        template_tokens=sum(map(len, around_prompt(tokenizer))) if is_chat_model else 0,
        starts_as_base=not has_new_tokens and computes_as_base(config.model, base),
    )
    kept = values_of(stored.config, stored.chosen) if stored else trunk_choices(config)
    config, chosen = fill_defaults(config, stats, kept)
    if config.adapt.fit_tokens and not stats.has_new_tokens:
        raise UserError("adapt.fit_tokens is for the embeddings of an extended tokenizer. Leave it out.")
    if config.replay.share and stats.has_pairs:
        raise UserError("Replayed text cannot share a batch with preference pairs. Set replay.share=0.")
    if config.synthetic.share and (stats.has_pairs or all(each.scored is not None for each in sources)):
        raise UserError(
            "Synthetic chats are made from raw text, which this corpus lacks. Set synthetic.share=0."
        )
    if config.synthetic.writer and "share" not in config.synthetic.model_fields_set:
        raise UserError("synthetic.writer would write nothing here. Give a synthetic.share, or leave it out.")
    for name, share in (REPLAY, config.replay.share), (SYNTHETIC, config.synthetic.share):
        if share and name in store.train:
            raise UserError(f"The corpus has a source called {name}, and the run adds one. Rename yours.")
    if (config.synthetic.share or config.replay.chats) and not tokenizer.chat_template:
        raise UserError("[synthetic] and replay.chats need a base with a chat template. Leave them out.")
    return config, chosen


def _longest_chat(store: TokenStore, may_drop: bool) -> int:
    """The tokens of the longest chat or pair that a sequence must hold, held out or not."""
    lengths = [
        each.lengths.reshape(-1, 2).sum(axis=1) if each.paired else each.lengths
        for each in (*store.train.values(), *store.validation.values())
        if each.scored is not None
    ]
    return int(np.quantile(np.concatenate(lengths), 0.99 if may_drop else 1)) if lengths else 0


def _text_settings(config: RunConfig) -> dict[str, Any]:
    """The settings that decide the store."""
    identity = settings_identity(config)
    return {key: identity[key] for key in identity if key.startswith(("prepare.", "tokenizer.", "chat."))}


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


def _extended_by(tokenizer: Tokenizer, base: LanguageModel | None) -> Tokenizer | None:
    return base.tokenizer if base and base.tokenizer.vocab_size < tokenizer.vocab_size else None


def _mixture(config: RunConfig, store: TokenStore) -> Mixture:
    return Mixture(store.train, config.data, config.row_length, config.train.batch_size, config.train.seed)
