"""`jaxlm report`: a study's page, figure and tables, from its stored results."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jaxlm.cli.blocks import show
from jaxlm.cli.output import stdout


def command(
    results: Annotated[Path, Argument(help="A study.json, or the folder that holds it.")],
    out: Annotated[Path | None, Option(help="Where to write. [default: beside the results]")] = None,
) -> None:
    """Rebuild a study's page, figure and tables. It trains nothing."""
    from jaxlm.report.study import rebuild_study_report

    summary, page = rebuild_study_report(results, out)
    show(stdout, summary)
    stdout.print(f"The page is {page}", soft_wrap=True)
