"""The stages before training: base, tokenizer, tokens and batches, each checked against the run folder."""

import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

from jaxlm.data import Batch
from jaxlm.data.mixture import Mixture
from jaxlm.data.sources import single_pass
from jaxlm.errors import UserError
from jaxlm.model import LanguageModel, ModelConfig, Params
from jaxlm.prepare import TokenStore, open_store, prepare, training_texts
from jaxlm.prepare.store import tokenizer_identity
from jaxlm.run.config import RunConfig
from jaxlm.run.folder import Base, RunFolder, RunRecord, save_tokenizer
from jaxlm.run.identity import CORPUS, require_same, settings_identity, weights_fingerprint
from jaxlm.run.loading import load
from jaxlm.run.staging import local_store
from jaxlm.storage import fingerprint
from jaxlm.storage.places import place_at
from jaxlm.tokenizers import Tokenizer, build_tokenizer, load_tokenizer, new_token_pieces
from jaxlm.train.adapt import grow_vocabulary

ADJUSTABLE = {"vocab_size", "context", "dropout", "dtype", "kernel", "remat", "attention", "block"}
ADJUSTABLE |= {"window", "rope_theta", "rope_scaling"}
"""The model's settings that may differ from its base's."""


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


def load_base(config: RunConfig, trust_code: bool) -> LanguageModel:
    """In float32, as training holds it. Code that the user's own config names is trusted."""
    trusted: bool | Collection[str | None] = trust_code or (config.model.attention, config.model.block)
    return load(str(config.base), dtype="float32", mesh=config.mesh, trust_code=trusted)


def describe_base(base: LanguageModel) -> Base:
    return Base(model=base.config, weights=weights_fingerprint(base.params))


def make_plan(
    config: RunConfig,
    contents: dict[str, str | None],
    folder: RunFolder,
    prepared: str | Path,
    base: LanguageModel | None,
    origin: Base | None = None,
) -> Plan:
    """Tokenizers and stores are kept in `prepared`. A run that resumes needs no `base`.

    `origin` is `describe_base(base)`, if that is known already.
    """
    stored = folder.read_record() if folder.is_run else None
    if base:
        origin = origin or describe_base(base)
    elif stored and config.base:
        origin = stored.base
    if stored:
        require_same(
            stored.contents | {"the base's weights": stored.base and stored.base.weights},
            contents | {"the base's weights": origin and origin.weights},
            folder,
        )

    tokenizer = (
        folder.read_tokenizer() if folder.has_tokenizer else _tokenizer(config, contents, prepared, base)
    )
    if base:  # a foreign tokenizer is refused here, before any text is read
        is_extended = bool(new_token_pieces(base.tokenizer, tokenizer))
    else:
        is_extended = bool(stored and stored.config.adapt.unfreeze)
    config = resolve(config, tokenizer.vocab_size, origin, is_extended)
    if stored:
        require_same(settings_identity(stored.config), settings_identity(config), folder)

    store = _store(config, contents, prepared, tokenizer)
    if stored:
        require_same({"its tokens": stored.store}, {"its tokens": store.fingerprint}, folder)
    mixture = Mixture(store.train, config.data, config.row_length, config.train.batch_size, config.train.seed)

    inherited = base or stored
    end_ids = {*(inherited.end_ids if inherited else ()), tokenizer.eos_id} - {None}
    # Raw text is trained after a start token. Chats are framed by their template, and leave the base's habit.
    has_chats_only = all(documents.scored is not None for documents in store.train.values())
    is_templated = has_chats_only and tokenizer.chat_template and config.prepare.chat_template
    record = RunRecord(
        config=config,
        contents=contents,
        store=store.fingerprint,
        base=origin,
        end_ids=tuple(sorted(end_ids)),  # type: ignore[type-var, arg-type]
        adds_start=inherited.adds_start if inherited and is_templated else True,
    )
    return Plan(record, tokenizer, store, mixture)


def first_weights(plan: Plan, base: LanguageModel) -> Params:
    pieces = new_token_pieces(base.tokenizer, plan.tokenizer)
    if not pieces and plan.config.model.vocab_size == base.config.vocab_size:
        return base.params
    return grow_vocabulary(base.params, pieces, plan.config.model.vocab_dim)


def _tokenizer(
    config: RunConfig, contents: dict[str, str | None], prepared: str | Path, base: LanguageModel | None
) -> Tokenizer:
    if config.tokenizer is None:
        assert base is not None
        return base.tokenizer
    if config.tokenizer.name is not None:
        return load_tokenizer(config.tokenizer.name)
    assert config.corpus is not None
    recipe = [
        contents,
        config.prepare.non_defaults(),
        config.tokenizer.model_dump(exclude={"extend", "balance_on"}),
    ]
    place = place_at(prepared)  # a bucket's is a passing copy: the run folder keeps the tokenizer
    path = place.path / f"tokenizer-{fingerprint(recipe)}"
    place.path.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(place.path / f".{path.name}.lock"):  # the cells of a sweep share it
        if not path.exists():
            save_tokenizer(
                build_tokenizer(config.tokenizer, training_texts(config.corpus, config.prepare)), path
            )
    return load_tokenizer(path)


def _store(
    config: RunConfig, contents: dict[str, str | None], prepared: str | Path, tokenizer: Tokenizer
) -> TokenStore:
    if config.corpus is None:
        return open_store(local_store(str(config.store)), tokenizer)
    recipe = [contents[CORPUS], config.prepare.non_defaults(), tokenizer_identity(tokenizer)]
    make = functools.partial(prepare, config.corpus, config.prepare, tokenizer)
    return open_store(local_store(f"{prepared}/store-{fingerprint(recipe)}", make), tokenizer)


def resolve(config: RunConfig, vocab_size: int, base: Base | None, is_extended: bool = False) -> RunConfig:
    """Fill in what the base and the tokenizer decide. One that `is_extended` may fit spare rows."""
    given = config.model.model_dump(exclude_unset=True)
    inherited = base.model.model_dump(exclude={"dtype", "kernel", "remat"}) if base else {}
    fixed = inherited.keys() - ADJUSTABLE | (
        {"context"} if inherited.get("positions") == "learned" else set()
    )
    if changed := [key for key in given if key in fixed and given[key] != inherited[key]]:
        raise UserError(
            f"model.{changed[0]} is {inherited[changed[0]]} in the base, and its weights depend on that. "
            "Leave the key out; data.length shortens the rows."
        )
    needed = max(vocab_size, inherited.get("vocab_size", 0))
    model = ModelConfig.parse(inherited | given | {"vocab_size": given.get("vocab_size") or needed})
    if model.vocab_dim < needed:
        raise UserError(
            f"model.vocab_size must be at least {needed:,}, to hold every token. Or leave it out."
        )
    for key, length in ("data.length", config.data.length), ("evaluate.context", config.evaluate.context):
        if length and length > model.context:
            raise UserError(f"{key}={length} is longer than model.context, {model.context}. Lower it.")

    adapt, evaluate = config.adapt, config.evaluate
    grows = base and config.tokenizer and (config.tokenizer.extend or needed > base.model.vocab_dim)
    if (grows or is_extended) and adapt.lora_rank and adapt.unfreeze is None:
        adapt = adapt.model_copy(
            update={"unfreeze": ("embedding",) if model.tied_head else ("embedding", "head")}
        )
    if base and evaluate.premium_on is None:
        evaluate = evaluate.model_copy(update={"premium_on": "sample"})
    return config.model_copy(update={"model": model, "adapt": adapt, "evaluate": evaluate})
