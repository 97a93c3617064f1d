"""What a run offers its objective: its data and models, a cache, and the training loop."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from jaxlm.data import Batch
from jaxlm.data.mixture import Mixture
from jaxlm.kernels.compiler import compiler_options
from jaxlm.model import LanguageModel, ModelConfig, Params, for_work
from jaxlm.model.lora import attach_adapters, merge_adapters
from jaxlm.model.sharding import devices_along, parameter_shardings, sharding
from jaxlm.prepare import TokenStore
from jaxlm.progress import track
from jaxlm.tokenizers import Tokenizer
from jaxlm.train.cache import RunCache
from jaxlm.train.checkpoints import Checkpoints
from jaxlm.train.config import OptimizerConfig
from jaxlm.train.loop import Feed, train
from jaxlm.train.objective import Objective, Shard
from jaxlm.train.trainer import Trainer, batch_part, batch_shape, computing, place_batch
from jaxlm.train.tuning import explaining_memory, tune

if TYPE_CHECKING:
    from jaxlm.run.config import RunConfig

FORWARD_TOKENS = 1024
"""On each device, in a pass without gradients."""


@dataclass(frozen=True)
class RunContext:
    """The argument `run` of an objective's methods."""

    config: "RunConfig"
    """With every default filled in."""
    mesh: Mesh
    store: TokenStore
    mixture: Mixture
    """The training sequences, replay included."""
    model: LanguageModel
    """The model's config, tokenizer and end tokens, without weights."""
    cached: RunCache
    """`cached(name, make)` is the dict of arrays and JSON values that `make()` gave when the run began."""
    base: Callable[[], LanguageModel]
    """Load the base as training holds it. It may be gone when a run resumes, so cache what you need."""
    initial: Callable[[], LanguageModel]
    """The model before its first step: the base with any new tokens and parts, or random weights."""
    load: Callable[[str], LanguageModel]
    """Load any MODEL onto the run's mesh, in its compute dtype."""
    load_tokenizer: Callable[[str], Tokenizer]
    """Load only the tokenizer of a MODEL."""
    unscored: str | None = None
    """A source of the mixture whose labels `batch` gives no weight."""

    @property
    def tokenizer(self) -> Tokenizer:
        return self.model.tokenizer

    @property
    def has_pairs(self) -> bool:
        """Whether the records are preference pairs."""
        return any(documents.paired for documents in self.store.train.values())

    @property
    def forward_batch_size(self) -> int:
        """Sequences for a batch of `map`."""
        return devices_along(self.mesh, "batch") * max(1, FORWARD_TOKENS // self.config.row_length)

    def batch(self, step: int, shard: Shard | None = None) -> Batch:
        """The step's sequences of the corpus, or a shard of them."""
        shard = shard or Shard()
        batch = self.mixture.part(step, *shard)
        if self.unscored is None:
            return batch
        is_unscored = self.mixture.is_from(self.unscored, step, *shard)
        return batch._replace(weights=batch.weights * ~is_unscored[:, None])

    def map(
        self,
        function: Callable[[ModelConfig, Params, Any], PyTree],
        model: LanguageModel,
        batches: Sequence[PyTree],
    ) -> Iterator[PyTree]:
        """`function(config, params, batch)` of each batch, compiled once and spread over the devices."""
        tokens = sum(math.prod(batch_shape(batch)) for batch in batches) // self.mesh.size
        config = for_work(model.config, tokens, calls=len(batches))

        def apply(params: Params, batch: PyTree) -> PyTree:
            with computing(config, self.mesh):
                return function(config, params, batch)

        options = compiler_options(deterministic=self.config.train.deterministic)
        compiled = jax.jit(apply, out_shardings=sharding(self.mesh), compiler_options=options)
        for batch in track(batches, "Running the model", len(batches)):
            placed = place_batch(self.mesh, functools.partial(batch_part, batch))
            yield jax.device_get(compiled(model.params, placed))

    def feed(self, objective: Objective) -> Feed:
        """The objective's batches and its frozen inputs, for the loop."""
        frozen = objective.setup(self)
        adapt = self.config.adapt
        merged = jax.jit(merge_adapters, static_argnums=1)

        def policy_weights(params: Params) -> Params:
            if adapt.frozen_bits:  # merged, they would not fit
                return attach_adapters(params, adapt, self.config.model)
            return merged(params, adapt) if adapt.lora_rank else params

        def read(step: int, shard: Shard, params: Params | None) -> PyTree:
            policy = None if params is None else replace(self.model, params=policy_weights(params))
            return objective.batch(self, step, shard, policy)

        return Feed(read, self._placed(frozen))

    def fit(
        self,
        objective: Objective,
        params: Params,
        steps: int,
        *,
        name: str,
        optimizer: OptimizerConfig | None = None,
        batch_size: int | None = None,
        model: ModelConfig | None = None,
        feed: Feed | None = None,
    ) -> Params:
        """Train any dict of parameters in a stage of its own, with checkpoints in `stages/NAME`.

        What is not given is the run's, and a `feed` replaces the objective's `setup` and `batch`.
        The batch is split into as many micro-batches as memory needs.
        """
        config, shapes = (
            self.config,
            jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), params),
        )
        trainer = Trainer(
            model or config.model, optimizer or config.optimizer, config.train, self.mesh, shapes=shapes
        )
        trainer = replace(trainer, objective=objective).with_settings(
            steps=steps,
            batch_size=batch_size or config.train.batch_size,
            micro_batch_size="auto",
            keep_every=None,
        )
        with Checkpoints(self.cached.place, keep_last=1, folder=f"stages/{name}") as checkpoints:
            latest = checkpoints.latest_whole()
            if latest == steps:
                return checkpoints.restore_params(steps, trainer.abstract_state.params)
            feed = replace(feed, frozen=self._placed(feed.frozen)) if feed else self.feed(objective)
            trainer = tune(trainer, feed.batch(trainer, 0, params), feed.frozen)
            with explaining_memory(trainer):
                state = (
                    trainer.init(params)
                    if latest is None
                    else checkpoints.restore(latest, trainer.abstract_state)
                )
                return train(trainer, state, feed, title=f"Fitting the {name}", checkpoints=checkpoints)

    def _placed(self, frozen: PyTree) -> PyTree:
        frozen = jax.tree.map(lambda leaf: leaf if hasattr(leaf, "shape") else np.asarray(leaf), frozen)
        return jax.device_put(frozen, parameter_shardings(self.mesh, frozen))
