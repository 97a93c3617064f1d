"""Settle what a config leaves at `auto`: the attention kernel, the loop over layers and the micro-batch."""

import functools
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from jaxlm.kernels.memory import OutOfMemory, device_bytes, out_of_memory_says, planned_bytes
from jaxlm.model import choose_kernel, for_batch, for_work
from jaxlm.model.sharding import devices_along
from jaxlm.progress import console
from jaxlm.train.trainer import Trainer, batch_shape

SAME_MACHINE = ("device", "hosts", "mesh", "dtype")
USABLE_MEMORY = 0.9
"""The rest is for batches in waiting, validation and fragmentation."""


def tune(
    trainer: Trainer, batch: PyTree, frozen: PyTree = None, earlier: Mapping[str, Any] | None = None
) -> Trainer:
    """A trainer for batches like this one, with nothing left at `auto`. Every host calls this alike.

    `earlier` is the `computed_on` that the run last logged. On the same kind of machine its choices stay.
    """
    trainer = with_model_settled(trainer, *batch_shape(batch), earlier)
    if trainer.config.micro_batch_size != "auto":
        return trainer
    whole, devices = trainer.config.batch_size, devices_along(trainer.mesh, "batch")
    sizes = [size for size in range(whole, 0, -devices) if whole % size == 0]
    sized = functools.cache(lambda size: trainer.with_settings(micro_batch_size=size))
    fits = functools.cache(lambda size: _step_fits(sized(size), batch, frozen))

    # What fitted before may not now, if `remat` has been switched off.
    for size in (_kept(trainer, earlier).get("micro_batch_size"), whole):
        if size in sizes and fits(size):
            return sized(size)
    index = bisect_left(sizes, True, lo=1, key=fits)
    if index == len(sizes):
        raise OutOfMemory(f"Not even one sequence a device fits in memory. {_remedy(sized(sizes[-1]))}")
    console.print(f"{sizes[index]:,} of the batch's {whole:,} sequences fit in memory at once.")
    return sized(sizes[index])


def with_model_settled(
    trainer: Trainer, rows: int, length: int, earlier: Mapping[str, Any] | None = None
) -> Trainer:
    """With a checked attention kernel, and the layers scanned or unrolled as suits the whole run."""
    model, steps = trainer.model, trainer.config.steps
    if model.layer_loop == "auto":
        model = model.model_copy(update={"layer_loop": _kept(trainer, earlier).get("layer_loop", "auto")})
    model = for_work(model, steps * rows * length // trainer.mesh.size, calls=steps, training=True)
    model = model.model_copy(update={"kernel": choose_kernel(model, length, per_batch=True)})
    return trainer if model == trainer.model else replace(trainer, model=model)


@contextmanager
def compiling_meanwhile(trainer: Trainer, batch: PyTree, frozen: PyTree) -> Iterator[None]:
    """Compile the step on another thread while the block runs. Any error comes again when it is used."""
    if trainer.config.micro_batch_size == "auto":
        trainer = trainer.with_settings(micro_batch_size=trainer.config.batch_size)
    with ThreadPoolExecutor(1) as thread:
        if jax.process_count() == 1:  # hosts share their autotuning, and so must compile in one order
            thread.submit(lambda: trainer.lower(batch, frozen).compile())
        yield


def explaining_memory(trainer: Trainer) -> AbstractContextManager[None]:
    """Turn running out of memory into one line, with the settings that would help."""
    return out_of_memory_says(_remedy(trainer))


def _kept(trainer: Trainer, earlier: Mapping[str, Any] | None) -> Mapping[str, Any]:
    now = trainer.computed_on
    return earlier if earlier and all(earlier.get(key) == now[key] for key in SAME_MACHINE) else {}


def _step_fits(trainer: Trainer, batch: PyTree, frozen: PyTree) -> bool:
    fits = False
    with suppress(OutOfMemory), explaining_memory(trainer):  # a TPU's compiler refuses what cannot fit
        needed = planned_bytes(trainer.lower(batch, frozen).compile())
        general = for_batch(trainer.model, None)
        if general != trainer.model:  # a later batch may need the kernel that reads any, and its mask
            needed = max(
                needed, planned_bytes(replace(trainer, model=general).lower(batch, frozen).compile())
            )
        fits = needed <= USABLE_MEMORY * device_bytes()
    return fits if jax.process_count() == 1 else bool(multihost_utils.process_allgather(np.array(fits)).all())


def _remedy(trainer: Trainer) -> str:
    """The settings that could still save memory."""
    rows, mesh = trainer.micro_batch_size, trainer.mesh
    smaller = f"lower train.micro_batch_size from {rows}"
    if trainer.config.micro_batch_size != "auto":
        smaller += ' or make it "auto"'
    remedies = {
        smaller: rows > devices_along(mesh, "batch"),
        "set model.remat=true": not trainer.model.remat,
        "raise mesh.fsdp": mesh.shape["data"] > 1,
        "train adapters with adapt.lora_rank": rows == devices_along(mesh, "batch")
        and not trainer.adapt.lora_rank,
        "quantise the frozen weights with adapt.frozen_bits=4": bool(trainer.adapt.lora_rank)
        and trainer.adapt.frozen_bits != 4,
        "shorten data.length": True,
    }
    text = ", or ".join([remedy for remedy, helps in remedies.items() if helps][:3])
    return f"{text[0].upper()}{text[1:]}."
