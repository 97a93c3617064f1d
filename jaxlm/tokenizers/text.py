"""Text as every back end and trainer takes it."""

from collections import Counter
from collections.abc import Callable, Iterable

Stream = Callable[[], Iterable[str]]
"""Gives the same texts each time that it is called."""


def character_counts(texts: Iterable[str]) -> dict[str, int]:
    """Commonest first."""
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text)
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))
