"""Random keys and weights for many layers at once, with the values that Flax would give one by one.

Each separate draw is a kernel to compile, which for a deep model takes a GPU minutes.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import struct
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, PRNGKeyArray

DRAWS = "draws"
"""The Flax collection in which `normal_param` describes its weights."""


@struct.dataclass
class Draw:
    std: float = struct.field(pytree_node=False)
    count: int = struct.field(pytree_node=False)
    """Among the keys that its module has asked for, from 1."""


def keys_for(key: PRNGKeyArray, requests: Sequence[tuple[Sequence[str], int]]) -> PRNGKeyArray:
    """For each (path, count), the key that the module at that path gets from that call of `make_rng`."""
    names = ("".join(path).encode() + count.to_bytes(-(-count.bit_length() // 8)) for path, count in requests)
    hashes = np.array([int.from_bytes(hashlib.sha1(name).digest()[:4]) for name in names], np.uint32)
    return jax.vmap(jax.random.fold_in, (None, 0))(key, hashes)


def normal_param(module: nn.Module, name: str, std: float, *shape: int) -> Array:
    """A parameter that starts from a normal distribution."""
    is_new = not module.has_variable("params", name)
    value = module.param(name, nn.initializers.normal(std), shape)
    if is_new and module.scope and module.is_mutable_collection(DRAWS):
        module.put_variable(DRAWS, name, Draw(std, module.scope.rng_counters["params"]))
    return value


def draw_together(variables: Any, key: PRNGKeyArray) -> dict[str, Any]:
    """The parameters from a traced `init`, with one loop for each shape in place of the separate draws."""
    params, groups = flatten_dict(variables["params"]), defaultdict(list)
    for path, draw in flatten_dict(variables.get(DRAWS, {})).items():
        groups[params[path].shape, draw.std].append((path, draw.count))
    for (shape, std), members in groups.items():
        keys = keys_for(key, [(path[:-1], count) for path, count in members])
        drawn = jax.lax.map(lambda key, shape=shape, std=std: nn.initializers.normal(std)(key, shape), keys)
        params |= zip((path for path, _ in members), jnp.unstack(drawn), strict=True)
    return unflatten_dict(params)
