"""Load a published model as a `LanguageModel`."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Sharding

from jaxlm.errors import UserError
from jaxlm.hub.adapters import Adapter, read_adapter
from jaxlm.hub.card import CARD, read_card
from jaxlm.hub.files import (
    ADAPTER_CONFIG,
    CONFIG,
    FLOATS,
    GENERATION_CONFIG,
    HEAD,
    INDEX,
    StoredTensor,
    fetch,
    has_weights,
    stored_tensors,
)
from jaxlm.hub.fp8 import dequantised
from jaxlm.hub.framing import read_generation, read_tokenizer
from jaxlm.hub.gguf.read import is_gguf, read_gguf
from jaxlm.hub.settings import Settings, to_model_config
from jaxlm.hub.tensors import Tensor, abstract_params, checkpoint_tensors
from jaxlm.hub.vision import is_multimodal, text_settings, text_tensors, tower_address
from jaxlm.model import LanguageModel, ModelConfig, Params
from jaxlm.progress import track
from jaxlm.tokenizers.hugging_face import HuggingFaceTokenizer
from jaxlm.tokenizers.load import HUB_FILES
from jaxlm.tokenizers.settings import read_json, without_unembedded

Place = Callable[[Params], Any]
MISMATCH = f"Check that {CONFIG} and the weights belong together."
BUFFER = re.compile(r"\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)$")  # saved by older transformers


def read_model_config(name: str | Path) -> ModelConfig:
    """The architecture of a folder, hub id or GGUF file. No weights are read or downloaded."""
    if is_gguf(name):
        return read_gguf(name).config
    return _read_config(*_base_of(name, [])[:2])[1]


def load_pretrained(
    name: str | Path, *, dtype: str | None = None, place: Place | None = None
) -> LanguageModel:
    """Load a Hugging Face folder or hub id, with any PEFT adapter merged in, or a GGUF file.

    Weights are held in `dtype`: `float32`, `bfloat16`, or `auto` (float32 on CPU, bfloat16 elsewhere).
    `place` maps a tree of the parameters' shapes to their shardings. The host holds one tensor at a time.
    """
    if is_gguf(name):
        return _load_gguf(name, dtype, place)
    base, folder, adapter = _base_of(name, [GENERATION_CONFIG, INDEX, *HUB_FILES])
    whole, config = _read_config(base, folder)
    settings = text_settings(whole)

    def source(*files: str) -> tuple[str | Path, Path]:
        """An adapter's own files come before its base's."""
        is_adapters = adapter and any((adapter.folder / file).exists() for file in files)
        return (adapter.name, adapter.folder) if adapter and is_adapters else (base, folder)

    tokenizer, adds_start = read_tokenizer(*source("tokenizer.json", "tokenizer_config.json"))
    end_ids, sampling = read_generation(source(GENERATION_CONFIG)[1], settings, tokenizer)
    stored = dequantised(stored_tensors(base, folder), settings)
    # A text model that was saved from a multimodal one may keep its names.
    if is_multimodal(whole) or settings["model_type"].startswith(("qwen3_5", "gemma4")):
        stored = text_tensors(stored, config)
    separate_experts = 0 if config.experts_beside_mlp else config.experts or 0
    if max(config.layers, separate_experts) > len(stored):
        raise UserError(f"{base} has too few tensors for its layers and experts. {MISMATCH}")
    tensors = checkpoint_tensors(settings, config)
    stored = _match(base, tensors, stored, config.tied_head)
    if adapter:
        embedding = _embedding_key(tensors)
        stored = adapter.merged(stored, embedding)
        config = config.model_copy(
            update={"vocab_size": stored[embedding].shape[0], "tied_head": HEAD not in stored}
        )
        tensors = checkpoint_tensors(settings, config)
        stored = _match(name, tensors, stored, config.tied_head)
        if isinstance(tokenizer, HuggingFaceTokenizer):
            tokenizer = without_unembedded(tokenizer, config.vocab_dim)
    config = ModelConfig.parse(config.model_dump() | {"dtype": dtype or "auto"})
    params = _read_params(stored, tensors, config, place)
    card = _read_card(name) if base == name else _read_card(base) | _read_card(name)
    if is_multimodal(whole):
        card["source"] = {"model_type": settings["model_type"], "vision_tower": tower_address(base)}
    elif settings["model_type"] in ("phi3", "gemma4_unified_text"):  # the config alone fits another type too
        card["source"] = {"model_type": settings["model_type"]}
    return LanguageModel(config, params, tokenizer, end_ids, adds_start, sampling, card)


def _load_gguf(name: str | Path, dtype: str | None, place: Place | None) -> LanguageModel:
    file = read_gguf(name)
    config = ModelConfig.parse(file.config.model_dump() | {"dtype": dtype or "auto"})
    shardings = flatten_dict(place(abstract_params(config)), sep="/") if place else {}
    params = {
        path: _put(read(), config.compute_dtype, shardings.get(path))
        for path, read in track(file.parameters.items(), "Loading", len(file.parameters))
    }
    return file.model(config, unflatten_dict(params, sep="/"))


def _base_of(name: str | Path, patterns: Sequence[str]) -> tuple[str | Path, Path, Adapter | None]:
    """The name and folder of the whole checkpoint that `name` is or adapts, and its adapter if it has one."""
    wanted = [CONFIG, ADAPTER_CONFIG, *patterns]
    folder = fetch(name, wanted)
    adapter = read_adapter(name, folder)
    if not adapter or ((folder / CONFIG).exists() and has_weights(name)):
        return name, folder, adapter
    base = adapter.base
    try:
        folder = fetch(base, wanted)
    except UserError as error:
        raise UserError(f"{name} is an adapter, and its base cannot be read. {error}") from error
    if (folder / ADAPTER_CONFIG).exists():
        raise UserError(
            f"{name} adapts {base}, which is an adapter too. Export that one, and name the export."
        )
    return base, folder, adapter


def _read_card(name: str | Path) -> dict[str, Any]:
    try:
        folder = fetch(name, [CONFIG, ADAPTER_CONFIG, CARD])
    except UserError:  # offline, a cached model may lack only this
        folder = fetch(name, [CONFIG, ADAPTER_CONFIG])
    return read_card(name, folder)


def _read_config(name: str | Path, folder: Path) -> tuple[Settings, ModelConfig]:
    if not (folder / CONFIG).exists():
        raise UserError(f"{name} holds no {CONFIG}. Give a Hugging Face model, an adapter or a .gguf file.")
    settings = read_json(folder / CONFIG)
    try:
        return settings, to_model_config(settings)
    except UserError as error:
        raise UserError(f"{name}/{CONFIG}: {error}") from error


def _read_params(
    stored: dict[str, StoredTensor], tensors: dict[str, Tensor], config: ModelConfig, place: Place | None
) -> Params:
    abstract = abstract_params(config)
    shardings = flatten_dict(place(abstract), sep="/") if place else {}

    def put(parts: dict[str, np.ndarray]) -> Params:
        return {path: _put(part, config.compute_dtype, shardings.get(path)) for path, part in parts.items()}

    def read(keys: list[str]) -> dict[str, np.ndarray]:
        pieces = [tensors[key].split(stored[key].read()) for key in keys]
        if tensors[keys[0]].expert is None:
            return pieces[0]
        return {path: np.stack([piece[path] for piece in pieces]) for path in pieces[0]}

    # Largest first: its temporary copies then use memory that the rest has yet to fill.
    groups: dict[tuple[str, ...], list[str]] = {}  # one tensor each, or all of a layer's experts
    for key in sorted(tensors, key=lambda key: -tensors[key].size):
        groups.setdefault(tensors[key].paths, []).append(key)
    params: Params = {}
    for keys in track(groups.values(), "Loading", len(groups)):
        params |= put(read(keys))
    # Some families have biases on a few layers, where our decoder has them throughout.
    absent = {path: leaf for path, leaf in flatten_dict(abstract, sep="/").items() if path not in params}
    assert all(path.endswith("/bias") for path in absent), f"families.py has no name for {list(absent)}"
    return unflatten_dict(
        params | put({path: np.zeros(leaf.shape) for path, leaf in absent.items()}), sep="/"
    )


def _put(array: np.ndarray, dtype: np.dtype, sharding: Sharding | None) -> jax.Array:
    def piece(index: Any) -> np.ndarray:
        return np.ascontiguousarray(array[index], dtype)

    if sharding is None:
        return jax.device_put(piece(...)).block_until_ready()
    return jax.make_array_from_callback(array.shape, sharding, piece).block_until_ready()


def _embedding_key(tensors: dict[str, Tensor]) -> str:
    return next(key for key, tensor in tensors.items() if tensor.paths == ("embedding",))


def _match(
    name: str | Path, wanted: dict[str, Tensor], stored: dict[str, StoredTensor], tied: bool
) -> dict[str, StoredTensor]:
    """The stored tensors under the wanted names. Anything missing, spare or misshapen is refused."""
    embedding = _embedding_key(wanted)
    prefix = embedding.partition(".")[0] + "."  # which a checkpoint of the bare decoder leaves out
    found = {prefix + key if prefix + key in wanted else key: tensor for key, tensor in stored.items()}
    if tied and HEAD in found:
        head = found.pop(HEAD)
        if embedding in found and not np.array_equal(head.read(), found[embedding].read()):
            raise UserError(
                f"{name} ties {HEAD} to {embedding}, yet they differ. Turn off tie_word_embeddings."
            )
        found.setdefault(embedding, head)

    for key, tensor in wanted.items():
        if key not in found:
            raise UserError(f"{name} lacks the tensor {key}. {MISMATCH}")
        if found[key].dtype not in FLOATS:
            raise UserError(f"{name} holds {key} as {found[key].dtype}. Use weights that are not quantised.")
        if found[key].shape != tensor.shape:
            raise UserError(
                f"{name} holds {key} with shape {found[key].shape}, not {tensor.shape}. {MISMATCH}"
            )
    if spare := [key for key in found if key not in wanted and not BUFFER.search(key)]:
        raise UserError(
            f"{name} holds the tensor {spare[0]}, which its architecture does not use. {MISMATCH}"
        )
    return found
