"""The training step and the validation loss, compiled for a mesh."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, UInt32

from jaxlm.config import import_object, is_user_code
from jaxlm.data import Batch, bucket
from jaxlm.errors import UserError
from jaxlm.kernels.compiler import compiler_options
from jaxlm.kernels.memory import device_bytes
from jaxlm.kernels.products import full_precision
from jaxlm.model import ModelConfig, Params, inherit_params, init_params, parameter_shapes
from jaxlm.model.kernel_choice import for_batch
from jaxlm.model.lora import add_adapters, attach_adapters, merge_adapters
from jaxlm.model.params import without
from jaxlm.model.sharding import AnyMesh, devices_along, parameter_shardings, sharding
from jaxlm.train.config import AdaptConfig, OptimizerConfig, TrainConfig
from jaxlm.train.freezing import frozen_names, narrow_frozen, quantize_frozen
from jaxlm.train.objective import Objective
from jaxlm.train.optimizer import SCHEDULE_KEYS, learning_rates, make_optimizer
from jaxlm.train.stacking import can_stack, stack_layers, stack_shapes, stacked_paths, unstack_layers
from jaxlm.train.step import LossResult, StepMetrics, TrainState, init_state, measure, train_step
from jaxlm.train.throughput import peak_tflops

MOST_STACKED_MEMORY = 0.3
"""Of a device. While a checkpoint is taken, a stacked state is held twice."""
SHORTEST_TABLE = 2**14
"""Learning rates are padded, so that runs of different lengths have one shape."""


class _LanguageModelling(Objective):
    reads_kernels = False


@dataclass(frozen=True, eq=False)
class Trainer:
    """An objective, a model and an optimiser on a mesh. It holds no weights."""

    model: ModelConfig
    optimizer_config: OptimizerConfig
    config: TrainConfig
    mesh: AnyMesh
    adapt: AdaptConfig = dataclasses.field(default_factory=AdaptConfig)
    objective: Objective = dataclasses.field(default_factory=_LanguageModelling)
    shapes: Params | None = None
    """Of the parameters, if they are not the model's own."""

    def __post_init__(self) -> None:
        micro_batch_size(self.config, self.mesh)
        _ = self.frozen  # a pattern that matches nothing is refused at once
        if self.adapt.frozen_bits:
            self._require_no_reader_of_kernels()

    def with_settings(self, **train: Any) -> "Trainer":
        """The same trainer with other values in its `TrainConfig`."""
        return dataclasses.replace(self, config=self.config.model_copy(update=train))

    @property
    def micro_batch_size(self) -> int:
        return micro_batch_size(self.config, self.mesh)

    @functools.cached_property
    def rates(self) -> Float[np.ndarray, " step"]:
        """The learning rate of each step."""
        steps = self.config.steps
        return learning_rates(self.optimizer_config, steps, bucket(steps + 1, SHORTEST_TABLE))

    @functools.cached_property
    def frozen(self) -> frozenset[str]:
        """The paths of the parameters that do not learn."""
        adapted = jax.eval_shape(lambda tree: add_adapters(tree, self.adapt, jax.random.key(0)), self._shapes)
        return frozen_names(adapted, self.adapt)

    @functools.cached_property
    def abstract_state(self) -> TrainState:
        """The shapes, dtypes and shardings of the state as a checkpoint holds it."""
        shapes = jax.eval_shape(self._first_state, self._shapes, np.uint32(0))
        places = parameter_shardings(self.mesh, shapes, self.model)
        return jax.tree.map(lambda leaf, place: leaf.update(sharding=place), shapes, places)

    @functools.cached_property
    def stacks(self) -> bool:
        """Whether `init` and `step` give a state with stacked layers, which `unstack_layers` undoes."""
        name, state = self.optimizer_config.name, self.abstract_state
        knows_stacks = name == "adamw" or (
            is_user_code(name) and hasattr(import_object(name), "takes_stacks")
        )
        if not (self.model.layer_loop == "scan" and knows_stacks and can_stack(state, self.model.layers)):
            return False
        size = sum(
            math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(state)
        )
        return size <= MOST_STACKED_MEMORY * device_bytes()

    def stacked(self, tree: PyTree) -> PyTree:
        """A state or its parameters, as the step holds them."""
        params = tree.params if isinstance(tree, TrainState) else tree
        if not self.stacks or "layer_0" not in params:
            return tree
        places = self._shardings if isinstance(tree, TrainState) else self._shardings.params
        return jax.jit(stack_layers, out_shardings=places)(tree)

    @property
    def parameters(self) -> int:
        return _size(self.abstract_state.params)

    @property
    def learning_parameters(self) -> int:
        return _size(without(self.abstract_state.params, self.frozen))

    @property
    def computed_on(self) -> dict[str, Any]:
        """What may change when a run resumes, and so is logged each time."""
        return {
            "device": jax.devices()[0].device_kind,
            "hosts": jax.process_count(),
            "mesh": dict(self.mesh.shape),
            "dtype": self.model.compute_dtype.name,
            "kernel": self.model.kernel,
            "layer_loop": self.model.layer_loop,
            "micro_batch_size": self.micro_batch_size,
        }

    @functools.cached_property
    def peak_flops(self) -> float | None:
        """The whole mesh's peak operations per second, if that is known."""
        known = peak_tflops(jax.devices()[0].device_kind)
        each = self.config.peak_tflops or (known if self.model.compute_dtype == jnp.bfloat16 else None)
        return each and each * 1e12 * self.mesh.size

    def init(self, params: Params | None = None) -> TrainState:
        """The first state, sharded as it is made, with random weights wherever none are given."""
        return self._init(params, np.uint32(self.config.seed))

    def place(self, read_part: Callable[[int, int], PyTree]) -> PyTree:
        """Put a batch on the devices, from `read_part(part, parts)`."""
        return place_batch(self.mesh, read_part)

    def step(self, state: TrainState, batch: PyTree, frozen: PyTree = None) -> tuple[TrainState, StepMetrics]:
        """One update. It donates `state`, so go on with the one that it returns."""
        return self._step(self._program_for(batch), self.stacked(state), batch, frozen, *self._schedule)

    def lower(self, batch: PyTree, frozen: PyTree = None, platform: str | None = None) -> jax.stages.Lowered:
        """The step for batches like this one. Once that is compiled, `step` need not compile."""
        arguments = self._program_for(batch), self._held_state, batch, frozen, *self._schedule
        return self._step.trace(*arguments).lower(lowering_platforms=platform and (platform,))

    def validate(self, params: Params, batches: Iterable[PyTree], frozen: PyTree = None) -> dict[str, float]:
        """The mean `loss` without dropout, and each metric's. Every host gives the same whole batches."""
        program, params = self._program_for(None), self.stacked(params)
        placed = (self.place(functools.partial(batch_part, batch)) for batch in batches)
        results = jax.device_get([self._evaluate(program, params, batch, frozen) for batch in placed])
        targets = math.fsum(count for _, (count, _) in results)
        sums = [metrics | {"loss": total} for total, (_, metrics) in results]
        return {name: math.fsum(each[name] for each in sums) / targets for name in sums[0]} if targets else {}

    def mean_loss(self, params: Params, batches: Iterable[PyTree], frozen: PyTree = None) -> float | None:
        """The validation loss, or None if nothing is scored."""
        return self.validate(params, batches, frozen).get("loss")

    def is_finite(self, state: TrainState) -> bool:
        """Whether the whole state is. A finite gradient can still give an update that is not."""
        return bool(_is_finite(state))

    def _require_no_reader_of_kernels(self) -> None:
        """Such code is given merged kernels, which are the whole model in float32."""
        if self.model.user_code:
            raise UserError(
                "Parts of your own may read their kernels in any way. Leave adapt.frozen_bits out."
            )
        if self.objective.reads_kernels:
            raise UserError(
                "A loss of your own may read the kernels, which adapt.frozen_bits quantises. If it only "
                "calls the model, make it an Objective with reads_kernels = False. Or leave the key out."
            )

    @functools.cached_property
    def _shapes(self) -> Params:
        return self.shapes or parameter_shapes(self.model)

    @functools.cached_property
    def _held_state(self) -> TrainState:
        return stack_layers(self.abstract_state, stack_shapes) if self.stacks else self.abstract_state

    @property
    def _shardings(self) -> TrainState:
        return jax.tree.map(lambda leaf: leaf.sharding, self._held_state)

    @functools.cached_property
    def _program(self) -> "_Program":
        optimizer = self.optimizer_config
        if not is_user_code(optimizer.name):  # the user's may read its rate from the config
            optimizer = OptimizerConfig(**optimizer.model_dump(exclude=SCHEDULE_KEYS))
        micro_batches = self.config.batch_size // self.micro_batch_size
        frozen = stacked_paths(self.frozen) if self.stacks else self.frozen
        return _Program(self.model, self.adapt, self.mesh, self.objective, optimizer, frozen, micro_batches)

    def _program_for(self, batch: PyTree) -> "_Program":
        """With a kernel that suits the batch's documents, where this host can know them."""
        parts = jax.tree.leaves(batch, is_leaf=lambda each: isinstance(each, Batch))
        is_plain = len(parts) == 1 and isinstance(parts[0], Batch) and not self.objective.reads_kernels
        segment_ids = None
        if (
            is_plain
            and not isinstance(parts[0].segment_ids, jax.ShapeDtypeStruct)
            and jax.process_count() == 1
        ):
            segment_ids = parts[0].segment_ids
        return dataclasses.replace(self._program, model=for_batch(self.model, segment_ids))

    @functools.cached_property
    def _schedule(self) -> tuple[Array, Array, Array]:
        values = self.rates, np.int32(self.config.steps), np.uint32(self.config.seed)
        return jax.device_put(values, sharding(self.mesh))

    @functools.cached_property
    def _init(self) -> Any:
        def first_state(params: Params | None, seed: UInt32[Array, ""]) -> TrainState:
            state = self._first_state(params, seed)
            return stack_layers(state) if self.stacks else state

        return jax.jit(first_state, out_shardings=self._shardings)

    @functools.cached_property
    def _step(self) -> Any:
        rows, everywhere = sharding(self.mesh, "batch"), sharding(self.mesh)
        work: Any = "short" if self.model.layer_loop == "scan" else "long"
        return jax.jit(
            _Program.step,
            static_argnums=0,
            in_shardings=(self._shardings, rows, None, *[everywhere] * 3),
            out_shardings=(self._shardings, everywhere),
            donate_argnums=1,
            compiler_options=compiler_options(work, deterministic=self.config.deterministic),
        )

    @functools.cached_property
    def _evaluate(self) -> Any:
        return jax.jit(
            _Program.evaluate,
            static_argnums=0,
            in_shardings=(self._shardings.params, sharding(self.mesh, "batch"), None),
            out_shardings=sharding(self.mesh),
            compiler_options=compiler_options(deterministic=self.config.deterministic),
        )

    def _first_state(self, params: Params | None, seed: UInt32[Array, ""]) -> TrainState:
        key = jax.random.key(seed)
        if params is None:
            params = init_params(self.model, key)
        elif self.model.user_code and self.shapes is None:
            params = inherit_params(self.model, params, key)
        if self.adapt.frozen_bits:
            params = quantize_frozen(params, self.frozen, self.adapt.frozen_bits)
        optimizer = make_optimizer(self.optimizer_config, self.config.steps)
        state = init_state(add_adapters(params, self.adapt, key), optimizer, self.frozen)
        if not self.adapt.lora_rank:
            return state
        return state._replace(params=narrow_frozen(state.params, self.frozen, self.model.compute_dtype))


@dataclass(frozen=True)
class _Program:
    """The static part of a step. Rates and the seed are arguments, so trials and sweeps compile it once."""

    model: ModelConfig
    adapt: AdaptConfig
    mesh: AnyMesh
    objective: Objective
    optimizer: OptimizerConfig
    frozen_names: frozenset[str]
    micro_batches: int

    def step(
        self,
        state: TrainState,
        batch: PyTree,
        frozen: PyTree,
        rates: Float[Array, " step"],
        steps: Int[Array, ""],
        seed: UInt32[Array, ""],
    ) -> tuple[TrainState, StepMetrics]:
        optimizer = make_optimizer(self.optimizer, cast(int, steps), rates.__getitem__)
        loss = functools.partial(self._loss, frozen)
        with computing(self.model, self.mesh):
            return train_step(loss, optimizer, state, batch, seed, self.micro_batches, self.frozen_names)

    def evaluate(self, params: Params, batch: PyTree, frozen: PyTree) -> Any:
        with computing(self.model, self.mesh):
            return measure(functools.partial(self._loss, frozen), params, batch, None)

    def _loss(self, frozen: PyTree, params: Params, batch: PyTree, key: PRNGKeyArray | None) -> LossResult:
        params = unstack_layers(params)
        if self.objective.reads_kernels:
            params = merge_adapters(params, self.adapt)
        else:
            params = attach_adapters(params, self.adapt, self.model)
        return self.objective.loss(self.model, params, frozen, batch, key)


@contextmanager
def computing(model: ModelConfig, mesh: AnyMesh) -> Iterator[None]:
    """Trace a model's computation for this mesh, at its dtype's full precision."""
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), full_precision(model.compute_dtype):
        yield


def place_batch(mesh: AnyMesh, read_part: Callable[[int, int], PyTree]) -> PyTree:
    """Put a batch on the devices, from `read_part(part, parts)`. A host reads only its devices' parts."""
    rows, parts = sharding(mesh, "batch"), devices_along(mesh, "batch")
    held = rows.addressable_devices_indices_map((parts,))
    part_of = {device: index[0].start or 0 for device, index in held.items() if index}
    read = {part: read_part(part, parts) for part in set(part_of.values())}

    def unite(*pieces: np.ndarray) -> jax.Array:
        shape = (parts * len(pieces[0]), *pieces[0].shape[1:])
        shards = jax.device_put(list(pieces), list(part_of))
        return jax.make_array_from_single_device_arrays(shape, rows, shards)

    return jax.tree.map(unite, *(read[part] for part in part_of.values()))


def batch_part(batch: PyTree, part: int, parts: int) -> PyTree:
    """One of so many equal runs of a batch's sequences."""
    return jax.tree.map(lambda rows: np.split(np.asarray(rows), parts)[part], batch)


def batch_shape(batch: PyTree) -> tuple[int, int]:
    """The sequences and their length, by the batch's first matrix."""
    leaves = jax.tree.leaves(batch)
    return next((leaf.shape[:2] for leaf in leaves if leaf.ndim > 1), (len(leaves[0]), 1))


def micro_batch_size(config: TrainConfig, mesh: AnyMesh) -> int:
    """Sequences in memory at once, and at least one a device. They divide the batch, and among the devices.

    `auto` is one a device, until `tuning.tune` has found what fits.
    """
    asked, devices = config.micro_batch_size, devices_along(mesh, "batch")
    rows = 1 if asked == "auto" else asked or config.batch_size
    if config.batch_size % rows:
        raise UserError(f"train.micro_batch_size must divide train.batch_size, which is {config.batch_size}.")
    if config.batch_size % devices == 0:
        rows = max(rows, devices)
    if rows % devices:
        raise UserError(
            f"{rows if asked != 'auto' else config.batch_size} sequences cannot be split over {devices} "
            f"devices. Make train.batch_size and train.micro_batch_size multiples of {devices}."
        )
    return rows


def _size(tree: Params) -> int:
    return sum(math.prod(leaf.shape) for leaf in flatten_dict(tree).values())


@jax.jit
def _is_finite(state: TrainState) -> jax.Array:
    return ~state.diverged & jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state)]).all()
