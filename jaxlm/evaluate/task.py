"""The protocol of a task, such as minimal pairs or a benchmark, and the rows of results that it gives."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any, Protocol, Self, TypeVar, runtime_checkable

from jaxlm.corpus import find_among, language_label
from jaxlm.errors import UserError
from jaxlm.evaluate.journal import Journal
from jaxlm.intervals import FEWEST_ITEMS, Items
from jaxlm.model import LanguageModel
from jaxlm.prepare.search import SHORT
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


@runtime_checkable
class Itemised(Protocol):
    """A task that can leave out the items that were trained on."""

    def item_texts(self) -> list[list[str]]:
        """For each item, those of `texts()` that give it away."""

    def keeping(self, is_kept: Sequence[bool]) -> Self: ...


@runtime_checkable
class Bundle(Protocol):
    """Several tasks that were read together. Training may hold all of one and none of another."""

    def parts(self) -> Sequence[Task]: ...


def telling(answers: Iterable[str]) -> list[str]:
    """The answers that are test text without their question. A label such as `Yes` is not."""
    return [answer for answer in answers if len(answer.encode()) >= SHORT]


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
    """A row of results. `majority` is the score of always giving the commonest answer."""
    interval, above_chance = items.interval, None
    if chance is not None and interval and len(items) >= FEWEST_ITEMS:
        above_chance = interval[0] > max(chance, majority or 0)
    names = {"task": task, "language": language, "metric": metric, "group": group}
    figures = {"value": items.value, "interval": interval, "chance": chance, "majority": majority}
    return names | figures | {"above_chance": above_chance, "count": count, **details, "items": asdict(items)}


def spread(items: Sequence[T], limit: int | None) -> list[T]:
    """Up to `limit` items at even steps, since files are often sorted by article, group or answer."""
    count = min(limit or len(items), len(items))
    return [items[index * len(items) // count] for index in range(count)]


def choose_languages(name: str, wanted: Sequence[str], available: Sequence[str]) -> list[str]:
    """The wanted languages that a task has. One list serves all tasks, so some may be missing."""
    found = {each: find_among(each, available) for each in wanted}
    missing = ", ".join(language_label(each) for each in wanted if not found[each])
    if wanted and not any(found.values()):
        raise UserError(f"{name} has no {missing}. Choose from {', '.join(available[:30])}.")
    if missing:
        console.print(f"{name} has no {missing}.")
    return list(dict.fromkeys(filter(None, found.values()))) or list(available)
