"""A run's loss against its steps.

Every run ends by drawing this, so it uses Pillow: matplotlib takes ten times as long, and more on first use.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from jaxlm.report.tables import write_csv
from jaxlm.storage import atomic

SIZE, DPI = (1950, 1050), 300
LEFT, TOP, RIGHT, BOTTOM = 150, 110, 1870, 890
SERIES = {"loss": ("training", "#4d9cc9"), "val_loss": ("validation", "#d55e00")}
INK, FAINT = "#1c2430", "#e4e7ec"


def save_loss_plot(metrics: Sequence[Mapping[str, Any]], stem: Path) -> None:
    """Write `stem.png`, `stem.pdf` and the plotted points as `stem.csv`."""
    rows = [
        {"split": split, "step": line["step"], "loss": line[key]}
        for key, (split, _) in SERIES.items()
        for line in metrics
        if line.get(key) is not None and math.isfinite(line[key])
    ]
    steps, losses = _ticks([row["step"] for row in rows], 1), _ticks([row["loss"] for row in rows], 1e-4)

    def place(step: float, loss: float) -> tuple[float, float]:
        across, up = (step - steps[0]) / (steps[-1] - steps[0]), (loss - losses[0]) / (losses[-1] - losses[0])
        return LEFT + across * (RIGHT - LEFT), BOTTOM - up * (BOTTOM - TOP)

    image = Image.new("RGB", SIZE, "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(38)
    for loss in losses:
        _, y = place(steps[0], loss)
        draw.line([(LEFT, y), (RIGHT, y)], FAINT, 3)
        draw.text((LEFT - 16, y), f"{loss:g}", INK, font, "rm")
    for step in steps:
        draw.text((place(step, losses[0])[0], BOTTOM + 20), f"{step:,.0f}", INK, font, "ma")
    draw.text(((LEFT + RIGHT) / 2, BOTTOM + 85), "Step", INK, font, "ma")
    draw.text((LEFT, TOP - 45), "Loss (nats per token)", INK, font, "ls")
    for index, (split, color) in enumerate(SERIES.values()):
        points = [place(row["step"], row["loss"]) for row in rows if row["split"] == split]
        draw.line(points, color, 5)
        for point in points if split == "validation" or len(points) == 1 else ():
            draw.circle(point, 9, color)
        draw.text((RIGHT - 220 + 220 * index, TOP - 45), split, color, font, "rs")

    for kind, options in ("png", {"compress_level": 3}), ("pdf", {"quality": 90}):
        with atomic(stem.with_name(f"{stem.name}.{kind}")) as scratch:
            image.save(scratch, kind, dpi=(DPI, DPI), **options)
    write_csv(stem.with_name(f"{stem.name}.csv"), rows)


def _ticks(values: Sequence[float], finest: float) -> list[float]:
    """About eight round numbers, at even steps, that enclose the values."""
    low, high = min(values, default=0), max(values, default=0)
    rough = max((high - low) / 8, finest)
    power = 10 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(first + 1, math.ceil(high / step)) + 1)]
