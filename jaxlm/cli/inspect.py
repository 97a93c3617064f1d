"""`jaxlm inspect`: look into a batch, check a pipeline, or follow a prompt through a model."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from jaxlm.cli.inspect_tables import show_batch, show_checkup, show_trace
from jaxlm.cli.models import DtypeOption, ModelArgument, TrustCodeFlag, keep_compilations, load_model
from jaxlm.cli.output import JsonFlag, print_json
from jaxlm.progress import console

command = Typer(
    help="Look into a batch, check it for the classic mistakes, or follow a prompt through a model.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Source = Annotated[str, Argument(help="A config, a run folder, or module:object of your own Pipeline.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[SECTION.KEY=VALUE]...")]
Page = Annotated[Path | None, Option("--html", dir_okay=False, help="Also write a page that works offline.")]


@command.command()
def batch(
    source: Source,
    overrides: Overrides = None,
    step: Annotated[int, Option(min=0, help="Whose batch to show.")] = 0,
    row: Annotated[int | None, Option(min=0, help="[default: the first with a boundary or prompt]")] = None,
    start: Annotated[int | None, Option(min=0, help="The first position. [default: near a boundary]")] = None,
    length: Annotated[int, Option(min=1, help="How many positions to print.")] = 16,
    html: Page = None,
    trust_code: TrustCodeFlag = False,
    json: JsonFlag = False,
) -> None:
    """Show a training batch: tokens, labels, positions, segments and the three masks."""
    from jaxlm.inspect.batch_view import first_with_boundary, view_batch
    from jaxlm.report.inspection import write_batch_page
    from jaxlm.run.inspection import open_pipeline

    pipeline = open_pipeline(source, overrides or (), step=step, trust_code=trust_code)
    shown = first_with_boundary(pipeline) if row is None else row
    view = view_batch(pipeline, None if row is None and (html or json) else [shown])
    print_json(asdict(view)) if json else show_batch(view, shown, start, length)
    if html:
        write_batch_page(html, f"A batch of {source}", view)
        console.print(f"Wrote {html}")


@command.command()
def check(
    source: Source,
    overrides: Overrides = None,
    step: Annotated[int | None, Option(min=0, help="[default: an early one with a boundary]")] = None,
    rows: Annotated[int, Option(min=1, help="How many rows of a config's batch to probe.")] = 4,
    html: Page = None,
    trust_code: TrustCodeFlag = False,
    json: JsonFlag = False,
) -> None:
    """Probe for the five classic mistakes. Exits with 1 if one is found."""
    from jaxlm import inspect
    from jaxlm.report.inspection import write_batch_page
    from jaxlm.run.inspection import open_pipeline

    keep_compilations()
    pipeline = open_pipeline(source, overrides or (), step=step, most_rows=rows, trust_code=trust_code)
    checkup = inspect.check(pipeline)
    if json:
        print_json({"passed": checkup.passed, "mistakes": checkup.mistakes, **asdict(checkup)})
    else:
        show_checkup(checkup)
    if html:
        write_batch_page(html, f"A check of {source}", inspect.view_batch(pipeline), checkup)
        console.print(f"Wrote {html}")
    raise Exit(0 if checkup.passed else 1)


@command.command()
def prompt(
    model: ModelArgument,
    text: Annotated[str, Argument(help="The prompt.")],
    chat: Annotated[bool, Option("--chat", help="Lay it out as a user's turn of a chat.")] = False,
    max_new_tokens: Annotated[int, Option(min=0, help="Steps of greedy decoding.")] = 8,
    top: Annotated[int, Option(min=1, max=100, help="Neighbours and next tokens to list.")] = 5,
    layer: Annotated[int | None, Option(min=0, help="Whose attention to print. [default: the last]")] = None,
    head: Annotated[int | None, Option(min=0, help="[default: the mean of the layer's heads]")] = None,
    html: Page = None,
    dtype: DtypeOption = None,
    trust_code: TrustCodeFlag = False,
    json: JsonFlag = False,
) -> None:
    """Follow a prompt: pieces, embedding, attention, hidden states, next tokens and the cache."""
    from jaxlm.inspect import trace_prompt
    from jaxlm.report.inspection import write_prompt_page
    from jaxlm.tokenizers import encode_chat

    loaded, turns = load_model(model, dtype, trust_code), [{"role": "user", "content": text}]
    given = encode_chat(loaded.tokenizer, turns, add_generation_prompt=True).ids if chat else text
    trace = trace_prompt(loaded, given, max_new_tokens, top)
    if json:
        attention = None if trace.attention is None else trace.attention.tolist()
        print_json(asdict(trace) | {"attention": attention, "hidden": trace.hidden.tolist()})
    else:
        show_trace(trace, layer, head)
    if html:
        write_prompt_page(html, f"A prompt's way through {model}", trace)
        console.print(f"Wrote {html}")
