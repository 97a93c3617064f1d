"""A fused kernel is used only once it has matched the plain one, on this hardware and at this shape."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from jaxlm.errors import UserError
from jaxlm.kernels.attention import attend
from jaxlm.kernels.fused_attention import CAN_SOFT_CAP, FOR_PROMPTS
from jaxlm.kernels.masks import Mask
from jaxlm.kernels.products import full_precision
from jaxlm.kernels.timing import Call, fastest
from jaxlm.progress import console

Rows = Int[np.ndarray, "batch length"]

CANDIDATES = {
    "gpu": ["cudnn", "cudnn_causal", "cudnn_packed", "tokamax", "plain"],
    "tpu": ["splash", "plain"],
}
FOR_CACHE = {"gpu": "cudnn_cached", "tpu": "splash_cached"}
LONGEST_ROW = 2048
"""Of the check, beyond the window."""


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


def choose(
    wanted: str, shapes: Sequence[AttentionShape], length: int, rows: Callable[[], Rows] | None = None
) -> str:
    """The fastest right kernel for all of these shapes, on which all hosts agree.

    `rows()` gives the segment ids of one device's batch, since where documents end decides what is skipped.
    """
    if wanted != "auto":
        if fault := fault_on_any_host(wanted, shapes, length):
            raise UserError(f'The {wanted} attention kernel {fault}. Set model.kernel to "auto" or "plain".')
        return wanted
    right = []
    for name in CANDIDATES.get(jax.default_backend(), ["plain"]):
        if (fault := fault_on_any_host(name, shapes, length)) is None:
            right.append(name)
        elif jax.process_index() == 0:
            console.print(f"The {name} attention kernel {fault}, so it is passed over.")
    if len(right) == 1:
        return right[0]
    segment_ids = rows() if rows else np.tile(_edge_case_rows(length)[1], (2, 1))
    return fastest("Attention", {name: _forward_and_backward(name, shapes, segment_ids) for name in right})


@functools.cache
def choose_for_cache(shapes: tuple[AttentionShape, ...]) -> str:
    """For decoding on one device. It is not timed, so that a seed gives the same reply in every process."""
    name = FOR_CACHE.get(jax.default_backend(), "plain")
    return "plain" if _fault(name, shapes, 512) else name


def fault_on_any_host(name: str, shapes: Sequence[AttentionShape], length: int) -> str | None:
    fault = _fault(name, shapes, length)
    if name != "plain" and multihost_utils.process_allgather(np.array(fault is not None)).any():
        return fault or "failed its check on another host"
    return None


def kernel_error(name: str, shape: AttentionShape, length: int) -> float:
    """The worst difference from plain float32, in the output or a gradient. Padding need only be finite."""
    length = min(length, LONGEST_ROW + (shape.window or 0))
    errors, fused = [], _jitted(name)
    for mask in _cached_masks(shape, length) if name in FOR_PROMPTS else _masks(shape, length):
        batch, time = mask.segment_ids.shape
        arrays = _inputs(shape, batch, time, length)
        found = fused(mask, *arrays)
        expected = _plain(mask, *(array.astype(jnp.float32) for array in arrays))
        errors.append(difference(found, expected, least_scale=1))
    return float(np.max(errors))


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200].rstrip(".")


def _fault(name: str, shapes: Sequence[AttentionShape], length: int) -> str | None:
    if name == "plain":
        return None
    if name not in CAN_SOFT_CAP and any(shape.soft_cap for shape in shapes):
        return "cannot soft-cap its scores"
    try:
        error = np.max([kernel_error(name, shape, length) for shape in shapes])
    except Exception as refusal:  # drivers and compilers refuse a shape in many ways
        return f"does not run here ({first_line(refusal)})"
    return None if error <= tolerance(shapes[0].dtype) else f"differs from the plain one by {error:.2%}"


def _jitted(name: str) -> Callable[..., list[Array]]:
    """Gives the output, and without a cache three gradients. Arrays lie as the model's projections do."""

    def run(mask: Mask, cotangent: Array, *inputs: Array) -> list[Array]:
        def attention(*inputs: Array) -> Array:
            queries, keys, values = (array.swapaxes(1, 2) for array in inputs)
            mixed = attend(name, queries, keys, values, mask).swapaxes(1, 2)
            return mixed * (mask.segment_ids != 0)[:, :, None, None]

        with full_precision(cotangent.dtype):
            if mask.slots is not None:
                return [attention(*inputs)]
            output, backward = jax.vjp(attention, *inputs)
            return [output, *backward(cotangent)]

    return jax.jit(run)


_plain = _jitted("plain")


def _forward_and_backward(name: str, shapes: Sequence[AttentionShape], segment_ids: Rows) -> Call:
    batch, length = segment_ids.shape
    masks = [Mask(jnp.asarray(segment_ids, jnp.int32), None, each.window, each.soft_cap) for each in shapes]
    inputs, run = _inputs(shapes[0], batch, length, length), _jitted(name)
    return lambda: [run(mask, *inputs) for mask in masks]


def _inputs(shape: AttentionShape, batch: int, time: int, keys: int) -> list[Array]:
    """A cotangent, queries, keys and values. Large queries make one key too many or too few show."""
    random = np.random.default_rng(0)
    sizes = [(time, shape.heads, 1), (time, shape.heads, 2), *[(keys, shape.kv_heads, 1)] * 2]
    return [
        jnp.asarray(scale * random.standard_normal((batch, length, heads, shape.head_size), "f"), shape.dtype)
        for length, heads, scale in sizes
    ]


def _masks(shape: AttentionShape, length: int) -> list[Mask]:
    return [
        Mask(jnp.asarray(rows, jnp.int32), None, shape.window, shape.soft_cap)
        for rows in _edge_case_rows(length)
    ]


def _edge_case_rows(length: int) -> list[Rows]:
    """Batches that take each of a kernel's branches: of one document a row, of a few, and of very many."""
    index = np.arange(length)
    whole, is_real = np.ones(length, int), index <= 0.9 * length
    starts = [0, 1, length // 7, length * 3 // 5]  # the first document is one token
    four = np.searchsorted(starts, index, side="right")
    pairs = (whole, whole * is_real), (whole, four * is_real), (four, 1 + index // 3)
    return [np.array(pair) for pair in pairs]


def _cached_masks(shape: AttentionShape, capacity: int) -> list[Mask]:
    """A token, some drafts and a prompt, for rows that are empty, partly filled, nearly full, and done."""
    masks = []
    for time in (1, 8, -(-capacity // 2)):
        real = np.arange(time) >= np.array([0, time // 2, 0, time])[:, None]
        lengths = np.array([0, capacity // 3, capacity - time, 5])[:, None]
        slots = jnp.asarray(np.where(real, lengths + real.cumsum(axis=1) - 1, capacity), jnp.int32)
        masks.append(Mask(jnp.asarray(real, jnp.int32), slots, shape.window, shape.soft_cap))
    return masks
