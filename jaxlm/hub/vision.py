"""Multimodal checkpoints: the text model inside one, and the towers that an export carries along.

A tower, for vision or audio, is never loaded. A model's card says where it lies, for an export to copy.
"""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from jaxlm.errors import UserError
from jaxlm.hub.files import CONFIG, HEAD, INDEX, StoredTensor, fetch, stored_tensors
from jaxlm.hub.fp8 import dequantised, without_fp8
from jaxlm.hub.layer_settings import Settings, unsupported
from jaxlm.model import LanguageModel, ModelConfig
from jaxlm.progress import console
from jaxlm.tokenizers.settings import read_json


class Multimodal(NamedTuple):
    """One multimodal `model_type`."""

    name: str
    """Of its class in transformers, before `ForConditionalGeneration`."""
    text_defaults: Settings
    """What transformers assumes where its `text_config` is silent."""
    has_old_names: bool = False
    """Whether its tensors are published as `language_model.model.…`, and not `model.language_model.…`."""


_GEMMA3_TEXT = {
    "model_type": "gemma3_text",
    "vocab_size": 262_208,
    "max_position_embeddings": 131_072,
    "num_hidden_layers": 26,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
}
MULTIMODAL = {
    "gemma3": Multimodal("Gemma3", _GEMMA3_TEXT, has_old_names=True),
    "gemma4": Multimodal("Gemma4", {"model_type": "gemma4_text"}),
    "gemma4_unified": Multimodal("Gemma4Unified", {"model_type": "gemma4_unified_text"}),
    "mistral3": Multimodal("Mistral3", {"model_type": "mistral"}, has_old_names=True),
    "ministral3": Multimodal("Mistral3", {"model_type": "ministral3"}, has_old_names=True),
    "qwen3_5": Multimodal("Qwen3_5", {"model_type": "qwen3_5_text"}),
}
IMAGE_ROPE_KEYS = ("mrope_section", "mrope_interleaved")
"""They say which channels rotate by an image's height and width. Text has one position for all."""
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
USAGE = """from transformers import AutoModelForImageTextToText, AutoTokenizer

model = AutoModelForImageTextToText.from_pretrained("path/to/this/folder")
tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")"""
_OUTER_KEYS = ("tie_word_embeddings", "eos_token_id", "quantization_config", "auto_map")
_KEPT_KEYS = ("mtp_", "mamba_", "use_bidirectional_attention")
"""Of `text_config`. They are about images, or about the draft head `mtp`, which is carried like a tower."""
_TOWER = re.compile(
    r"(model\.)?((vision|audio)_tower|multi_modal_projector|embed_(vision|audio)|vision_embedder|visual|mtp)\."
)
_TEXT = re.compile(r"^(model\.)?language_model\.(model\.)?")

Tensors = dict[str, StoredTensor]


def is_multimodal(settings: Settings) -> bool:
    return str(settings.get("model_type")) in MULTIMODAL and "text_config" in settings


def text_settings(settings: Settings) -> Settings:
    """The config.json that the checkpoint's text model would have on its own."""
    if not is_multimodal(settings):
        return settings
    text = settings["text_config"]
    if not isinstance(text, dict):
        raise unsupported("text_config", text, "Give a table")
    cap = text.get("final_logit_softcapping")
    if cap and settings["model_type"] == "gemma3":  # transformers applies it only without the tower
        raise unsupported("text_config.final_logit_softcapping", cap)
    outer = {key: settings[key] for key in _OUTER_KEYS if settings.get(key) is not None}
    return MULTIMODAL[settings["model_type"]].text_defaults | text | outer


def text_name(key: str) -> str:
    """A tensor's name in the text model alone, from either of transformers' layouts."""
    return HEAD if key.endswith(f"language_model.{HEAD}") else _TEXT.sub("model.", key)


def stored_name(key: str) -> str:
    """A text tensor's name in a multimodal checkpoint."""
    return f"language_model.{key}"


def module_name(key: str) -> str:
    """Its name in the multimodal model once transformers has loaded it, which PEFT goes by."""
    return re.sub(r"^model\.", "model.language_model.", key)


def text_tensors(stored: Tensors, config: ModelConfig) -> Tensors:
    return {text_name(key): each for key, each in stored.items() if not _is_carried(key, config)}


def _is_carried(key: str, config: ModelConfig) -> bool:
    """Whether a tensor is a tower's, or is the unused key or value of a layer that shares them."""
    unused = re.search(r"\.layers\.(\d+)\.self_attn\.[kv]_", key)
    return bool(_TOWER.match(key) or (unused and int(unused[1]) in config.kv_sources))


def tower_address(name: str | Path) -> str:
    path = Path(name).expanduser()
    return str(path.resolve() if path.is_dir() else name)


@dataclass(frozen=True)
class Tower:
    folder: Path
    settings: Settings
    """The whole checkpoint's config.json."""
    tensors: Tensors

    def beside(self, text: Tensors) -> Tensors:
        """The tensors of the whole checkpoint, named as its family is published."""
        if not MULTIMODAL[self.settings["model_type"]].has_old_names:
            return {module_name(key): each for key, each in text.items()} | self.tensors
        tower = {key.removeprefix("model."): each for key, each in self.tensors.items()}
        return {stored_name(key): each for key, each in text.items()} | tower

    def around(self, text: Settings) -> Settings:
        """The config.json of a checkpoint with this tower and another text model."""
        shared = ("tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id", "torch_dtype")
        outer = {key: value for key, value in self.settings.items() if key not in ("dtype", "_name_or_path")}
        inner = {key: value for key, value in text.items() if key != "architectures"}
        outer["architectures"] = [MULTIMODAL[outer["model_type"]].name + "ForConditionalGeneration"]
        theirs = self.settings["text_config"]
        inner |= {key: value for key, value in theirs.items() if key.startswith(_KEPT_KEYS)}
        if inner["pad_token_id"] is None:  # Gemma 4 reads it in the place of an image
            inner["pad_token_id"] = theirs.get("pad_token_id")
        rope = theirs.get("rope_parameters") or theirs.get("rope_scaling") or {}
        if for_images := {key: rope[key] for key in IMAGE_ROPE_KEYS if key in rope}:
            plain = {key: text[key] for key in ("rope_theta", "partial_rotary_factor")}
            inner["rope_parameters"] = {"rope_type": "default"} | plain | for_images
        return outer | {key: text[key] for key in (*shared, "transformers_version")} | {"text_config": inner}

    def copy_processor(self, folder: Path) -> None:
        for file in PROCESSOR_FILES:
            if (self.folder / file).exists():
                shutil.copyfile(self.folder / file, folder / file)


def tower_of(model: LanguageModel, text: Settings) -> Tower | None:
    """The tower of the model's base, if it had one. `text` is the config.json of the model alone."""
    address = model.card.get("source", {}).get("vision_tower")
    if not address:
        return None
    try:
        return _read_tower(address, text, model.config)
    except UserError as error:
        console.print(f"Warning: the export is text only, without its base's vision tower. {error}")
        return None


def _read_tower(address: str, text: Settings, config: ModelConfig) -> Tower:
    folder = fetch(address, [CONFIG, INDEX, *PROCESSOR_FILES])
    settings: dict[str, Any] = read_json(folder / CONFIG)
    theirs = text_settings(settings)
    if not is_multimodal(settings) or any(
        theirs.get(key) != text[key] for key in ("model_type", "hidden_size")
    ):
        raise UserError(f"{address} no longer holds a tower that fits this model.")
    stored = dequantised(stored_tensors(address, folder), theirs)
    tensors = {key: each for key, each in stored.items() if _is_carried(key, config)}
    return Tower(folder, without_fp8(settings), tensors)
