"""A fused kernel is used only once it has matched the plain one, on this hardware and at this shape."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Array, Int

from jaxlm.errors import UserError
from jaxlm.kernels.attention import plain_attention
from jaxlm.kernels.fused_attention import CAN_SOFT_CAP, Kernel, fused_attention
from jaxlm.kernels.masks import Mask
from jaxlm.progress import console

NATIVE = {"gpu": "cudnn", "tpu": "splash"}
TOLERANCE = 0.03
"""Rounding to bfloat16 costs about 0.005, and a wrong mask far more."""
LONGEST_ROW = 2048
"""Of the check, beyond the window."""


class AttentionShape(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    dtype: jnp.dtype
    window: int | None = None
    soft_cap: float | None = None


def choose(wanted: str, shapes: Sequence[AttentionShape], length: int) -> str:
    """One kernel for all of these shapes, on which all hosts agree."""
    name = NATIVE.get(jax.default_backend(), "plain") if wanted == "auto" else wanted
    if name == "plain" or (fault := _fault_on_any_host(name, shapes, length)) is None:
        return name
    if wanted != "auto":
        raise UserError(f'The {name} attention kernel {fault}. Set model.kernel to "auto" or "plain".')
    console.print(f"The {name} attention kernel {fault}, so the plain one is used.")
    return "plain"


def kernel_error(name: str, shape: AttentionShape, length: int) -> float:
    """The worst difference from plain float32, in the output or a gradient, over its largest entry."""
    length = min(length, LONGEST_ROW + (shape.window or 0))
    mask = Mask(_awkward_rows(length), window=shape.window, soft_cap=shape.soft_cap)
    random = np.random.default_rng(0)

    def draw(heads: int, scale: float = 1) -> Array:
        return jnp.asarray(random.normal(0, scale, (2, heads, length, shape.head_size)), shape.dtype)

    def outputs(kernel: Kernel, mask: Mask, cotangent: Array, *inputs: Array) -> list[Array]:
        output, backward = jax.vjp(lambda q, k, v: kernel(q, k, v, mask), *inputs)
        return [array.astype(jnp.float32) for array in (output, *backward(cotangent))]

    # Large queries make attention sharp, so that one key too many or too few shows.
    arrays = [draw(shape.heads), draw(shape.heads, 2), draw(shape.kv_heads), draw(shape.kv_heads)]
    run = jax.jit(outputs, static_argnums=0)
    found = jax.device_get(run(functools.partial(fused_attention, name), mask, *arrays))
    with jax.default_matmul_precision("highest"):
        expected = jax.device_get(
            run(plain_attention, mask, *(array.astype(jnp.float32) for array in arrays))
        )
    pairs = zip(found, expected, strict=True)
    return float(np.max([np.abs(one - other).max() / max(1, np.abs(other).max()) for one, other in pairs]))


def _awkward_rows(length: int) -> Int[Array, "2 length"]:
    """One whole document; and four that start anywhere, the first a single token, followed by padding."""
    index = np.arange(length)
    packed = np.searchsorted([0, 1, length // 7, length * 3 // 5], index, side="right")
    return jnp.asarray([np.ones(length), np.where(index <= 0.9 * length, packed, 0)], jnp.int32)


def _fault_on_any_host(name: str, shapes: Sequence[AttentionShape], length: int) -> str | None:
    if name not in CAN_SOFT_CAP and any(shape.soft_cap for shape in shapes):
        return "cannot soft-cap its scores"
    try:
        error = np.max([kernel_error(name, shape, length) for shape in shapes])
        fault = None if error <= TOLERANCE else f"differs from the plain one by {error:.1%}"
    except Exception as refusal:  # drivers and compilers refuse a shape in many ways
        cause = str(refusal).strip().partition("\n")[0][:200].rstrip(".")
        fault = f"does not run here ({cause})"
    if multihost_utils.process_allgather(np.array(fault is not None)).any():
        return fault or "failed its check on another host"
    return None
