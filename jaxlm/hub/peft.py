"""LoRA's adapters to a folder that PEFT loads."""

import shutil
from collections.abc import Collection
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from safetensors.numpy import save_file

from jaxlm.errors import UserError
from jaxlm.hub import save
from jaxlm.hub.card import CARD, card_text
from jaxlm.hub.families import FAMILIES
from jaxlm.hub.files import GENERATION_CONFIG
from jaxlm.hub.settings import Settings, to_model_config
from jaxlm.hub.tensors import Tensor, checkpoint_tensors
from jaxlm.model import LanguageModel
from jaxlm.storage import atomic, write_text

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX, HEAD = "base_model.model", "lm_head"
Factors = dict[str, tuple[np.ndarray, np.ndarray]]
"""A and B, by the path of the kernel that they add to."""


def export_adapter(
    model: LanguageModel,
    factors: Factors,
    scale: float,
    changed: Collection[str],
    base: str | None,
    folder: Path,
    dtype: str,
) -> Settings:
    """Write the adapters, the modules with a `changed` parameter, and the tokenizer. Returns the config.

    The model's weights are merged ones. `base` is its base's name in transformers, if that has one.
    """
    settings, params = save.architecture(model), flatten_dict(model.params, sep="/")
    tensors = checkpoint_tensors(settings, to_model_config(settings))
    if model.config.tied_head:  # PEFT replaces one module at a time, and would leave the head the old table
        tensors[f"{HEAD}.weight"] = next(each for each in tensors.values() if each.paths == ("embedding",))
    # A router is no linear layer in transformers, and is small.
    whole = _whole_modules(tensors, {*changed, *(path for path in factors if "/router/" in path)})

    arrays, ranks = {}, {}
    for key, tensor in tensors.items():
        if (module := key.rpartition(".")[0]) in whole:
            arrays[key] = tensor.join(params, jnp.dtype(dtype))
        elif factors.keys() & tensor.paths:
            first, second = _joined_factors(tensor, factors)
            ranks[module] = len(second)
            for name, factor in ("lora_A", first), ("lora_B", second):
                arrays[f"{module}.{name}.weight"] = np.ascontiguousarray(factor.T, jnp.dtype(dtype))
    if not ranks:
        raise UserError(
            "Every adapted layer was trained whole too, so PEFT has no adapter. Export the model."
        )

    rank = min(ranks.values())
    wider = {module: each for module, each in ranks.items() if each != rank}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": scale * rank,
        "rank_pattern": wider,
        "alpha_pattern": {module: scale * each for module, each in wider.items()},
        "fan_in_fan_out": not FAMILIES[settings["model_type"]].transposed,
        "target_modules": list(ranks),
        "modules_to_save": sorted(whole) or None,
    }
    with atomic(folder) as scratch:
        save.write_json(scratch / GENERATION_CONFIG, save.token_ids(model) | dict(model.sampling))
        save.write_tokenizer(model, scratch)
        save_file(
            {f"{PREFIX}.{key}": each for key, each in arrays.items()}, scratch / WEIGHTS, {"format": "pt"}
        )
        shutil.copymode(scratch / GENERATION_CONFIG, scratch / WEIGHTS)
        text = card_text(
            model, folder.name, settings["architectures"][0], "peft", _usage(model, base, changed)
        )
        write_text(scratch / CARD, text)
        save.write_json(scratch / CONFIG, config)
    return config


def _whole_modules(tensors: dict[str, Tensor], changed: set[str]) -> set[str]:
    keys = {path: key for key, each in tensors.items() if each.expert is None for path in each.paths}
    if homeless := sorted(changed - keys.keys()):
        raise UserError(
            f"{homeless[0]} was trained, and a PEFT adapter has no place for it. Export the model."
        )
    return {key.rpartition(".")[0] for key, each in tensors.items() if changed.intersection(each.paths)}


def _joined_factors(tensor: Tensor, factors: Factors) -> tuple[np.ndarray, np.ndarray]:
    """Where our kernels stand side by side in one of theirs, the ranks add up and B is block-diagonal."""
    firsts, seconds, size = [], [], tensor.part_shape[-1]
    for index, path in enumerate(tensor.paths):
        if path in factors:
            firsts.append(factors[path][0])
            margins = index * size, (len(tensor.paths) - 1 - index) * size
            seconds.append(np.pad(factors[path][1], ((0, 0), margins)))
    return np.concatenate(firsts, axis=1), np.concatenate(seconds)


def _usage(model: LanguageModel, base: str | None, changed: Collection[str]) -> str:
    name = base if base and not Path(base).is_absolute() else "path/to/the/base"
    lines = [
        "from peft import PeftModel",
        "from transformers import AutoModelForCausalLM, AutoTokenizer\n",
        f'base = AutoModelForCausalLM.from_pretrained("{name}")',
        *[f"base.resize_token_embeddings({model.config.vocab_dim})"] * ("embedding" in changed),
        'model = PeftModel.from_pretrained(base, "path/to/this/folder")',
        'tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")',
    ]
    return "\n".join(lines)
