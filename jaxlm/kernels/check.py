"""Checks of fused attention against plain attention, made once for a device, library versions and shape."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from jaxlm.kernels.attention import attend, cached_attention
from jaxlm.kernels.compiler import compiler_options
from jaxlm.kernels.fused_attention import CAN_SOFT_CAP, FOR_PROMPTS, sequences_that_fit
from jaxlm.kernels.masks import Mask
from jaxlm.kernels.products import full_precision
from jaxlm.storage.files import cache_folder, write_text

SegmentIds = Int[np.ndarray, "batch length"]

LONGEST_SEQUENCE = 2048
"""The longest sequence that a check tries, beyond the window."""
LIBRARIES = ("jax", "jaxlib", "libtpu", "tokamax", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13")


class AttentionShape(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    dtype: jnp.dtype
    window: int | None = None
    soft_cap: float | None = None


def tolerance(dtype: DTypeLike) -> float:
    """Rounding to bfloat16 costs about 0.005 and to TF32 about 0.001. A wrong mask costs far more."""
    return 1e-4 if dtype == jnp.float32 else 0.03


def difference(found: Any, expected: Any, least_scale: float = 1e-30) -> float:
    """The worst over two trees' arrays, each as a share of its largest expected entry. NaN stays NaN."""

    def relative(one: Any, other: Any) -> float:
        one, other = np.asarray(one, np.float64), np.asarray(other, np.float64)
        return np.abs(one - other).max() / max(least_scale, np.abs(other).max())

    return float(np.max(jax.tree.leaves(jax.tree.map(relative, found, expected))))


def fault(name: str, shapes: Sequence[AttentionShape], length: int) -> str | None:
    """Why the kernel may not be used on this host, or None if it may."""
    if name == "plain":
        return None
    if name not in CAN_SOFT_CAP and any(shape.soft_cap for shape in shapes):
        return "cannot soft-cap its scores"
    try:
        error = np.max([_remembered_error(name, shape, length) for shape in shapes])
    except Exception as refusal:  # drivers and compilers refuse a shape in many ways
        return f"does not run here ({first_line(refusal)})"
    return None if error <= tolerance(shapes[0].dtype) else f"differs from the plain one by {error:.2%}"


def fault_on_any_host(name: str, shapes: Sequence[AttentionShape], length: int) -> str | None:
    mine = fault(name, shapes, length)
    if name != "plain" and multihost_utils.process_allgather(np.array(mine is not None)).any():
        return mine or "failed its check on another host"
    return None


def kernel_error(name: str, shape: AttentionShape, length: int) -> float:
    """The worst difference from plain float32, in the output or a gradient. Padding need only be finite."""
    length = min(length, LONGEST_SEQUENCE + (shape.window or 0))
    errors, fused = [], _jitted(name)
    for mask in _cached_masks(shape, length) if name in FOR_PROMPTS else _masks(name, shape, length):
        batch, time = mask.segment_ids.shape
        arrays = _inputs(shape, batch, time, length)
        found = fused(mask, *arrays)
        expected = _plain(mask, *(array.astype(np.float32) for array in arrays))
        errors.append(difference(found, expected, least_scale=1))
    return float(np.max(errors))


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200].rstrip(".")


def _remembered_error(name: str, shape: AttentionShape, length: int) -> float:
    """A refusal to run raises, and so is not remembered: it may have been for lack of memory."""
    key = hashlib.sha256(repr((_environment(), name, shape, length)).encode()).hexdigest()
    path = cache_folder() / "kernels" / f"{name}-{key[:32]}"
    with suppress(OSError, ValueError):
        return float(path.read_text())
    error = kernel_error(name, shape, length)
    with suppress(OSError):  # a home that cannot be written only costs the check again
        write_text(path, repr(error))
    return error


@functools.cache
def _environment() -> tuple[Any, ...]:
    """All that a check's outcome depends on besides the shape: the device, its libraries, and this code."""
    device = jax.local_devices()[0]
    versions = [[each.version for each in metadata.distributions(name=name)] for name in LIBRARIES]
    code = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))
    return device.device_kind, device.client.platform_version, versions, code.hexdigest()


def _jitted(name: str) -> Callable[..., list[Array]]:
    """A program that gives the output, and without a cache three gradients, in the model's layout."""

    def run(mask: Mask, cotangent: Array, *inputs: Array) -> list[Array]:
        def attention(*inputs: Array) -> Array:
            queries, keys, values = (array.swapaxes(1, 2) for array in inputs)
            form = cached_attention if name in FOR_PROMPTS else attend
            mixed = form(name, queries, keys, values, mask).swapaxes(1, 2)
            return mixed * (mask.segment_ids != 0)[:, :, None, None]

        with full_precision(cotangent.dtype):
            if mask.slots is not None:
                return [attention(*inputs)]
            output, backward = jax.vjp(attention, *inputs)
            return [output, *backward(cotangent)]

    return jax.jit(run, compiler_options=compiler_options())


_plain = _jitted("plain")


def _inputs(shape: AttentionShape, batch: int, time: int, keys: int) -> list[np.ndarray]:
    """A cotangent, queries, keys and values. Large queries make one key too many or too few show."""
    random = np.random.default_rng(0)
    sizes = [(time, shape.heads, 1), (time, shape.heads, 2), *[(keys, shape.kv_heads, 1)] * 2]
    return [
        (scale * random.standard_normal((batch, length, heads, shape.head_size), "f")).astype(shape.dtype)
        for length, heads, scale in sizes
    ]


def _masks(name: str, shape: AttentionShape, length: int) -> list[Mask]:
    batches = [rows for rows in _edge_case_batches(length) if sequences_that_fit(name, rows).all()]
    return [Mask(jnp.asarray(rows, jnp.int32), None, shape.window, shape.soft_cap) for rows in batches]


def _edge_case_batches(length: int) -> list[SegmentIds]:
    """Batches of one document a sequence, of a few, and of very many."""
    index = np.arange(length)
    whole, is_real = np.ones(length, int), index <= 0.9 * length
    starts = [0, 1, length // 7, length * 3 // 5]  # the first document is one token
    four = np.searchsorted(starts, index, side="right")
    pairs = (whole, whole * is_real), (whole, four * is_real), (four, 1 + index // 3)
    return [np.array(pair) for pair in pairs]


def _cached_masks(shape: AttentionShape, capacity: int) -> list[Mask]:
    """A token, some drafts and a prompt, for caches that are empty, part filled, nearly full, and done.

    With a window, each also goes into a ring: the third sequence passes its end, for the second time.
    """
    masks = []
    for time in (1, 8, -(-capacity // 2)):
        real = np.arange(time) >= np.array([0, time // 2, 0, time])[:, None]
        lengths = np.array([0, capacity // 3, capacity - time, 5])[:, None]
        slots = jnp.asarray(np.where(real, lengths + real.cumsum(axis=1) - 1, capacity), jnp.int32)
        masks.append(Mask(jnp.asarray(real, jnp.int32), slots, shape.window, shape.soft_cap))
        if shape.window and shape.window + time <= capacity:
            later = np.array([0, 0, capacity + time // 2 + 1, 0])[:, None]
            ring = Mask(masks[-1].segment_ids, slots + later, ring=capacity)
            masks.append(ring.for_layer(shape.window, shape.soft_cap))
    return masks
