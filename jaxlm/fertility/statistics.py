"""The Gini coefficient, Rényi efficiency and the paired bootstrap."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

DRAWS_AT_ONCE = 2**22


def gini(values: ArrayLike) -> float:
    """The Gini coefficient: half the mean absolute difference between two values, over their mean."""
    return float(gini_of_rows(np.asarray(values, float)))


def gini_of_rows(values: Float[np.ndarray, "... n"]) -> Float[np.ndarray, "..."]:
    n = values.shape[-1]
    return np.sort(values) @ (2 * np.arange(1, n + 1) - n - 1) / (n * values.sum(-1))


def renyi_efficiency(counts: ArrayLike, alpha: float = 2.5, types: int | None = None) -> float | None:
    """The Rényi entropy of token counts over the most that `types` allow: by default, the observed ones."""
    seen = np.asarray(counts, float)
    seen = seen[seen > 0]
    types = types or len(seen)
    if not len(seen) or types < 2:
        return None
    logs = np.log(seen / seen.sum())
    entropy = -np.exp(logs) @ logs if alpha == 1 else np.logaddexp.reduce(alpha * logs) / (1 - alpha)
    return abs(float(entropy / np.log(types)))


def resampled_totals(
    counts: Int[np.ndarray, "line column"], document_ids: Sequence[object], resamples: int, seed: int
) -> Float[np.ndarray, "1+resample column"]:
    """Each column's total, then its total in each resample of the documents.

    All columns share the draws, which pairs them. One document cannot be resampled, and gives NaN.
    """
    numbers = {id: number for number, id in enumerate(dict.fromkeys(document_ids))}
    documents = len(numbers)
    by_document = np.zeros((documents, counts.shape[1]))
    np.add.at(by_document, [numbers[id] for id in document_ids], counts)
    totals = np.full((1 + resamples, counts.shape[1]), np.nan)
    totals[0] = by_document.sum(0)
    if documents > 1:
        random, block = np.random.default_rng(seed), max(DRAWS_AT_ONCE // documents, 1)
        for start in range(0, resamples, block):
            draws = random.integers(documents, size=(min(block, resamples - start), documents))
            times_drawn = np.array([np.bincount(draw, minlength=documents) for draw in draws], float)
            totals[1 + start : 1 + start + block] = times_drawn @ by_document
    return totals


def estimate(name: str, values: Float[np.ndarray, " 1+resample"] | None) -> dict[str, Any]:
    """`name`, `name_low` and `name_high`: a statistic of `resampled_totals` and its 95% interval."""
    value = low = high = None
    if values is not None and np.isfinite(values[0]):
        value = float(values[0])
        if np.isfinite(values).all():
            low, high = np.quantile(values[1:], [0.025, 0.975]).tolist()
    return {name: value, f"{name}_low": low, f"{name}_high": high}
