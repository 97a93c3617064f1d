"""`jaxlm report`: a study's page, figure and tables, from its stored results."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jaxlm.cli.output import printable


def command(
    results: Annotated[Path, Argument(help="A study.json, or the folder that holds it.")],
    out: Annotated[Path | None, Option(help="Where to write. [default: beside the results]")] = None,
) -> None:
    """Rebuild a study's page, figure and tables. It trains nothing."""
    from jaxlm.report.study import RESULTS, VERSION, write_study_report
    from jaxlm.storage import as_damage, read_record

    results = results.expanduser()
    path = results / RESULTS if results.is_dir() else results
    folder = out.expanduser() if out else path.parent
    with as_damage(path):
        findings = write_study_report(read_record(path, "study", VERSION), folder)
    print("\n".join(map(printable, findings)))
    print(printable(f"The page is {folder / 'index.html'}"))
