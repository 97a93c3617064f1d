"""Choosing a model's attention kernel: by rule, and only among those that have passed their check."""

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Int

from jaxlm.errors import UserError
from jaxlm.kernels import rules
from jaxlm.kernels.check import AttentionShape, fault, fault_on_any_host
from jaxlm.kernels.fused_attention import FALLBACKS, sequences_that_fit
from jaxlm.model.config import ModelConfig
from jaxlm.progress import console

CHECKED_CAPACITY = 512


def choose_kernel(config: ModelConfig, length: int, *, per_batch: bool = False) -> str:
    """The kernel for sequences of this length. Every host must call this, outside `jit` and `jax.set_mesh`.

    It takes any batch, unless `per_batch` promises that each batch goes through `for_batch`.
    """
    shapes = attention_shapes(config)

    def why_not(name: str) -> str | None:
        return fault_on_any_host(name, shapes, length) or (
            why_not(FALLBACKS[name]) if name in FALLBACKS else None
        )

    if config.kernel != "auto":
        name: str = config.kernel if per_batch else for_batch(config, None).kernel
        cause = why_not(name)
        if cause:
            raise UserError(f'The {name} attention kernel {cause}. Set model.kernel to "auto" or "plain".')
        return name
    for name in rules.candidates(shapes, length, is_brief=config.layer_loop == "scan", per_batch=per_batch):
        cause = why_not(name)
        if cause is None:
            return name
        if jax.process_index() == 0:
            console.print(f"The {name} attention kernel {cause}, so it is not used.")
    return "plain"


def for_batch(config: ModelConfig, segment_ids: Int[np.ndarray, "batch time"] | None) -> ModelConfig:
    """The config itself if its kernel can read this batch, and else one whose kernel can read any.

    None stands for a batch that is not known. Each host gives its own part of the batch.
    """
    if config.kernel not in FALLBACKS:
        return config
    fits = segment_ids is not None and sequences_that_fit(config.kernel, np.asarray(segment_ids)).all()
    if segment_ids is not None and jax.process_count() > 1:
        fits = multihost_utils.process_allgather(np.array(fits)).all()
    return config if fits else config.model_copy(update={"kernel": FALLBACKS[config.kernel]})


def for_decoding(config: ModelConfig, on_one_device: bool) -> ModelConfig:
    """The config with a checked cache kernel. A user's attention may have shapes that no check has seen."""
    if not on_one_device:  # joined kernels would be split in the wrong places
        return config.model_copy(update={"kernel": "plain", "products": "separate"})
    name = rules.FOR_CACHE.get(jax.default_backend(), "plain")
    is_wanted = (
        config.kernel != "plain" and config.layer_loop != "scan" and "attention" not in config.own_parts
    )
    # Past the window, so that the check sees it cut keys off.
    window = config.window if config.window and config.window < config.context else 0
    capacity = CHECKED_CAPACITY * (1 + round(window / CHECKED_CAPACITY))
    is_right = is_wanted and fault(name, attention_shapes(config), capacity) is None
    return config.model_copy(update={"kernel": name if is_right else "plain"})


def attention_shapes(config: ModelConfig) -> list[AttentionShape]:
    """The attention shape of each kind of layer."""
    dtype, cap = config.compute_dtype, config.attention_soft_cap
    kinds = dict.fromkeys(
        (layer.num_kv_heads, layer.head_dim, layer.window) for layer in config.layer_configs
    )
    return [AttentionShape(config.heads, shared, size, dtype, window, cap) for shared, size, window in kinds]
