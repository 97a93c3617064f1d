"""`jaxlm compare`: runs side by side."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jaxlm.cli.output import JsonFlag, print_json, stdout, table

CURVE_POINTS = 6


def command(
    runs: Annotated[list[str], Argument(help="Run folders, or the folders of sweeps.")],
    out: Annotated[Path | None, Option(help="Write the curves, tables and a page here.")] = None,
    json: JsonFlag = False,
) -> None:
    """Show what differs between runs, their curves, and means with their spread over seeds."""
    from jaxlm.report.comparison import write_comparison
    from jaxlm.studies.compare import compare_runs

    comparison = compare_runs(runs)
    if out is not None:
        write_comparison(comparison, out)
    if json:
        return print_json({"rows": comparison.rows(), "notes": comparison.notes})
    header, *rows = comparison.table()
    steps = sorted({step for group in comparison.groups for step in group.curve})
    for step in steps[:: max(1, len(steps) // CURVE_POINTS)]:
        points = (f"{group.curve[step]:.3f}" if step in group.curve else "–" for group in comparison.columns)
        rows.append([f"val_loss at step {step:,}", *points])
    stdout.print(table(header, rows))
    for note in comparison.notes:
        stdout.print(note)
    if out is not None:
        stdout.print(f"The page is {out / 'comparison.html'}", soft_wrap=True)
