"""Ranking several models by bits per byte on the same text, to choose a base."""

from collections.abc import Sequence
from dataclasses import asdict

from jaxlm.evaluate.task import Row
from jaxlm.intervals import Items, compare_rows
from jaxlm.storage import fingerprint

ALL = "all"


def rank(models: Sequence[Row], scores: Sequence[Sequence[Row]], seconds: Sequence[float]) -> list[Row]:
    """For all the text together and for each source, the models from best to worst, each against the best.

    `scores` has each model's rows of text, and `seconds` its time to decode a token.
    """
    if len(scores[0]) > 1:
        scores = [[_pooled(rows), *rows] for rows in scores]
    ranking = []
    for rows in zip(*scores, strict=True):
        # A tokenizer that loses text has less to predict, so its figure does not win.
        order = sorted(
            range(len(rows)), key=lambda n: (bool(rows[n]["lossy_documents"]), rows[n]["bits_per_byte"])
        )
        for place, number in enumerate(order, 1):
            row, model = rows[number], models[number]
            paired = compare_rows(row, rows[order[0]])
            ranking.append(
                {"source": row["source"], "language": row["language"], "model": model["name"], "rank": place}
                | {key: row[key] for key in ("bits_per_byte", "interval", "tokens", "lossy_documents")}
                | {key: row[key] for key in ("trained_on", "left_out")}
                | {"parameters": model["parameters"], "decode_seconds": seconds[number] * row["tokens"]}
                | {
                    key: paired[key] if place > 1 else None
                    for key in ("difference", "difference_interval", "verdict")
                }
            )
    return ranking


def _pooled(rows: Sequence[Row]) -> Row:
    totals, weights = ([each for row in rows for each in row["items"][key]] for key in ("totals", "weights"))
    data = fingerprint([row["items"]["data"] for row in rows])
    items = Items(totals, weights, "documents", data, higher_is_better=False)
    sizes = [row["bytes"] / (1 - row["left_out"]) for row in rows]

    def share(key: str) -> float | None:
        mean = sum((row[key] or 0) * size for row, size in zip(rows, sizes, strict=True)) / sum(sizes)
        return None if not mean and any(row[key] is None for row in rows) else mean

    return (
        {"source": ALL, "language": None, "bits_per_byte": items.value, "interval": items.interval}
        | {key: sum(row[key] for row in rows) for key in ("tokens", "lossy_documents")}
        | {"trained_on": share("trained_on"), "left_out": share("left_out"), "items": asdict(items)}
    )
