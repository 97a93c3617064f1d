"""Changing a model that exists: new embedding rows, frozen parameters and LoRA."""

import fnmatch
import math
from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxlm.errors import UserError
from jaxlm.model import ModelConfig, Params
from jaxlm.train.config import AdaptConfig

VOCABULARY_TABLES = ("embedding", "head")
ADAPTERS = ("lora_a", "lora_b")


def grow_vocabulary(params: Params, pieces: Mapping[int, Sequence[int]], vocab_size: int) -> Params:
    """Each new token's row starts as the mean of the rows of its old pieces."""
    new = np.array([id for id, parts in pieces.items() for _ in parts], np.int32)
    old = np.array([part for parts in pieces.values() for part in parts], np.int32)
    weights = np.array([1 / len(parts) for parts in pieces.values() for _ in parts], np.float32)

    def grow(table: Float[Array, "vocab width"]) -> Float[Array, "new_vocab width"]:
        # Spare rows take the mean: a row of zeros would outbid real tokens, whose logits are often negative.
        grown = jnp.pad(table, ((0, vocab_size - len(table)), (0, 0)), mode="mean")
        return grown.at[new].set(0).at[new].add(table[old] * weights[:, None])

    return params | {name: grow(params[name]) for name in VOCABULARY_TABLES if name in params}


def add_adapters(params: Params, config: AdaptConfig, key: PRNGKeyArray) -> Params:
    """Two thin matrices beside each target kernel. The second is zero, so the model starts unchanged."""
    if not config.lora_rank:
        if config.lora_alpha or config.lora_targets != AdaptConfig().lora_targets:
            raise UserError(
                "LoRA has settings but no rank, so the whole model would learn. Set adapt.lora_rank."
            )
        return params
    flat = flatten_dict(params, sep="/")
    kernels = [name for name, leaf in flat.items() if name.endswith("/kernel") and leaf.ndim == 2]
    for index, name in enumerate(sorted(_matching(kernels, config.lora_targets, "lora_targets"))):
        (inputs, outputs), layer = flat[name].shape, name.removesuffix("kernel")
        a = jax.random.normal(jax.random.fold_in(key, index), (inputs, config.lora_rank))
        flat[layer + "lora_a"] = a / math.sqrt(inputs)
        flat[layer + "lora_b"] = jnp.zeros((config.lora_rank, outputs))
    return unflatten_dict(flat, sep="/")


def lora_scale(config: AdaptConfig) -> float:
    return config.lora_alpha / config.lora_rank if config.lora_alpha and config.lora_rank else 1.0


def merge_adapters(params: Params, config: AdaptConfig) -> Params:
    """Plain weights: each adapted kernel becomes W + scale·A·B, in float32."""
    flat = flatten_dict(params, sep="/")
    for layer in adapted_layers(flat):
        _merge(flat, layer, lora_scale(config))
    return unflatten_dict(flat, sep="/")


def attach_adapters(params: Params, config: AdaptConfig, model: ModelConfig) -> Params:
    """The same model as the merged one, in the form from which `Linear` computes x·W + scale·(x·A)·B.

    A part of the user's may use its kernels in any way, so those are merged.
    """
    flat = flatten_dict(params, sep="/")
    for layer in adapted_layers(flat):
        roles = {"block", *(step.rpartition("_")[2] for step in layer.split("/"))}
        if roles & model.own_parts.keys():
            _merge(flat, layer, lora_scale(config))
        else:
            flat[f"{layer}/lora_scale"] = lora_scale(config)
    return unflatten_dict(flat, sep="/")


def adapted_layers(names: Iterable[str]) -> list[str]:
    return [name.removesuffix("/lora_a") for name in names if name.endswith("/lora_a")]


def _merge(flat: Params, layer: str, scale: float) -> None:
    a, b = (flat.pop(f"{layer}/{name}") for name in ADAPTERS)
    flat[f"{layer}/kernel"] = flat[f"{layer}/kernel"] + scale * jnp.dot(a, b, precision="highest")


def narrow_frozen(params: Params, frozen: frozenset[str], dtype: DTypeLike) -> Params:
    """Frozen matrices take no small updates, so they need no more bits than the products that read them."""
    flat = flatten_dict(params, sep="/")
    narrow = [name for name in frozen if flat[name].ndim > 1 and "/router/" not in name]  # it is float32
    return unflatten_dict(flat | {name: flat[name].astype(dtype) for name in narrow}, sep="/")


def frozen_names(params: Params, config: AdaptConfig) -> frozenset[str]:
    """Paths such as `layer_0/mlp/up/kernel`. With LoRA, all but the adapters are frozen."""
    names = set(flatten_dict(params, sep="/"))
    frozen = _matching(sorted(names), config.freeze, "freeze")
    if config.lora_rank:
        frozen |= {name for name in names if not name.endswith(ADAPTERS)}
    if config.unfreeze and not frozen:
        raise UserError(
            "adapt.unfreeze does nothing while nothing is frozen. Add adapt.freeze='*' to train only it."
        )
    frozen -= _matching(sorted(names), config.unfreeze or (), "unfreeze")
    if frozen == names:
        raise UserError("Every parameter is frozen, so nothing would learn. Narrow adapt.freeze.")
    return frozenset(frozen)


def without(params: Params, names: frozenset[str]) -> Params:
    kept = {name: leaf for name, leaf in flatten_dict(params, sep="/").items() if name not in names}
    return unflatten_dict(kept, sep="/")


def overlay(params: Params, changed: Params) -> Params:
    return unflatten_dict(flatten_dict(params) | flatten_dict(changed))


def _matching(names: Sequence[str], patterns: Sequence[str], setting: str) -> set[str]:
    """A pattern is a glob over whole steps of a path: `mlp`, `layer_[0-3]` or `attention/query`."""
    matched: set[str] = set()
    for pattern in patterns:
        found = {name for name in names if fnmatch.fnmatchcase(f"/{name}/", f"*/{pattern}/*")}
        if not found:
            examples = ", ".join(dict.fromkeys([*names[:3], *names[-2:]]))
            raise UserError(
                f"adapt.{setting}: {pattern!r} matches no parameter. Their names are like {examples}."
            )
        matched |= found
    return matched
