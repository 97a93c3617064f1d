"""Which parameters are frozen, and the precision that they are held in."""

import jax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import DTypeLike

from jaxlm.errors import UserError
from jaxlm.model import Params
from jaxlm.model.lora import ADAPTERS
from jaxlm.model.offload import fetched
from jaxlm.model.params import matching
from jaxlm.model.quantization import Quantized, quantize
from jaxlm.model.stowing import can_stow
from jaxlm.train.config import AdaptConfig


def frozen_names(params: Params, config: AdaptConfig) -> frozenset[str]:
    """The paths of the frozen parameters. With LoRA, all but the adapters are frozen."""
    names = set(flatten_dict(params, sep="/"))
    frozen = matching(sorted(names), config.freeze, "freeze")
    if config.lora_rank:
        frozen |= {name for name in names if not name.endswith(ADAPTERS)}
    if config.unfreeze and not frozen:
        raise UserError(
            "adapt.unfreeze does nothing while nothing is frozen. Add adapt.freeze='*' to train only it."
        )
    frozen -= matching(sorted(names), config.unfreeze or (), "unfreeze")
    if frozen == names:
        raise UserError("Every parameter is frozen, so nothing would learn. Narrow adapt.freeze.")
    return frozenset(frozen)


def narrow_frozen(params: Params, frozen: frozenset[str], dtype: DTypeLike) -> Params:
    """Cast frozen matrices to the compute dtype. They take no small updates, so they need no more bits."""
    flat = flatten_dict(params, sep="/")
    narrow = [name for name in frozen if flat[name].ndim > 1 and "/router/" not in name]  # it is float32
    cast = {name: flat[name].astype(dtype) for name in narrow if not isinstance(flat[name], Quantized)}
    return unflatten_dict(flat | cast, sep="/")


def quantize_frozen(params: Params, frozen: frozenset[str], bits: int) -> Params:
    """Quantise the layers' frozen matrices, one at a time. All of the result is on the device."""
    flat = flatten_dict(params, sep="/")
    for name, leaf in flat.items():
        if isinstance(leaf, Quantized):
            continue
        is_packed = name in frozen and can_stow(name) and leaf.shape[-2] % 2 == 0
        flat[name] = jax.block_until_ready(quantize(leaf, bits)) if is_packed else fetched(leaf)
    return unflatten_dict(flat, sep="/")
