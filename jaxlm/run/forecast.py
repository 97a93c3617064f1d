"""A dry run: a config's tokens, memory and time, from shapes and a sample of its text."""

import math
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from jaxlm.adapt.defaults import DatasetStats, fill_defaults, with_setting
from jaxlm.adapt.exchanges import is_chat_model
from jaxlm.config import require_trust
from jaxlm.errors import UserError
from jaxlm.evaluate import EvaluationConfig
from jaxlm.hub import read_model_config
from jaxlm.hub.files import CONFIG, GENERATION_CONFIG, fetch
from jaxlm.hub.framing import read_generation
from jaxlm.hub.gguf.read import is_gguf, read_gguf
from jaxlm.model import LanguageModel, flops_per_token
from jaxlm.model.sharding import devices_along, imagined_mesh
from jaxlm.prepare import TokenStore
from jaxlm.prepare.store import MANIFEST, VERSION
from jaxlm.run.base import trusted_code
from jaxlm.run.config import RunConfig
from jaxlm.run.costs import stage_seconds
from jaxlm.run.folder import Base
from jaxlm.run.loading import find_run
from jaxlm.run.memory import peak_memory, planned_trainer
from jaxlm.run.plan import fill_plan_defaults, trunk_choices
from jaxlm.run.rate import with_rate
from jaxlm.run.resolve import computes_as_base, resolve
from jaxlm.run.text import Text
from jaxlm.run.text_sample import write_sample
from jaxlm.storage import as_damage, read_record
from jaxlm.storage.places import place_at
from jaxlm.tokenizers import Tokenizer, load_tokenizer
from jaxlm.tokenizers.settings import read_json
from jaxlm.train.throughput import named_device, this_device

CHARACTERS = 256
"""A guess at the vocabulary of a tokenizer that has yet to find its size in the text."""


class _Tokens(NamedTuple):
    train: int | None
    held_out: int = 0
    why_unknown: str | None = None
    has_prompts: bool = False


class _Sample(NamedTuple):
    tokenizer: Tokenizer
    store: TokenStore
    scale: float
    """How many times larger the corpus is."""
    base: Base | None


def forecast(config: RunConfig, trust_code: bool = False, accelerator: str | None = None) -> dict[str, Any]:
    """Forecast a run on the config's mesh, of this machine's device or of a named `accelerator`.

    `estimated` lists the sizes that are not exact. Times never are.
    """
    device = named_device(accelerator) if accelerator else this_device()
    base = _describe_base(config, trust_code)
    with TemporaryDirectory(prefix="jaxlm-") as scratch:
        config, data = _with_defaults(config, base, Path(scratch))
    trainer = planned_trainer(with_rate(config), imagined_mesh(config.mesh), device)
    mesh, tokens = trainer.mesh, config.drawn_tokens
    planned = config.model_copy(update={"model": trainer.model})
    seconds = stage_seconds(planned, data.held_out, device, mesh.size)
    has_size = config.tokenizer and (config.tokenizer.name or isinstance(config.tokenizer.vocab_size, int))
    return {
        "parameters": trainer.parameters,
        "learning_parameters": trainer.learning_parameters,
        "vocab_size": config.model.vocab_dim,
        "device": device.name,
        "device_bytes": round(device.memory),
        "mesh": dict(mesh.shape),
        "rows_per_device": trainer.micro_batch_size // devices_along(mesh, "batch"),
        "bytes_per_device": peak_memory(planned, trainer, device),
        "stage_seconds": seconds,
        "seconds": sum(seconds.values()),
        "steps": config.train.steps,
        "tokens": tokens,
        "flops": tokens * flops_per_token(config.model, config.row_length),
        "data_tokens": data.train,
        "epochs": config.corpus_share * tokens / data.train if data.train else None,
        "why_no_epochs": data.why_unknown,
        "estimated": ["activations"]
        + ["epochs"] * bool(config.corpus and data.train)
        + ["vocab_size"] * bool(config.tokenizer and not has_size),
    }


def _describe_base(config: RunConfig, trust_code: bool) -> Base | None:
    if config.base is None:
        return None
    found = find_run(config.base)
    model = found[0].read_record().config.model if found else read_model_config(config.base)
    require_trust(model.user_code, trusted_code(config, trust_code), config.base)
    return Base(model=model, weights="")


def _with_defaults(config: RunConfig, base: Base | None, scratch: Path) -> tuple[RunConfig, _Tokens]:
    """The config as the run would fill it in, and the size of its text."""
    sample = None
    try:
        if config.store:
            data = _stored_tokens(config.store)
        else:
            sample = _prepare_sample(config, base, scratch)
    except UserError as error:  # a config for a cluster can be sized where its text cannot be reached
        data = _Tokens(None, why_unknown=str(error))
    if sample is None:
        return _filled_from_counts(config, base, data), data

    tokenizer, store, scale, base = sample
    is_extended = bool(base and tokenizer.vocab_size > (base.tokenizer_size or 0))
    config = resolve(config, max(tokenizer.vocab_size, _stated_size(config) or 0), base, is_extended)
    config, _ = fill_plan_defaults(config, tokenizer, store, base, scale=scale)
    counts = (sum(len(each.tokens) for each in split.values()) for split in (store.train, store.validation))
    train, held_out = (round(scale * count) for count in counts)
    # A sample holds out a whole document, however small its share of the limit is.
    limit = len(store.validation) * config.prepare.max_validation_bytes
    return config, _Tokens(train, min(held_out, limit))


def _prepare_sample(config: RunConfig, base: Base | None, scratch: Path) -> _Sample:
    """Clean and tokenize a sample of the corpus as the run would, training any tokenizer on it."""
    assert config.corpus is not None
    corpus, scale = write_sample(config.corpus, scratch / "sample.jsonl", config.prepare.skip_malformed)
    config = config.model_copy(update={"corpus": corpus, "evaluate": EvaluationConfig()})
    held_out_bytes = math.ceil(config.prepare.max_validation_bytes / scale)
    config = with_setting(config, "prepare.max_validation_bytes", held_out_bytes)
    if config.train.epochs or not (config.train.tokens or "steps" in config.train.model_fields_set):
        # An extension's size follows from how much text is trained on.
        config = with_setting(config, "train.epochs", (config.train.epochs or 1) * scale)

    weightless = None
    if base:
        weightless = _without_weights(str(config.base), base)
        size = weightless.tokenizer.vocab_size
        base = base.model_copy(update={"tokenizer_size": size, "is_chat_model": is_chat_model(weightless)})
    text = Text(config, str(scratch / "prepared"))
    tokenizer = text.make_tokenizer(weightless)
    return _Sample(tokenizer, text.make_store(tokenizer), scale, base)


def _without_weights(name: str, base: Base) -> LanguageModel:
    """The base's tokenizer and end tokens, which decide whether it is a chat model."""
    if found := find_run(name):
        record = found[0].read_record()
        tokenizer = record.trained_tokenizer(found[0].read_tokenizer())
        return LanguageModel(base.model, {}, tokenizer, record.end_ids)
    if is_gguf(name):
        return read_gguf(name).model(base.model, {})
    tokenizer, folder = load_tokenizer(name), fetch(name, [CONFIG, GENERATION_CONFIG])
    settings = read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}  # an adapter has none
    return LanguageModel(base.model, {}, tokenizer, read_generation(folder, settings, tokenizer)[0])


def _stored_tokens(store: str) -> _Tokens:
    """Count a store's tokens from its manifest, since opening it would read it through."""
    path, counts = place_at(store).fetch(MANIFEST), {"train": 0, "validation": 0}
    with as_damage(path):
        groups = read_record(path, "store", VERSION)["groups"]
        for group in groups:
            start, end = group["tokens"]
            counts["train" if group["split"] == "train" else "validation"] += end - start
        has_prompts = any(group["has_prompts"] for group in groups)
    return _Tokens(counts["train"], counts["validation"], has_prompts=has_prompts)


def _filled_from_counts(config: RunConfig, base: Base | None, data: _Tokens) -> RunConfig:
    """Fill in the defaults without seeing the text, as if it were raw and packed."""

    def epoch_steps(config: RunConfig) -> float:
        if data.train is None:
            raise UserError(f"The steps of an epoch are unknown. {data.why_unknown}")
        return data.train / (config.train.batch_size * config.row_length)

    vocab_size = config.model.vocab_size or _stated_size(config)
    if not vocab_size and config.tokenizer and config.tokenizer.name:
        vocab_size = load_tokenizer(config.tokenizer.name).vocab_size
    vocab_size = vocab_size or (base.model.vocab_dim if base else CHARACTERS)
    is_extended = bool(base and vocab_size > base.model.vocab_dim)
    config = resolve(config, vocab_size, base)
    as_base = not is_extended and computes_as_base(config.model, base)
    gets_chats = False
    if base and not (data.has_prompts or config.chat.template):
        with suppress(UserError):  # a config.json is enough to size a run
            gets_chats = is_chat_model(_without_weights(str(config.base), base))
    stats = DatasetStats(
        data.train or 0,
        epoch_steps,
        has_new_tokens=is_extended,
        is_chat_model=gets_chats,
        starts_as_base=as_base,
    )
    return fill_defaults(config, stats, trunk_choices(config))[0]


def _stated_size(config: RunConfig) -> int | None:
    size = config.tokenizer and config.tokenizer.vocab_size
    return size if isinstance(size, int) else None
