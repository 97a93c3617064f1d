"""The rows of an evaluation as cells and remarks, alike on the terminal and on the page."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxlm.intervals import FEWEST_ITEMS

Row = Mapping[str, Any]
Cells = list[dict[str, str]]

LEANING_TERMS = 8
LOSSY_NOTE = "* The tokenizer loses some of this text, so the figure cannot be compared with other models'."
TRAINED_NOTE = "† The run trained on some of this text, so the figure flatters it."
FEW_NOTE = (
    f"Some rows have too few independent items: a verdict needs {FEWEST_ITEMS}, as does any interval but a "
    "share's. Score more, or set the unit to lines if each line is a document."
)
LENGTH_NOTE = "Too few terms have words of equal length, so length has a part in the preference for wording."
_BULKY = ("items", "log_probs", "outputs")


def value_of(row: Row) -> float:
    return row["bits_per_byte"] if "source" in row else row["value"]


def label_of(row: Row) -> str:
    if "source" in row:
        return row["source"]
    return ", ".join(filter(None, (row["task"], row["language"], row["group"])))


def summary(row: Row) -> dict[str, Any]:
    """The row without its scores per item."""
    items = row["items"]
    kept = {key: value for key, value in row.items() if key.removeprefix("against_") not in _BULKY}
    return kept | {"resampled": len(items["totals"]), "unit": items["unit"], "data": items["data"]}


def text_cells(rows: Sequence[Row]) -> Cells:
    cells = []
    for row in (row for row in rows if "source" in row):
        sizes = {"Documents": row["documents"], "Tokens": row["tokens"], "Bytes": row["bytes"]}
        if "against" in row:
            sizes = {"Resampled": f"{len(row['items']['totals']):,} {row['items']['unit']}"}
        else:
            sizes = {name: f"{size:,}" for name, size in sizes.items()} | {"Loss": f"{row['loss']:.3f}"}
        cells.append({"Source": row["source"]} | sizes | _figures(row, "Bits per byte"))
    return cells


def task_cells(rows: Sequence[Row]) -> Cells:
    """A group's row stands under its task's, and does not repeat its name."""
    return [
        (
            {"Task": f"· {row['group']}", "Metric": ""}
            if row["group"]
            else {"Task": label_of(row), "Metric": row["metric"]}
        )
        | {"Items": f"{row['count']:,}"}
        | {"Chance": "–" if row["chance"] is None else _number(row, row["chance"])}
        | _figures(row, "Score")
        for row in rows
        if "task" in row
    ]


def term_cells(row: Row, prefix: str = "") -> Cells:
    """The terms that lean most each way, in nats: above 0, the first word is the likelier."""
    terms = row[prefix + "terms"]
    terms = [term for term in terms if term["counted"]]
    first = [term for term in terms if term["margin"] > 0][:LEANING_TERMS]
    second = [term for term in reversed(terms) if term["margin"] < 0][:LEANING_TERMS]

    def cell(side: Sequence[Row], index: int, likelier: str, other: str) -> str:
        if index >= len(side):
            return ""
        return f"{side[index][likelier]} over {side[index][other]} ({abs(side[index]['margin']):.1f})"

    one, other = row["varieties"]
    return [
        {
            f"Leans to {one}": cell(first, i, "first", "second"),
            f"Leans to {other}": cell(second, i, "second", "first"),
        }
        for i in range(max(len(first), len(second)))
    ]


def notes(rows: Sequence[Row], models: Sequence[Row] = ()) -> list[str]:
    def any_has(key: str) -> bool:
        return any(row.get(key) or row.get(f"against_{key}") for row in rows)

    too_few = any(len(row["items"]["totals"]) < FEWEST_ITEMS for row in rows if not row.get("group"))
    remarks = {
        "↑ The whole 95% interval is above chance.": any_has("above_chance"),
        LOSSY_NOTE: any_has("lossy_documents"),
        TRAINED_NOTE: any_has("trained_on"),
        FEW_NOTE: too_few,
        LENGTH_NOTE: any(row.get("lengths") == "any" for row in rows),
        "Some prompts for translation lost their start to the window. Use fewer shots.": any_has(
            "cut_prompts"
        ),
    }
    for row in rows:
        if (row.get("majority") or 0) > (row.get("chance") or 0) + 1e-9 and not row["group"]:
            remarks[f"In {row['task']}, ↑ must beat the commonest answer's {row['majority']:.1%}."] = True
    for model in models:
        remarks[
            f"The token store of {model['name']} is out of reach, so text that it trained on is not marked."
        ] = model["store_is_missing"]
    return [remark for remark, applies in remarks.items() if applies]


def _figures(row: Row, heading: str) -> dict[str, str]:
    def marked(value: float, prefix: str) -> str:
        marks = {"above_chance": "↑", "lossy_documents": "*", "trained_on": "†"}
        return _number(row, value) + "".join(mark for key, mark in marks.items() if row.get(prefix + key))

    if "against" not in row:
        return {heading: marked(value_of(row), ""), "95% interval": _interval(row, row["interval"], "")}
    return {
        heading: marked(value_of(row), ""),
        "Against": marked(row["against"], "against_"),
        "Difference": _number(row, row["difference"], "+").rstrip("%"),
        "95% interval": _interval(row, row["difference_interval"], "+"),
        "Verdict": row["verdict"],
    }


def _number(row: Row, value: float, sign: str = "") -> str:
    form = (
        ".1%"
        if row["items"]["is_share"]
        else ".3f"
        if abs(value_of(row)) < 10 and row.get("metric") != "chrF"
        else ".1f"
    )
    return format(value, sign + form).replace("-", "−")


def _interval(row: Row, interval: Sequence[float] | None, sign: str) -> str:
    return " to ".join(_number(row, end, sign).rstrip("%") for end in interval) if interval else "–"
