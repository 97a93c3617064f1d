"""An evaluation's stored rows, as typed results for reports."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from jaxlm.intervals import (
    Difference,
    Interval,
    Items,
    as_base,
    beside,
    is_contaminated,
    left_out_share,
    pair_rows,
)
from jaxlm.languages import language_name

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Score:
    """One model's figure."""

    value: float
    interval: Interval | None
    above_chance: bool | None
    is_lossy: bool
    is_contaminated: bool
    left_out: float
    """The share of the text that was not scored, since the run trained on it."""

    @classmethod
    def of(cls, value: float, row: Row) -> Self:
        marks = row.get("above_chance"), bool(row.get("lossy_documents")), is_contaminated(row)
        return cls(value, row.get("interval"), *marks, left_out_share(row))


@dataclass(frozen=True)
class Result:
    """One metric on one text or task, for a model and perhaps the one that it is set against."""

    kind: Literal["text", "task", "replies"]
    name: str
    language: str | None
    group: str | None
    metric: str
    items: Items
    chance: float | None
    scores: list[Score]
    difference: Difference | None
    details: Row
    """The stored row, for what only some kinds have, such as terms and replies."""

    @classmethod
    def of(cls, row: Row) -> Self:
        is_text, difference = "source" in row, None
        scores = [Score.of(row["bits_per_byte" if is_text else "value"], row)]
        if "against" in row:
            theirs = {key.removeprefix("against_"): row[key] for key in row if key.startswith("against_")}
            scores.append(Score.of(row["against"], theirs))
            difference = Difference(row["difference"], row["difference_interval"], row["verdict"])
        return cls(
            kind="text" if is_text else "replies" if row["task"] == "replies" else "task",
            name=row["source" if is_text else "task"],
            language=row.get("language"),
            group=row.get("group"),
            metric=row.get("metric", "bits per byte"),
            items=Items(**row["items"]),
            chance=row.get("chance"),
            scores=scores,
            difference=difference,
            details=row,
        )

    @property
    def label(self) -> str:
        if self.kind == "text":
            return self.name
        return ", ".join(filter(None, (self.name, self.language, self.group)))

    @property
    def verdict(self) -> str | None:
        return self.difference.verdict if self.difference else None

    def number(self, value: float, sign: str = "") -> str:
        """A value on this result's scale."""
        is_small = abs(self.scores[0].value) < 10 and self.metric != "chrF"
        style = ".1%" if self.items.is_share else ".3f" if is_small else ".1f"
        return format(value, sign + style).replace("-", "−")

    def span(self, interval: Interval | None, sign: str = "") -> str:
        return " to ".join(self.number(end, sign).rstrip("%") for end in interval) if interval else "–"


def task_results(result: Row) -> list[Result]:
    """A run's tasks and replies, each beside its base's if the base was scored on them all."""
    rows = result.get("tasks", ())
    pairs = list(pair_rows(rows, (result.get("before") or {}).get("tasks", ())))
    if len(pairs) == len(rows):
        rows = [beside(after, as_base(before)) for after, before in pairs]
    return list(map(Result.of, rows))


def shown_language(code: str | None) -> str:
    return "Unknown language" if code in (None, "und") else language_name(str(code))
