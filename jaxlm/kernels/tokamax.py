"""Flash attention from tokamax, which takes each query's first key and skips the tiles before it."""

import importlib.util
from contextlib import suppress

import jax
import jax.numpy as jnp

from jaxlm.kernels.arrays import Keys, Queries
from jaxlm.kernels.documents import are_contiguous, document_starts
from jaxlm.kernels.masks import Mask


def ranged(queries: Queries, keys: Keys, values: Keys, mask: Mask) -> Queries:
    """Mosaic on Hopper or later, else Triton. Off a GPU it is tokamax's reference, which can be tested."""
    if importlib.util.find_spec("tokamax") is None:
        raise NotImplementedError("it needs `pip install tokamax`")
    from absl import flags
    from tokamax._src.ops.attention import api, base  # the public call takes documents only as a matrix

    flags.FLAGS.mark_as_parsed()  # or an older tokamax reads our command line as its own, and refuses it
    first_keys = document_starts(mask.segment_ids)
    if mask.window is not None:
        first_keys = jnp.maximum(first_keys, jnp.arange(queries.shape[2]) + 1 - mask.window)
    ranges = base.Mask(k_start=first_keys[:, None], is_causal=True)
    arrays = [array.swapaxes(1, 2) for array in (queries, keys, values)]
    for name in ("mosaic_gpu", "triton") if jax.default_backend() == "gpu" else ("xla",):
        with suppress(KeyError, NotImplementedError):
            mixed = api.IMPLEMENTATIONS[name](*arrays, mask=ranges, logits_soft_cap=mask.soft_cap)
            return jnp.where(are_contiguous(mask.segment_ids).all(), mixed.swapaxes(1, 2), jnp.nan)
    raise NotImplementedError("tokamax has no kernel for this GPU and shape")
