"""A mean over seeds, with its standard deviation."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Spread:
    """A figure over seeds. It is formatted as mean ± standard deviation."""

    values: Sequence[float]
    """A value for each seed."""

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)

    @property
    def deviation(self) -> float | None:
        """The sample standard deviation. One seed has none."""
        return statistics.stdev(self.values) if len(self.values) > 1 else None

    def __format__(self, style: str) -> str:
        return f"{self.mean:{style}}" + ("" if self.deviation is None else f" ± {self.deviation:{style}}")
