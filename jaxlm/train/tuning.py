"""Settle what a config leaves at `auto`, on the run's device and at its shapes, and keep it on resume."""

import functools
from bisect import bisect_left
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxlm.data import Batch, shift
from jaxlm.data.pairs import PreferenceBatch, most_documents
from jaxlm.kernels.check import choose, fault_on_any_host
from jaxlm.kernels.memory import OutOfMemory, device_bytes, out_of_memory_says, planned_bytes
from jaxlm.kernels.timing import fastest_products
from jaxlm.model.kernel_choice import attention_shapes
from jaxlm.model.sharding import devices_along
from jaxlm.progress import console
from jaxlm.train.trainer import Trainer

SAME_MACHINE = ("device", "hosts", "mesh", "dtype")
TIMED_TOKENS = 2**14
"""On a device, while the micro-batch is not settled. So many keep any accelerator busy."""
USABLE_MEMORY = 0.9
"""The rest is for batches in waiting, validation and fragmentation."""


def tune(
    trainer: Trainer,
    length: int,
    read_part: Callable[[int, int, int], Batch],
    earlier: Mapping[str, Any] | None = None,
    pairs: bool = False,
) -> Trainer:
    """A trainer with its kernel, products and micro-batch settled. Every host calls this alike.

    `earlier` is the `computed_on` that the run last logged. On the same kind of machine its choices stay.
    With `pairs`, the step takes a `PreferenceBatch`.
    """
    now = trainer.computed_on
    kept = earlier if earlier and all(earlier.get(key) == now[key] for key in SAME_MACHINE) else {}
    devices = devices_along(trainer.mesh, "batch")
    is_auto = trainer.config.micro_batch_size == "auto"
    rows = trainer.micro_batch_size // devices
    if is_auto:
        rows = int(np.clip(TIMED_TOKENS // length, 1, trainer.config.batch_size // devices))

    def segment_ids() -> np.ndarray:
        found = np.asarray(read_part(0, 0, devices).segment_ids)
        found = found[np.arange(rows) % len(found), :length]
        return np.pad(found, ((0, 0), (0, length - found.shape[1])))

    kernel = _kernel(trainer, length, segment_ids, kept.get("kernel"))
    products = _products(trainer, rows * length, kept.get("products"))
    settled = functools.cache(functools.partial(trainer.settled, kernel, products))
    if not is_auto:
        return settled(trainer.micro_batch_size)
    batch_size = trainer.config.batch_size
    sizes = [size for size in range(batch_size, 0, -devices) if batch_size % size == 0]

    @functools.cache
    def fits(size: int) -> bool:
        return _step_fits(settled(size), length, read_part(0, 0, devices).labels.shape[2:], pairs)

    # What fitted before may not now, if `remat` has been switched off.
    for size in (kept.get("micro_batch_size"), batch_size):
        if size in sizes and fits(size):
            return settled(size)
    if (index := bisect_left(sizes, True, lo=1, key=fits)) == len(sizes):
        raise OutOfMemory(f"Not even one row a device fits in memory. {_remedy(settled(sizes[-1]))}")
    console.print(f"{sizes[index]:,} of the batch's {batch_size:,} rows fit in memory at once.")
    return settled(sizes[index])


def explaining_memory(trainer: Trainer) -> AbstractContextManager[None]:
    return out_of_memory_says(_remedy(trainer))


def _kernel(trainer: Trainer, length: int, segment_ids: Callable[[], np.ndarray], kept: str | None) -> str:
    """A kept kernel is checked again, since a driver may have changed, but not timed."""
    wanted, shapes = trainer.model.kernel, attention_shapes(trainer.model)
    if wanted == "auto" and kept and fault_on_any_host(kept, shapes, length) is None:
        return kept
    return choose(wanted, shapes, length, segment_ids)


def _products(trainer: Trainer, tokens: int, kept: str | None) -> str:
    """Nothing is timed on a CPU, so that a run there repeats bit for bit."""
    model = trainer.model
    if model.products != "auto":
        return model.products
    if kept:
        return kept
    # Under tensor parallelism, joining the kernels would move them between devices.
    if jax.default_backend() == "cpu" or devices_along(trainer.mesh, "heads") > 1:
        return "separate"
    shared = model.num_kv_heads * model.head_dim
    groups: list[tuple[int, ...]] = [(model.heads * model.head_dim, shared, shared)]
    groups += [(model.mlp_dim, model.mlp_dim)] * model.is_gated
    return fastest_products(tokens, model.width, groups, model.compute_dtype)


def _step_fits(trainer: Trainer, length: int, draws: tuple[int, ...], pairs: bool) -> bool:
    ones = np.ones((1, length + 1), np.int32)
    shape = trainer.config.batch_size, length
    batch = jax.tree.map(lambda row: jax.ShapeDtypeStruct(shape, row.dtype), shift(ones, ones))
    batch = batch._replace(labels=jax.ShapeDtypeStruct((*shape, *draws), np.int32))
    if pairs:
        batch = PreferenceBatch._make(
            [*batch, jax.ShapeDtypeStruct((shape[0], most_documents(length)), np.float32)]
        )
    fits = False
    with suppress(OutOfMemory), explaining_memory(trainer):  # a TPU's compiler refuses what cannot fit
        compiled = trainer.step.lower(trainer.abstract_state, batch).compile()
        fits = planned_bytes(compiled) <= USABLE_MEMORY * device_bytes()
    return bool(multihost_utils.process_allgather(np.array(fits)).all())


def _remedy(trainer: Trainer) -> str:
    """Only what could still help."""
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
        "shorten data.length": True,
    }
    text = ", or ".join([remedy for remedy, helps in remedies.items() if helps][:3])
    return f"{text[0].upper()}{text[1:]}."
