"""Sweeps and studies, as `jaxlm run` starts and shows them."""

from collections.abc import Sequence

from jaxlm.cli.output import print_json, printable, stdout, table
from jaxlm.errors import UserError


def list_cells(config: str, overrides: Sequence[str], is_study: bool, trust_code: bool, json: bool) -> None:
    from jaxlm.studies.study.config import read_study
    from jaxlm.studies.study.pipeline import cell_order
    from jaxlm.studies.sweep import sweep_cells

    if is_study:
        names = list(cell_order(read_study(config, overrides, trust_code)))
    else:
        names = [cell.name for cell in sweep_cells(config, overrides, trust_code)]
    if json:
        return print_json({"cells": names})
    stdout.print(table(["Cell", "Folder"], enumerate(names), labels=2))


def run_grid(
    config: str,
    out: str,
    overrides: Sequence[str],
    is_study: bool,
    cell: int | None,
    so_far: bool,
    trust_code: bool,
    json: bool,
) -> None:
    from jaxlm.studies.study import run_study
    from jaxlm.studies.sweep import run_sweep

    if is_study:
        result = run_study(config, out, overrides, cell=cell, so_far=so_far, trust_code=trust_code)
    else:
        result = run_sweep(config, out, overrides, cell=cell, trust_code=trust_code)
    runs = result["runs"]
    if json:
        print_json(result)
    elif "findings" in result:
        stdout.print(printable("\n\n".join(result["findings"])))
        stdout.print(printable(f"\nThe page is {result['page']}"), soft_wrap=True)
    else:
        rows = [
            (run["cell"], run["name"], run["step"], "failed" if "error" in run else run["val_loss"])
            for run in runs
        ]
        stdout.print(table(["Cell", "Folder", "Steps", "Validation loss"], rows, labels=2))
        if is_study:
            stdout.print("\nOnce every cell is finished, the command without --cell writes the page.")
        else:
            stdout.print(printable(f"\nSet them side by side with: jaxlm compare {out}"), soft_wrap=True)
    if failed := [run for run in runs if "error" in run]:
        raise UserError(
            f"{len(failed)} of {len(runs)} cells failed, first {failed[0]['name']}: {failed[0]['error']}"
        )
