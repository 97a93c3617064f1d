"""Timing calls on a device."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

Call = Callable[[], Any]

ROUNDS, SECONDS_A_TURN = 5, 0.05


def median_seconds(calls: Mapping[str, Call]) -> dict[str, float]:
    """The median time of each call. They take turns, so that noise falls on all alike."""

    def seconds(call: Call, count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):  # queued, as a training loop's are
            result = call()
        jax.block_until_ready(result)
        return (time.perf_counter() - started) / count

    for call in calls.values():
        seconds(call, 1)  # compiles
    counts = {name: int(np.clip(SECONDS_A_TURN / seconds(call, 1), 1, 50)) for name, call in calls.items()}
    rounds = [{name: seconds(call, counts[name]) for name, call in calls.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(each[name] for each in rounds) for name in calls}
