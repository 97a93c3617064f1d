"""Quality against tokens saved, from the runs in verdicts.json with one language, budget and the defaults."""

import argparse
import json
import re
from pathlib import Path

from jaxlm.report.figures import MUTED, paper_figure, save_figure

HERE = Path(__file__).parent
TEXTS = {"held-out": "held-out Wikipedia", "ntrex128": "NTREX"}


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
                    "text": f"{TEXTS[row['corpus']]}, {row['language']}",
                    "vocab_size": run["vocab_size"],
                    "tokens_saved": 100 * (1 - news["tokens_after"] / news["tokens_before"]),
                    **{"change": change, "low": low, "high": high},
                }
            )
    return sorted(rows, key=lambda row: row["tokens_saved"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("language")
    parser.add_argument("--tokens", type=int, default=100_000)
    given = parser.parse_args()
    rows = points(given.language, given.tokens)
    with paper_figure(6, 3.6) as figure:
        axes = figure.subplots()
        axes.axhline(0, color=MUTED, linewidth=0.6)
        for text in dict.fromkeys(row["text"] for row in rows):
            mine = [row for row in rows if row["text"] == text]
            saved, change, low, high = (
                [row[key] for row in mine] for key in ("tokens_saved", "change", "low", "high")
            )
            (line,) = axes.plot(saved, change, marker="o", markersize=4, label=text)
            axes.vlines(saved, low, high, color=line.get_color())
        axes.set_title(f"SmolLM2-135M after {given.tokens:,} tokens")
        axes.set(xlabel="Tokens saved on NTREX, %", ylabel="Bits per byte against the base, %")
        axes.legend()
        save_figure(figure, HERE / "extension", rows)


if __name__ == "__main__":
    main()
