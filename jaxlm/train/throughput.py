"""How much arithmetic a device can do, and the most memory in use."""

import re
import resource
import sys

import jax

from jaxlm.model import flops_per_token as flops_per_token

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


def peak_tflops(device_kind: str) -> float | None:
    return next((peak for name, peak in PEAK_TFLOPS.items() if re.search(rf"\b{name}\b", device_kind)), None)


def peak_memory_bytes() -> int:
    """Of this host's fullest device. On CPU, of the whole process."""
    if all(devices := [device.memory_stats() for device in jax.local_devices()]):
        return max(stats["peak_bytes_in_use"] for stats in devices)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
