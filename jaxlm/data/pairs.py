"""Batches of preference pairs. Each row's documents 1 and 2 are a pair, chosen first; so are 3 and 4."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxlm.data.batch import Array, Batch


class PreferenceBatch(NamedTuple):
    """A `Batch`, with what the reference model makes of it."""

    inputs: Int[Array, "batch time"]
    labels: Int[Array, "batch time"]
    positions: Int[Array, "batch time"]
    segment_ids: Int[Array, "batch time"]
    weights: Float[Array, "batch time"]
    reference: Float[Array, "batch documents"]
    """The log-probability of each document's scored labels. 0 past a row's last document."""


def most_documents(length: int) -> int:
    """In a row of pairs: each document has a prompt and a reply, so two tokens at least."""
    return 2 * ((length + 1) // 4)


def document_keys(batch: Batch, row: int) -> list[str]:
    """A hash of each document of a row, which is the same wherever that document is packed."""
    inputs, labels, _, segment_ids, weights = (np.asarray(array[row]) for array in batch)
    keys = []
    for segment in range(1, segment_ids.max() + 1):
        (places,) = np.nonzero(segment_ids == segment)
        used = slice(places[0], places[weights[places] != 0][-1] + 1)
        content = b"".join(array[used].astype("<i4").tobytes() for array in (inputs, labels, weights))
        keys.append(hashlib.blake2b(content, digest_size=12).hexdigest())
    return keys


def with_reference(batch: Batch, reference: Mapping[str, float]) -> PreferenceBatch:
    rows, length = batch.inputs.shape
    log_probs = np.zeros((rows, most_documents(length)), np.float32)
    for row in range(rows):
        keys = document_keys(batch, row)
        log_probs[row, : len(keys)] = [reference[key] for key in keys]
    return PreferenceBatch(*batch, log_probs)
