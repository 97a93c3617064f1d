"""Quality against tokens saved, from the runs in verdicts.json with one language and the defaults."""

import argparse
import json
import re
from pathlib import Path

from matplotlib.axes import Axes

from jaxlm.report.figures import MUTED, paper_figure, save_figure

HERE = Path(__file__).parent
BASE_ENTRIES = 49_152
TEXTS = {"held-out": "Held-out Wikipedia", "ntrex128": "NTREX"}


def points(language: str, tokens: int) -> list[dict]:
    rows = []
    for name, run in json.loads((HERE / "verdicts.json").read_text()).items():
        if not re.fullmatch(rf"{language}-{tokens}(-\d+|-auto)?", name):
            continue
        (news,) = (
            row for row in run["verdict"] if (row["corpus"], row["language"]) == ("ntrex128", language)
        )
        for row in run["verdict"]:
            change, low, high = (
                100 * each / row["before"] for each in (row["difference"], *row["difference_interval"])
            )
            rows.append(
                {
                    "tokens": tokens,
                    "text": TEXTS[row["corpus"]] + ("" if row["language"] == language else ", English"),
                    "new_entries": run["vocab_size"] - BASE_ENTRIES,
                    "tokens_saved": 100 * (1 - news["tokens_after"] / news["tokens_before"]),
                    **{"change": change, "low": low, "high": high},
                }
            )
    return sorted(rows, key=lambda row: row["tokens_saved"])


def draw(axes: Axes, rows: list[dict]) -> None:
    axes.axhline(0, color=MUTED, linewidth=0.6)
    for text in dict.fromkeys(row["text"] for row in rows):
        mine = [row for row in rows if row["text"] == text]
        saved, change, low, high = (
            [row[key] for row in mine] for key in ("tokens_saved", "change", "low", "high")
        )
        (line,) = axes.plot(saved, change, marker="o", markersize=4, label=text)
        axes.vlines(saved, low, high, color=line.get_color())
    ticks = {row["tokens_saved"]: f"{row['tokens_saved']:.0f}%\n{row['new_entries']:,}" for row in rows}
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set(title=f"After {rows[0]['tokens']:,} tokens", xlabel="Tokens saved on NTREX, and new entries")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("language")
    parser.add_argument("--tokens", type=int, nargs="+", default=[100_000, 1_000_000])
    given = parser.parse_args()
    budgets = [rows for tokens in given.tokens if (rows := points(given.language, tokens))]
    with paper_figure(7, 3.6) as figure:
        (panels,) = figure.subplots(1, len(budgets), sharey=True, squeeze=False)
        for axes, rows in zip(panels, budgets, strict=True):
            draw(axes, rows)
        panels[0].set_ylabel("Bits per byte against the base, %")
        panels[-1].legend()
        save_figure(figure, HERE / "extension", [row for rows in budgets for row in rows])


if __name__ == "__main__":
    main()
