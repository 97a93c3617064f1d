"""Explaining why JAX computes on the CPU of a machine that has an NVIDIA GPU."""

import os
import subprocess
from importlib import metadata

import jax

NEEDS = {"cuda13": (580, 7.5), "cuda12": (525, 5.2)}
"""For each of JAX's plug-ins, the oldest driver and compute capability, from JAX's installation guide."""
QUERY = ("nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader")


def unused_gpu_warning() -> str | None:
    """One line with the cause and the remedy, or None if there is no GPU or JAX uses an accelerator."""
    if jax.default_backend() != "cpu":
        return None
    try:
        reply = subprocess.run(QUERY, capture_output=True, text=True, errors="replace", timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    line = (reply.stdout or reply.stderr).strip().partition("\n")[0]
    try:
        name, driver, capability = line.split(", ")
        cause = _cause(int(driver.partition(".")[0]), float(capability))
    except ValueError:
        return f"Computing on the CPU. If this machine has a GPU, mend its driver: nvidia-smi says {line!r}."
    return f"Computing on the CPU, and not on the {name}: {cause}"


def _cause(driver: int, capability: float) -> str:
    platforms = jax.config.values["jax_platforms"]
    if platforms and platforms.split(",")[0] == "cpu":
        return f"JAX_PLATFORMS is {platforms}. Unset it to use the GPU."
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides it. Unset that to use the GPU."

    oldest_driver, lowest_capability = NEEDS["cuda12"]
    if capability < lowest_capability:
        return f"its compute capability is {capability}, and JAX needs {lowest_capability}."
    if driver < oldest_driver:
        return f"its driver is version {driver}, and JAX needs {oldest_driver}. Update the driver."
    usable = [plugin for plugin, needs in NEEDS.items() if driver >= needs[0] and capability >= needs[1]]
    installed = {plugin: version for plugin in NEEDS if (version := _version(f"jax-{plugin}-plugin"))}
    install = f"`pip install -U 'jax[{usable[0]}]'`"
    if not installed:
        return f"JAX has no CUDA plug-in. Run {install}."
    for plugin, version in installed.items():
        if plugin not in usable:
            return (
                f"JAX's {plugin} plug-in needs driver {NEEDS[plugin][0]} and compute capability "
                f"{NEEDS[plugin][1]}, and it has {driver} and {capability}. "
                f"Run `pip uninstall jax-{plugin}-plugin jax-{plugin}-pjrt`, and then {install}."
            )
        if version != _version("jaxlib"):
            return (
                f"JAX's {plugin} plug-in is version {version}, and jaxlib is {_version('jaxlib')}. "
                f"Run `pip install 'jax[{plugin}]=={_version('jax')}'`."
            )
    return (
        "JAX could not start CUDA. Try without LD_LIBRARY_PATH, which can hide JAX's own CUDA libraries, "
        "and run with JAX_PLATFORMS=cuda to see its error."
    )


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
