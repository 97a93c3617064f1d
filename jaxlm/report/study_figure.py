"""A study's figures: what each arm costs and achieves in each language, and how that moves with size."""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from jaxlm.report.figures import COLORS, FAINT, MUTED, paper_figure, plain, save_figure
from jaxlm.report.seeds import Spread
from jaxlm.report.study_results import AVERAGE, Language, Panel, StudyResults, name_of

MARKERS = "osD^vP*X"
NOTHING = math.nan, 0.0
SIZE_COLUMNS = 4

Point = Callable[[str, str], tuple[float, float]]
"""From an arm and a language to a value and half the length of its bar."""


def save_study_figure(results: StudyResults, stem: Path) -> None:
    main, other = results.main, results.other_budget

    def cost(key: str, scale: float = 1) -> Point:
        return lambda arm, each: (
            NOTHING if arm == results.control else (scale * results.costs[arm, each][key], 0)
        )

    def held_out(arm: str, language: str) -> tuple[float, float]:
        if language not in results.held_out:
            return NOTHING
        return _with_deviation(main.bits_per_byte("held-out", arm, language))

    def per_sentence(arm: str, language: str) -> tuple[float, float]:
        return _with_deviation(main.bits_per_sentence(arm, language))

    changes = [
        (f"At equal {each.budget}", "Change in bits per sentence, %", functools.partial(_change, each))
        for each in results.budgets
    ]
    panels: list[tuple[str, str, Point]] = [
        ("Premium", "Tokens ÷ the reference's", cost("premium")),
        ("KV cache", "KiB per sentence", cost("kv_bytes_per_sentence", 1 / 1024)),
        ("Decode time", "ms per sentence", cost("decode_seconds_per_sentence", 1000)),
        *([] if other else [("Held-out text", "Bits per byte", held_out)]),
        ("Parallel text", "Bits per sentence", per_sentence),
        *changes,
    ]
    with paper_figure(7.8, 2 + 0.17 * len(results.languages) * len(main.arms)) as figure:
        grid = figure.subplots(2, 3, sharey=True).ravel()
        if other:
            grid[5].sharex(grid[4])
        for letter, axes, (title, unit, point) in zip("abcdef", grid, panels, strict=True):
            _draw_panel(axes, results, point)
            axes.set(title=f"{letter}  {title}", xlabel=unit)
        for axes in grid[:3]:
            axes.set_xlim(0, 1.03 * axes.get_xlim()[1])
        for axes, place in (grid[0], 1), *((axes, 0) for axes in grid[-len(changes) :]):
            axes.axvline(place, color=MUTED, linewidth=0.7, zorder=1)
        grid[0].set_yticks(range(len(results.languages)), map(plain, map(name_of, results.languages)))
        grid[0].set_ylim(len(results.languages) - 0.5, -0.5)
        _add_legend(figure, results, list(main.arms))
        save_figure(figure, stem, results.rows())


def save_size_figure(results: StudyResults, stem: Path) -> None:
    languages, arms = [AVERAGE, *results.languages], results.main.compared
    sizes = np.array([panel.parameters for panel in results.sizes])
    columns = min(SIZE_COLUMNS, len(languages))
    rows, span = math.ceil(len(languages) / columns), sizes[-1] / sizes[0]
    with paper_figure(7.8, 0.9 + 1.9 * rows) as figure:
        grid = figure.subplots(rows, columns, squeeze=False).ravel()
        for axes, language in zip(grid, languages, strict=False):
            for index, arm in enumerate(arms):
                values, bars = np.array([_change(panel, arm, language) for panel in results.sizes]).T
                apart = span ** (0.05 * (index - (len(arms) - 1) / 2))
                axes.errorbar(sizes * apart, values, bars, linewidth=1, **_look(results, arm))
            axes.axhline(0, color=MUTED, linewidth=0.7, zorder=1)
            axes.set_xscale("log")
            axes.set_xticks(sizes, [EngFormatter(sep="")(float(f"{size:.2g}")) for size in sizes])
            axes.set_xticks([], minor=True)
            axes.set_title(plain(name_of(language)), fontsize=9.5)
            axes.grid(axis="y", linewidth=0.5)
        for axes in grid[len(languages) :]:
            axes.remove()
        figure.supxlabel(f"Parameters of the baseline's model, at equal {results.main.budget}", fontsize=9.5)
        figure.supylabel(plain(f"Bits per sentence against {results.baseline}, %"), fontsize=9.5)
        _add_legend(figure, results, arms)
        save_figure(figure, stem, results.size_rows())


def _change(panel: Panel, arm: str, language: Language) -> tuple[float, float]:
    tested = panel.changes.get((arm, language))
    if not tested:
        return NOTHING
    return 100 * tested.estimate.value, 100 * tested.estimate.margin() if tested.estimate.is_tested else 0


def _draw_panel(axes: Axes, results: StudyResults, point: Point) -> None:
    places, arms = np.arange(len(results.languages)), results.main.arms
    for index, arm in enumerate(arms):
        heights = places + 0.8 * ((index + 0.5) / len(arms) - 0.5)
        values, bars = np.array([point(arm, language) for language in results.languages]).T
        axes.errorbar(values, heights, xerr=bars, linestyle="", elinewidth=1, **_look(results, arm))
    for place in places[::2]:
        axes.axhspan(place - 0.5, place + 0.5, color=FAINT, alpha=0.4, linewidth=0, zorder=0)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x", linewidth=0.5)


def _look(results: StudyResults, arm: str) -> dict[str, Any]:
    index = list(results.main.arms).index(arm)
    color = MUTED if arm == results.control else COLORS[index % len(COLORS)]
    return {"color": color, "marker": MARKERS[index % len(MARKERS)], "markersize": 3.5}


def _add_legend(figure: Figure, results: StudyResults, arms: Sequence[str]) -> None:
    markers = [Line2D([], [], linestyle="", **_look(results, arm)) for arm in arms]
    names = [plain(arm) + " (baseline)" * (arm == results.baseline) for arm in arms]
    figure.legend(markers, names, loc="outside upper center", ncols=5, handletextpad=0.1, columnspacing=1)


def _with_deviation(spread: Spread) -> tuple[float, float]:
    return spread.mean, spread.deviation or 0
