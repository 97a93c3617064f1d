"""Which attention kernel a model may use here."""

from jaxlm.kernels.check import AttentionShape, choose
from jaxlm.model.config import ModelConfig


def choose_kernel(config: ModelConfig, length: int) -> str:
    """The kernel for rows of this length. Every host must call this, outside `jit` and `jax.set_mesh`."""
    return choose(config.kernel, attention_shapes(config), length)


def attention_shapes(config: ModelConfig) -> list[AttentionShape]:
    """One for each kind of layer."""
    sizes = config.heads, config.num_kv_heads, config.head_dim
    windows = dict.fromkeys(layer.window for layer in config.layer_configs)
    return [
        AttentionShape(*sizes, config.compute_dtype, window, config.attention_soft_cap) for window in windows
    ]
