"""Confidence intervals, paired tests and equivalence tests, from scores per item.

A figure is a ratio of sums over independent items, and its error is found by leaving out one item at a time
(the jackknife). Nothing is drawn at random, so the same scores always give the same interval.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, Literal, Self

import numpy as np
from jaxtyping import Float

FEWEST_ITEMS = 10
MOST_GROUPS = 40
MARGIN = 0.01
"""The equivalence margin: 1% of the other model's figure, or one point of a share."""
QUANTILE = 0.975
Z = NormalDist().inv_cdf(QUANTILE)
_ROUNDING = 1e-9
_MEASURED = (
    *("interval", "above_chance", "trained_on", "left_out", "lossy_documents", "cut_prompts", "window"),
    *("terms", "log_probs", "outputs", "items"),
)

Row = Mapping[str, Any]
Interval = list[float]
"""`[low, high]`, as JSON holds it."""
Verdict = Literal["better", "worse", "unchanged", "not shown", "too few", "not comparable", "trained on"]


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
    exact: float | None = None
    """The figure, where the totals are pseudo-values, whose sum may lose it to rounding."""

    @classmethod
    def of_statistic(
        cls, statistic: Callable[[list[int]], float], articles: Sequence[Hashable], data: str
    ) -> Self:
        """Jackknife pseudo-values of a figure that is no ratio, such as chrF.

        `statistic` takes the indices of some items. It is computed once for each of `MOST_GROUPS` groups.
        """
        numbers = {article: number % MOST_GROUPS for number, article in enumerate(dict.fromkeys(articles))}
        groups = np.array([numbers[article] for article in articles])
        count, value = min(len(numbers), MOST_GROUPS), statistic(list(range(len(groups))))
        kept = [np.flatnonzero(groups != group).tolist() for group in range(count)]
        left_out = np.array([statistic(indices) if indices else value for indices in kept])
        totals = value + (count - 1) * (left_out.mean() - left_out)
        return cls(totals.tolist(), [1] * count, "groups", data, exact=float(value))

    def __len__(self) -> int:
        return len(self.totals)

    @property
    def value(self) -> float:
        return float(np.sum(self.totals) / np.sum(self.weights)) if self.exact is None else self.exact

    @property
    def interval(self) -> Interval | None:
        """Wilson's for a share. Any other figure has none if its items are too few, or all score alike."""
        is_binomial = set(self.weights) == {1} and set(self.totals) <= {0, 1}
        if self.is_share and (is_binomial or len(self) < FEWEST_ITEMS):
            return _wilson_interval(self.value, self.effective_count)
        if len(self) < FEWEST_ITEMS:
            return None
        low, high = _jackknife_interval(self.value, self.leave_one_out(), self.weights)
        if not self.is_share:
            return [low, high] if high - low > _ROUNDING or not self.higher_is_better else None
        # The effective sample size of clustered answers (Korn and Graubard, 1998).
        variance = ((high - low) / 2 / Z) ** 2
        count = self.value * (1 - self.value) / variance if variance > 1e-20 else self.effective_count
        return _wilson_interval(self.value, count)

    @property
    def effective_count(self) -> float:
        """The effective sample size of weighted items (Kish, 1965)."""
        return _effective_count(np.array(self.weights))

    def leave_one_out(self) -> Float[np.ndarray, " item"]:
        """The figure without each item."""
        totals, weights = np.array(self.totals, float), np.array(self.weights, float)
        return (totals.sum() - totals) / (weights.sum() - weights)

    def grouped(self, keys: Iterable[Hashable], unit: str) -> Self:
        """Merge the items that share a key into one cluster, since they are not independent."""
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
    """`items` − `other`, with its verdict. What makes an item hard for both cancels.

    It is `unchanged` if the whole interval lies within the margin (two one-sided tests, each at 2.5%).
    That comes first: with enough text, a change of no importance is significant too.
    """
    value = items.value - other.value
    if (items.data, len(items)) != (other.data, len(other)):
        return Difference(value, None, "not comparable")
    if len(items) < FEWEST_ITEMS:
        return Difference(value, None, "too few")
    low, high = _paired_interval(items, other)
    if max(-low, high) <= MARGIN * (1 if items.is_share else abs(other.value)):
        return Difference(value, [low, high], "unchanged")
    if low <= 0 <= high:
        return Difference(value, [low, high], "not shown")
    return Difference(value, [low, high], "better" if (value > 0) == items.higher_is_better else "worse")


def unseen_share(count: float, z: float = Z) -> float:
    """How common a kind of item may be, though `count` draws hold none: Wilson's upper bound for zero."""
    return z**2 / (count + z**2)


def _paired_interval(items: Items, other: Items) -> Interval:
    """The jackknife's interval, widened for answers, which often tie.

    Twelve ties have no variance, yet the thirteenth answer may differ. So the interval allows for an unseen
    share of items that move, either way, as far as any item did, or by the whole scale if all moved alike.
    Losses are continuous, and tie only if the two models compute the same.
    """
    value = items.value - other.value
    low, high = _jackknife_interval(value, items.leave_one_out() - other.leave_one_out(), items.weights)
    if high - low < _ROUNDING and (items.is_share or items.higher_is_better):
        reach = max(abs(items.value), abs(other.value), 1)
    elif items.is_share:
        reach = float(np.abs(np.subtract(items.totals, other.totals) / items.weights).max())
    else:
        return [low, high]
    unseen = unseen_share(items.effective_count)
    low, high = min(low, value - unseen * (reach + value)), max(high, value + unseen * (reach - value))
    return [max(low, -1.0), min(high, 1.0)] if items.is_share else [low, high]


def only_a_loss(found: Difference, loss: str = "worse") -> Difference:
    """The difference for a model that trained on the test. Any verdict but its `loss` is `trained on`."""
    return replace(found, verdict="trained on") if found.interval and found.verdict != loss else found


def compare_rows(row: Row, other: Row) -> dict[str, Any]:
    """The paired difference of two stored rows of any evaluation, as JSON.

    A row that kept no items, or whose tokenizer lost text, is not comparable. A model that trained on more
    than the margin's share of what was scored can only lose: any other verdict becomes `trained on`.
    """
    value, against = (each.get("value", each.get("bits_per_byte")) for each in (row, other))
    found = Difference(value - against, None, "not comparable")
    if all(each.get("items") and not each.get("lossy_documents") for each in (row, other)):
        found = paired_difference(Items(**row["items"]), Items(**other["items"]))
    for each, loss in (row, "worse"), (other, "better"):
        if is_contaminated(each, MARGIN):
            found = only_a_loss(found, loss)
    return {
        "against": against,
        "difference": found.value,
        "difference_interval": found.interval,
        "verdict": found.verdict,
    }


def beside(row: Row, other: Row) -> dict[str, Any]:
    """The row with `compare_rows`, and with what the other model measured as `against_…`."""
    theirs = {f"against_{key}": other[key] for key in _MEASURED if key in other}
    return {**row, **compare_rows(row, other), **theirs}


def pair_rows(rows: Iterable[Row], others: Iterable[Row]) -> Iterator[tuple[Row, Row]]:
    """Each stored row with the one of `others` that measures the same thing, if there is one."""

    def identity(row: Row) -> tuple[Any, ...]:
        keys = ("corpus", "source") if "source" in row else ("task", "language", "metric", "group")
        return tuple(map(row.get, keys))

    found = {identity(other): other for other in others}
    return ((row, found[identity(row)]) for row in rows if identity(row) in found)


def is_contaminated(row: Row, tolerance: float = _ROUNDING) -> bool:
    """Whether a stored row's figure includes text that the model trained on."""
    return bool((row.get("trained_on") or 0) > left_out_share(row) + tolerance)


def as_base(row: Row) -> Row:
    """A row of `before.json`, without its `trained_on`, which is about the run and not about its base."""
    return {**row, "trained_on": None}


def left_out_share(row: Row) -> float:
    """How much of a stored row's text was not scored. The wording test lists terms under the same key."""
    share = row.get("left_out")
    return share if isinstance(share, int | float) else 0.0


def degrees_of_freedom(squares: Float[np.ndarray, " item"]) -> float:
    """The degrees of freedom of a variance, from the items' squared deviations.

    Real documents are skewed: a few make most of the variance, which is then known less well than their
    number suggests. The factor was calibrated on Wikipedia, and experiments/interval_coverage checks it.
    """
    return min(len(squares) - 1, 1.5 * _effective_count(squares))


def _effective_count(weights: Float[np.ndarray, " item"]) -> float:
    return float(1 / np.square(weights / weights.sum()).sum())


def _jackknife_interval(
    value: float, left_out: Float[np.ndarray, " item"], weights: Sequence[float]
) -> Interval:
    from scipy.special import stdtrit  # slow to import

    count, squares = len(left_out), (left_out - left_out.mean()) ** 2
    if not squares.any():
        return [value, value]
    # The longest documents make most of the true variance, even if those drawn happen to lie near the mean.
    freedom = min(degrees_of_freedom(squares), degrees_of_freedom(np.square(weights)))
    margin = stdtrit(freedom, QUANTILE) * np.sqrt((count - 1) * squares.mean())
    return [float(value - margin), float(value + margin)]


def _wilson_interval(share: float, count: float) -> Interval:
    centre = (share + Z**2 / (2 * count)) / (1 + Z**2 / count)
    margin = Z * np.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2)) / (1 + Z**2 / count)
    return [float(np.clip(centre - margin, 0, share)), float(np.clip(centre + margin, share, 1))]
