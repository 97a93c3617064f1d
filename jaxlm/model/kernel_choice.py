"""Which attention kernel a model may use here."""

from jaxlm.kernels.check import AttentionShape, choose, choose_for_cache
from jaxlm.model.config import ModelConfig


def choose_kernel(config: ModelConfig, length: int) -> str:
    """The kernel for rows of this length. Every host must call this, outside `jit` and `jax.set_mesh`."""
    return choose(config.kernel, attention_shapes(config), length)


def for_decoding(config: ModelConfig, on_one_device: bool) -> ModelConfig:
    """With a checked kernel for the cache. A user's attention may have shapes that no check has seen."""
    may_fuse = on_one_device and config.kernel != "plain" and "attention" not in config.own_parts
    kernel = choose_for_cache(tuple(attention_shapes(config))) if may_fuse else "plain"
    # To join the weights anew for each token would take longer than to read them.
    return config.model_copy(update={"kernel": kernel, "products": "separate"})


def attention_shapes(config: ModelConfig) -> list[AttentionShape]:
    """One for each kind of layer."""
    sizes = config.heads, config.num_kv_heads, config.head_dim
    windows = dict.fromkeys(layer.window for layer in config.layer_configs)
    return [
        AttentionShape(*sizes, config.compute_dtype, window, config.attention_soft_cap) for window in windows
    ]
