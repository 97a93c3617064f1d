"""The pure step, compiled for a mesh."""

import copy
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxlm.config import import_object
from jaxlm.data import Batch
from jaxlm.errors import UserError
from jaxlm.kernels.products import full_precision
from jaxlm.model import ModelConfig, Params, inherit_params, init_params, loss_and_metrics
from jaxlm.model.lora import add_adapters, attach_adapters, merge_adapters
from jaxlm.model.params import without
from jaxlm.model.sharding import AnyMesh, devices_along, parameter_shardings, sharding
from jaxlm.train.config import AdaptConfig, OptimizerConfig, TrainConfig
from jaxlm.train.freezing import frozen_names, narrow_frozen
from jaxlm.train.optimizer import make_optimizer, make_schedule
from jaxlm.train.step import StepMetrics, TrainState, init_state, measure, train_step
from jaxlm.train.throughput import peak_tflops


class Trainer:
    """`step(state, batch)` donates its state: use the one that it returns."""

    def __init__(
        self,
        model: ModelConfig,
        optimizer: OptimizerConfig,
        config: TrainConfig,
        mesh: AnyMesh,
        adapt: AdaptConfig | None = None,
        objective: Callable[..., Any] | None = None,
    ) -> None:
        """An `objective` stands in for the config's loss."""
        self.model, self.config, self.mesh, self.adapt = model, config, mesh, adapt or AdaptConfig()
        self.micro_batch_size = micro_batch_size(config, mesh)
        self.optimizer_config, self.schedule = optimizer, make_schedule(optimizer, config.steps)
        self.optimizer = make_optimizer(optimizer, config.steps)
        self.frozen = frozen_names(jax.eval_shape(self._first_params), self.adapt)
        shapes = jax.eval_shape(self._first_state)
        self.shardings = parameter_shardings(mesh, shapes, model)
        self.abstract_state: TrainState = jax.tree.map(
            lambda leaf, place: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=place),
            shapes,
            self.shardings,
        )

        self._objective = objective or (import_object(config.loss) if config.loss else loss_and_metrics)
        self._rows = sharding(mesh, "batch")
        self._jit()

    def settled(self, kernel: str, products: str, micro_batch_size: int) -> "Trainer":
        """Another trainer, which computes the same in these ways. `tuning.tune` chooses them."""
        other = copy.copy(self)
        other.model = self.model.model_copy(update={"kernel": kernel, "products": products})
        other.micro_batch_size = micro_batch_size
        other._jit()
        return other

    def _jit(self) -> None:
        everywhere = sharding(self.mesh)
        self.step = jax.jit(
            self._step,
            in_shardings=(self.shardings, self._rows),
            out_shardings=(self.shardings, everywhere),
            donate_argnums=0,
        )
        self._evaluate = jax.jit(
            functools.partial(measure, self._loss, key=None),
            in_shardings=(self.shardings.params, self._rows),
            out_shardings=everywhere,
        )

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
            "products": self.model.products,
            "micro_batch_size": self.micro_batch_size,
        }

    @functools.cached_property
    def peak_flops(self) -> float | None:
        """Of the whole mesh, if it is known."""
        known = peak_tflops(jax.devices()[0].device_kind)
        each = self.config.peak_tflops or (known if self.model.compute_dtype == jnp.bfloat16 else None)
        return each and each * 1e12 * self.mesh.size

    def init(self, params: Params | None = None) -> TrainState:
        """A state that is sharded from birth, with random weights wherever none are given."""
        return jax.jit(self._first_state, out_shardings=self.shardings)(params)

    def place(self, read_part: Callable[[int, int], Batch]) -> Batch:
        """A batch on the devices, from `read_part(part, parts)`. A host reads only its devices' parts."""
        parts = devices_along(self.mesh, "batch")
        held = self._rows.addressable_devices_indices_map((parts,))
        part_of = {device: index[0].start or 0 for device, index in held.items() if index}
        read = {part: read_part(part, parts) for part in set(part_of.values())}

        def unite(*pieces: np.ndarray) -> jax.Array:
            shape = (parts * len(pieces[0]), *pieces[0].shape[1:])
            shards = jax.device_put(list(pieces), list(part_of))
            return jax.make_array_from_single_device_arrays(shape, self._rows, shards)

        return jax.tree.map(unite, *(read[part] for part in part_of.values()))

    def validate(self, params: Params, batches: Iterable[Batch]) -> dict[str, float | None]:
        """`val_loss`, and `val_NAME` for each metric. Every host gives the same whole batches."""
        placed = (self.place(functools.partial(batch_part, batch)) for batch in batches)
        results = jax.device_get([self._evaluate(params, batch) for batch in placed])
        if not (targets := math.fsum(count for _, (count, _) in results)):
            return {"val_loss": None}
        sums = [metrics | {"loss": total} for total, (_, metrics) in results]
        return {f"val_{name}": math.fsum(each[name] for each in sums) / targets for name in sums[0]}

    def mean_loss(self, params: Params, batches: Iterable[Batch]) -> float | None:
        """None if nothing is scored."""
        return self.validate(params, batches)["val_loss"]

    def is_finite(self, state: TrainState) -> bool:
        """A finite gradient can still give an update that is not."""
        return bool(_is_finite(state))

    def _step(self, state: TrainState, batch: Batch) -> tuple[TrainState, StepMetrics]:
        micro_batches = self.config.batch_size // self.micro_batch_size
        with (
            jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh),
            full_precision(self.model.compute_dtype),
        ):
            return train_step(
                self._loss, self.optimizer, state, batch, self.config.seed, micro_batches, self.frozen
            )

    def _loss(self, params: Params, batch: Batch, key: PRNGKeyArray | None = None) -> Any:
        with (
            jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh),
            full_precision(self.model.compute_dtype),
        ):
            if self.config.loss:  # the user's may read or change the kernels, so it gets plain ones
                return self._objective(self.model, merge_adapters(params, self.adapt), batch, key)
            return self._objective(self.model, attach_adapters(params, self.adapt, self.model), batch, key)

    def _first_params(self, params: Params | None = None) -> Params:
        key = jax.random.key(self.config.seed)
        if params is None:
            params = init_params(self.model, key)
        elif self.model.user_code:
            params = inherit_params(self.model, params, key)
        return add_adapters(params, self.adapt, key)

    def _first_state(self, params: Params | None = None) -> TrainState:
        state = init_state(self._first_params(params), self.optimizer, self.frozen)
        if not self.adapt.lora_rank:
            return state
        return state._replace(params=narrow_frozen(state.params, self.frozen, self.model.compute_dtype))


def micro_batch_size(config: TrainConfig, mesh: AnyMesh) -> int:
    """Rows in memory at once, and at least one a device. They divide the batch, and among the devices.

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
            f"{rows if asked != 'auto' else config.batch_size} rows cannot be split over {devices} devices. "
            f"Make train.batch_size and train.micro_batch_size multiples of {devices}."
        )
    return rows


def batch_part(batch: Batch, part: int, parts: int) -> Batch:
    """One of so many equal runs of its rows."""
    return jax.tree.map(lambda rows: np.split(np.asarray(rows), parts)[part], batch)


def _size(tree: Params) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


@jax.jit
def _is_finite(state: TrainState) -> jax.Array:
    return ~state.diverged & jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state)]).all()
