"""An estimate of a run's peak memory on one device, from shapes alone."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from flax.traverse_util import flatten_dict

from jaxlm.adapt import extension, replay
from jaxlm.evaluate.log_probs import TOKENS_PER_BATCH
from jaxlm.kernels.loss import LOGITS_AT_ONCE
from jaxlm.model import ModelConfig, Params, flops_per_token, for_work, parameter_shapes
from jaxlm.model.cache import cache_bytes
from jaxlm.model.cache_budget import sequences_at_once
from jaxlm.model.params import without
from jaxlm.model.sharding import AnyMesh, devices_along, parameter_shardings
from jaxlm.model.stowing import can_stow
from jaxlm.model.work import STACKED_SHARE
from jaxlm.run.config import RunConfig
from jaxlm.train import Trainer
from jaxlm.train.throughput import Device
from jaxlm.train.tuning import USABLE_MEMORY

PROCESS_BYTES, COMPILER_BYTES_PER_LAYER = 600 * 2**20, 25 * 2**20
"""Python with its libraries, and what XLA takes to compile. On a CPU they share the memory with arrays."""
SCAN_ACTIVATIONS, LORA_ACTIVATIONS = 2, 0.6
"""Against unrolled layers, by XLA's plans: a scan fuses less across its passes, and LoRA recomputes more."""
SCANNED_FLOPS = 5e14
"""Up to about so much work a layer, `for_work` scans on an accelerator, which this machine may not have."""


def planned_trainer(config: RunConfig, mesh: AnyMesh, device: Device) -> Trainer:
    """A trainer with what the config leaves at `auto` settled as it would be on that device."""
    model, train = config.model, config.train
    if model.dtype == "auto":
        model = model.model_copy(update={"dtype": "float32" if device.is_cpu else "bfloat16"})
    if model.kernel == "auto" and (device.is_cpu or model.dtype == "float32"):
        model = model.model_copy(update={"kernel": "plain"})
    tokens = train.steps * train.batch_size * config.row_length // mesh.size
    if model.layer_loop == "auto" and not device.is_cpu:
        is_short = tokens * flops_per_token(model, config.row_length) < SCANNED_FLOPS * model.layers
        stacked = 2 * _size(_layers(parameter_shapes(model))) * model.compute_dtype.itemsize
        scans = is_short and stacked <= STACKED_SHARE * device.memory
        model = model.model_copy(update={"layer_loop": "scan" if scans else "unrolled"})
    model = for_work(model, tokens, calls=train.steps, training=True)
    trainer = Trainer(model, config.optimizer, train, mesh, config.adapt)
    if train.micro_batch_size != "auto":
        return trainer
    sizes = range(train.batch_size, 0, -devices_along(mesh, "batch"))
    for size in (size for size in sizes if train.batch_size % size == 0):
        if (
            sum(_step_memory(trainer, size, config.row_length, device).values())
            <= USABLE_MEMORY * device.memory
        ):
            return replace(trainer, config=train.model_copy(update={"micro_batch_size": size}))
    return trainer


def peak_memory(config: RunConfig, trainer: Trainer, device: Device) -> dict[str, int]:
    """A training step's bytes by part, what the fullest of the `other stages` adds, and the `total`."""
    parts = _step_memory(trainer, trainer.micro_batch_size, config.row_length, device)
    step, model = sum(parts.values()), trainer.model
    state = parts["weights"] + parts["optimizer"]
    saved = parts["optimizer"] + _bytes(without(trainer.abstract_state.params, trainer.frozen))
    # To save it, a scan's state is unstacked. On a CPU, Orbax's copy then stays while later steps go on.
    unstacked, copy = state * (model.layer_loop == "scan"), saved * device.is_cpu
    goes_on = config.train.steps > min(config.train.validate_every, config.train.checkpoint_every)
    stages = [state + unstacked + copy, step + copy * goes_on, *_base_stages(config, trainer, state, device)]
    if config.optimizer.learning_rate == "auto":  # each trial trains a copy
        stages.append(step + state)
    parts["other stages"] = max(stages) - step
    if device.is_cpu:
        parts["process"] = PROCESS_BYTES + model.layers * COMPILER_BYTES_PER_LAYER
    return parts | {"total": sum(parts.values())}


def _base_stages(config: RunConfig, trainer: Trainer, state: int, device: Device) -> list[int]:
    """The peaks while the base is in memory, in float32: scoring it, sampling replay, and fitting."""
    if not config.base:
        return []
    model, mesh = trainer.model, trainer.mesh
    shapes = parameter_shapes(model)
    places = parameter_shardings(mesh, shapes, model)
    shapes = jax.tree.map(lambda leaf, place: leaf.update(sharding=place), shapes, places)
    base, layers, exact = (
        _bytes(shapes),
        _bytes(_layers(shapes)),
        model.model_copy(update={"dtype": "float32"}),
    )
    if config.adapt.frozen_bits:  # offloaded, which saves nothing on a CPU, with a layer fetched at a time
        stowed = _stowable(shapes)
        tables, extra = base - _bytes(stowed), _largest_layer(stowed, _bytes)
        base = base if device.is_cpu else tables
        quantised, sampler = _bytes(_stowable(trainer.abstract_state.params)), model
    else:  # such work is short, so it scans over a stacked copy of the layers if that fits
        tables, extra = base, layers * (layers <= STACKED_SHARE * device.memory)
        quantised, sampler = 0, exact

    def cache(model: ModelConfig, tokens: int, most: int) -> int:
        length = min(tokens, model.context)
        return sequences_at_once(model, length, most, device.memory) * cache_bytes(model, length)

    scoring = 2 * 4 * max(TOKENS_PER_BATCH * model.vocab_dim, model.heads * config.row_length**2)
    stages = [base + extra + state + scoring, base + quantised + state]
    if config.replay.share and not config.replay.files:
        sampled = config.replay.share * config.drawn_tokens
        most = min(replay.MOST_AT_ONCE, math.ceil(sampled / 2 / replay.SAMPLE_TOKENS))
        stages.append(base + extra + quantised + cache(sampler, replay.SAMPLE_TOKENS, most))
    if config.adapt.fit_tokens:
        learning = 0 if config.adapt.lora_rank else layers
        snippets = extension.MOST_AT_ONCE, extension.SNIPPET_TOKENS
        activations = _activation_bytes(model, *snippets, trainer, device) // 2  # most fits take fewer
        stages.append(base + tables + quantised + 4 * learning + activations)
    return stages


def _step_memory(trainer: Trainer, micro_batch_size: int, length: int, device: Device) -> dict[str, int]:
    state, model, mesh = trainer.abstract_state, trainer.model, trainer.mesh
    sequences, learning = (
        micro_batch_size // devices_along(mesh, "batch"),
        without(state.params, trainer.frozen),
    )
    accumulates = micro_batch_size < trainer.config.batch_size
    activations = _activation_bytes(model, sequences, length, trainer, device)
    if mesh.shape["fsdp"] > 1:  # the embedding is gathered whole, and so is its gradient
        activations += 2 * 4 * model.vocab_dim * model.width // devices_along(mesh, "heads")
    if trainer.adapt.frozen_bits:  # one layer is unpacked at a time
        activations += (
            _largest_layer(_stowable(parameter_shapes(model)), _size) * model.compute_dtype.itemsize
        )
    return {
        "weights": _bytes(state.params),
        "optimizer": _bytes(state.optimizer),
        "gradients": _bytes(learning) * (1 + accumulates),
        "activations": activations,
    }


def _activation_bytes(
    model: ModelConfig, sequences: int, length: int, trainer: Trainer, device: Device
) -> int:
    """What the backward pass keeps, and a chunk of logits with its gradient."""
    size, tensor = model.compute_dtype.itemsize, devices_along(trainer.mesh, "heads")
    heads = 2 * model.head_dim * (model.heads + model.num_kv_heads)
    mlp = (3 if model.is_gated else 2) * model.active_mlp_dim
    scores = model.heads * length * 5 if model.kernel == "plain" else 0  # in float32, with their mask
    block = size * (4 * model.width + (heads + mlp) / tensor)
    if trainer.adapt.lora_rank:
        block *= LORA_ACTIVATIONS
    elif model.layer_loop == "scan":
        block *= SCAN_ACTIVATIONS
    block += scores / tensor
    blocks = model.layers * size * model.width + block if model.remat else model.layers * block
    chunk = LOGITS_AT_ONCE if device.is_cpu else max(LOGITS_AT_ONCE, int(device.memory // 64))
    logits = min(sequences * length * model.vocab_dim // tensor, chunk)
    return round(sequences * length * blocks) + 2 * size * logits


def _layers(params: Params) -> Params:
    return {name: layer for name, layer in params.items() if name.startswith("layer_")}


def _stowable(params: Params) -> Params:
    return without(params, frozenset(name for name in flatten_dict(params, sep="/") if not can_stow(name)))


def _largest_layer(params: Params, measure: Callable[[Any], int]) -> int:
    return max(map(measure, _layers(params).values()), default=0)


def _size(tree: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def _bytes(tree: Any) -> int:
    """The bytes of one device's shards."""
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(tree)
    )
