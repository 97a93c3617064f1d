"""The `jaxlm` command. Each command imports what it needs when it runs, so that `--help` is instant."""

import importlib
import io
import pkgutil
import re
import sys
from typing import Annotated

import typer

from jaxlm.errors import UserError
from jaxlm.progress import printable

app = typer.Typer(
    help="Make a published model better at your language, and measure what tokenizers cost it.",
    epilog="New here? Start with: jaxlm run quickstart",
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"jaxlm {version('jaxlm')}, with jax {version('jax')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def _summary(text: str) -> str:
    """The first sentence, whole. Typer would cut it off at the end of the line."""
    return " ".join(text.split()).partition(". ")[0].rstrip(".") + "."


for module in pkgutil.iter_modules(__path__):
    if command := getattr(importlib.import_module(f"{__name__}.{module.name}"), "command", None):
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=module.name, short_help=_summary(str(command.info.help)))
        else:
            app.command(module.name.replace("_", "-"), short_help=_summary(str(command.__doc__)))(command)


def main() -> None:
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # a terminal that is not UTF-8 lacks most characters
            stream.reconfigure(errors="backslashreplace")
    try:
        app()
    except (UserError, OSError) as error:
        from jaxlm.config import is_from_user_code

        if isinstance(error, OSError) and is_from_user_code(error):
            raise
        lines = re.split(r"\n(?=  \S)", str(error))  # an indented list keeps its lines
        sys.exit("jaxlm: " + "\n".join(printable(line.replace("\n", " ")) for line in lines))
