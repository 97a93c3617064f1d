"""A dry run: sizes, memory and epochs, from shapes and file sizes. It reads no text and writes nothing."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxlm.adapt.defaults import DatasetStats, fill_defaults
from jaxlm.config import require_trust
from jaxlm.corpus import CorpusConfig
from jaxlm.corpus.files import find_files
from jaxlm.corpus.named import is_named
from jaxlm.errors import UserError
from jaxlm.hub import read_model_config
from jaxlm.model import ModelConfig, flops_per_token
from jaxlm.model.loss import LOGITS_AT_ONCE
from jaxlm.model.params import without
from jaxlm.model.sharding import devices_along, imagined_mesh
from jaxlm.prepare.store import MANIFEST, VERSION
from jaxlm.run.base import trusted_code
from jaxlm.run.config import RunConfig
from jaxlm.run.folder import Base
from jaxlm.run.loading import find_run
from jaxlm.run.plan import trunk_choices
from jaxlm.run.rate import with_rate
from jaxlm.run.resolve import computes_as_base, resolve
from jaxlm.storage import as_damage, read_record
from jaxlm.storage.places import place_at
from jaxlm.tokenizers import load_tokenizer
from jaxlm.train import Trainer

BYTES_PER_TOKEN = 4
PARQUET_RATIO, COMPRESSION_RATIO = 1.6, 2.7
CHARACTERS = 256
"""A guess at the vocabulary of a tokenizer that has yet to find its size in the text."""


def forecast(config: RunConfig, trust_code: bool = False) -> dict[str, Any]:
    """For the mesh that the config names, whatever devices are here. `estimated` lists what is not exact."""
    base = _base(config, trust_code)
    vocab_size, vocabulary_is_known = _vocab_size(config, base)
    try:
        data_tokens, unknown = _data_tokens(config), None
    except UserError as error:
        data_tokens, unknown = None, str(error)

    def epoch_steps(config: RunConfig) -> float:
        if data_tokens is None:
            raise UserError(f"The steps of an epoch are unknown. {unknown}")
        return data_tokens / (config.train.batch_size * config.row_length)

    is_extended = bool(base and vocab_size > base.model.vocab_dim)
    config = resolve(config, vocab_size, base)
    as_base = not is_extended and computes_as_base(config.model, base)
    material = DatasetStats(data_tokens or 0, epoch_steps, has_new_tokens=is_extended, starts_as_base=as_base)
    config = with_rate(fill_defaults(config, material, trunk_choices(config))[0])
    mesh = imagined_mesh(config.mesh)
    trainer = Trainer(config.model, config.optimizer, config.train, mesh, config.adapt)
    state, length = trainer.abstract_state, config.row_length
    tokens = config.train.steps * config.train.batch_size * length
    rows = trainer.micro_batch_size // devices_along(mesh, "batch")
    accumulates = trainer.micro_batch_size < config.train.batch_size
    memory = {
        "weights": _bytes_per_device(state.params),
        "optimizer": _bytes_per_device(state.optimizer),
        "gradients": _bytes_per_device(without(state.params, trainer.frozen)) * (1 + accumulates),
        "activations": _activation_bytes(config.model, rows, length, devices_along(mesh, "heads")),
    }
    if config.mesh.fsdp > 1:  # the embedding is gathered whole, and so is its gradient
        memory["activations"] += 2 * 4 * config.model.vocab_dim * config.model.width // config.mesh.tensor
    return {
        "parameters": trainer.parameters,
        "learning_parameters": trainer.learning_parameters,
        "vocab_size": config.model.vocab_dim,
        "mesh": dict(mesh.shape),
        "rows_per_device": rows,
        "bytes_per_device": memory | {"total": sum(memory.values())},
        "steps": config.train.steps,
        "tokens": tokens,
        "flops": tokens * flops_per_token(config.model, length),
        "data_tokens": data_tokens,
        "epochs": tokens / data_tokens if data_tokens else None,
        "why_no_epochs": unknown,
        "estimated": ["activations"]
        + ["epochs"] * bool(config.corpus and data_tokens)
        + ["vocab_size"] * (not vocabulary_is_known),
    }


def _base(config: RunConfig, trust_code: bool) -> Base | None:
    if config.base is None:
        return None
    found = find_run(config.base)
    model = found[0].read_record().config.model if found else read_model_config(config.base)
    require_trust(model.user_code, trusted_code(config, trust_code), config.base)
    return Base(model=model, weights="")


def _vocab_size(config: RunConfig, base: Base | None) -> tuple[int, bool]:
    """And whether it is certain. A tokenizer is loaded only if the config does not say."""
    tokenizer = config.tokenizer
    if isinstance(size := config.model.vocab_size or (tokenizer and tokenizer.vocab_size), int):
        return size, True
    if tokenizer and tokenizer.name:
        return load_tokenizer(tokenizer.name).vocab_size, True
    return (base.model.vocab_dim, tokenizer is None) if base else (CHARACTERS, False)


def _bytes_per_device(tree: Any) -> int:
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(tree)
    )


def _activation_bytes(config: ModelConfig, rows: int, length: int, tensor: int) -> int:
    """What the backward pass keeps. Unless the config says otherwise: bfloat16, and fused attention."""
    size = jnp.dtype("bfloat16" if config.dtype == "auto" else config.dtype).itemsize
    heads = 2 * config.head_dim * (config.heads + config.num_kv_heads)
    mlp = (3 if config.is_gated else 2) * config.active_mlp_dim
    scores = config.heads * length * (4 + size) if config.kernel == "plain" else 0
    block = size * 4 * config.width + (size * (heads + mlp) + scores) // tensor
    blocks = config.layers * size * config.width + block if config.remat else config.layers * block
    logits = min(rows * length * config.vocab_dim // tensor, LOGITS_AT_ONCE)
    return rows * length * blocks + 2 * 4 * logits


def _data_tokens(config: RunConfig) -> int:
    if config.corpus:
        kinds = {config.tokenizer.name, config.tokenizer.kind} if config.tokenizer else set()
        kept = 1 - config.prepare.validation_fraction
        return round(
            kept * _text_bytes(config.corpus) / (1 if kinds & {"bytes", "char"} else BYTES_PER_TOKEN)
        )
    path = place_at(str(config.store)).fetch(MANIFEST)
    with as_damage(path):
        groups = read_record(path, "store", VERSION)["groups"]
        return sum(group["tokens"][1] - group["tokens"][0] for group in groups if group["split"] == "train")


def _text_bytes(corpus: CorpusConfig) -> float:
    if named := [name for name in corpus.files if is_named(name)]:
        raise UserError(f"The size of {named[0]} is known once it is read. A run prints it before it trains.")
    return sum(
        file.size
        * (PARQUET_RATIO if file.format == "parquet" else COMPRESSION_RATIO if file.compression else 1)
        for file in find_files(corpus)
    )
