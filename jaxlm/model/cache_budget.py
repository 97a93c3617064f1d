"""How many sequences to generate at once, so that their key-value cache leaves room for the weights."""

from jaxlm.data import bucket
from jaxlm.kernels.memory import device_bytes
from jaxlm.model.cache import cache_bytes
from jaxlm.model.config import ModelConfig

CACHE_SHARE = 1 / 5
"""Of a device's memory. A cache that grows or forks is held twice for a moment."""


def sequences_at_once(config: ModelConfig, tokens: int, most: int, memory: float | None = None) -> int:
    """Up to `most` sequences of so many tokens, on a device with this `memory`, or else on this one."""
    each = cache_bytes(config, min(bucket(tokens), config.context))
    return max(1, min(most, int(CACHE_SHARE * (memory or device_bytes()) / max(1, each))))
