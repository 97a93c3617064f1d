"""Loading a MODEL: a run, one of its checkpoints, or a Hugging Face model."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxlm.config import Trust, require_trust
from jaxlm.errors import UserError
from jaxlm.hub.card import bind_card
from jaxlm.kernels.memory import out_of_memory_says
from jaxlm.model import LanguageModel, ModelConfig, Params, parameter_shapes
from jaxlm.model.lora import add_adapters, merge_adapters
from jaxlm.model.offload import moved, on_host
from jaxlm.model.quantization import Quantized, quantize
from jaxlm.model.sharding import AnyMesh, MeshConfig, make_mesh, parameter_shardings
from jaxlm.model.stowing import can_stow, is_stowed
from jaxlm.progress import console
from jaxlm.run.borrowing import find_base
from jaxlm.run.code import code_fingerprints, edited_modules
from jaxlm.run.folder import SHIPPED, RunFolder
from jaxlm.run.model_card import run_card
from jaxlm.storage.places import is_url
from jaxlm.tokenizers import Tokenizer, load_tokenizer
from jaxlm.train.checkpoints import Borrowed, Checkpoints
from jaxlm.train.config import AdaptConfig


@out_of_memory_says("Split the model over devices with a mesh, or hold it in bfloat16.")
def load(
    model: str | Path,
    *,
    dtype: str | None = None,
    mesh: MeshConfig | None = None,
    trust_code: Trust = False,
    offload: bool = False,
) -> LanguageModel:
    """Load a run folder, `RUN/checkpoints/STEP` (or `latest` or `best`), a Hugging Face folder or a hub id.

    The weights are held in the compute `dtype`, on one device unless a `mesh` is given. A run that names
    code of its own loads only with `trust_code`, which may also list the names that are trusted.
    `offload` keeps the layers' matrices in the host's memory. Each pass then fetches one layer at a time.
    """
    if found := find_run(model):
        return _merged(*found, dtype, mesh, trust_code, offload)
    from jaxlm.hub import load_pretrained

    return load_pretrained(str(model), dtype=dtype, place=_placement(mesh, offload=offload))


def find_run(model: str | Path) -> tuple[RunFolder, str | None] | None:
    """The run that MODEL names, if it names one, and the checkpoint asked for."""
    folder = RunFolder(model)
    above, found, checkpoint = str(folder).rpartition("/checkpoints/")
    if found and "/" not in checkpoint and (run := RunFolder(above)).is_run:
        return run, checkpoint
    if is_url(model) and not folder.is_run:
        raise UserError(f"{model} holds no run. Check the address; a Hugging Face folder must be on a disk.")
    return (folder, None) if folder.is_run else None


def load_model_tokenizer(model: str) -> Tokenizer:
    """The tokenizer of a MODEL, without its weights."""
    found = find_run(model)
    return found[0].read_tokenizer() if found else load_tokenizer(model)


def checkpoint_step(folder: RunFolder, checkpoint: str | None) -> int:
    """The step that `latest`, `best` or a number names, and otherwise the last."""
    checkpoints = folder.checkpoints()
    choices = {str(step): step for step in checkpoints.steps}
    if not choices:
        raise UserError(f"{folder} has no checkpoint. Train it further with `jaxlm run`.")
    choices |= dict.fromkeys(("latest", SHIPPED), checkpoints.steps[-1])
    choices |= {"best": checkpoints.best.step} if checkpoints.best else {}
    step = choices.get(checkpoint or "latest")
    if step is None:
        raise UserError(f"{folder} has no checkpoint {checkpoint}. Choose from {', '.join(choices)}.")
    return step


def find_weights(folder: RunFolder, checkpoint: str | None) -> tuple[Checkpoints, int]:
    """Where a checkpoint's weights are. A finished run stands for the weights that its result is about."""
    if checkpoint not in (None, SHIPPED):
        return folder.checkpoints(), checkpoint_step(folder, checkpoint)
    shipped = folder.shipped()
    if shipped.steps:
        return shipped, shipped.steps[-1]
    step, result = checkpoint_step(folder, None), folder.read_measurement("result")
    if result and result.get("shipped_step", result["step"]) != step:
        raise UserError(
            f"{folder} was finished, but the checkpoint of its result is gone. "
            f"Run it again, or name another one, as in {folder}/checkpoints/{step}."
        )
    checkpoints = folder.checkpoints()
    best = checkpoints.best
    measured = (
        [line["step"] for line in folder.read_metrics() if "selection_loss" in line] if not result else []
    )
    if best and any(best.step < later <= step for later in measured):
        console.print(f"{folder} is unfinished and past its best, so this is its step {best.step:,}.")
        return checkpoints, best.step
    return checkpoints, step


def _merged(
    folder: RunFolder,
    checkpoint: str | None,
    dtype: str | None,
    mesh: MeshConfig | None,
    trust_code: Trust,
    offload: bool,
) -> LanguageModel:
    model, _ = load_run(folder, checkpoint, dtype, mesh, trust_code, offload)
    params = merge_adapters(model.params, folder.read_record().config.adapt, donate=True)
    places = _placement(mesh, model.config, offload)(params)
    params = jax.tree.map(lambda leaf, place: moved(leaf, model.config.compute_dtype, place), params, places)
    return bind_card(replace(model, params=params))


def load_run(
    folder: RunFolder,
    checkpoint: str | None,
    dtype: str | None = None,
    mesh: MeshConfig | None = None,
    trust_code: Trust = False,
    offload: bool = False,
) -> tuple[LanguageModel, Borrowed | None]:
    """A run's model with any adapters unmerged, and what it took from its base.

    With `adapt.frozen_bits` it is always offloaded, since LoRA's weights are read in float32.
    """
    checkpoints, step = find_weights(folder, checkpoint)
    record = folder.read_record()
    config, adapt = record.config.model, record.config.adapt
    # Dropout that was chosen against repeated text is the run's, and no later stage should inherit it.
    changes = {"dtype": dtype or config.dtype} | ({"dropout": 0} if "model.dropout" in record.chosen else {})
    config = ModelConfig.parse(config.model_dump() | changes).for_inference()
    require_trust(config.user_code, trust_code, folder)
    for module in edited_modules(record.code, code_fingerprints(config.user_code)):
        console.print(f"Warning: the code of {module} has been edited since {folder} was trained.")

    like = unmerged_shapes(config, adapt, mesh, offload or bool(adapt.frozen_bits))
    params, borrowed = checkpoints.restore_params(step, like), checkpoints.borrowed_by(step)
    params, borrowed = with_borrowed(params, like, folder, borrowed, mesh, trust_code)
    is_shipped = checkpoints.folder == SHIPPED or not folder.shipped().steps
    tokenizer, card = (
        record.trained_tokenizer(folder.read_tokenizer()),
        run_card(folder, record, step, is_shipped),
    )
    model = LanguageModel(config, params, tokenizer, record.end_ids, record.adds_start, record.sampling, card)
    return model, borrowed


def unmerged_shapes(
    config: ModelConfig, adapt: AdaptConfig, mesh: MeshConfig | None, offload: bool
) -> Params:
    """The shapes, dtypes and shardings in which a run's weights are read for use."""
    shapes = jax.eval_shape(
        lambda tree: add_adapters(tree, adapt, jax.random.key(0)), parameter_shapes(config)
    )
    read_as = "float32" if adapt.lora_rank else config.compute_dtype  # adapters are merged before rounding
    places = _placement(mesh, config, offload)(shapes)
    return jax.tree.map(lambda leaf, place: leaf.update(sharding=place, dtype=read_as), shapes, places)


def with_borrowed(
    params: Params,
    like: Params,
    folder: RunFolder,
    borrowed: Borrowed | None,
    mesh: MeshConfig | None,
    trust_code: Trust,
) -> tuple[Params, Borrowed | None]:
    """A checkpoint's parameters with those that it leaves to its base, and where that base is now."""
    if borrowed is None:
        return params, None
    flat, wanted = flatten_dict(params, sep="/"), flatten_dict(like, sep="/")
    offload = any(map(is_stowed, wanted.values()))

    def read(name: str) -> Params:
        if (found := find_run(name)) and found[0].read_record().config.adapt.lora_rank:
            raise UserError("a LoRA run stands in its place")  # perhaps this very one
        return load(name, dtype="float32", mesh=mesh, trust_code=trust_code, offload=offload).params

    address, base = find_base(folder, borrowed, read)
    held = flatten_dict(base, sep="/")
    for name in borrowed.names:
        leaf, form = held[name], wanted[name]
        leaf = quantize(leaf, form.bits) if isinstance(form, Quantized) else leaf
        flat[name] = jax.tree.map(lambda array, shape: moved(array, shape.dtype, shape.sharding), leaf, form)
    return unflatten_dict(flat, sep="/"), borrowed._replace(addresses=(address,))


def _placement(
    mesh: MeshConfig | None, config: ModelConfig | None = None, offload: bool = False
) -> Callable[[Params], Any]:
    if mesh is None and not offload:
        here = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
        return lambda shapes: jax.tree.map(lambda _: here, shapes)
    devices = make_mesh(mesh) if mesh else make_mesh(MeshConfig(), jax.local_devices()[:1])
    return lambda shapes: placed_on(devices, shapes, config, offload)


def placed_on(
    mesh: AnyMesh, shapes: Params, config: ModelConfig | None = None, offload: bool = False
) -> Params:
    """The parameters' shardings, with the layers' matrices in the hosts' memory if they are to `offload`."""
    flat = flatten_dict(parameter_shardings(mesh, shapes, config), sep="/")
    stowed = {name: on_host(place) for name, place in flat.items() if offload and can_stow(name)}
    return unflatten_dict(flat | stowed, sep="/")
