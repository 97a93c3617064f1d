"""Intervals over both seeds and documents, and verdicts that allow for the number of comparisons.

Every seed's model is scored on every document, so the two are crossed random effects. An analysis of variance
gives each its part of the error, and each part gets the t quantile of its own degrees of freedom
(Banerjee's interval). Pooling them, as Welch does, would be too bold with a handful of seeds.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self, TypeVar

import numpy as np
from jaxtyping import Float
from scipy import optimize, special

from jaxlm.intervals import degrees_of_freedom, unseen_share

ALPHA, POWER = 0.05, 0.8
SMALLEST_P = 1e-12

Scores = Float[np.ndarray, "seed document"]
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Estimate:
    value: float
    influence: Scores
    """Each score's influence. The estimate's error is about their mean."""

    @classmethod
    def ratio(cls, totals: Scores, weights: Scores) -> Self:
        """Σ totals ÷ Σ weights. With the differences from a baseline over its scores, a relative change."""
        value = float(totals.sum() / weights.sum())
        return cls(value, (totals - value * weights) / weights.mean())

    @classmethod
    def weighted_sum(cls, factors: Sequence[float], parts: Sequence[Self]) -> Self:
        """A linear combination of estimates from the same seeds and documents, correlated or not."""
        value = float(np.dot(factors, [part.value for part in parts]))
        return cls(value, np.tensordot(factors, [part.influence for part in parts], 1))

    @property
    def is_tested(self) -> bool:
        """Whether there are several seeds, without which their variance is unknown."""
        return len(self.influence) > 1

    def margin(self, alpha: float = ALPHA) -> float:
        """Half the width of the interval."""
        if not self.is_tested:
            return math.inf
        squared = sum(special.stdtrit(freedom, alpha / 2) ** 2 * part for part, freedom in self._variances)
        if squared < 1e-20:  # answers that all tie have no variance, and still leave doubt
            return unseen_share(self.influence.shape[1], special.ndtri(alpha / 2))
        return math.sqrt(squared)

    @cached_property
    def p_value(self) -> float:
        """The level at which the interval just reaches zero."""
        size = abs(self.value)
        if not (self.is_tested and size):
            return 1.0
        if self.margin(SMALLEST_P) <= size:
            return SMALLEST_P
        return math.exp(
            optimize.brentq(lambda log: self.margin(math.exp(log)) - size, math.log(SMALLEST_P), 0)
        )

    def detectable(self, comparisons: int) -> float:
        """The smallest true difference that would be found with `POWER`, at Holm's strictest level.

        A margin is itself uncertain, so this takes one that a repeat of the study would seldom exceed.
        """
        if not self.is_tested:
            return math.inf
        unlucky = sum(
            special.stdtrit(freedom, ALPHA / comparisons / 2) ** 2
            * part
            * special.chdtri(freedom, 1 - POWER)
            / freedom
            for part, freedom in self._variances
        )
        return float(
            math.sqrt(unlucky) + special.ndtri(POWER) * math.sqrt(sum(part for part, _ in self._variances))
        )

    @cached_property
    def _variances(self) -> list[tuple[float, float]]:
        """The seeds' part and the documents', each with its degrees of freedom."""
        centred = self.influence - self.influence.mean()
        (seeds, documents), by_seed, by_document = centred.shape, centred.mean(axis=1), centred.mean(axis=0)
        parts = [(float(by_seed.var(ddof=1)) / seeds, seeds - 1.0)]
        if (squares := by_document**2).sum() > 1e-30 and documents > 1:
            # What is peculiar to one seed on one document is in both variances, and counts once.
            residual = (
                np.square(centred - by_seed[:, None] - by_document).sum() / (seeds - 1) / (documents - 1)
            )
            own = max(0.0, float(by_document.var(ddof=1) - residual / seeds)) / documents
            parts.append((own, degrees_of_freedom(squares)))
        return parts


def holm(estimates: Mapping[Key, Estimate]) -> dict[Key, float]:
    """Holm's adjusted p-values, which control the family-wise error rate."""
    adjusted, highest = {}, 0.0
    for rank, key in enumerate(sorted(estimates, key=lambda key: estimates[key].p_value)):
        adjusted[key] = highest = max(highest, min(1.0, (len(estimates) - rank) * estimates[key].p_value))
    return adjusted
