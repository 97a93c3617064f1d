"""Text as every back end and trainer takes it."""

from collections import Counter
from collections.abc import Callable, Iterable

Stream = Callable[[], Iterable[str]]
"""Gives the same texts each time that it is called."""


def well_formed(text: str) -> str:
    """The text with each lone surrogate, which JSON allows and UTF-8 cannot hold, as U+FFFD."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def character_counts(texts: Iterable[str]) -> dict[str, int]:
    """Commonest first."""
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text)
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))
