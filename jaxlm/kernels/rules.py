"""Which attention kernels to try, best first. The order is from measurements on an H100."""

import importlib.util
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxlm.kernels.check import AttentionShape

ON_BACK_END = {"gpu": ("cudnn_packed", "cudnn", "tokamax"), "tpu": ("splash",)}
FOR_CACHE = {"gpu": "cudnn_cached", "tpu": "splash_cached"}
SHORT_SEQUENCE = 512
"""Up to this length, attention is a small part of the work."""


def candidates(
    shapes: Sequence[AttentionShape], length: int, *, is_brief: bool, per_batch: bool
) -> list[str]:
    """`per_batch` allows a kernel that takes only some batches. Brief work does not repay its compiling."""
    if is_brief and length <= SHORT_SEQUENCE:
        return []
    allowed = {
        # Several hosts would have to agree on each batch, which makes every step wait.
        "cudnn_packed": _suits_cudnn(shapes) and per_batch and not is_brief and jax.process_count() == 1,
        "cudnn": _suits_cudnn(shapes),
        "tokamax": importlib.util.find_spec("tokamax") is not None,
    }
    return [name for name in ON_BACK_END.get(jax.default_backend(), ()) if allowed.get(name, True)]


def _suits_cudnn(shapes: Sequence[AttentionShape]) -> bool:
    return all(shape.dtype == jnp.bfloat16 and not shape.soft_cap for shape in shapes)
