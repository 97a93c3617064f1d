"""What the commands that take a MODEL share."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from jaxlm.storage import cache_folder

if TYPE_CHECKING:
    from jaxlm.model import LanguageModel


class Dtype(StrEnum):
    auto = "auto"
    float32 = "float32"
    bfloat16 = "bfloat16"


ModelArgument = Annotated[
    str, Argument(help="A run folder, a Hugging Face folder or hub id, a PEFT adapter or a .gguf file.")
]
TrustCodeFlag = Annotated[bool, Option("--trust-code", help="Import the module:object that a run names.")]
MeshOption = Annotated[str | None, Option(help="Split the model over devices, as in tensor=4,fsdp=2.")]
DtypeOption = Annotated[
    Dtype | None, Option(help="Compute in this. [default: float32 on CPU, else bfloat16]")
]


def keep_compilations() -> None:
    """Cache every compilation on disk, so that a command compiles nothing the second time."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def load_model(
    model: str, dtype: Dtype | None = None, trust_code: bool = False, mesh: str | None = None
) -> "LanguageModel":
    from jaxlm.model.sharding import MeshConfig
    from jaxlm.run import load

    keep_compilations()
    return load(
        model,
        dtype=dtype and dtype.value,
        mesh=MeshConfig.read(mesh) if mesh else None,
        trust_code=trust_code,
    )
