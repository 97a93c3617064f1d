"""`jaxlm export`: any MODEL → a folder that transformers loads, or a GGUF file that llama.cpp runs."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jaxlm.cli.models import ModelArgument
from jaxlm.cli.output import JsonFlag, print_json, stdout
from jaxlm.errors import UserError


class StoredDtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"
    q8_0 = "q8_0"


def command(
    model: ModelArgument,
    out: Annotated[Path, Argument(help="A new or empty folder, or a new file named NAME.gguf.")],
    dtype: Annotated[
        StoredDtype,
        Option(case_sensitive=False, help="The others round. float16 and q8_0 are for GGUF only."),
    ] = StoredDtype.float32,
    adapter: Annotated[
        bool, Option("--adapter", help="Write only what a LoRA run adds to its base, in PEFT's format.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Write a model, with its tokenizer and chat template, as a Hugging Face folder or a GGUF file."""
    from jaxlm.hub import gguf, save
    from jaxlm.hub.settings import refuse_own_code
    from jaxlm.run.loading import find_run, load

    out, is_gguf = out.expanduser(), out.suffix.lower() == ".gguf"
    if adapter and is_gguf:
        raise UserError("An adapter is written as a folder. Name one, or leave out --adapter.")
    if adapter:
        return _export_adapter(model, out, dtype.value, json)
    if not is_gguf and dtype.value not in save.DTYPES:
        raise UserError(f"{dtype.value} is for GGUF. Name the output NAME.gguf, or choose another dtype.")
    (gguf.require_new if is_gguf else save.require_empty)(out)
    if found := find_run(model):  # or loading would ask for trust, to no purpose
        refuse_own_code(found[0].read_record().config.model, "llama.cpp" if is_gguf else "transformers")
    # A GGUF file's norms stay in float32, whatever its matrices are stored in.
    loaded = load(model, dtype="float32" if is_gguf else dtype.value)
    architecture = (
        gguf.export_gguf(loaded, out, dtype.value)
        if is_gguf
        else save.export(loaded, out)["architectures"][0]
    )
    if json:
        counts = {"parameters": loaded.parameter_count, "dtype": dtype.value}
        print_json({"file" if is_gguf else "folder": str(out), "architecture": architecture, **counts})
    else:
        summary = f"Wrote a {architecture} of {loaded.parameter_count:,} parameters in {dtype.value} to {out}"
        stdout.print(summary, soft_wrap=True)


def _export_adapter(model: str, out: Path, dtype: str, json: bool) -> None:
    from jaxlm.run.adapter import export_adapter

    base = export_adapter(model, out, dtype)["base_model_name_or_path"]
    if json:
        print_json({"folder": str(out), "base": base, "dtype": dtype})
    else:
        onto = base or "the run's base, once you have exported that too"
        stdout.print(f"Wrote an adapter in {dtype} to {out}. PEFT loads it onto {onto}.", soft_wrap=True)
