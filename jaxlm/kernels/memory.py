"""Device memory: its size, a program's use of it, and running out."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax

from jaxlm.errors import UserError


def device_bytes() -> int:
    """What XLA may allocate on each device. CPU devices share half of the machine, or of its container."""
    stats = jax.local_devices()[0].memory_stats()
    if stats:
        return stats["bytes_limit"]
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total // 2 // jax.local_device_count()


def planned_bytes(compiled: jax.stages.Compiled) -> int:
    """A program's peak memory on each device, by XLA's plan. A donated argument and its result count once."""
    plan: Any = compiled.memory_analysis()
    held = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    return held + plan.temp_size_in_bytes


class OutOfMemory(UserError):
    """A device could not hold a computation."""


@contextmanager
def out_of_memory_says(remedy: str) -> Iterator[None]:
    """Turn XLA's out-of-memory report into a one-line error."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise OutOfMemory(f"The {jax.default_backend().upper()} ran out of memory. {remedy}") from error
