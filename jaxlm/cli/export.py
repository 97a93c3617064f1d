"""`jaxlm export`: any MODEL → a Hugging Face folder, a PEFT adapter, or a GGUF file."""

import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jaxlm.cli.models import ModelArgument
from jaxlm.cli.output import JsonFlag, print_json, stdout
from jaxlm.errors import UserError
from jaxlm.progress import console

StoredDtype = StrEnum(  # type: ignore[misc]
    "StoredDtype",
    "float32 bfloat16 float16 q8_0 q6_k q5_k_m q5_k_s q5_0 q4_k_m q4_k_s q4_0 iq4_nl iq4_xs",
)


def command(
    model: ModelArgument,
    out: Annotated[Path, Argument(help="A new or empty folder, or a new file named NAME.gguf.")],
    dtype: Annotated[
        StoredDtype,
        Option(
            case_sensitive=False,
            help="A folder takes the first two. Below q8_0, llama.cpp must be installed.",
        ),
    ] = StoredDtype["float32"],
    calibration: Annotated[
        list[str] | None,
        Option(
            metavar="FILE",
            help="Text in your language for the importance matrix, but none that you will score. "
            "May be repeated. [default: a run's training text]",
        ),
    ] = None,
    adapter: Annotated[
        bool, Option("--adapter", help="Write only what a LoRA run adds to its base, in PEFT's format.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Write a model, with its tokenizer and chat template, as a Hugging Face folder or a GGUF file."""
    from jaxlm.hub.gguf import QUANTIZED
    from jaxlm.hub.save import DTYPES

    out, is_gguf = out.expanduser(), out.suffix.lower() == ".gguf"
    if adapter and is_gguf:
        raise UserError("An adapter is written as a folder. Name one, or leave out --adapter.")
    if not is_gguf and dtype.value not in DTYPES:
        raise UserError(f"{dtype.value} is for GGUF. Name the output NAME.gguf, or choose another dtype.")
    if calibration and dtype.value not in QUANTIZED:
        raise UserError(
            f"{dtype.value} needs no calibration. Leave that out, or choose a dtype such as q4_k_m."
        )
    if adapter:
        result, summary = _export_adapter(model, out, dtype.value)
    elif is_gguf:
        result, summary = _export_gguf(model, out, dtype.value, calibration)
    else:
        result, summary = _export_folder(model, out, dtype.value)
    if json:
        print_json(result | {"dtype": dtype.value})
    else:
        stdout.print(summary, soft_wrap=True)


def _export_folder(model: str, out: Path, dtype: str) -> tuple[dict[str, Any], str]:
    from jaxlm.hub import export
    from jaxlm.hub.destination import require_empty
    from jaxlm.run.loading import load

    require_empty(out)
    _refuse_own_code(model, "transformers")
    loaded = load(model, dtype=dtype, offload=True)
    architecture, count = export(loaded, out)["architectures"][0], loaded.parameter_count
    summary = f"Wrote a {architecture} of {count:,} parameters in {dtype} to {out}"
    return {"folder": str(out), "architecture": architecture, "parameters": count}, summary


def _export_gguf(model: str, out: Path, dtype: str, files: list[str] | None) -> tuple[dict[str, Any], str]:
    from jaxlm.hub.gguf import QUANTIZED, export_gguf, modelfile_of, require_writable
    from jaxlm.run.calibration import file_passages, training_passages
    from jaxlm.run.loading import find_run, load

    require_writable(out, dtype)
    _refuse_own_code(model, "llama.cpp")
    loaded = load(model, dtype="float32", offload=True)  # norms stay in float32, whatever the file's dtype
    run, passages = find_run(model), []
    if files:
        passages = file_passages(files, loaded.tokenizer)
    elif run and dtype in QUANTIZED:
        passages = training_passages(run[0])
    elif dtype in QUANTIZED:
        console.print(
            "Note: the importance matrix is from English alone. Add your language with --calibration FILE."
        )
    architecture = export_gguf(loaded, out, dtype, passages)
    count, size, modelfile = loaded.parameter_count, out.stat().st_size, modelfile_of(out)
    summary = (
        f"Wrote a {architecture} of {count:,} parameters in {dtype} to {out} ({size / 1e6:,.1f} MB)\n"
        f"Score it:  jaxlm eval {shlex.quote(str(out))} FILE --against {shlex.quote(model)}\n"
        f"In Ollama: ollama create NAME -f {shlex.quote(str(modelfile))}"
    )
    result = {"file": str(out), "architecture": architecture, "parameters": count}
    return result | {"bytes": size, "modelfile": str(modelfile)}, summary


def _export_adapter(model: str, out: Path, dtype: str) -> tuple[dict[str, Any], str]:
    from jaxlm.run.adapter import export_adapter

    base = export_adapter(model, out, dtype)["base_model_name_or_path"]
    onto = base or "the run's base, once you have exported that too"
    return {
        "folder": str(out),
        "base": base,
    }, f"Wrote an adapter in {dtype} to {out}. PEFT loads it onto {onto}."


def _refuse_own_code(model: str, runtime: str) -> None:
    """Before loading, which would ask for trust to no purpose."""
    from jaxlm.hub.settings import refuse_own_code
    from jaxlm.run.loading import find_run

    if found := find_run(model):
        refuse_own_code(found[0].read_record().config.model, runtime)
