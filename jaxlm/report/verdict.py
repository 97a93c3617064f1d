"""A run against its base: the verdict in words, as a table, and on the run's page."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

Rows = Sequence[Mapping[str, Any]]

IN_WORDS = {
    "worse": "Worse than its base in",
    "better": "Better than its base in",
    "not shown": "No difference is shown in",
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
    "Before and after are bits per byte on the same text, where lower is better. The interval is paired, "
    "95%, and covers the choice of text, not of seed. Decode time is that text's tokens at batch 1. "
    "A gain on replies includes learning their layout."
)


def findings(result: Mapping[str, Any]) -> list[str]:
    """Losses come first, so that a model that lost to its base never reads as a success."""
    texts: dict[str, list[str]] = {kind: [] for kind in IN_WORDS}
    for row in result["verdict"]:
        texts[_kind(row)].append(f"{row['language']} ({row['corpus']}, {_percent(row['difference'], row)})")
    # A rise that could not be tested goes before a gain elsewhere, too.
    rises = {_kind(row) for row in result["verdict"] if row["difference"] > 0} - {"not shown"}
    kinds = sorted(texts, key=lambda kind: kind not in rises)
    lines = [f"{IN_WORDS[kind]} {', '.join(texts[kind])}." for kind in kinds if texts[kind]]
    lines = lines or ["There is no verdict against the base, since no text was scored with both models."]
    lines += [remedy for kind, remedy in REMEDIES.items() if texts[kind]]
    first, best = result["first_val_loss"], result["best_val_loss"]
    if first is not None and best is not None and first <= best:
        lines.append("The held-out loss was lowest before training, so checkpoints/best is no gain either.")
    elif result["best_step"] not in (None, result["step"]):
        lines.append(
            f"This is the last step. The held-out loss was lowest at step {result['best_step']:,}, "
            "which is kept as checkpoints/best and has no verdict."
        )
    return lines


def verdict_table(rows: Rows) -> list[dict[str, str]]:
    return [
        {
            "Language": row["language"],
            "Text": row["corpus"],
            "Verdict": _kind(row),
            "Before": f"{row['before']:.3f}",
            "After": f"{row['after']:.3f}",
            "Change": _percent(row["difference"], row),
            "95% interval": " to ".join(_percent(end, row) for end in row["difference_interval"] or ())
            or "–",
            "Tokens": f"{row['tokens_before']:,} → {row['tokens_after']:,}",
            "Decode time": f"{row['decode_seconds_before']:,.1f} → {row['decode_seconds_after']:,.1f} s"
            if row["decode_seconds_after"]
            else "–",
        }
        for row in rows
    ]


def write_verdict_page(path: Path, name: str, result: Mapping[str, Any]) -> None:
    """Beside the run's `loss.png`."""
    from jaxlm.report.figures import inline_png  # matplotlib is slow to import, and the terminal needs none
    from jaxlm.report.page import write_page

    write_page(
        path,
        "verdict.html",
        f"{name} against its base",
        findings=findings(result),
        table=verdict_table(result["verdict"]),
        method=METHOD,
        figure=result["verdict"] and _figure(result["verdict"]),
        curve=inline_png(path.with_name("loss.png")),
        settings=[{"Setting": key, "Value": str(value)} for key, value in result["settings"].items()],
        search=result.get("rate_search"),
    )


def _figure(rows: Rows) -> str:
    from jaxlm.report.figures import COLORS, MUTED, inline_png, paper_figure, plain

    with paper_figure(height=0.9 + 0.35 * len(rows)) as figure:
        axes = figure.subplots()
        for place, row in enumerate(rows):
            color = {"better": COLORS[0], "worse": COLORS[1]}.get(_kind(row), MUTED)
            ends = [100 * end / row["before"] for end in row["difference_interval"] or ()]
            axes.plot(ends, [place] * len(ends), color=color, linewidth=2)
            axes.plot(100 * row["difference"] / row["before"], place, "o", color=color)
        axes.axvline(0, color=MUTED, linewidth=0.8)
        axes.set_yticks(
            range(len(rows)), [plain(f"{row['language']}, {row['corpus']}"[-60:]) for row in rows]
        )
        axes.set(xlabel="Change in bits per byte, % (left is better)", ylim=(len(rows) - 0.5, -0.5))
        axes.grid(axis="x")
        return inline_png(figure)


def _kind(row: Mapping[str, Any]) -> str:
    return "trained on" if row["trained_on"] and row["verdict"] != "worse" else row["verdict"]


def _percent(difference: float, row: Mapping[str, Any]) -> str:
    return f"{difference / row['before']:+.1%}".replace("-", "−")
