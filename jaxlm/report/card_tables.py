"""An evaluation's results as tables and notes, for the terminal, the page and LaTeX."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from jaxlm.intervals import FEWEST_ITEMS, MARGIN, is_contaminated
from jaxlm.languages import language_name
from jaxlm.report.blocks import Table, Text, signed
from jaxlm.report.replies import model_headings, reply_table
from jaxlm.report.results import Result, Row, Score

LEANING_TERMS, MOST_NAMED = 8, 20
AGAINST, BEFORE_AND_AFTER = ("Score", "Against"), ("After", "Before")
"""Headings for the first model's figure and the second's."""
_ORDER = ("worse", "better", "unchanged", "not shown", "too few", "not comparable", "trained on")
_HEADINGS = {"not shown": "Difference not shown", "trained on": "No verdict, since a model trained on it"}
_BULKY = ("items", "log_probs", "outputs")


def summary(row: Row) -> dict[str, Any]:
    """A stored row without its scores per item."""
    items = row["items"]
    kept = {key: value for key, value in row.items() if key.removeprefix("against_") not in _BULKY}
    return kept | {"resampled": len(items["totals"]), "unit": items["unit"], "data": items["data"]}


def text_table(results: Sequence[Result]) -> Table:
    texts, rows = [result for result in results if result.kind == "text"], []
    for result in texts:
        row = {"Text": result.details["corpus"]} if "corpus" in result.details else {}
        row["Source"] = result.name
        if result.difference:
            row["Resampled"] = f"{len(result.items):,} {result.items.unit}"
        else:
            row |= {key.title(): result.details[key] for key in ("documents", "tokens", "bytes", "loss")}
        rows.append(row | _figures(result, ("Bits per byte", "Against")) | _left_out(result, texts))
    return Table(rows, labels=2 if rows and "Text" in rows[0] else 1)


def task_table(results: Sequence[Result], headings: tuple[str, str] = AGAINST) -> Table:
    """A group's row stands under its task's, and does not repeat its name."""
    tasks = [result for result in results if result.kind == "task"]
    rows = [
        {"Task": f"· {each.group}" if each.group else each.label, "Metric": "" if each.group else each.metric}
        | {
            "Items": each.details["count"],
            "Chance": None if each.chance is None else each.number(each.chance),
        }
        | _figures(each, headings if each.difference else AGAINST)
        | _left_out(each, tasks)
        for each in tasks
    ]
    return Table(rows, labels=2)


def card_tables(card: Row, results: Sequence[Result]) -> dict[str, list[Table]]:
    """A card's scores, by heading. Each model after the second is set against the first."""
    names = [model["name"] for model in card["models"]]
    comparisons = [(names[:2], results)]
    comparisons += [
        ([name, names[0]], list(map(Result.of, rows))) for name, rows in card.get("others", {}).items()
    ]
    tasks = [
        replace(task_table(each), title=" against ".join(pair) if len(names) > 2 else None)
        for pair, each in comparisons
    ]
    tables = {
        "Text": [ranking_table(card["ranking"]) if "ranking" in card else text_table(results)],
        "Pairs and tasks": tasks,
        "Replies": [reply_table(each, model_headings(pair)) for pair, each in comparisons],
    }
    return {heading: each for heading, each in tables.items() if any(table.rows for table in each)}


def card_title(card: Row) -> str:
    first, *others = (model["name"] for model in card["models"])
    if "ranking" in card:
        return f"A ranking of {1 + len(others)} models"
    return f"{first} against {', '.join(others)}" if others else first


def ranking_table(ranking: Sequence[Row]) -> Table:
    """Several models on the same text, each set against the best."""

    def cells(row: Row) -> dict[str, Any]:
        interval, seconds = row["difference_interval"], row["decode_seconds"]
        marks = "*" * bool(row["lossy_documents"]) + "†" * is_contaminated(row)
        return {
            "Source": row["source"],
            "Model": f"{row['rank']}. {row['model']}",
            "Bits per byte": f"{row['bits_per_byte']:.3f}" + marks,
            "Behind the best": interval and " to ".join(signed(end, ".3f") for end in interval),
            "Verdict": row["verdict"],
            "Parameters": f"{row['parameters'] / 1e6:,.{0 if row['parameters'] >= 1e7 else 2}f}M",
            "Tokens": row["tokens"],
            "Decode time": seconds and f"{seconds:,.1f} s",
        } | ({"Left out": f"{row['left_out']:.1%}"} if any(each["left_out"] for each in ranking) else {})

    return Table(list(map(cells, ranking)), labels=2)


def term_tables(wording: Result, models: Sequence[str]) -> list[Table]:
    """For each model, the terms in which it leans most each way."""
    tables, headings = [], [f"Leans to {variety}" for variety in wording.details["varieties"]]
    for model, key in zip(models, ("terms", "against_terms"), strict=False):
        terms = [term for term in wording.details[key] if term["counted"]]
        first = [
            "{first} over {second} ({margin:.1f})".format(**term) for term in terms if term["margin"] > 0
        ]
        second = [
            f"{term['second']} over {term['first']} ({-term['margin']:.1f})"
            for term in reversed(terms)
            if term["margin"] < 0
        ]
        pairs = zip_longest(first[:LEANING_TERMS], second[:LEANING_TERMS], fillvalue="")
        tables.append(
            Table([dict(zip(headings, pair, strict=True)) for pair in pairs], 2, f"{model}, in nats")
        )
    return tables


def verdicts(card: Row, results: Sequence[Result]) -> list[Text]:
    """The paired results by their verdict, with what is worse first. Of a ranking, the best model."""
    if "ranking" in card:
        best, second, *_ = card["ranking"]
        own = [row for row in card["ranking"] if row["model"] == best["model"]]
        seen = [language_name(row["source"]) for row in own if is_contaminated(row)]
        if seen:  # the pooled row comes first, and names no text
            text = f"No verdict, since {best['model']}, which ranks first, trained on {seen[-1]}."
            return [Text(text, "lead")]
        text = f"{best['model']} has the fewest bits per byte on {language_name(best['source'])}."
        return [Text(f"{text} The next is {second['model']}: {second['verdict']}.", "lead")]
    if "others" in card:
        return []
    found = defaultdict(list)
    for result in results:
        if result.verdict and not result.group:
            found[result.verdict].append(f"{_in_words(result)} ({result.metric})")
    lines: list[Text] = []
    for verdict in filter(found.__contains__, _ORDER):
        more = len(found[verdict]) - MOST_NAMED
        names = "; ".join(found[verdict][:MOST_NAMED]) + f"; and {more} more" * (more > 0)
        heading = _HEADINGS.get(verdict, verdict.capitalize())
        lines.append(Text(f"{heading}: {names}.", "plain" if lines else "lead"))
    return lines


def notes(results: Sequence[Result], models: Sequence[Row] = ()) -> list[Text]:
    """The key to the marks in the tables, and any cautions."""
    scores = [score for result in results for score in result.scores]
    main = [result for result in results if not result.group]

    def any_has(key: str) -> bool:
        return any(each.details.get(key) or each.details.get(f"against_{key}") for each in results)

    remarks = {
        "↑ The whole 95% interval is above chance.": any(score.above_chance for score in scores),
        "* The tokenizer loses some of this text, so the figure cannot be compared with other models'.": any(
            score.is_lossy for score in scores
        ),
        "† The run trained on some of this text, so the figure flatters it.": any(
            score.is_contaminated for score in scores
        ),
        "Text that a run trained on is left out of the score.": any(score.left_out for score in scores),
        f"Unchanged means that the whole interval is within {MARGIN:.0%}, or one point of a share.": any(
            result.verdict == "unchanged" for result in results
        ),
        f"Some rows have too few independent items: a verdict needs {FEWEST_ITEMS}, as does any interval but "
        "a share's. Score more, or set the unit to lines if each line is a document.": any(
            len(result.items) < FEWEST_ITEMS for result in main
        ),
        "Too few terms have words of equal length, so length has a part in the preference for wording.": any(
            result.details.get("lengths") == "any" for result in results
        ),
        "Some prompts for translation lost their start to the window. Use fewer shots.": any_has(
            "cut_prompts"
        ),
    }
    for result in main:
        majority = result.details.get("majority") or 0
        note = f"In {result.name}, ↑ must beat the commonest answer's {majority:.1%}."
        remarks[note] = majority > (result.chance or 0) + 1e-9
    for model in models:
        note = f"Not all that {model['name']} trained on could be searched, so it may have seen this text."
        remarks[note] = model["store_is_missing"] or model.get("unchecked", False)
    return [Text(remark, "note") for remark, applies in remarks.items() if applies]


def _in_words(result: Result) -> str:
    """The text or task, with its language by name."""
    parts = (language_name(part) for part in (result.name, result.language) if part and part != "und")
    return ", ".join(dict.fromkeys(parts))


def _figures(result: Result, headings: tuple[str, str]) -> dict[str, str]:
    def marked(score: Score) -> str:
        marks = "↑" * bool(score.above_chance) + "*" * score.is_lossy + "†" * score.is_contaminated
        return result.number(score.value) + marks

    figures = dict(zip(headings, map(marked, result.scores), strict=False))
    difference = result.difference
    if not difference:
        return figures | {"95% interval": result.span(result.scores[0].interval)}
    if headings == BEFORE_AND_AFTER:
        figures = dict(reversed(figures.items()))
    return figures | {
        "Difference": result.number(difference.value, "+").rstrip("%"),
        "95% interval": result.span(difference.interval, "+"),
        "Verdict": difference.verdict,
    }


def _left_out(result: Result, table: Sequence[Result]) -> dict[str, str]:
    """The column appears only if some row of the table needs it."""
    is_needed = any(each.scores[0].left_out for each in table)
    return {"Left out": f"{result.scores[0].left_out:.1%}"} if is_needed else {}
