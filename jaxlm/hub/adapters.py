"""Read a PEFT LoRA adapter, and merge it into its base's tensors as they are loaded."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxlm.errors import UserError
from jaxlm.hub.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, HEAD, StoredTensor, fetch, tensors_in
from jaxlm.hub.layer_settings import Settings, unsupported
from jaxlm.hub.vision import module_name, stored_name, text_name
from jaxlm.tokenizers.settings import read_json

PREFIX = "base_model.model."
# With these, an adapter is more than a change of weights, or belongs to other weights than its base's.
UNSUPPORTED = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias"),
    *("target_parameters", "trainable_token_indices", "use_bdlora", "use_qalora"),
)
PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
_FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")

Tensors = dict[str, StoredTensor]


@dataclass(frozen=True)
class Adapter:
    name: str | Path
    folder: Path
    settings: Settings
    """adapter_config.json."""

    @property
    def base(self) -> str | Path:
        """The model that it adapts. A relative path is tried from the adapter's folder and its parent too."""
        stated = self.settings.get("base_model_name_or_path")
        if not stated or not isinstance(stated, str):
            raise UserError(
                f"{self.name} is an adapter that names no base. "
                f"Put the base's folder or hub id under base_model_name_or_path in {ADAPTER_CONFIG}."
            )
        if self.settings.get("revision") not in (None, "main"):
            remedy = "Download that revision, name its folder as the base, and remove the key"
            raise unsupported(f"{self.name}/{ADAPTER_CONFIG}: revision", self.settings["revision"], remedy)
        places = (Path(stated), self.folder / stated, self.folder.parent / stated)
        return next((place for place in places if place.is_dir()), stated)

    def merged(self, base: Tensors, embedding: str) -> Tensors:
        """The base's tensors with the adapter applied. A tied head that it unties is among them."""
        factors, whole = self._tensors()
        tensors, is_tied = base | whole, HEAD not in base
        # PEFT adapts a vision tower's layers too, but text gives them no gradient, so B stays zero.
        for key in factors.keys() - {*base, HEAD}:
            if "B" in factors[key] and not factors[key]["B"].read().any():
                del factors[key]
        if spare := sorted({*whole, *factors} - {*base, HEAD}):
            raise UserError(
                f"{self.name} adapts {spare[0]}, which its base lacks in its text model. "
                "Check that it names the right base, or merge it in PEFT and save the whole model."
            )
        if is_tied and {HEAD, embedding} & {*whole, *factors}:
            # PEFT swaps a module in `modules_to_save` for a copy, so a tied head keeps the base's table.
            is_copy = embedding.split(".")[-2] in str(self.settings.get("modules_to_save"))
            tensors.setdefault(HEAD, base[embedding] if is_copy else tensors[embedding])
        for key, parts in factors.items():
            tensors[key] = self._with_update(key, tensors[key], parts)
        if is_tied and HEAD in tensors:
            follows = self.settings.get("ensure_weight_tying") and HEAD not in {*whole, *factors}
            if follows or np.array_equal(tensors[HEAD].read(), tensors[embedding].read()):
                del tensors[HEAD]
        return tensors

    def _tensors(self) -> tuple[dict[str, Tensors], Tensors]:
        """The low-rank factors by the tensor that they update, and the tensors that are stored whole."""
        path = fetch(self.name, [ADAPTER_WEIGHTS], show_progress=True) / ADAPTER_WEIGHTS
        if not path.exists():
            raise UserError(
                f"{self.name} has no {ADAPTER_WEIGHTS}, and jaxlm reads no pickles (.bin). "
                "Load the adapter in PEFT and call save_pretrained."
            )
        factors: dict[str, Tensors] = {}
        whole: Tensors = {}
        for key, tensor in tensors_in(path).items():
            key = text_name(key.removeprefix(PREFIX).replace(".base_layer.", "."))
            if found := _FACTOR.fullmatch(key):
                factors.setdefault(f"{found[1]}.weight", {})[found[2]] = tensor
            else:
                whole[key] = tensor
        return factors, whole

    def _with_update(self, key: str, weights: StoredTensor, parts: Tensors) -> StoredTensor:
        is_embedding = "embedding_A" in parts
        first, second = (parts.get("embedding_" * is_embedding + factor) for factor in "AB")
        # GPT-2 stores its kernels as [in, out]. PEFT goes by the module, whatever `fan_in_fan_out` says.
        transposed = is_embedding or key.startswith("transformer.h.")
        outputs, inputs = (*weights.shape, 0)[:2][:: -1 if transposed else 1]
        rank = first.shape[0] if first else 0
        if not (first and second and first.shape == (rank, inputs) and second.shape == (outputs, rank)):
            raise UserError(
                f"{self.name} has LoRA factors that do not fit {key}. Check that it names the right base."
            )
        patterns = self.settings.get("alpha_pattern") or {}
        module = key.removesuffix(".weight")
        names = module, module_name(module), stored_name(module)  # the last two in a multimodal base
        alphas = (
            alpha
            for pattern, alpha in patterns.items()
            if any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in names)
        )
        alpha = next(alphas, self.settings.get("lora_alpha", 8))
        scale = alpha / (rank**0.5 if self.settings.get("use_rslora") else rank)
        factors = {"A": first, "B": second, "magnitude": parts.get("magnitude_vector")}
        return replace(weights, read=partial(_updated, weights, factors, scale, transposed))


def read_adapter(name: str | Path, folder: Path) -> Adapter | None:
    """The folder's adapter, if it has one. One that cannot be merged is refused by name."""
    if not (folder / ADAPTER_CONFIG).exists():
        return None
    settings = read_json(folder / ADAPTER_CONFIG)
    allowed: dict[str, list[Any]] = {
        "peft_type": ["LORA"],
        "init_lora_weights": [*PLAIN_INITIALISATIONS, None],
    }
    allowed |= {key: [None, False, []] for key in UNSUPPORTED}
    for key, values in allowed.items():
        if settings.get(key) not in values:
            remedy = "Merge the adapter in PEFT, and save the whole model"
            raise unsupported(f"{name}/{ADAPTER_CONFIG}: {key}", settings.get(key), remedy)
    return Adapter(name, folder, settings)


def _updated(
    base: StoredTensor, factors: Mapping[str, StoredTensor | None], scale: float, transposed: bool
) -> Float[np.ndarray, "_ _"]:
    """W + scale · BA in float32. DoRA then gives each output's weights a learnt norm."""
    read = {name: tensor.read().astype(np.float32) for name, tensor in factors.items() if tensor}
    weights = base.read().astype(np.float32)
    weights = (weights.T if transposed else weights) + scale * read["B"] @ read["A"]
    if "magnitude" in read:
        weights *= read["magnitude"].reshape(-1, 1) / np.linalg.norm(weights, axis=1, keepdims=True)
    return weights.T if transposed else weights
