"""The first two stages of a run: checking a job and loading its base, and then planning it."""

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh

from jaxlm.adapt.defaults import ROW_TOKENS
from jaxlm.errors import UserError
from jaxlm.evaluate.log_probs import compile_scoring
from jaxlm.hub import read_model_config
from jaxlm.model import LanguageModel
from jaxlm.model.lora import merge_adapters
from jaxlm.model.sharding import make_mesh
from jaxlm.objectives import make_objective
from jaxlm.run.base import LazyBase, first_weights, open_base, trunk_with_state, trusted_code
from jaxlm.run.code import code_fingerprints
from jaxlm.run.folder import Contents
from jaxlm.run.job import Job
from jaxlm.run.loading import find_run, load, load_model_tokenizer
from jaxlm.run.measure import Measurer
from jaxlm.run.plan import Plan, find_trunk, new_plan, resumed_plan, sibling_plan
from jaxlm.run.rate import with_rate
from jaxlm.run.text import Text
from jaxlm.run.trackers import Tracker, import_tracker
from jaxlm.storage import fingerprint
from jaxlm.train import Trainer
from jaxlm.train.cache import RunCache
from jaxlm.train.context import RunContext
from jaxlm.train.hosts import from_first_host, is_first_host
from jaxlm.train.stacking import unstack_layers
from jaxlm.train.trainer import micro_batch_size


@dataclass(frozen=True)
class OpenJob:
    """A job that has passed the quick checks. Nothing has been written yet."""

    job: Job
    mesh: Mesh
    trackers: tuple[Tracker, ...]
    text: Text
    contents: Contents
    base: LazyBase | None


@dataclass(frozen=True)
class Run:
    """A planned run, whose folder exists."""

    job: Job
    trackers: tuple[Tracker, ...]
    base: LazyBase | None
    plan: Plan
    trainer: Trainer
    context: RunContext
    """Without replay, which may have yet to be sampled."""
    measurer: Measurer
    measured_with: str
    """The fingerprint of what is measured, and of the user's code that measures it."""

    def measure(self, model: LanguageModel) -> dict[str, Any]:
        return self.measurer.measure(model) | {"measured_with": self.measured_with}


def open_job(job: Job) -> OpenJob:
    """Check what is quick to check, and load the base if the run still needs it."""
    config = job.config
    mesh = make_mesh(config.mesh)
    micro_batch_size(config.train, mesh)
    if config.objective.name != "auto":
        make_objective(config, has_pairs=False)
    trackers = (*job.trackers, *map(import_tracker, config.train.trackers if is_first_host() else ()))
    if job.folder.is_run:
        config = job.folder.read_record().pin(config)
    text = Text(config, str(job.prepared or job.folder.prepared), job.also_scored)
    contents = job.like.record.contents if job.like else from_first_host(lambda: text.contents)
    return OpenJob(job, mesh, trackers, text, contents, open_base(config, job.folder, job.trust_code))


@contextmanager
def compiling_for_scoring(opened: OpenJob) -> Iterator[None]:
    """Compile the scoring of the base on another thread, at the length that the run will likely use."""
    config, base = opened.job.config, opened.base
    with ThreadPoolExecutor(1) as thread:
        if base and base.is_needed and not opened.job.like and jax.process_count() == 1:
            length = config.evaluate.context or config.data.length or ROW_TOKENS
            thread.submit(compile_scoring, base(), min(length, base.origin.model.context))
        yield


def start_run(opened: OpenJob) -> Run:
    """Plan the run. Its folder becomes a run only when the whole config has proved sound."""
    job, base, folder = opened.job, opened.base, opened.job.folder
    if not (is_first_host() or folder.is_run):
        raise UserError(f"This host cannot see {folder}. Put --out on a shared disk or in a bucket.")
    plan = _make_plan(opened)
    config = with_rate(plan.config)
    trainer = Trainer(config.model, config.optimizer, config.train, opened.mesh, config.adapt, plan.objective)
    context = _context(job, plan, base, trainer)
    measurer = Measurer(plan, context.cached)
    measured_with = fingerprint([measurer.fingerprint, code_fingerprints(config.evaluate.custom)])
    plan.objective.check(context)
    writer = config.synthetic.writer
    if writer and config.synthetic.share and not (folder.is_run or find_run(writer)):
        read_model_config(writer)  # a mistyped name must not become the folder's
    if config.optimizer.from_base and base and base.is_needed:
        trunk_with_state(config, plan.record.first_step)
    if is_first_host():
        folder.start(plan.record, plan.tokenizer, plan.base_tokenizer)
    return Run(job, opened.trackers, base, plan, trainer, context, measurer, measured_with)


def _make_plan(opened: OpenJob) -> Plan:
    job, base = opened.job, opened.base
    if job.like:
        return sibling_plan(job.like, job.config, job.folder)
    model, origin = (base() if base.is_needed else None, base.origin) if base else (None, None)
    if job.folder.is_run:
        return resumed_plan(opened.text, job.folder, opened.contents, model, origin)
    return new_plan(opened.text, model, origin)


def _context(job: Job, plan: Plan, base: LazyBase | None, trainer: Trainer) -> RunContext:
    config, trunk = plan.config, job.trunk or find_trunk(plan.config)

    def no_base() -> LanguageModel:
        raise UserError("The objective needs a model to start from. Name a base.")

    def initial() -> LanguageModel:
        params = first_weights(context, base, trainer.frozen) if base else None
        if params is None or config.model.user_code:  # some of the weights are drawn at random
            params = merge_adapters(unstack_layers(trainer.init(params).params), config.adapt)
        return plan.with_weights(params)

    context = RunContext(
        config=config,
        mesh=trainer.mesh,  # type: ignore[arg-type]
        store=plan.store,
        mixture=plan.mixture,
        model=plan.with_weights({}),
        cached=RunCache(job.folder.place, trunk.place if trunk else None),
        base=functools.partial(base.for_training, trainer.frozen) if base else no_base,
        initial=initial,
        load=functools.partial(
            load,
            dtype=config.model.compute_dtype.name,
            mesh=config.mesh,
            trust_code=trusted_code(config, job.trust_code),
        ),
        load_tokenizer=load_model_tokenizer,
    )
    return context
