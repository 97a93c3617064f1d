"""Choosing among right ways by the clock."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.typing import DTypeLike

from jaxlm.kernels.memory import fits_in_memory
from jaxlm.kernels.products import full_precision, project_each
from jaxlm.progress import console

Call = Callable[[], Any]

ROUNDS, SECONDS_A_TURN = 5, 0.05


def median_seconds(calls: Mapping[str, Call]) -> dict[str, float]:
    """Of one call of each. They take turns, so that a change in the machine's pace falls on all alike."""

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


def fastest(what: str, calls: Mapping[str, Call]) -> str:
    """By the slowest host's times, so that all hosts take the same. One that runs out of memory loses."""
    if len(calls) == 1:
        return next(iter(calls))
    mine = median_seconds({name: call for name, call in calls.items() if fits_in_memory(call)})
    times = multihost_utils.process_allgather(np.array([mine.get(name, np.inf) for name in calls]))
    ranked = sorted(zip(np.reshape(times, (-1, len(calls))).max(axis=0), calls, strict=True))
    if jax.process_index() == 0:
        console.print(f"{what}: " + ", ".join(f"{name} {1000 * each:.2f} ms" for each, name in ranked) + ".")
    return ranked[0][1]


def fastest_products(tokens: int, width: int, groups: Sequence[Sequence[int]], dtype: DTypeLike) -> str:
    """`separate` or `fused`, forward and backward, for groups of linear layers that share their input."""
    random = np.random.default_rng(0)
    x = jnp.asarray(random.standard_normal((tokens, width), np.float32), dtype)
    kernels = [[random.standard_normal((width, size), np.float32) for size in group] for group in groups]

    def call(fused: bool) -> Call:
        def outputs(x: jax.Array, kernels: Any) -> Any:
            with full_precision(dtype):
                return [project_each(x, [each.astype(dtype) for each in group], fused) for group in kernels]

        @jax.jit
        def forward_and_backward(x: jax.Array, kernels: Any) -> Any:
            results, backward = jax.vjp(outputs, x, kernels)
            return backward(results)

        return lambda: forward_and_backward(x, on_device)

    on_device = jax.device_put(kernels)
    return fastest("Products", {"separate": call(False), "fused": call(True)})
