"""`jaxlm run`: from a config to a trained and measured model."""

import functools
import logging
import os
import re
import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from jaxlm.cli.forecast import show_forecast
from jaxlm.cli.grids import list_cells, run_grid
from jaxlm.cli.models import TrustCodeFlag, keep_compilations
from jaxlm.cli.output import JsonFlag, print_json, printable, stdout
from jaxlm.cli.run_tables import show_plan, show_result
from jaxlm.errors import UserError
from jaxlm.progress import console

Cluster = Literal["slurm", "ompi", "gcetpu", "gketpu"]


def command(
    config: Annotated[str, Argument(help="A TOML file, or a name that `jaxlm config` lists.")],
    overrides: Annotated[list[str] | None, Argument(metavar="[SECTION.KEY=VALUE]...")] = None,
    out: Annotated[str | None, Option(help="The run folder: a path or a URL. [default: runs/CONFIG]")] = None,
    cell: Annotated[int | None, Option(help="Of a sweep or study, run only this cell, from 0.")] = None,
    so_far: Annotated[bool, Option("--so-far", help="Of a study, only report the finished cells.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only estimate tokens, memory and time.")] = False,
    accelerator: Annotated[
        str | None, Option(help="With --dry-run: plan for this one, such as H100.")
    ] = None,
    profile: Annotated[bool, Option("--profile", help="Capture a profile of three steps.")] = False,
    cluster: Annotated[Cluster | None, Option(help="Join the other hosts of this kind of job.")] = None,
    coordinator: Annotated[str | None, Option(help="Or join them at host 0's ADDRESS:PORT.")] = None,
    hosts: Annotated[int | None, Option(help="With --coordinator: how many processes there are.")] = None,
    host: Annotated[int | None, Option(help="With --coordinator: this one's number, from 0.")] = None,
    trust_code: TrustCodeFlag = False,
    json: JsonFlag = False,
) -> None:
    """Train and measure a model, a sweep of them or a study. The same command again resumes it."""
    from jaxlm.run.config_files import read_config, read_settings
    from jaxlm.run.pipeline import run_config
    from jaxlm.train.allocator import reuse_step_memory
    from jaxlm.train.gpus import unused_gpu_warning
    from jaxlm.train.hosts import is_first_host, join

    overrides = [*(overrides or ()), *["train.profile=true"] * profile]
    settings = read_settings(config, overrides, trust_code=trust_code)
    out = out or f"runs/{Path(config).stem}"
    is_grid, note = "sweep" in settings or "study" in settings, str(settings.get("note", ""))
    if cell is not None and not is_grid:
        raise UserError(f"{config} is one run, and has no cells. Leave --cell out, or add a [sweep].")
    if so_far and ("study" not in settings or cell is not None):
        raise UserError("--so-far reports a whole study. Leave it out, or give a study and no --cell.")
    if accelerator and not dry_run:
        raise UserError("--accelerator only plans a run. Add --dry-run, or leave it out.")
    if dry_run:
        if is_grid:
            return list_cells(config, overrides, "study" in settings, trust_code, json)
        from jaxlm.run.forecast import forecast

        expected = forecast(read_config(config, overrides, trust_code=trust_code), trust_code, accelerator)
        return print_json(expected) if json else show_forecast(stdout, expected)
    reuse_step_memory()
    if cluster or coordinator or hosts is not None or host is not None:
        join(coordinator, hosts, host, cluster)
        _keep_stdout_for_results()
    else:  # only the first host fills the cache, and GPU hosts that compile wait for one that does not
        keep_compilations()
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax prints tracebacks of errors that it raises

    if warning := unused_gpu_warning():
        console.print(warning)

    if is_grid:
        run_grid(config, out, overrides, "study" in settings, cell, so_far, trust_code, json)
        if note and not json and is_first_host():
            print("\n" + printable(note.replace("{run}", out).strip()))
        return
    show = functools.partial(show_plan, console if json or not is_first_host() else stdout)
    result = run_config(config, out, overrides, trust_code=trust_code, on_plan=show)
    if is_first_host():
        print_json(result) if json else show_result(stdout, result, _next_steps(note, out))


def _next_steps(note: str, out: str) -> str:
    """The config's note. For a chat model, it suggests `jaxlm chat` in place of `jaxlm generate`."""
    from jaxlm.run.folder import RunFolder
    from jaxlm.tokenizers.chat_bare import has_bare_template

    folder = RunFolder(out)
    tokenizer = folder.read_record().trained_tokenizer(folder.read_tokenizer())
    if tokenizer.chat_template and not has_bare_template(tokenizer):
        note = re.sub(r"jaxlm generate \{run\}.*", "jaxlm chat {run}", note)
        note += "" if "jaxlm chat" in note else "\nNext:\n  jaxlm chat {run}"
    return note.replace("{run}", out).strip()


def _keep_stdout_for_results() -> None:
    """Gloo and NCCL announce their connections on descriptor 1, so that goes to stderr from here on."""
    sys.stdout = os.fdopen(os.dup(1), "w", buffering=1, encoding=sys.stdout.encoding)
    os.dup2(2, 1)
