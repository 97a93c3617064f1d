"""A short search for the learning rate."""

import math
from collections.abc import Callable

import numpy as np

from jaxlm.errors import UserError

FACTOR, MOST_TRIALS = 3.0, 7


def search_rate(loss_at: Callable[[float], float], first: float) -> tuple[float, dict[float, float]]:
    """The best rate, and each trial's loss.

    It walks from `first` by factors of three until the loss rises on both sides, and then takes the lowest
    point of the parabola through those three.
    """
    losses: dict[int, float] = {}
    best = 0
    while len(losses) < MOST_TRIALS and (
        untried := [power for power in (best, best - 1, best + 1) if power not in losses]
    ):
        loss = loss_at(first * FACTOR ** untried[0])
        losses[untried[0]] = loss if math.isfinite(loss) else math.inf
        best = min(sorted(losses), key=losses.__getitem__)
    if losses[best] == math.inf:
        raise UserError(
            "Training diverged at every rate that was tried. Check the data, the loss and the base."
        )
    around, offset = [losses.get(best + step, math.inf) for step in (-1, 0, 1)], 0.0
    if np.isfinite(around).all() and (curvature := around[0] - 2 * around[1] + around[2]) > 0:
        offset = (around[0] - around[2]) / (2 * curvature)
    trials = {first * FACTOR**power: losses[power] for power in sorted(losses)}
    return float(f"{first * FACTOR ** (best + offset):.2g}"), trials
