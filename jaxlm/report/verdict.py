"""A run against its base: the verdict in words, in tables, and on the run's page."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from jaxlm.intervals import MARGIN, Interval
from jaxlm.report.blocks import Block, Heading, Image, Table, Text, Widget, facts, signed
from jaxlm.report.card_tables import BEFORE_AND_AFTER, notes, task_table
from jaxlm.report.page import write_page
from jaxlm.report.replies import PAIRED_SENTENCES, measure_name, reply_examples, reply_table
from jaxlm.report.results import Result, Row, shown_language, task_results

IN_WORDS = {
    "worse": "Worse than its base in",
    "mixed": "Mixed, with text predicted better but some replies worse, in",
    "better": "Better than its base in",
    "unchanged": f"Unchanged, within {MARGIN:.0%}, in",
    "not shown": "A difference is not shown in",
    "too few": "Too few documents for a verdict in",
    "not comparable": "Not comparable with its base in",
    "trained on": "No verdict, since the run trained on the text, in",
}
REMEDIES = {
    "worse": "Where it is worse, try a lower optimizer.learning_rate, or more replay (not with DPO).",
    "too few": "A verdict takes ten documents: give more text, raise prepare.max_validation_bytes or "
    "evaluate.max_bytes, or name other text in evaluate.files.",
}
METHOD = (
    "Bits per byte on the same text: lower is better. The interval is paired, and covers the choice of text, "
    "not of seed. Text that the run trained on is left out of both scores."
)
UNCHECKED = " An ancestor's training text could not be searched, and may hold some of the test text."


@dataclass(frozen=True)
class Change:
    """One row of the verdict. `relative` and `interval` are shares of the base's figure."""

    language: str
    text: str
    verdict: str
    before: float
    after: float
    relative: float
    interval: Interval
    left_out: float | None
    tokens: tuple[int, int]
    decode_seconds: tuple[float | None, float | None]

    @classmethod
    def of(cls, row: Row) -> Self:
        corpus, source = row["corpus"], row.get("source", row["language"])
        if source != row["language"]:  # a file of a folder, or one of the user's own sources
            corpus = source if source.startswith(corpus) else f"{corpus} {source}"
        return cls(
            language=shown_language(row["language"]),
            text=corpus,
            verdict="trained on" if row["trained_on"] and row["verdict"] != "worse" else row["verdict"],
            before=row["before"],
            after=row["after"],
            relative=row["difference"] / row["before"],
            interval=[end / row["before"] for end in row["difference_interval"] or ()],
            left_out=row.get("left_out"),
            tokens=(row["tokens_before"], row["tokens_after"]),
            decode_seconds=(row["decode_seconds_before"], row["decode_seconds_after"]),
        )


def findings(result: Row) -> list[str]:
    """The verdict in words. Losses come first, so that a model that lost never reads as a success."""
    changes, named = list(map(Change.of, result["verdict"])), defaultdict(list)
    for change in changes:
        named[change.verdict].append(f"{change.language} ({change.text}, {signed(change.relative)})")
    named["worse"] += [
        _task_change(each) for each in task_results(result) if each.verdict == "worse" and not each.group
    ]
    # A rise that could not be tested also goes before a gain elsewhere.
    first = {"worse"} | {change.verdict for change in changes if change.relative > MARGIN} - {"not shown"}
    kinds = sorted(IN_WORDS, key=lambda kind: kind not in first)
    lines = [f"{IN_WORDS[kind]} {', '.join(named[kind])}." for kind in kinds if named[kind]]
    return lines or ["There is no verdict against the base, since no text was scored with both models."]


def shipped_step(result: Row) -> Text:
    """Which step's weights are judged, loaded and exported."""
    last, shipped = result["step"], result.get("shipped_step", result["step"])
    stopped = f"Training stopped early, at step {last:,}, since more steps did harm. "
    which = "the last" if shipped == last else f"the best of {last:,}"
    return Text(stopped * bool(result.get("stopped_early")) + f"The model is step {shipped:,}, {which}.")


def conclusions(result: Row) -> list[Text]:
    first, *rest = findings(result) + [PAIRED_SENTENCES] * bool(result.get("paired_sentences"))
    return [Text(first, "lead"), *map(Text, rest)]


def evidence(result: Row) -> Iterator[Block]:
    """The tables behind the verdict, and what to do about a bad one."""
    changes = list(map(Change.of, result["verdict"]))
    if changes:
        yield Table(list(map(_quality, changes)), labels=3)
        has_replies = any(change.text.startswith("held-out replies") for change in changes)
        method = METHOD + UNCHECKED * bool(result.get("unchecked"))
        yield Text(method + " A gain on replies includes learning their layout." * has_replies, "note")
    if any(change.tokens[0] != change.tokens[1] for change in changes):
        yield Table(list(map(_cost, changes)), labels=2)
    kinds = {change.verdict for change in changes}
    yield from (Text(remedy) for kind, remedy in REMEDIES.items() if kind in kinds)
    yield shipped_step(result)


def premium_table(result: Row) -> Table:
    """Empty unless the run changed its base's tokenizer."""
    before = {row["language"]: row for row in (result.get("before") or {}).get("premiums", ())}
    pairs = [(before[row["language"]], row) for row in result["premiums"] if row["language"] in before]
    if all(old["tokens"] == new["tokens"] for old, new in pairs):
        return Table([])
    rows = [
        {"Language": new["language_name"], "Before": old["premium"], "After": new["premium"]}
        for old, new in pairs
    ]
    return Table(rows, title=f"Premium on {result['premiums'][0]['corpus']}")


def write_verdict_page(path: Path, name: str, result: Row) -> None:
    """Write a run's page, beside its `loss.png`."""
    tasks = task_results(result)
    blocks: list[Block] = [*conclusions(result), *_forest(list(map(Change.of, result["verdict"])))]
    blocks += [*evidence(result), premium_table(result)]
    replies = reply_table(tasks, BEFORE_AND_AFTER)
    if replies.rows:
        blocks += [Heading("Replies"), replies, *reply_examples(tasks, BEFORE_AND_AFTER)]
    scores = task_table(tasks, BEFORE_AND_AFTER)
    if scores.rows:
        blocks += [Heading("Tasks"), scores]
    blocks += [*notes(tasks), Heading("Training"), Image(path.with_name("loss.png"), "Loss against steps")]
    search = result.get("rate_search")
    if search:
        trials = [
            {
                "Learning rate": f"{trial['learning_rate']:.2g}",
                "Held-out loss": trial["val_loss"] or "diverged",
            }
            for trial in search["trials"]
        ]
        blocks.append(Table(trials, title=f"Trials of {search['steps']:,} steps"))
    settings = {
        key: f"{value:.4g}" if isinstance(value, float) else value
        for key, value in result["settings"].items()
    }
    write_page(path, f"{name} against its base", [*blocks, facts(settings)])


def _task_change(result: Result) -> str:
    after, before = (result.number(score.value) for score in result.scores)
    if result.kind == "replies":
        return f"{shown_language(result.language)} (replies {measure_name(result)}, {before} → {after})"
    where = [shown_language(result.language)] if result.language else []
    return f"{' '.join([*where, result.name])} ({result.metric}, {before} → {after})"


def _quality(change: Change) -> dict[str, Any]:
    is_narrow = change.interval and change.interval[1] - change.interval[0] < 0.001
    ends = [signed(100 * end, ".2f" if is_narrow else ".1f") for end in change.interval]
    return {
        "Language": change.language,
        "Text": change.text,
        "Verdict": change.verdict,
        "Before": change.before,
        "After": change.after,
        "Change": signed(change.relative),
        "95% interval": " to ".join(ends) or None,
        "Left out": None if change.left_out is None else f"{change.left_out:.1%}",
    }


def _cost(change: Change) -> dict[str, Any]:
    is_timed = None not in change.decode_seconds
    return {
        "Language": change.language,
        "Text": change.text,
        "Tokens": "{:,} → {:,}".format(*change.tokens),
        "Decode time, batch 1": "{:,.1f} → {:,.1f} s".format(*change.decode_seconds) if is_timed else None,
    }


def _forest(changes: Sequence[Change]) -> Iterator[Widget]:
    """A forest plot. The browser draws it, since importing matplotlib would add seconds to every run."""
    if changes:
        ends = [
            2 * MARGIN,
            -2 * MARGIN,
            *(end for each in changes for end in (each.relative, *each.interval)),
        ]
        yield Widget(
            "forest.html", {"changes": changes, "low": min(ends), "high": max(ends), "margin": MARGIN}
        )
