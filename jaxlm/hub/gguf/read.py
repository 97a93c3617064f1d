"""Open a GGUF file as a model: its config, its tokenizer and its dequantised weights."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from jaxlm.errors import UserError
from jaxlm.hub.gguf import gemma4
from jaxlm.hub.gguf.architectures import read_settings
from jaxlm.hub.gguf.keys import END_IDS, OWN_KEY, SAMPLING
from jaxlm.hub.gguf.tensors import ROPE_FACTORS, Tensor, Weights, read_parameters, rope_factors
from jaxlm.hub.gguf.vocabulary import read_pipeline
from jaxlm.model import LanguageModel, ModelConfig, Params
from jaxlm.tokenizers.hugging_face import NAMED_TEMPLATES, HuggingFaceTokenizer
from jaxlm.tokenizers.settings import with_document_start

_LLAMA3_ROPE = {"low_frequency_factor": 1, "high_frequency_factor": 4, "original_context": 8192}
_ROLES = {"bos_token": "bos_token_id", "eos_token": "eos_token_id", "pad_token": "padding_token_id"}

Metadata = dict[str, Any]


@dataclass(frozen=True)
class GGUFFile:
    path: Path
    metadata: Metadata
    config: ModelConfig
    tokenizer: HuggingFaceTokenizer
    parameters: dict[str, Callable[[], Weights]]
    """A reader for each parameter's path."""

    def model(self, config: ModelConfig, params: Params) -> LanguageModel:
        metadata, own = self.metadata, _own(self.metadata)
        ends = tuple(dict.fromkeys(metadata[key] for key in END_IDS if key in metadata))
        by_default = metadata.get("tokenizer.ggml.model") == "llama"
        adds_start = own.get("adds_start", metadata.get("tokenizer.ggml.add_bos_token", by_default))
        sampling = {name: metadata[key] for name, key in SAMPLING.items() if key in metadata}
        licence = {
            name: metadata.get(f"general.{name.replace('_', '.')}")
            for name in ("license", "license_name", "license_link")
        }
        card = {name: value for name, value in licence.items() if value} | {"base": self.path.name}
        return LanguageModel(
            config, params, self.tokenizer, ends, adds_start, own.get("sampling", sampling), card
        )


class _Reader(gguf.GGUFReader):
    def __setattr__(self, name: str, value: Any) -> None:
        """It slices the file twice for each token, and a plain view slices faster than a memmap."""
        super().__setattr__(name, np.asarray(value) if isinstance(value, np.memmap) else value)


def is_gguf(name: str | Path) -> bool:
    """Whether MODEL names a GGUF file. The id of a hub repository may end in .gguf too."""
    path = Path(name).expanduser()
    return path.suffix.lower() == ".gguf" and (path.is_file() or (len(path.parts) != 2 and not path.is_dir()))


def read_gguf(name: str | Path) -> GGUFFile:
    """Read the header. Whatever llama.cpp would compute otherwise than the decoder is refused by name."""
    path = Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"There is no file {name}. Check the path.")
    try:
        reader = _Reader(path)
        metadata = {key: _shortest(field.contents()) for key, field in reader.fields.items()}
    except (ValueError, LookupError, OverflowError) as error:
        raise UserError(f"{name} is damaged, cut short or not GGUF ({error}). Fetch it again.") from error
    if metadata.get("split.count", 0) > 1:
        raise UserError(f"{name} is one part of a split file. Join the parts with llama-gguf-split --merge.")
    tensors = {
        each.name: Tensor(tuple(each.shape.tolist()[::-1]), partial(_dequantised, path, each))
        for each in reader.tensors
    }
    try:
        kind = str(metadata.get("general.architecture"))
        stated = {
            key.removeprefix(f"{kind}."): each for key, each in metadata.items() if key.startswith(f"{kind}.")
        }
        config, architecture = read_settings(kind, stated, tensors, len(metadata["tokenizer.ggml.tokens"]))
        if ROPE_FACTORS in tensors and kind != gemma4.NAME:
            config = _with_rope_scaling(
                config, tensors[ROPE_FACTORS].read(), _own(metadata).get("rope_scaling")
            )
        return GGUFFile(
            path, metadata, config, _tokenizer(metadata), read_parameters(config, architecture, tensors)
        )
    except KeyError as error:
        raise UserError(
            f"{name} lacks {error}. Give a whole model, not an adapter or an importance matrix."
        ) from error
    except UserError as error:
        raise UserError(f"{name}: {error}") from error


def _shortest(value: Any) -> Any:
    """A float32 as the decimal that it was written from, such as 1e-05."""
    return float(str(np.float32(value))) if isinstance(value, float) else value


def _own(metadata: Metadata) -> dict[str, Any]:
    return json.loads(metadata.get(OWN_KEY, "{}"))


def _dequantised(path: Path, tensor: gguf.ReaderTensor) -> Weights:
    try:
        return np.array(gguf.dequantize(np.asarray(tensor.data), tensor.tensor_type), np.float32)
    except NotImplementedError as error:
        raise UserError(
            f"{path} holds {tensor.tensor_type.name}, which jaxlm cannot read. Use another type."
        ) from error


def _with_rope_scaling(config: ModelConfig, factors: Weights, stated: dict[str, Any] | None) -> ModelConfig:
    scaling = stated or _LLAMA3_ROPE | {"factor": float(factors.max())}
    config = ModelConfig.parse(config.model_dump() | {"rope_scaling": scaling})
    if factors.shape != (config.head_dim // 2,) or not np.allclose(rope_factors(config), factors, rtol=1e-4):
        raise UserError(f"its {ROPE_FACTORS} is not Llama 3's scaling. Use the model's Hugging Face folder.")
    return config


def _tokenizer(metadata: Metadata) -> HuggingFaceTokenizer:
    stated = {key.removeprefix("tokenizer.ggml."): each for key, each in metadata.items()}
    prefix = "tokenizer.chat_template"
    named = {
        key.removeprefix(f"{prefix}."): each for key, each in metadata.items() if key.startswith(f"{prefix}.")
    }
    templates = {"chat_template": metadata.get(prefix), NAMED_TEMPLATES: named}
    settings = {key: each for key, each in templates.items() if each}
    pipeline, own_roles = read_pipeline(stated), _own(metadata).get("roles")
    if own_roles is not None:
        return HuggingFaceTokenizer(pipeline, settings | own_roles)
    roles = {role: pipeline.id_to_token(stated[key]) for role, key in _ROLES.items() if key in stated}
    tokenizer = HuggingFaceTokenizer(pipeline, settings | roles)
    return tokenizer if stated.get("add_bos_token") else with_document_start(tokenizer)
