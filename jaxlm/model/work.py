"""Choosing between a scan over layers and unrolled layers, by the amount of work."""

from jaxlm.kernels.compiler import scan_costs
from jaxlm.kernels.memory import device_bytes
from jaxlm.model.config import ModelConfig

STACKED_SHARE = 1 / 8
"""Of a device's memory, the most that a scan's copy of the weights and the cache may take."""


def for_work(
    config: ModelConfig, tokens: int, *, calls: int = 1, training: bool = False, cached_tokens: int = 0
) -> ModelConfig:
    """The config with `layer_loop` settled: a scan, if that saves more compile time than it costs to run.

    The work is `tokens` in all, over so many `calls` of the model. `cached_tokens` is a cache's
    batch size × capacity. A `layer_loop` that is set already stays.
    """
    if config.layer_loop != "auto":
        return config
    costs, copies = scan_costs(), 2 if training else 1  # gradients are stacked too
    attention = 2 * config.width * config.head_dim * (config.heads + config.num_kv_heads)
    per_unit = (3 if config.is_gated else 2) * config.width
    stored = attention + per_unit * (config.experts * config.expert_dim if config.experts else config.mlp_dim)
    cached = 2 * cached_tokens * config.num_kv_heads * config.head_dim
    layer_bytes = (stored + 2 * cached) * config.compute_dtype.itemsize
    layer_flops = 2 * (attention + per_unit * config.active_mlp_dim) * tokens

    # A backward pass triples both sides alike.
    lost = (
        costs.slowdown * layer_flops / costs.flops_per_second + calls * layer_bytes / costs.bytes_per_second
    )
    pays = config.layers * lost < (config.layers - 2) * costs.compile_seconds  # a loop costs about a layer
    fits = config.layers * layer_bytes * copies <= STACKED_SHARE * device_bytes()
    return config.model_copy(update={"layer_loop": "scan" if pays and fits else "unrolled"})
