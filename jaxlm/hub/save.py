"""Export a `LanguageModel` as a Hugging Face folder, for transformers and vLLM."""

import copy
import json
from functools import partial
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from jaxlm.errors import UserError
from jaxlm.hub.card import CARD, card_text
from jaxlm.hub.destination import exporting, require_empty
from jaxlm.hub.families import FAMILIES
from jaxlm.hub.files import CONFIG, GENERATION_CONFIG, INDEX, WEIGHTS, StoredTensor, write_tensors
from jaxlm.hub.framing import all_end_ids
from jaxlm.hub.settings import Settings, modules_using_bias, modules_with_bias, to_model_config, to_settings
from jaxlm.hub.tensors import checkpoint_tensors
from jaxlm.hub.vision import USAGE, Tower, tower_of
from jaxlm.model import LanguageModel, Params
from jaxlm.progress import console, track
from jaxlm.storage import write_text
from jaxlm.tokenizers import save_for_transformers, start_id
from jaxlm.tokenizers.byte_level import start_each_text
from jaxlm.tokenizers.hugging_face import HuggingFaceTokenizer
from jaxlm.tokenizers.patterns import PATTERNS
from jaxlm.tokenizers.settings import write_templates

DTYPES = {"float32": "F32", "bfloat16": "BF16"}
SHARD_BYTES = 4 * 10**9


def export(
    model: LanguageModel, folder: str | Path, dtype: str | None = None, *, shard_bytes: int = SHARD_BYTES
) -> Settings:
    """Write weights, tokenizer, chat template and model card to a new or empty folder. Returns config.json.

    `dtype` is `float32` or `bfloat16`; by default, what the weights are held in.
    """
    folder = Path(folder).expanduser().resolve()
    dtype = dtype or model.params["embedding"].dtype.name
    if dtype not in DTYPES:
        raise UserError(f"Cannot export as {dtype}. Choose {' or '.join(DTYPES)}.")
    require_empty(folder)
    settings: Settings = architecture(model) | token_ids(model) | {"torch_dtype": dtype}
    # With an older version or none, transformers 4.57 advises a "fix" of the tokenizer that changes its ids.
    settings["transformers_version"] = "5.0.0"
    tower = tower_of(model, settings)
    whole = tower.around(settings) if tower else settings
    with exporting(folder) as scratch:
        write_json(scratch / GENERATION_CONFIG, token_ids(model) | dict(model.sampling))
        write_tokenizer(model, scratch)
        _write_weights(_tensors(model.params, settings, jnp.dtype(dtype), tower), scratch, shard_bytes)
        if tower:
            tower.copy_processor(scratch)
            write_templates(model.tokenizer.to_hugging_face(), scratch)
        write_text(
            scratch / CARD,
            card_text(model, folder.name, whole["architectures"][0], usage=USAGE if tower else None),
        )
        write_json(scratch / CONFIG, whole)  # last, so that what a kill leaves behind is no model
    return whole


def token_ids(model: LanguageModel) -> Settings:
    ends = list(dict.fromkeys([*model.end_ids, *all_end_ids(model)]))
    return {
        "bos_token_id": start_id(model.tokenizer),
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
        "pad_token_id": model.tokenizer.pad_id,
    }


def architecture(model: LanguageModel) -> Settings:
    """The model's config.json, without its token ids."""
    # For a qwen2 model, AutoTokenizer splits text by Qwen's pattern, whatever tokenizer.json says.
    pre_tokenizer = model.tokenizer.to_hugging_face().description()["pre_tokenizer"]
    splits_like_qwen = json.dumps(PATTERNS["qwen2"]) in json.dumps(pre_tokenizer)
    zero = modules_with_bias(model.params) - modules_using_bias(model.params)
    bases_type = model.card.get("source", {}).get("model_type")
    settings = to_settings(model.config, zero, None if splits_like_qwen else "qwen2", preferred=bases_type)
    if settings["model_type"] == "qwen2" and not splits_like_qwen:
        console.print(
            "Warning: load this tokenizer with PreTrainedTokenizerFast. AutoTokenizer gives other ids."
        )
    if FAMILIES[settings["model_type"]].always_tied and not model.config.tied_head:
        console.print(
            f"Warning: vLLM ignores the untied head of a {settings['model_type']} model. Use transformers."
        )
    return settings


def write_tokenizer(model: LanguageModel, folder: Path) -> None:
    """Write the tokenizer, so that transformers adds a start token only if the model expects one."""
    save_for_transformers(model.tokenizer, folder)
    converted, start = model.tokenizer.to_hugging_face(), start_id(model.tokenizer)
    pipeline = copy.copy(converted.pipeline)
    if model.adds_start and start is not None:
        pipeline.post_processor = start_each_text(str(pipeline.id_to_token(start)), start)
    elif converted.frame([]):
        pipeline.post_processor = None
    # Transformers 4 would also return token_type_ids, which `generate` refuses.
    settings = converted.settings | {"model_input_names": ["input_ids", "attention_mask"]}
    if not model.adds_start or start == converted.bos_id:  # other programs go by this key
        settings["add_bos_token"] = model.adds_start and start is not None
    HuggingFaceTokenizer(pipeline, settings).write_files(folder)


def _tensors(
    params: Params, settings: Settings, dtype: np.dtype, tower: Tower | None
) -> dict[str, StoredTensor]:
    tensors = checkpoint_tensors(settings, to_model_config(settings))
    flat = flatten_dict(params, sep="/")
    named = {path for tensor in tensors.values() for path in tensor.paths}

    def is_zero_bias(path: str) -> bool:
        return path.endswith("/bias") and not np.asarray(flat.get(path, 0)).any()

    if odd := sorted(path for path in named ^ set(flat) if not is_zero_bias(path)):
        raise UserError(
            f"The model's parameters and its config disagree on {odd[0]}. Export the decoder alone."
        )
    stored = {
        key: StoredTensor(tensor.shape, DTYPES[dtype.name], partial(tensor.join, flat, dtype))
        for key, tensor in tensors.items()
    }
    return tower.beside(stored) if tower else stored


def _write_weights(tensors: dict[str, StoredTensor], folder: Path, shard_bytes: int) -> None:
    shards: list[list[str]] = []
    room = 0
    for key, tensor in tensors.items():
        if tensor.nbytes > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(key)
        room -= tensor.nbytes

    places: dict[str, str] = {}
    for number, keys in enumerate(track(shards, "Exporting", len(shards)), 1):
        file = WEIGHTS if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_tensors({key: tensors[key].read() for key in keys}, folder / file)
        places |= dict.fromkeys(keys, file)
    if len(shards) > 1:
        total = sum(tensor.nbytes for tensor in tensors.values())
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": places})


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")
