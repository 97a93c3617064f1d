"""One look for every figure, and saving it as PNG, PDF and the CSV behind it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import font_manager, rcsetup
from matplotlib.figure import Figure

from jaxlm.report.tables import Rows, write_csv
from jaxlm.storage import atomic

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a51a3", "#555555")
"""Okabe and Ito's palette, so that colour-blind readers can tell them apart."""
INK, MUTED, FAINT = "#1c2430", "#667085", "#e4e7ec"

_SCRIPTS = "Arabic Thai Devanagari Ethiopic Bengali Tamil Telugu Hebrew Khmer Lao Myanmar Sinhala Gujarati"
_FALLBACK_FONTS = (
    *("Noto Sans CJK TC", "Noto Sans CJK JP", "Noto Sans TC", "PingFang TC", "Microsoft JhengHei"),
    *(f"Noto Sans {script}" for script in _SCRIPTS.split()),
    *("Noto Serif Tibetan", "Arial Unicode MS", "Nirmala UI", "Leelawadee UI"),
)


def installed_fonts() -> set[str]:
    """The fonts' names. Matplotlib caches its list, and would miss Noto fonts that were installed later."""
    listed = {font.fname for font in font_manager.fontManager.ttflist}
    for path in sorted(set(font_manager.findSystemFonts()) - listed):
        if Path(path).name.startswith(("NotoSans", "NotoSerif")):
            with suppress(Exception):  # as Matplotlib does, since a damaged file raises anything
                font_manager.fontManager.addfont(path)
    return set(font_manager.get_font_names())


@cache
def _style() -> dict[Any, Any]:
    installed = installed_fonts()
    return {
        "font.family": [font for font in ("Noto Sans", "DejaVu Sans", *_FALLBACK_FONTS) if font in installed],
        "font.size": 9.5,
        "pdf.fonttype": 42,  # publishers refuse the default, Type 3
        "savefig.dpi": 200,
        "text.color": INK,
        "axes.labelcolor": INK,
        "axes.edgecolor": MUTED,
        "axes.linewidth": 0.6,
        "axes.prop_cycle": rcsetup.cycler(color=COLORS),
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlelocation": "left",
        "axes.titleweight": "bold",
        "axes.titlesize": 10.5,
        "axes.axisbelow": True,
        "grid.color": FAINT,
        "legend.frameon": False,
        "xtick.color": MUTED,
        "ytick.color": MUTED,
        "xtick.labelcolor": INK,
        "ytick.labelcolor": INK,
    }


@contextmanager
def paper_figure(width: float = 6.5, height: float = 4.0) -> Iterator[Figure]:
    """An empty figure of that many inches. Draw and save it inside the block, where the style holds."""
    with matplotlib.rc_context(_style()):
        yield Figure(figsize=(width, height), layout="constrained")


def plain(text: str) -> str:
    """Escape users' text for a label: matplotlib would read `$…$` as mathematics."""
    return re.sub(r"[\x00-\x1f]", " ", text).replace("$", r"\$")


def save_figure(figure: Figure, stem: Path, rows: Rows) -> None:
    """Write `stem.png`, `stem.pdf` with its fonts embedded, and the plotted rows as `stem.csv`."""
    for kind, metadata in ("png", {}), ("pdf", {"CreationDate": None}):
        with atomic(stem.with_name(f"{stem.name}.{kind}")) as scratch:
            figure.savefig(scratch, format=kind, metadata=metadata)
    write_csv(stem.with_name(f"{stem.name}.csv"), rows)
