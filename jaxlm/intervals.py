"""Scores per item → 95% intervals, paired differences and verdicts. Every evaluation uses this.

A figure is a ratio of sums over independent items, and its error is found by leaving out one item at a time
(the jackknife). Nothing is drawn at random, so the same scores always give the same interval.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from jaxtyping import Float

FEWEST_ITEMS = 10
QUANTILE = 0.975

Interval = list[float]
"""`[low, high]`, as JSON holds it."""
Verdict = Literal["better", "worse", "not shown", "too few", "not comparable"]


@dataclass(frozen=True)
class Items:
    """The figure Σ totals ÷ Σ weights, item by item. `asdict` gives JSON, and `Items(**stored)` reads it."""

    totals: list[float]
    """Such as each document's bits, or how many of an article's questions were answered rightly."""
    weights: list[float]
    """Such as each document's bytes, or how many questions the article has."""
    unit: str = "items"
    """What one item is, in the plural."""
    data: str = ""
    """A fingerprint of what was scored. Only equal ones can be paired."""
    higher_is_better: bool = True
    is_share: bool = False
    """Whether the figure is a proportion, whose interval stays within 0 and 1."""

    def __len__(self) -> int:
        return len(self.totals)

    @property
    def value(self) -> float:
        return float(np.sum(self.totals) / np.sum(self.weights))

    @property
    def interval(self) -> Interval | None:
        """None with too few items."""
        if self.is_share and (len(self) >= FEWEST_ITEMS or set(self.weights) == {1}):
            return _wilson_interval(self)
        return _jackknife_interval(self.value, self.left_out()) if len(self) >= FEWEST_ITEMS else None

    def left_out(self) -> Float[np.ndarray, " item"]:
        """The figure without each item."""
        totals, weights = np.array(self.totals, float), np.array(self.weights, float)
        return (totals.sum() - totals) / (weights.sum() - weights)

    def grouped(self, keys: Iterable[Hashable], unit: str) -> Self:
        """Items with one key are not independent, so they become one."""
        numbers: dict[Hashable, int] = {}
        groups = [numbers.setdefault(key, len(numbers)) for key in keys]
        if len(numbers) == len(self):
            return self
        totals, weights = (np.bincount(groups, values).tolist() for values in (self.totals, self.weights))
        return replace(self, totals=totals, weights=weights, unit=unit)


@dataclass(frozen=True)
class Difference:
    value: float
    interval: Interval | None
    verdict: Verdict


def paired_difference(items: Items, other: Items) -> Difference:
    """`items` − `other`, and whether `items` is better. What makes an item hard for both cancels."""
    value = items.value - other.value
    if (items.data, len(items)) != (other.data, len(other)):
        return Difference(value, None, "not comparable")
    if len(items) < FEWEST_ITEMS:
        return Difference(value, None, "too few")
    low, high = _jackknife_interval(value, items.left_out() - other.left_out())
    if low <= 0 <= high:
        return Difference(value, [low, high], "not shown")
    return Difference(value, [low, high], "better" if (value > 0) == items.higher_is_better else "worse")


def compare_rows(row: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    """The paired difference of two stored rows of any evaluation, as JSON.

    A row that kept no items, or whose tokenizer lost text, is not comparable.
    """
    value, against = (each.get("value", each.get("bits_per_byte")) for each in (row, other))
    found = Difference(value - against, None, "not comparable")
    if all(each.get("items") and not each.get("lossy_documents") for each in (row, other)):
        found = paired_difference(Items(**row["items"]), Items(**other["items"]))
    return {
        "against": against,
        "difference": found.value,
        "difference_interval": found.interval,
        "verdict": found.verdict,
    }


def pseudo_values(statistic: Callable[[list[int]], float], groups: Sequence[Sequence[int]]) -> list[float]:
    """Totals, each of weight 1, that stand in for a statistic that is no ratio, such as chrF.

    `statistic` takes the indices of some items. The totals have its value as their mean, and its error.
    """
    value = statistic([index for group in groups for index in group])
    if len(groups) < 2:
        return [value]
    left_out = np.array(
        [statistic([i for group in groups if group is not absent for i in group]) for absent in groups]
    )
    return (value + (len(groups) - 1) * (left_out.mean() - left_out)).tolist()


def _jackknife_interval(value: float, left_out: Float[np.ndarray, " item"]) -> Interval:
    from scipy.special import stdtrit  # slow to import

    count, squares = len(left_out), (left_out - left_out.mean()) ** 2
    if not squares.any():
        return [value, value]
    # Real documents are skewed: a few make most of the variance, which is then known less well than their
    # number suggests. The factor is calibrated by experiments/interval_coverage.
    influential = 1 / ((squares / squares.sum()) ** 2).sum()
    margin = stdtrit(min(count - 1, 1.5 * influential), QUANTILE) * np.sqrt((count - 1) * squares.mean())
    return [float(value - margin), float(value + margin)]


def _wilson_interval(items: Items) -> Interval:
    """At the number of independent answers that would give the same variance."""
    from scipy.special import ndtri

    share, count, z = items.value, float(len(items)), ndtri(QUANTILE)
    if 0 < share < 1 and set(items.weights) != {1}:
        variance = (count - 1) * items.left_out().var()
        count = share * (1 - share) / max(variance, share * (1 - share) / sum(items.weights))
    centre = (share + z**2 / (2 * count)) / (1 + z**2 / count)
    margin = z * np.sqrt(share * (1 - share) / count + z**2 / (4 * count**2)) / (1 + z**2 / count)
    return [float(np.clip(centre - margin, 0, share)), float(np.clip(centre + margin, share, 1))]
