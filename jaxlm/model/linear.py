"""The linear layer."""

import math

from flax import linen as nn

from jaxlm.kernels.products import project
from jaxlm.model.config import ModelConfig


def dense(
    config: ModelConfig, features: int, name: str, *, bias: bool = False, residual: bool = False
) -> nn.Dense:
    """`residual` marks a layer that writes to the residual stream, and so starts smaller."""
    std = config.init_std / math.sqrt(2 * config.layers) if residual else config.init_std
    return nn.Dense(
        features,
        use_bias=bias or config.bias == "all",
        dtype=config.compute_dtype,
        kernel_init=nn.initializers.normal(std),
        dot_general=project,
        name=name,
    )
