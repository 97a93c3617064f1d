"""Run every check, whatever becomes of the others, and keep what they found."""

import dataclasses
import math
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

from jaxlm.doctor.checks import Comparison, comparisons
from jaxlm.doctor.speed import decoding_speed, training_speed
from jaxlm.errors import UserError
from jaxlm.kernels.check import first_line
from jaxlm.progress import progress_bar
from jaxlm.storage import read_record, write_record

FORMAT_VERSION = 1
PACKAGES = (
    "jaxlm",
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "tokamax",
    "libtpu",
    "nvidia-cudnn-cu12",
    "nvidia-cudnn-cu13",
)


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    error: float | None = None
    """The worst difference from the reference, over the reference's largest entry."""
    tolerance: float | None = None
    note: str | None = None
    """Why it did not run to its end."""


@dataclass(frozen=True)
class Report:
    """The doctor's findings. They hold no path, host name or text of the user's, so they can be shared."""

    device: str
    devices: int
    platform: str
    versions: dict[str, str]
    checks: list[Check]
    unavailable: dict[str, str]
    """Kernels that do not run here, and why. A run passes over them."""
    speed: dict[str, dict[str, Any]]

    @property
    def failed(self) -> list[str]:
        return [check.name for check in self.checks if not check.passed]

    def as_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"passed": not self.failed}


def examine(only: Sequence[str] = (), speed: bool = True) -> Report:
    """Run the checks and the timings. `only` keeps the checks whose names hold one of these words."""
    known = comparisons()
    unknown = [word for word in only if not any(word.lower() in each.name for each in known)]
    if unknown:
        raise UserError(f"No check is called {unknown[0]}. Choose from: {'; '.join(c.name for c in known)}.")
    chosen = [each for each in known if not only or any(word.lower() in each.name for word in only)]
    timed: dict[str, Callable[[], dict[str, Any]]] = {"training": training_speed, "decoding": decoding_speed}
    timed = timed if speed else {}
    checks, unavailable, speeds = [], {}, {}
    with progress_bar("Examining", len(chosen) + len(timed)) as advance:
        for comparison in chosen:
            advance(0, comparison.name)
            check = _run(comparison)
            if check.note and comparison.optional:
                unavailable[check.name] = check.note
            else:
                checks.append(check)
            advance()
        for name, measure in timed.items():
            advance(0, f"{name} speed")
            try:
                speeds[name] = measure()
            except Exception as error:
                checks.append(Check(f"{name} at full size", passed=False, note=_cause(error)))
            advance()
    device = jax.local_devices()[0]
    runtime = f"{platform.system()} {platform.machine()}, {device.client.platform_version}"
    return Report(
        device.device_kind, jax.device_count(), runtime, dict(_versions()), checks, unavailable, speeds
    )


def require_free(path: Path) -> None:
    """Only an earlier report may be replaced."""
    if path.exists():
        try:
            read_report(path)
        except UserError:
            raise UserError(f"{path} is not a doctor's report. Give another file with --out.") from None


def write_report(report: Report, path: Path) -> None:
    require_free(path)
    write_record(path, "doctor", FORMAT_VERSION, report.as_json())


def read_report(path: Path) -> dict[str, Any]:
    return read_record(path, "doctor", FORMAT_VERSION)


def _run(comparison: Comparison) -> Check:
    try:
        error = comparison.error()
    except Exception as refusal:  # drivers and compilers fail in many ways, and each belongs in the report
        return Check(comparison.name, False, tolerance=comparison.tolerance, note=_cause(refusal))
    shown = error if math.isfinite(error) else None
    return Check(comparison.name, error <= comparison.tolerance, shown, comparison.tolerance)


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error)}".replace(str(Path.home()), "~")


def _versions() -> Iterator[tuple[str, str]]:
    yield "python", platform.python_version()
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            yield name, metadata.version(name)
