"""What compiling costs on each back end, and XLA's options for each kind of program."""

from typing import Literal, NamedTuple

import jax


def compiler_options(
    work: Literal["short", "long", "decoding"] = "short", *, deterministic: bool = False
) -> dict[str, bool | int | str]:
    """For `jax.jit(..., compiler_options=...)`, which only an outermost `jit` takes. They act on GPUs alone.

    `deterministic` makes a program repeat bit for bit, at some cost in speed.
    """
    options: dict[str, bool | int | str] = {}
    if work == "decoding":  # the whole loop is then one launch
        options["xla_gpu_enable_command_buffer"] = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,WHILE"
    else:  # Triton's products beat cuBLAS's only for a few rows, and are slow to tune
        options["xla_gpu_enable_triton_gemm"] = False
    if work == "short" or deterministic:  # autotuning goes by the clock, so its choices vary
        options["xla_gpu_autotune_level"] = 0
    if deterministic:
        options["xla_gpu_deterministic_ops"] = True
    return options


class ScanCosts(NamedTuple):
    """Rough figures, for weighing the compile time that a scan over layers saves against its run time."""

    compile_seconds: float
    """Of one unrolled layer's forward pass. With the backward pass it is three times as much."""
    flops_per_second: float
    slowdown: float
    """The share by which a scanned layer computes more slowly."""
    bytes_per_second: float
    """At which weights and caches are stacked and then sliced."""


CPU = ScanCosts(0.08, 1.5e11, 0.05, 2e9)
ACCELERATOR = ScanCosts(0.35, 1.3e14, 0.2, 5e11)
"""From SmolLM2-135M on an H100: a scan saved 32 s on 29 layers, and took a step from 12.8 to 15.4 ms."""


def scan_costs() -> ScanCosts:
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR
