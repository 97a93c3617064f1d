"""From what a user calls MODEL to weights that are ready for use."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax

from jaxlm.errors import UserError
from jaxlm.model import LanguageModel, ModelConfig, Params, init_params
from jaxlm.model.sharding import MeshConfig, make_mesh, parameter_shardings
from jaxlm.run.folder import RunFolder
from jaxlm.storage.places import is_url
from jaxlm.train.adapt import add_adapters, merge_adapters


def load(
    model: str | Path,
    *,
    dtype: str | None = None,
    mesh: MeshConfig | None = None,
    trust_code: bool | Collection[str | None] = False,
) -> LanguageModel:
    """A run folder, `RUN/checkpoints/STEP` (or `best`), a Hugging Face folder or a hub id.

    The weights are held in the compute `dtype`, on one device unless a `mesh` is given. A run that names
    code of its own loads only with `trust_code`, which may also list the names that are trusted.
    """
    place = _placement(mesh)
    if found := find_run(model):
        return _load_run(*found, dtype, place, trust_code)
    from jaxlm.hub import load_pretrained

    return load_pretrained(str(model), dtype=dtype, place=place)


def find_run(model: str | Path) -> tuple[RunFolder, str | None] | None:
    """The run that MODEL names, if it names one, and the checkpoint asked for."""
    folder = RunFolder(model)
    above, found, checkpoint = str(folder).rpartition("/checkpoints/")
    if found and "/" not in checkpoint and (run := RunFolder(above)).is_run:
        return run, checkpoint
    if is_url(model) and not folder.is_run:
        raise UserError(f"{model} holds no run. Check the address; a Hugging Face folder must be on a disk.")
    return (folder, None) if folder.is_run else None


def require_trust(config: ModelConfig, trust_code: bool | Collection[str | None]) -> None:
    for name in filter(None, (config.attention, config.block)):
        if trust_code is not True and name not in (trust_code or ()):
            raise UserError(f"This run imports the code {name}. If you trust it, say so with --trust-code.")


def _load_run(
    folder: RunFolder,
    checkpoint: str | None,
    dtype: str | None,
    place: Callable[[Params], Any],
    trust_code: bool | Collection[str | None],
) -> LanguageModel:
    record = folder.read_record()
    config, adapt = record.config.model, record.config.adapt
    config = ModelConfig.parse(config.model_dump() | {"dtype": dtype or config.dtype, "kernel": "auto"})
    require_trust(config, trust_code)
    checkpoints = folder.checkpoints()
    choices = {str(step): step for step in checkpoints.steps}
    if not choices:
        raise UserError(f"{folder} has no checkpoint yet. Train it further with `jaxlm run`.")
    choices |= {"latest": checkpoints.steps[-1]} | ({"best": best.step} if (best := checkpoints.best) else {})
    if (step := choices.get(checkpoint or "latest")) is None:
        raise UserError(f"{folder} has no checkpoint {checkpoint}. Choose from {', '.join(choices)}.")

    shapes = jax.eval_shape(lambda key: add_adapters(init_params(config, key), adapt, key), jax.random.key(0))
    read_as = "float32" if adapt.lora_rank else config.compute_dtype  # adapters are merged before rounding
    like = jax.tree.map(lambda leaf, at: leaf.update(sharding=at, dtype=read_as), shapes, place(shapes))
    params = merge_adapters(checkpoints.restore_params(step, like), adapt)
    params = jax.tree.map(lambda leaf: leaf.astype(config.compute_dtype), params)
    return LanguageModel(config, params, folder.read_tokenizer(), record.end_ids, record.adds_start)


def _placement(mesh: MeshConfig | None) -> Callable[[Params], Any]:
    if mesh is not None:
        return lambda shapes: parameter_shardings(make_mesh(mesh), shapes)
    here = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
    return lambda shapes: jax.tree.map(lambda _: here, shapes)
