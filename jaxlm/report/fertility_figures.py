"""The figures of a fertility report. Each draws on an empty figure, and returns the rows that it plotted."""

import textwrap
from dataclasses import asdict
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from jaxlm.fertility import Lab
from jaxlm.languages import language_name
from jaxlm.report.fertility_tables import figure_languages, headline
from jaxlm.report.figures import COLORS, FAINT, INK, MUTED, plain
from jaxlm.report.tables import Rows

LANGUAGES_SHOWN, SCRIPTS_SHOWN = 20, 7
MARKERS = "osD^vP<X>"


def draw_languages(figure: Figure, lab: Lab) -> Rows:
    """A dot plot of the main metric: a line for each language, and a mark for each tokenizer."""
    result, axes = lab.fertility, figure.subplots()
    metric, title = headline(result)
    languages = figure_languages(result, LANGUAGES_SHOWN)
    width, height = result.config.figure_size or (
        7.5,
        1.5 + 0.24 * len(languages) + 0.06 * len(result.summaries),
    )
    figure.set_size_inches(width, height)
    plotted: list[dict[str, Any]] = []
    for index, summary in enumerate(result.summaries):
        color = COLORS[index % len(COLORS)]
        style: dict[str, Any] = {"color": color, "marker": MARKERS[index % len(MARKERS)], "ms": 5, "ls": ""}
        axes.plot([], [], label=plain(summary.tokenizer), **style)
        for place, language in enumerate(languages):
            row = result.row(summary.tokenizer, language)
            value = getattr(row, metric)
            if value:
                height = place + 0.4 * ((index + 0.5) / len(result.summaries) - 0.5)
                axes.plot(value, height, mfc="white" if row.lossy else color, **style)
                if row.premium_low and row.premium_high:
                    axes.hlines(height, row.premium_low, row.premium_high, color=color, lw=1)
                keys = ("tokenizer", "language", metric, "premium_low", "premium_high", "lossy")
                plotted.append({key: getattr(row, key) for key in keys})
    if any(row["lossy"] for row in plotted):
        axes.plot([], [], "o", ms=5, color=MUTED, mfc="white", label="hollow: text is lost")
    _name_lines(axes, [language_name(language) for language in languages], round(6 * width))
    for place in range(0, len(languages), 2):
        axes.axhspan(place - 0.5, place + 0.5, color=FAINT, alpha=0.4, lw=0, zorder=0)
    _ratio_axis(axes, [row[metric] for row in plotted], "×" if result.reference else "", round(2 * width - 2))
    total = len(result.rows) // len(result.summaries)
    shown = f"{len(languages)} of {total} languages, " if total > len(languages) else ""
    axes.set_xlabel(_wrapped(f"{result.corpus[-50:]}: {shown}log scale", 8 * width))
    figure.suptitle(_wrapped(title, 10.5 * width), x=0.01, ha="left", weight="bold")
    # Given by hand, since matplotlib would drop a name that starts with an underscore.
    entries = [line for line in axes.lines if not len(line.get_xdata())]  # type: ignore[arg-type]
    longest = max(len(str(line.get_label())) for line in entries)
    labels = [f" {line.get_label()}" for line in entries]
    figure.legend(
        entries,
        labels,
        loc="outside lower center",
        ncols=max(round(12.7 * width) // (longest + 7), 1),
        handletextpad=0,
    )
    return plotted


def draw_distribution(figure: Figure, lab: Lab) -> Rows:
    """The cumulative distribution of premiums over languages."""
    result, axes = lab.fertility, figure.subplots()
    plotted, lines = [], []
    for index, summary in enumerate(result.summaries):
        rows = result.rows if summary.languages else []  # it has none if it loses the reference
        own = (row for row in rows if row.tokenizer == summary.tokenizer)
        counted = (row for row in own if result.config.include_lossy or not row.lossy)
        kept = sorted((row.premium, row.language) for row in counted if row.premium)
        style = ["-", "--", ":"][index // len(COLORS) % 3]
        lines += axes.plot(
            [premium for premium, _ in kept], range(1, len(kept) + 1), ls=style, drawstyle="steps-post"
        )
        plotted += [
            {"tokenizer": summary.tokenizer, "language": code, "premium": value} for value, code in kept
        ]
    _ratio_axis(axes, [row["premium"] for row in plotted], "×")
    axes.set(xlabel="Premium, log scale", ylabel="Languages at or below it", ylim=0)
    axes.set_title("How many languages a premium covers")
    labels = [f" {plain(summary.tokenizer)}" for summary in result.summaries]
    axes.legend(lines, labels, loc="lower right", fontsize=8.5)
    return plotted


def draw_chinese(figure: Figure, lab: Lab) -> Rows:
    axes = figure.subplots()
    figure.set_size_inches(7.5, 1.7 + 0.45 * len(lab.chinese))
    parts = ("script", "script", COLORS[0]), ("wording", "wording", COLORS[4]), ("gap", "both", INK)
    for shift, (part, name, color) in zip((-0.26, 0, 0.26), parts, strict=True):
        value, low, high = (
            np.array([getattr(gap, part + end) for gap in lab.chinese], float)
            for end in ("", "_low", "_high")
        )
        places = np.arange(len(value)) + shift
        axes.barh(places, value, 0.24, color=color, label=name)
        axes.hlines(places, low, high, color=MUTED, lw=1)
    _name_lines(axes, [gap.tokenizer + " †" * gap.lossy for gap in lab.chinese])
    axes.axvline(0, color=MUTED, lw=0.6)
    axes.grid(axis="x")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("Extra tokens, with 95% intervals")
    figure.suptitle("Taiwan Chinese against mainland Chinese", x=0.01, ha="left", weight="bold")
    figure.legend(loc="outside lower center", ncols=3)
    return [asdict(gap) for gap in lab.chinese]


def draw_scripts(figure: Figure, lab: Lab) -> Rows:
    axes, audits = figure.subplots(), lab.vocabularies
    figure.set_size_inches(7.5, 1.7 + 0.35 * len(audits))
    scripts = list(dict.fromkeys(script for audit in audits for script in audit.scripts))
    shares = np.array(
        [[audit.scripts.get(script, 0) / audit.tokens for audit in audits] for script in scripts]
    )
    left = np.zeros(len(audits))
    for index in np.argsort(-shares.sum(1), kind="stable")[:SCRIPTS_SHOWN]:
        axes.barh(range(len(audits)), shares[index], 0.7, left=left, label=scripts[index])
        left += shares[index]
    if len(scripts) > SCRIPTS_SHOWN:
        axes.barh(range(len(audits)), 1 - left, 0.7, left=left, color=FAINT, label="Others")
    _name_lines(axes, [audit.tokenizer for audit in audits])
    axes.set_xlim(0, 1)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    figure.suptitle("Each vocabulary by script", x=0.01, ha="left", weight="bold")
    figure.legend(loc="outside lower center", ncols=4)
    return [
        {"tokenizer": audit.tokenizer, "script": script, "tokens": tokens, "share": tokens / audit.tokens}
        for audit in audits
        for script, tokens in audit.scripts.items()
    ]


def _wrapped(text: str, characters: float) -> str:
    return "\n".join(map(plain, textwrap.wrap(text, int(characters))))


def _name_lines(axes: Axes, names: list[str], longest: int = 45) -> None:
    axes.set_yticks(
        range(len(names)), [_wrapped(name if len(name) < 44 else f"…{name[-42:]}", longest) for name in names]
    )
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)


def _ratio_axis(axes: Axes, values: list[Any], unit: str, most_ticks: int = 17) -> None:
    low, high = min([1, *values]) / 1.1, max([1.5, *values]) * 1.1
    ticks = [
        tick
        for tick in (0.1, 0.2, 0.3, 0.5, 0.7, 1, 1.5, 2, 3, 5, 7, 10, 15, 20, 50, 100)
        if low < tick < high
    ]
    while len(ticks) > max(most_ticks, 2):
        ticks = ticks[ticks.index(1) % 2 :: 2]
    axes.set(xscale="log", xlim=(low, high))
    axes.set_xticks(ticks, [f"{tick}{unit}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.grid(axis="x")
    axes.axvline(1, color=MUTED, lw=0.8, zorder=1)
