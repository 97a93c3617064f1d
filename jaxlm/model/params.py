"""The tree of parameters, and its subsets by path, such as `layer_0/mlp/up/kernel`."""

import fnmatch
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, Int, UInt32

from jaxlm.errors import UserError
from jaxlm.model.offload import fetched
from jaxlm.storage import fingerprint

Params = dict[str, Any]
VOCABULARY_TABLES = ("embedding", "head", "per_layer_embedding")


def without(params: Params, names: frozenset[str]) -> Params:
    """The tree less the leaves at these paths."""
    kept = {name: leaf for name, leaf in flatten_dict(params, sep="/").items() if name not in names}
    return unflatten_dict(kept, sep="/")


def overlay(params: Params, changed: Params) -> Params:
    """The tree with the leaves of `changed` in place of its own."""
    return unflatten_dict(flatten_dict(params) | flatten_dict(changed))


def matching(names: Sequence[str], patterns: Sequence[str], setting: str) -> set[str]:
    """The paths that match a glob over whole steps, such as `mlp`, `layer_[0-3]` or `attention/query`."""
    matched: set[str] = set()
    for pattern in patterns:
        found = {name for name in names if fnmatch.fnmatchcase(f"/{name}/", f"*/{pattern}/*")}
        if not found:
            examples = ", ".join(dict.fromkeys([*names[:3], *names[-2:]]))
            raise UserError(
                f"adapt.{setting}: {pattern!r} matches no parameter. Their names are like {examples}."
            )
        matched |= found
    return matched


def weights_fingerprint(params: Params, mantissa_bits: int = 23) -> str:
    """A hash of the weights, summed on the devices in integers so that it is the same on any mesh.

    With 7 `mantissa_bits`, float32 weights and their bfloat16 rounding have the same one.
    """
    dropped = np.int32(23 - mantissa_bits)
    # Part by part, so that all layers share one program.
    sums = jax.device_get({name: _checksums(part, dropped) for name, part in params.items()})
    return fingerprint({name: int(total) for name, total in flatten_dict(sums, sep="/").items()})


@jax.jit
def _checksums(params: Params, dropped_bits: Int[Array, ""]) -> Params:
    def checksum(leaf: Float[Array, "..."]) -> UInt32[Array, ""]:
        bits, dropped = fetched(leaf).astype(jnp.float32).view(jnp.uint32), dropped_bits.astype(jnp.uint32)
        to_nearest_even = ((1 << dropped) - 1 + (bits >> dropped & 1) * (dropped > 0)) >> 1
        bits = bits + to_nearest_even >> dropped << dropped
        places = sum(
            jax.lax.broadcasted_iota(jnp.uint32, leaf.shape, axis) << 12 * axis for axis in range(leaf.ndim)
        )
        return jnp.sum((bits ^ bits >> 15) * (2 * places + 1), dtype=jnp.uint32)

    return jax.tree.map(checksum, params)
