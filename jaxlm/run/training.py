"""A run's training stage: its first state, the loop, and the weights that it ships."""

from collections.abc import Callable
from dataclasses import replace

from jaxlm.data import TokenizedDocuments
from jaxlm.data.sources import single_pass
from jaxlm.errors import UserError
from jaxlm.model import Params
from jaxlm.model.lora import merge_adapters
from jaxlm.progress import console, stage
from jaxlm.run.base import first_weights, trunk_with_state, trusted_code
from jaxlm.run.borrowing import addresses, shared_names
from jaxlm.run.folder import SHIPPED, STAGES, RunFolder
from jaxlm.run.loading import unmerged_shapes, with_borrowed
from jaxlm.run.rate import RATE_SEARCH, run_trials, with_rate
from jaxlm.run.results import is_trained, selection_losses
from jaxlm.run.start import Run
from jaxlm.run.summary import with_bits_per_byte
from jaxlm.train import Trainer, TrainState
from jaxlm.train.allocator import release_freed_memory
from jaxlm.train.checkpoints import Borrowed, Checkpoints
from jaxlm.train.context import RunContext
from jaxlm.train.hosts import from_first_host, is_first_host
from jaxlm.train.loop import Feed, train
from jaxlm.train.tuning import compiling_meanwhile, explaining_memory, tune, with_model_settled
from jaxlm.train.validation import Batches, Validation, shippable

PROFILE = "profile"


def train_run(
    run: Run,
    context: RunContext,
    checkpoints: Checkpoints,
    latest: int | None,
    meanwhile: Callable[[], object],
) -> Params | None:
    """Take the steps that are left, and return the last weights, or None if there were no steps to take.

    `meanwhile` runs while the step compiles, and is the last to use the base.
    """
    folder, config = run.job.folder, run.plan.config
    if is_trained(run, latest):
        return None
    earlier = None if latest is None else from_first_host(folder.logs.last_computed_on)
    trainer = with_model_settled(run.trainer, config.train.batch_size, config.row_length, earlier)
    with explaining_memory(trainer):
        feed = context.feed(trainer.objective)
        state, borrowed = _first_state(run, trainer, context, checkpoints, latest)
        state = trainer.stacked(state)
    batch = feed.batch(trainer, int(state.step), state.params)
    with compiling_meanwhile(trainer, batch, feed.frozen):
        meanwhile()
    if run.base:
        run.base.release()  # or its weights would take memory all through training
    trainer = tune(trainer, batch, feed.frozen, earlier)
    release_freed_memory()

    def batches_of(split: dict[str, TokenizedDocuments]) -> Batches:
        arguments = split, config.data, config.row_length, trainer.micro_batch_size
        return lambda: trainer.objective.validation(context, single_pass(*arguments))

    selection = run.measurer.selection()
    validation = Validation(
        batches_of(run.plan.store.validation),
        batches_of(selection) if selection else None,
        [*selection_losses(run, latest).values()],
    )
    profile = folder.path / PROFILE if config.train.profile and is_first_host() else None
    with explaining_memory(trainer):
        if config.optimizer.learning_rate == "auto":
            trainer = _with_searched_rate(run, trainer, state, feed, validation, latest)
        try:
            with stage("Training"), folder.logs.writing(latest, config.model_dump(mode="json"), run.trackers):
                return train(
                    trainer,
                    state,
                    feed,
                    validation=validation,
                    checkpoints=checkpoints,
                    borrowed=borrowed,
                    log=with_bits_per_byte(folder.logs.write, run.plan),
                    profile=profile,
                )
        finally:
            if profile:
                folder.place.publish(PROFILE)


def shipped_weights(run: Run, checkpoints: Checkpoints, last: Params | None) -> tuple[int, Params]:
    """The step that the run stands for, and its plain weights. `last` are the last step's, if at hand.

    With early stopping that is the best step, with its interpolation applied, and is stored under `shipped/`.
    Adapters that were trained beside quantised weights are merged into the base's own.
    """
    folder, config, step = run.job.folder, run.plan.config, checkpoints.steps[-1]
    from_first_host(lambda: folder.place.remove(STAGES))
    losses = selection_losses(run, step)
    best = min(losses, key=losses.__getitem__, default=step)
    source = checkpoints if best == step else folder.shipped()
    if best == step:
        from_first_host(lambda: folder.place.remove(SHIPPED))
        if last is not None and not config.adapt.frozen_bits:
            return step, merge_adapters(last, config.adapt)
    elif best not in source.steps:
        if best not in checkpoints.steps:
            raise UserError(f"The best checkpoint of {folder}, step {best:,}, is gone. Restore it.")
        _ship(run, checkpoints, best, source)
    like = unmerged_shapes(
        config.model.model_copy(update={"dtype": "float32"}),
        config.adapt,
        config.mesh,
        bool(config.adapt.frozen_bits),
    )
    params, _ = _with_borrowed(run, source.restore_params(best, like), like, folder, source.borrowed_by(best))
    return best, merge_adapters(params, config.adapt, donate=True)


def _ship(run: Run, checkpoints: Checkpoints, step: int, shipped: Checkpoints) -> None:
    """Store a step's weights with their interpolation applied. What is borrowed need not be read."""
    state = checkpoints.restore(step, run.trainer.abstract_state)
    borrowed = checkpoints.borrowed_by(checkpoints.steps[-1])  # the last knows best where the base is
    with shipped:
        shipped.save(
            step, state._replace(params=shippable(run.trainer, state), optimizer=()), borrowed=borrowed
        )


def _first_state(
    run: Run, trainer: Trainer, context: RunContext, checkpoints: Checkpoints, latest: int | None
) -> tuple[TrainState, Borrowed | None]:
    """The state to go on from, and the frozen weights that checkpoints can leave to the base."""
    job, base = run.job, run.base
    if latest is not None:
        console.print(f"Resuming {job.folder} at step {latest:,}.")
        if all(line["step"] < latest for line in job.folder.read_metrics()):
            console.print(f"Warning: {job.folder.logs} has lost lines, which its sums will lack.")
        return _restore(run, job.folder, checkpoints, latest)
    if job.trunk and job.fork and job.fork in job.trunk.checkpoints().steps:
        return _restore(run, job.trunk, job.trunk.checkpoints(), job.fork)
    if step := run.plan.record.first_step:
        trunk = trunk_with_state(run.plan.config, step)
        return _restore(run, trunk, trunk.checkpoints(), step)
    if base is None:
        return trainer.init(), None
    params, borrowed = first_weights(context, base, trainer.frozen), None
    if base.address:
        names = shared_names(params, base().params, trainer.frozen)
        borrowed = Borrowed(addresses(base.address, job.folder), base.origin.weights, names)
    return trainer.init(params), borrowed


def _restore(
    run: Run, folder: RunFolder, source: Checkpoints, step: int
) -> tuple[TrainState, Borrowed | None]:
    like = run.trainer.abstract_state
    state = source.restore(step, like)
    params, borrowed = _with_borrowed(run, state.params, like.params, folder, source.borrowed_by(step))
    if borrowed:
        borrowed = borrowed._replace(addresses=addresses(borrowed.addresses[0], run.job.folder))
    return state._replace(params=params), borrowed


def _with_borrowed(
    run: Run, params: Params, like: Params, folder: RunFolder, borrowed: Borrowed | None
) -> tuple[Params, Borrowed | None]:
    config = run.job.config
    return with_borrowed(
        params, like, folder, borrowed, config.mesh, trusted_code(config, run.job.trust_code)
    )


def _with_searched_rate(
    run: Run, trainer: Trainer, state: TrainState, feed: Feed, validation: Validation, latest: int | None
) -> Trainer:
    config, search = run.plan.config, run.job.search

    def find() -> dict:
        if latest is not None:
            raise UserError(
                f"{run.job.folder}/{RATE_SEARCH}.json is gone. Restore it, or run in a new folder."
            )
        first = with_rate(config, search.first_rate).optimizer.peak_rate
        batches = validation.selection or validation.held_out
        return search.known or run_trials(trainer, state, feed, batches, first, search.share)

    rate = run.context.cached.get(RATE_SEARCH, find, inherit=True)["learning_rate"]
    return replace(trainer, optimizer_config=with_rate(config, rate).optimizer)
