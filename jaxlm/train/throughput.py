"""Devices' peak speeds and memory, and the most memory in use."""

import functools
import re
import resource
import sys
import time
import timeit
from typing import NamedTuple

import jax
import jax.numpy as jnp
import loky
import numpy as np

from jaxlm.errors import UserError
from jaxlm.kernels.memory import device_bytes

# Dense bfloat16, as the makers state it. The first name in the device's kind, as whole words, counts.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GH200": 989,
    "GB200": 2500,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "TPU v4 lite": 137,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5e": 197,
    "TPU v5": 459,
    "TPU v5p": 459,
    "TPU v6 lite": 918,
    "TPU v6e": 918,
    "TPU7x": 1153,  # a device is half a chip
}
# Only where the name settles which memory a device has. Elsewhere it is measured.
PEAK_GB_PER_SECOND = {
    "H100 80GB HBM3": 3350,
    "H100 PCIe": 2000,
    "H200": 4800,
    "A100-SXM4-80GB": 2039,
    "B200": 8000,
    "L40S": 864,
    "L4": 300,
    "TPU v5 lite": 819,
    "TPU v5e": 819,
    "TPU v5": 2765,
    "TPU v5p": 2765,
    "TPU v6 lite": 1638,
    "TPU v6e": 1638,
}
ACCELERATORS = {
    "H100": ("H100 80GB HBM3", 80),
    "H200": ("H200", 141),
    "B200": ("B200", 180),
    "A100": ("A100-SXM4-80GB", 80),
    "L40S": ("L40S", 48),
    "L4": ("L4", 24),
    "TPU-v5e": ("TPU v5e", 16),
    "TPU-v5p": ("TPU v5p", 95),
    "TPU-v6e": ("TPU v6e", 32),
}
"""Those that a dry run can name, with their kind and their memory in GB."""
CPU_BYTES_PER_SECOND, FLOPS_PER_BYTE = 1e10, 200
"""Typical figures, for where the bandwidth is not known: a CPU's, and an accelerator's ratio to its peak."""


class Device(NamedTuple):
    """What a forecast needs to know of one device."""

    name: str
    flops: float
    """A second, at its peak: in float32 on a CPU, and else in bfloat16."""
    bandwidth: float
    memory: float

    @property
    def is_cpu(self) -> bool:
        return self.name == "CPU"


def named_device(name: str) -> Device:
    for known, (kind, gigabytes) in ACCELERATORS.items():
        if re.sub(r"[\W_]", "", name).lower() == known.replace("-", "").lower():
            return Device(known, (peak_tflops(kind) or 0) * 1e12, peak_bandwidth(kind) or 0, gigabytes * 1e9)
    raise UserError(
        f"There are no figures for the accelerator {name}. Choose from {', '.join(ACCELERATORS)}."
    )


@functools.cache
def this_device() -> Device:
    """This machine's first device. A peak that is not in the tables is timed."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        # NumPy compiles nothing. Products this small stay on one thread, whose clock ignores other processes.
        matrices = np.ones((200, 64, 64), np.float32)
        timings = timeit.repeat(lambda: matrices @ matrices, timer=time.thread_time, number=1, repeat=5)
        flops = loky.cpu_count(only_physical_cores=True) * 2 * matrices.size * 64 / min(timings)
        return Device("CPU", flops, CPU_BYTES_PER_SECOND, device_bytes())
    flops = (peak_tflops(device.device_kind) or 0) * 1e12
    if not flops:
        large = jnp.ones((4096, 4096), jnp.bfloat16)
        timings = timeit.repeat(lambda: (large @ large).block_until_ready(), number=1, repeat=5)
        flops = 2 * len(large) ** 3 / min(timings)
    bandwidth = peak_bandwidth(device.device_kind) or flops / FLOPS_PER_BYTE
    return Device(device.device_kind, flops, bandwidth, device_bytes())


def peak_tflops(device_kind: str) -> float | None:
    return _stated(PEAK_TFLOPS, device_kind)


def peak_bandwidth(device_kind: str) -> float | None:
    """The memory bandwidth, in bytes a second."""
    stated = _stated(PEAK_GB_PER_SECOND, device_kind)
    return stated and stated * 1e9


def _stated(table: dict[str, int], device_kind: str) -> int | None:
    return next((peak for name, peak in table.items() if re.search(rf"\b{name}\b", device_kind)), None)


def peak_memory_bytes() -> int:
    """The peak of this host's fullest device, or on CPU of the whole process."""
    devices = [device.memory_stats() for device in jax.local_devices()]
    if all(devices):
        return max(stats["peak_bytes_in_use"] for stats in devices)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
