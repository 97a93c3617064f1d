"""`jaxlm merge`: several MODELs → one, as a Hugging Face folder."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jaxlm.cli.output import JsonFlag, print_json, stdout
from jaxlm.errors import UserError


class StoredDtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"


def command(
    models: Annotated[list[str], Argument(help="Run folders, Hugging Face folders or hub ids.")],
    out: Annotated[Path, Option(help="A new or empty folder.")],
    weights: Annotated[str | None, Option(help="One for each model, as in 3,1. [default: equal]")] = None,
    plus: Annotated[str | None, Option(help="To one model, add this one less --minus.")] = None,
    minus: Annotated[str | None, Option(help="The model that --plus was trained from.")] = None,
    scale: Annotated[float | None, Option(help="Multiplies that difference. [default: 1]")] = None,
    dtype: Annotated[StoredDtype, Option(help="What the weights are stored in.")] = StoredDtype.float32,
    json: JsonFlag = False,
) -> None:
    """Average models, or add the difference of two to a third."""
    from jaxlm.adapt.merging import add_difference, average_models
    from jaxlm.hub import save
    from jaxlm.hub.settings import refuse_own_code
    from jaxlm.run.loading import find_run, load

    is_difference = bool(plus or minus or scale is not None)
    if is_difference and not (plus and minus and len(models) == 1 and weights is None):
        raise UserError("To add a difference, give one model, both --plus and --minus, and no --weights.")
    shares, out = weights and _numbers(weights), out.expanduser()
    if out.suffix.lower() == ".gguf":
        raise UserError("A merge is written as a folder. Name one, and then give it to `jaxlm export`.")
    save.require_empty(out)
    names = [*models, *filter(None, (plus, minus))]
    for run, _ in filter(None, map(find_run, names)):
        refuse_own_code(run.read_record().config.model, "transformers")

    loaded = [load(name, dtype="float32") for name in names]
    if is_difference:
        merged = add_difference(loaded[0], loaded[1], loaded[2], 1.0 if scale is None else scale, names)
    else:
        merged = average_models(loaded, shares or None, names)
    save.export(merged, out, dtype.value)
    if json:
        return print_json({"folder": str(out), "models": names, "parameters": merged.parameter_count})
    stdout.print(
        f"Wrote the merged model to {out}. It has no scores yet: "
        f"measure it with `jaxlm eval {out} FILE --against {names[0]}`.",
        soft_wrap=True,
    )


def _numbers(text: str) -> list[float]:
    try:
        return [float(each) for each in text.split(",")]
    except ValueError:
        raise UserError(f"--weights {text} is not a list of numbers. Write it as in 0.7,0.3.") from None
