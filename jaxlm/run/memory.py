"""An estimate of a run's peak memory on one device, from shapes alone."""

import math
from dataclasses import replace
from typing import Any

import jax

from jaxlm.kernels.loss import LOGITS_AT_ONCE
from jaxlm.model import ModelConfig, for_work, parameter_shapes
from jaxlm.model.params import without
from jaxlm.model.sharding import AnyMesh, devices_along, parameter_shardings
from jaxlm.run.config import RunConfig
from jaxlm.train import Trainer
from jaxlm.train.throughput import Device
from jaxlm.train.tuning import USABLE_MEMORY

PROCESS_BYTES = 900 * 2**20
"""Python, its libraries and the compiler, which on a CPU share the memory with the arrays."""
SCORED_TOKENS = 1024
FITTED_TOKENS = 1024


def planned_trainer(config: RunConfig, mesh: AnyMesh, device: Device) -> Trainer:
    """A trainer with what the config leaves at `auto` settled as it would be on that device."""
    model, train = config.model, config.train
    if model.dtype == "auto":
        model = model.model_copy(update={"dtype": "float32" if device.is_cpu else "bfloat16"})
    if model.kernel == "auto" and (device.is_cpu or model.dtype == "float32"):
        model = model.model_copy(update={"kernel": "plain"})
    tokens = train.steps * train.batch_size * config.row_length // mesh.size
    model = for_work(model, tokens, calls=train.steps, training=True)
    trainer = Trainer(model, config.optimizer, train, mesh, config.adapt)
    if train.micro_batch_size != "auto":
        return trainer
    sizes = range(train.batch_size, 0, -devices_along(mesh, "batch"))
    for size in (size for size in sizes if train.batch_size % size == 0):
        if sum(_step_memory(trainer, size, config.row_length).values()) <= USABLE_MEMORY * device.memory:
            return replace(trainer, config=train.model_copy(update={"micro_batch_size": size}))
    return trainer


def peak_memory(config: RunConfig, trainer: Trainer, device: Device) -> dict[str, int]:
    """A training step's bytes by part, what the fullest `other stages` take beyond that, and the `total`."""
    parts = _step_memory(trainer, trainer.micro_batch_size, config.row_length)
    state, step = parts["weights"] + parts["optimizer"], sum(parts.values())
    stages = [step]
    if config.base:
        shapes = parameter_shapes(trainer.model)
        places = parameter_shardings(trainer.mesh, shapes, trainer.model)
        base = _bytes(jax.tree.map(lambda leaf, place: leaf.update(sharding=place), shapes, places))
        stages.append(base + state + base)
    parts["other stages"] = max(stages) - step
    if device.is_cpu:
        parts["process"] = PROCESS_BYTES
    return parts | {"total": sum(parts.values())}


def _step_memory(trainer: Trainer, micro_batch_size: int, length: int) -> dict[str, int]:
    state, model, mesh = trainer.abstract_state, trainer.model, trainer.mesh
    sequences, tensor = micro_batch_size // devices_along(mesh, "batch"), devices_along(mesh, "heads")
    accumulates = micro_batch_size < trainer.config.batch_size
    activations = _activation_bytes(model, sequences, length, tensor)
    if mesh.shape["fsdp"] > 1:  # the embedding is gathered whole, and so is its gradient
        activations += 2 * 4 * model.vocab_dim * model.width // tensor
    return {
        "weights": _bytes(state.params),
        "optimizer": _bytes(state.optimizer),
        "gradients": _bytes(without(state.params, trainer.frozen)) * (1 + accumulates),
        "activations": activations,
    }


def _activation_bytes(config: ModelConfig, sequences: int, length: int, tensor: int) -> int:
    """What the backward pass keeps, and a chunk of logits with its gradient."""
    size = config.compute_dtype.itemsize
    heads = 2 * config.head_dim * (config.heads + config.num_kv_heads)
    mlp = (3 if config.is_gated else 2) * config.active_mlp_dim
    scores = config.heads * length * (4 + size) if config.kernel == "plain" else 0
    block = size * 4 * config.width + (size * (heads + mlp) + scores) // tensor
    blocks = config.layers * size * config.width + block if config.remat else config.layers * block
    logits = min(sequences * length * config.vocab_dim // tensor, LOGITS_AT_ONCE)
    return sequences * length * blocks + 2 * 4 * logits


def _bytes(tree: Any) -> int:
    """Of one device's shards."""
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(tree)
    )
