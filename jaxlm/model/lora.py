"""Low-rank adaptation (LoRA; Hu et al. 2021): adding adapters to kernels, and merging them."""

import functools
import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import PRNGKeyArray
from pydantic import Field, PositiveFloat, PositiveInt

from jaxlm.config import Config, Names
from jaxlm.errors import UserError
from jaxlm.model.config import ModelConfig
from jaxlm.model.offload import fetched, is_offloaded, moved
from jaxlm.model.params import Params, matching

ADAPTERS = ("lora_a", "lora_b")


class LoraConfig(Config):
    """The size of LoRA's adapters, and the kernels that get one."""

    lora_rank: PositiveInt | None = None
    """Train low-rank additions to the kernels, and freeze the rest."""
    lora_alpha: PositiveFloat | None = None
    """The addition is scaled by this ÷ the rank. The rank if unset."""
    lora_targets: Names = Field(default=("attention", "mlp"), min_length=1)
    """Patterns of the kernels that get an addition."""


def add_adapters(params: Params, config: LoraConfig, key: PRNGKeyArray) -> Params:
    """Add two thin matrices beside each target kernel. The second is zero, so the model is unchanged."""
    if not config.lora_rank:
        if config.lora_alpha or config.lora_targets != LoraConfig().lora_targets:
            raise UserError(
                "LoRA has settings but no rank, so the whole model would learn. Set adapt.lora_rank."
            )
        return params
    flat = flatten_dict(params, sep="/")
    kernels = [name for name, leaf in flat.items() if name.endswith("/kernel") and leaf.ndim == 2]
    targets = sorted(matching(kernels, config.lora_targets, "lora_targets"))
    for inputs in {flat[name].shape[0] for name in targets}:  # one draw for each shape is quicker to compile
        numbers = [number for number, name in enumerate(targets) if flat[name].shape[0] == inputs]
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, np.array(numbers, np.uint32))
        drawn = jax.lax.map(functools.partial(jax.random.normal, shape=(inputs, config.lora_rank)), keys)
        for number, a in zip(numbers, jnp.unstack(drawn / math.sqrt(inputs)), strict=True):
            layer = targets[number].removesuffix("kernel")
            flat[layer + "lora_a"] = a
            flat[layer + "lora_b"] = jnp.zeros((config.lora_rank, flat[layer + "kernel"].shape[1]))
    return unflatten_dict(flat, sep="/")


def lora_scale(config: LoraConfig) -> float:
    return config.lora_alpha / config.lora_rank if config.lora_alpha and config.lora_rank else 1.0


def merge_adapters(params: Params, config: LoraConfig, *, donate: bool = False) -> Params:
    """Plain weights: each adapted kernel becomes W + scale·A·B, in float32.

    `donate` deletes each W once it is merged, so that the model is never in memory twice.
    """
    flat = flatten_dict(params, sep="/")
    for layer in adapted_layers(flat):
        kernel = flat[f"{layer}/kernel"]
        _merge(flat, layer, lora_scale(config))
        if donate:
            kernel.delete()
    return unflatten_dict(flat, sep="/")


def attach_adapters(params: Params, config: LoraConfig, model: ModelConfig) -> Params:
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
    kernel = flat[f"{layer}/kernel"]
    merged = fetched(kernel) + scale * jnp.dot(a, b, precision="highest")
    flat[f"{layer}/kernel"] = moved(merged, merged.dtype, kernel.sharding) if is_offloaded(kernel) else merged
