"""Streams of text for training a tokenizer."""

from collections import Counter
from collections.abc import Callable, Iterable

Stream = Callable[[], Iterable[str]]
"""A function that gives the same texts each time that it is called."""


def character_counts(texts: Iterable[str]) -> dict[str, int]:
    """How often each character occurs, commonest first."""
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text)
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))
