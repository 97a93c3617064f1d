"""How much arithmetic a device can do, and the most memory in use."""

import re
import resource
import sys

import jax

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
# Only where the name settles which memory a device has. Elsewhere it is measured.
PEAK_GB_PER_SECOND = {
    "H100 80GB HBM3": 3350,
    "H100 PCIe": 2000,
    "H200": 4800,
    "A100-SXM4-80GB": 2039,
    "L40S": 864,
    "TPU v5 lite": 819,
    "TPU v5e": 819,
    "TPU v5": 2765,
    "TPU v5p": 2765,
    "TPU v6 lite": 1638,
    "TPU v6e": 1638,
}


def peak_tflops(device_kind: str) -> float | None:
    return _stated(PEAK_TFLOPS, device_kind)


def peak_bandwidth(device_kind: str) -> float | None:
    """In bytes a second."""
    return (stated := _stated(PEAK_GB_PER_SECOND, device_kind)) and stated * 1e9


def _stated(table: dict[str, int], device_kind: str) -> int | None:
    return next((peak for name, peak in table.items() if re.search(rf"\b{name}\b", device_kind)), None)


def peak_memory_bytes() -> int:
    """Of this host's fullest device. On CPU, of the whole process."""
    if all(devices := [device.memory_stats() for device in jax.local_devices()]):
        return max(stats["peak_bytes_in_use"] for stats in devices)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
