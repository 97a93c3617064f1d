"""Vocabulary expansion: first values for the embeddings of new tokens."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlm.model import Params
from jaxlm.model.params import VOCABULARY_TABLES


def grow_vocabulary(params: Params, pieces: Mapping[int, Sequence[int]], vocab_size: int) -> Params:
    """Grow the embedding tables. Each new token starts as the mean of its old pieces."""
    new = np.array([id for id, parts in pieces.items() for _ in parts], np.int32)
    old = np.array([part for parts in pieces.values() for part in parts], np.int32)
    weights = np.array([1 / len(parts) for parts in pieces.values() for _ in parts], np.float32)

    def grow(table: Float[Array, "vocab width"]) -> Float[Array, "new_vocab width"]:
        # Spare ones take the mean, as zeros would outbid real tokens, whose logits are often negative.
        grown = jnp.pad(table, ((0, vocab_size - len(table)), (0, 0)), mode="mean")
        return grown.at[new].set(0).at[new].add(table[old] * weights[:, None])

    return params | {name: grow(params[name]) for name in VOCABULARY_TABLES if name in params}
