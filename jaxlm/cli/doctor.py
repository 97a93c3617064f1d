"""`jaxlm doctor`: is jaxlm right on this hardware, and how fast is it?"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from jaxlm.cli.models import keep_compilations
from jaxlm.cli.output import JsonFlag, print_json, stdout, table
from jaxlm.errors import UserError

if TYPE_CHECKING:
    from jaxlm.doctor import Report


def command(
    out: Annotated[Path, Option(help="Where to write the report.")] = Path("jaxlm-doctor.json"),
    only: Annotated[
        list[str] | None, Option(help="Run only checks with this in their name. Repeats.")
    ] = None,
    speed: Annotated[bool, Option(help="Also time training and decoding, unless --only is given.")] = True,
    json: JsonFlag = False,
) -> None:
    """Check jaxlm's results on this hardware, and time it. It takes a few minutes, offline."""
    from jaxlm.doctor import examine, require_free, write_report
    from jaxlm.progress import console
    from jaxlm.train.allocator import reuse_step_memory

    out = out.expanduser()
    require_free(out)
    reuse_step_memory()
    keep_compilations()
    report = examine(only or (), speed and not only)
    if json:
        print_json(report.as_json())
    else:
        _show(report)
    write_report(report, out)
    if report.failed:
        raise UserError(f"These checks failed: {'; '.join(report.failed)}. Send {out} with a bug report.")
    console.print(f"Every check passed. The report is in {out}.")


def _show(report: "Report") -> None:
    def figure(value: float | None) -> str | None:
        return None if value is None else f"{value:.0e}"

    rows = [
        (check.name, "ok" if check.passed else "FAILED", figure(check.error), figure(check.tolerance))
        for check in report.checks
    ]
    title = f"{report.devices} × {report.device}, jax {report.versions['jax']}"
    stdout.print(table(("Check", "Result", "Error", "Allowed"), rows, title, labels=2))
    for name, note in ({check.name: check.note for check in report.checks} | report.unavailable).items():
        if note:
            stdout.print(f"{name} does not run here ({note}).")
    if "training" in report.speed:
        found = report.speed["training"]
        stdout.print(
            f"Training a {found['model']}: {found['tokens_per_second']:,.0f} tokens/s, "
            f"MFU {found['mfu']:.0%} of a {found['peak_is']} {found['peak_tflops']:,.4g} TFLOP/s."
        )
    if "decoding" in report.speed:
        found = report.speed["decoding"]
        stdout.print(
            f"Decoding a {found['model']}: {found['tokens_per_second']:,.1f} tokens/s, "
            f"{found['share_of_bandwidth']:.0%} of a {found['peak_is']} "
            f"{found['peak_gb_per_second']:,.0f} GB/s."
        )
