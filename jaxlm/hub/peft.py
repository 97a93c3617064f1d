"""Export LoRA's factors as an adapter folder that PEFT loads."""

from collections.abc import Collection
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from jaxlm.errors import UserError
from jaxlm.hub import save
from jaxlm.hub.adapters import PREFIX
from jaxlm.hub.card import CARD, card_text
from jaxlm.hub.destination import exporting
from jaxlm.hub.families import BARE_PARAMETERS, FAMILIES
from jaxlm.hub.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, GENERATION_CONFIG, HEAD, write_tensors
from jaxlm.hub.settings import Settings, to_model_config
from jaxlm.hub.tensors import Tensor, checkpoint_tensors
from jaxlm.hub.vision import module_name
from jaxlm.model import LanguageModel
from jaxlm.storage import write_text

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
        tensors[HEAD] = next(each for each in tensors.values() if each.paths == ("embedding",))
    if "vision_tower" in model.card.get("source", {}):
        tensors = {module_name(key): each for key, each in tensors.items()}
    # A router is no linear layer in transformers, and is small.
    whole = _whole_modules(tensors, {*changed, *(path for path in factors if "/router/" in path)})

    arrays, ranks = {}, {}
    for key, tensor in tensors.items():
        module = key.rpartition(".")[0]
        if module in whole:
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
    with exporting(folder) as scratch:
        save.write_json(scratch / GENERATION_CONFIG, save.token_ids(model) | dict(model.sampling))
        save.write_tokenizer(model, scratch)
        write_tensors({PREFIX + key: each for key, each in arrays.items()}, scratch / ADAPTER_WEIGHTS)
        text = card_text(
            model, folder.name, settings["architectures"][0], "peft", _usage(model, base, changed)
        )
        write_text(scratch / CARD, text)
        save.write_json(scratch / ADAPTER_CONFIG, config)
    return config


def _whole_modules(tensors: dict[str, Tensor], changed: set[str]) -> set[str]:
    keys = {
        path: key
        for key, each in tensors.items()
        if each.expert is None and not key.endswith(BARE_PARAMETERS)
        for path in each.paths
    }
    if unplaced := sorted(changed - keys.keys()):
        raise UserError(
            f"{unplaced[0]} was trained, and a PEFT adapter has no place for it. Export the model."
        )
    return {key.rpartition(".")[0] for key, each in tensors.items() if changed.intersection(each.paths)}


def _joined_factors(tensor: Tensor, factors: Factors) -> tuple[np.ndarray, np.ndarray]:
    """A and B for a tensor. In a fused projection, the ranks add up and B is block-diagonal."""
    firsts, seconds, bounds = [], [], tensor.bounds
    for index, path in enumerate(tensor.paths):
        if path in factors:
            firsts.append(factors[path][0])
            margins = bounds[index], bounds[-1] - bounds[index + 1]
            seconds.append(np.pad(factors[path][1], ((0, 0), margins)))
    return np.concatenate(firsts, axis=1), np.concatenate(seconds)


def _usage(model: LanguageModel, base: str | None, changed: Collection[str]) -> str:
    name = base if base and not Path(base).is_absolute() else "path/to/the/base"
    has_tower = "vision_tower" in model.card.get("source", {})
    auto = "AutoModelForImageTextToText" if has_tower else "AutoModelForCausalLM"
    lines = [
        "from peft import PeftModel",
        f"from transformers import {auto}, AutoTokenizer\n",
        f'base = {auto}.from_pretrained("{name}")',
        *[f"base.resize_token_embeddings({model.config.vocab_dim})"] * ("embedding" in changed),
        'model = PeftModel.from_pretrained(base, "path/to/this/folder")',
        'tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")',
    ]
    return "\n".join(lines)
