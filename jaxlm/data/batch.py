"""`Batch`: the five arrays in which token sequences reach a model, and how they are made from ids."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

if TYPE_CHECKING:
    import jax

    Array = jax.Array | np.ndarray
else:  # the text tools use this package, and never load JAX
    Array = Any


class Batch(NamedTuple):
    inputs: Int[Array, "batch time"]
    labels: Int[Array, "batch time"]
    """The token that follows each input. The loss also takes several for each, along a last axis."""
    positions: Int[Array, "batch time"]
    """Counts from 0 in each sequence and each document."""
    segment_ids: Int[Array, "batch time"]
    """Numbers a sequence's documents from 1. Padding is 0."""
    weights: Float[Array, "batch time"]
    """0 where the label is not scored, and otherwise 1 as a rule."""


def shift(
    tokens: Int[Array, "*batch time+1"],
    documents: Int[Array, "*batch time+1"],
    scored: Shaped[Array, "*batch time+1"] | None = None,
) -> Batch:
    """Turn sequences of T+1 tokens into inputs and labels. Takes NumPy or JAX arrays, under `jit` too.

    `documents` numbers each token's document, with 0 for padding. `scored` is false for prompts, or holds
    each token's real-valued weight as a label.
    """
    xp = documents.__array_namespace__()
    owners = documents[..., :-1]
    segment_ids = xp.where(owners != 0, xp.cumsum(_opens_run(owners) & (owners != 0), axis=-1), 0)
    weights = xp.where(loss_mask(documents), 1 if scored is None else scored[..., 1:], 0)
    return Batch(
        inputs=tokens[..., :-1].astype(np.int32),
        labels=tokens[..., 1:].astype(np.int32),
        positions=positions_in_document(owners),
        segment_ids=segment_ids.astype(np.int32),
        weights=weights.astype(np.float32),
    )


def loss_mask(
    documents: Int[Array, "*batch time+1"], scored: Bool[Array, "*batch time+1"] | None = None
) -> Bool[Array, "*batch time"]:
    """Whether each label is scored: it is in its input's document, and is neither padding nor prompt."""
    follows = (documents[..., 1:] == documents[..., :-1]) & (documents[..., 1:] != 0)
    return follows if scored is None else follows & (scored[..., 1:] != 0)


def positions_in_document(documents: Int[Array, "*batch time"]) -> Int[Array, "*batch time"]:
    xp = documents.__array_namespace__()
    index = xp.arange(documents.shape[-1])
    starts = xp.maximum.accumulate(xp.where(_opens_run(documents), index, 0), axis=documents.ndim - 1)
    return xp.where(documents != 0, index - starts, 0).astype(np.int32)


def _opens_run(values: Int[Array, "*batch time"]) -> Bool[Array, "*batch time"]:
    xp = values.__array_namespace__()
    return xp.diff(values, axis=-1, prepend=values[..., :1] - 1) != 0


def bucket(length: int, smallest: int = 16) -> int:
    """The power of two that holds `length`. Each distinct shape costs a compilation."""
    return max(smallest, 1 << (int(length) - 1).bit_length())
