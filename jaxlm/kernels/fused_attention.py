"""Fused attention for accelerators. Trust one only after `choose_kernel` has checked it."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array

from jaxlm.errors import UserError
from jaxlm.kernels import cudnn, tokamax
from jaxlm.kernels.arrays import Kernel, Keys, Queries
from jaxlm.kernels.documents import are_contiguous, opens_document
from jaxlm.kernels.masks import Mask
from jaxlm.kernels.mesh import split
from jaxlm.kernels.slots import write_slots

TILE = 128
"""Sequences are padded to a multiple of this."""


def splash(queries: Queries, keys: Keys, values: Keys, mask: Mask) -> Queries:
    """JAX's flash attention for TPUs. Elsewhere it is interpreted, which lets it be tested."""
    from jax.experimental.pallas.ops.tpu import splash_attention as tpu

    _, heads, time, head_size = queries.shape
    shape, tile = (time, time), math.gcd(time, 4 * TILE)
    band = tpu.CausalMask(shape) if mask.window is None else tpu.LocalMask(shape, (mask.window - 1, 0), 0)
    tiles = tpu.BlockSizes(
        block_q=tile, block_kv=tile, block_q_dkv=tile, block_kv_dkv=tile, block_q_dq=tile, block_kv_dq=tile
    )

    def run(*arguments: object, interpret: bool = False) -> Queries:
        kernel = tpu.make_splash_mha_single_device(
            tpu.MultiHeadMask([band] * heads),
            block_sizes=tiles,
            attn_logits_soft_cap=mask.soft_cap,
            interpret=interpret,
        )
        return jax.vmap(kernel)(*arguments)

    arguments = (queries * head_size**-0.5, keys, values, tpu.SegmentIds(mask.segment_ids, mask.segment_ids))
    return jax.lax.platform_dependent(*arguments, tpu=run, default=functools.partial(run, interpret=True))


FUSED: dict[str, Kernel] = {
    "cudnn": cudnn.masked,
    "cudnn_causal": cudnn.causal,
    "cudnn_packed": cudnn.packed,
    "tokamax": tokamax.ranged,
    "splash": splash,
}
FOR_PROMPTS = {"cudnn_cached": "cudnn_causal", "splash_cached": "splash"}
"""The kernels for a cache, each with the one that reads its prompts. The engine chooses, and no config."""
FOR_STEPS: dict[str, Kernel] = {"cudnn_cached": cudnn.cached}
CAN_SOFT_CAP = {"splash", "splash_cached", "tokamax"}
FALLBACKS = {"cudnn_packed": "cudnn", "cudnn_causal": "cudnn"}
"""The kernels that take only some batches, each with one that takes all. The host chooses, since a
branch on the device made an H100's attention 1.7 to 7 times slower."""


def sequences_that_fit(name: str, segment_ids: Any) -> Any:
    """For each sequence, whether the kernel can read it. Takes NumPy or JAX arrays."""
    xp = segment_ids.__array_namespace__()
    padded = xp.pad(segment_ids, ((0, 0), (0, -segment_ids.shape[1] % TILE)))
    opens = opens_document(padded)
    if name == "cudnn_causal":
        return ~(opens & (padded != 0))[:, 1:].any(axis=1)
    if name == "cudnn_packed":
        return (opens.sum(axis=1) <= cudnn.most_documents(padded.shape[1])) & are_contiguous(padded)
    return xp.ones(len(padded), bool)


def unless_misread(name: str, hidden: Array, segment_ids: Array) -> Array:
    """The hidden states, with NaN for each sequence that the kernel could not read."""
    if name not in FALLBACKS:
        return hidden
    return jnp.where(sequences_that_fit(name, segment_ids)[:, None, None], hidden, jnp.nan)


def fused_attention(name: str, queries: Queries, keys: Keys, values: Keys, mask: Mask) -> Queries:
    if mask.soft_cap and name not in CAN_SOFT_CAP:
        raise UserError(f"The {name} kernel cannot soft-cap attention. Use the plain one.")
    time = queries.shape[2]
    extra = (0, -time % TILE)
    padded = [jnp.pad(array, ((0, 0), (0, 0), extra, (0, 0))) for array in (queries, keys, values)]
    mask = dataclasses.replace(mask, segment_ids=jnp.pad(mask.segment_ids, ((0, 0), extra)))
    return _on_each_device(FUSED[name], padded[0], padded[1], padded[2], mask)[:, :, :time]


def prompt_attention(name: str, queries: Queries, keys: Keys, values: Keys, mask: Mask) -> Queries:
    """Prefill by a training kernel: with each query at its slot, the cache is one causal document."""
    assert mask.slots is not None
    (batch, heads, _, head_size), capacity = queries.shape, keys.shape[2]
    placed = write_slots(jnp.zeros((batch, heads, capacity, head_size), queries.dtype), queries, mask.slots)
    whole_rows = dataclasses.replace(mask, segment_ids=jnp.ones((batch, capacity), jnp.int32), slots=None)
    mixed = fused_attention(name, placed, keys, values, whole_rows)
    return jnp.take_along_axis(mixed, mask.slots[:, None, :, None], axis=2, mode="clip")


def _on_each_device(kernel: Kernel, queries: Queries, keys: Keys, values: Keys, mask: Mask) -> Queries:
    """XLA cannot split a foreign kernel, so this splits sequences and heads over the current mesh."""
    if not jax.sharding.get_abstract_mesh().auto_axes:
        return kernel(queries, keys, values, mask)

    (rows, _), (heads, devices) = split("batch", queries.shape[0]), split("heads", queries.shape[1])
    # Where a group of queries spans devices, each of them needs a copy of the group's keys.
    copies = devices // math.gcd(devices, keys.shape[1])
    keys, values = jnp.repeat(keys, copies, axis=1), jnp.repeat(values, copies, axis=1)
    spec = PartitionSpec(rows, heads)
    return jax.shard_map(
        kernel, in_specs=(spec, spec, spec, PartitionSpec(rows)), out_specs=spec, check_vma=False
    )(queries, keys, values, mask)
