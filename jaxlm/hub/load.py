"""A Hugging Face folder or hub id to a `LanguageModel`."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Sharding

from jaxlm.errors import UserError
from jaxlm.hub.card import CARD, read_card
from jaxlm.hub.files import CONFIG, GENERATION_CONFIG, INDEX, StoredTensor, fetch, read_json, stored_tensors
from jaxlm.hub.framing import read_end_ids, read_sampling, read_tokenizer
from jaxlm.hub.settings import Settings, to_model_config
from jaxlm.hub.tensors import Tensor, abstract_params, checkpoint_tensors
from jaxlm.model import LanguageModel, ModelConfig, Params
from jaxlm.progress import track
from jaxlm.tokenizers.load import HUB_FILES

Place = Callable[[Params], Any]
HEAD = "lm_head.weight"
FLOATS = ("F64", "F32", "F16", "BF16")
MISMATCH = f"Check that {CONFIG} and the weights belong together."
BUFFER = re.compile(r"\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)$")  # saved by older transformers


def read_model_config(name: str | Path) -> ModelConfig:
    """The architecture of a folder or hub id. Only config.json is read or downloaded."""
    return _read_config(name, fetch(name, [CONFIG]))[1]


def load_pretrained(
    name: str | Path, *, dtype: str | None = None, place: Place | None = None
) -> LanguageModel:
    """Weights are held in `dtype`: `float32`, `bfloat16`, or `auto` (float32 on CPU, bfloat16 elsewhere).

    `place` maps a tree of the parameters' shapes to their shardings. The host holds one tensor at a time.
    """
    folder = fetch(name, [CONFIG, GENERATION_CONFIG, INDEX, CARD, *HUB_FILES])
    settings, config = _read_config(name, folder)
    config = ModelConfig.parse(config.model_dump() | {"dtype": dtype or "auto"})
    tokenizer, adds_start = read_tokenizer(name, folder)
    end_ids = read_end_ids(folder, settings, tokenizer)
    params = _read_params(name, stored_tensors(name, folder), settings, config, place)
    return LanguageModel(
        config, params, tokenizer, end_ids, adds_start, read_sampling(folder), read_card(name, folder)
    )


def _read_config(name: str | Path, folder: Path) -> tuple[Settings, ModelConfig]:
    if not (folder / CONFIG).exists():
        raise UserError(
            f"{name} holds no {CONFIG}. Give a whole Hugging Face model, not an adapter or a tokenizer."
        )
    settings = read_json(folder / CONFIG)
    try:
        return settings, to_model_config(settings)
    except UserError as error:
        raise UserError(f"{name}/{CONFIG}: {error}") from error


def _read_params(
    name: str | Path,
    stored: dict[str, StoredTensor],
    settings: Settings,
    config: ModelConfig,
    place: Place | None,
) -> Params:
    if max(config.layers, config.experts or 0) > len(stored):
        raise UserError(f"{name} has too few tensors for its layers and experts. {MISMATCH}")
    abstract, tensors = abstract_params(config), checkpoint_tensors(settings, config)
    stored = _match(name, tensors, stored, config.tied_head)
    shardings = flatten_dict(place(abstract), sep="/") if place else {}

    def put(parts: dict[str, np.ndarray]) -> Params:
        return {path: _put(part, config.compute_dtype, shardings.get(path)) for path, part in parts.items()}

    def read(keys: list[str]) -> dict[str, np.ndarray]:
        pieces = [tensors[key].split(stored[key].read()) for key in keys]
        if tensors[keys[0]].expert is None:
            return pieces[0]
        return {path: np.stack([piece[path] for piece in pieces]) for path in pieces[0]}

    # Largest first: its passing copies then use memory that the rest has yet to fill.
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


def _match(
    name: str | Path, wanted: dict[str, Tensor], stored: dict[str, StoredTensor], tied: bool
) -> dict[str, StoredTensor]:
    """The stored tensors under the wanted names. Anything missing, spare or misshapen is refused."""
    embedding = next(key for key, tensor in wanted.items() if tensor.paths == ("embedding",))
    prefix = embedding.partition(".")[0] + "."  # which a checkpoint of the bare decoder leaves out
    found = {prefix + key if prefix + key in wanted else key: tensor for key, tensor in stored.items()}
    if tied and (head := found.pop(HEAD, None)):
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
