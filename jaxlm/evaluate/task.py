"""What pairs, tasks and the wording test have in common: they are read first, and give rows."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any, Protocol, TypeVar

from jaxlm.corpus import find_among, language_label
from jaxlm.errors import UserError
from jaxlm.evaluate.journal import Journal
from jaxlm.intervals import FEWEST_ITEMS, Items
from jaxlm.model import LanguageModel
from jaxlm.progress import console

T = TypeVar("T")
Row = dict[str, Any]


class Task(Protocol):
    @property
    def fingerprint(self) -> str:
        """Of all that is asked, so that a changed file is scored again."""

    def texts(self) -> Iterable[str]:
        """What training must not see."""

    def run(self, model: LanguageModel, window: int, journal: Journal) -> list[Row]: ...


def result_row(
    task: str,
    language: str | None,
    metric: str,
    items: Items,
    *,
    count: int,
    chance: float | None = None,
    majority: float | None = None,
    group: str | None = None,
    **details: Any,
) -> Row:
    """`majority` is the score of always giving the commonest answer, which must be beaten too."""
    interval, above_chance = items.interval, None
    if chance is not None and interval and len(items) >= FEWEST_ITEMS:
        above_chance = interval[0] > max(chance, majority or 0)
    names = {"task": task, "language": language, "metric": metric, "group": group}
    figures = {"value": items.value, "interval": interval, "chance": chance, "majority": majority}
    return names | figures | {"above_chance": above_chance, "count": count, **details, "items": asdict(items)}


def spread(items: Sequence[T], limit: int | None) -> list[T]:
    """At even steps, since files are often sorted by article, group or answer."""
    count = min(limit or len(items), len(items))
    return [items[index * len(items) // count] for index in range(count)]


def choose_languages(name: str, wanted: Sequence[str], available: Sequence[str]) -> list[str]:
    """One list of languages serves all tasks, so a task takes those that it has."""
    found = {each: find_among(each, available) for each in wanted}
    missing = ", ".join(language_label(each) for each in wanted if not found[each])
    if wanted and not any(found.values()):
        raise UserError(f"{name} has no {missing}. Choose from {', '.join(available[:30])}.")
    if missing:
        console.print(f"{name} has no {missing}.")
    return list(dict.fromkeys(filter(None, found.values()))) or list(available)
