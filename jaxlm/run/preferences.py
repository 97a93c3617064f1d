"""A run on preference pairs. The base is the reference, and scores each pair once, before the first step."""

import functools
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

import jax
import numpy as np

from jaxlm.data import Batch
from jaxlm.data.pairs import PreferenceBatch, document_keys, with_reference
from jaxlm.errors import UserError
from jaxlm.kernels.products import full_precision
from jaxlm.model import Params
from jaxlm.model.sharding import sharding
from jaxlm.objectives.dpo import DpoConfig, dpo_loss, reply_log_probs
from jaxlm.progress import track
from jaxlm.run.folder import RunFolder
from jaxlm.run.plan import Plan
from jaxlm.train import Trainer
from jaxlm.train.hosts import from_first_host
from jaxlm.train.trainer import batch_part

REFERENCE = "reference"
ReadPart = Callable[[int, int, int], PreferenceBatch]


def preference_objective(plan: Plan) -> Callable[..., Any] | None:
    """DPO if the run's records are pairs."""
    config = plan.config
    if plan.record.records != "pairs":
        if config.dpo != DpoConfig():
            raise UserError("[dpo] is set, but no record has a chosen and a rejected reply. Leave it out.")
        return None
    if not config.base:
        raise UserError("Preference pairs need a model to stay close to. Name a base.")
    if config.train.loss:
        raise UserError("Preference pairs are trained with DPO. Leave out train.loss.")
    return functools.partial(dpo_loss, config.dpo)


def preference_batches(
    plan: Plan, trainer: Trainer, folder: RunFolder, first_params: Params | None
) -> tuple[ReadPart, Callable[[], Iterator[PreferenceBatch]]]:
    """The training and the validation batches. A run that resumes has no `first_params`, and needs none."""
    rows = trainer.micro_batch_size
    stored = from_first_host(lambda: folder.read_measurement(REFERENCE))
    if stored is not None:
        reference = stored["log_probs"]
    elif first_params is not None:
        remaining = range(plan.record.first_step, plan.config.train.steps)
        steps = track(remaining, "Scoring with the base", len(remaining))
        batches = chain(plan.validation(rows), (plan.mixture[step] for step in steps))
        reference = reference_log_probs(trainer, first_params, batches)
        from_first_host(lambda: folder.write_result({"log_probs": reference}, REFERENCE))
    else:
        raise UserError(f"{folder}/{REFERENCE}.json is gone or damaged. Restore it, or run in a new folder.")
    return (
        lambda step, part, parts: with_reference(plan.mixture.part(step, part, parts), reference),
        lambda: (with_reference(batch, reference) for batch in plan.validation(rows)),
    )


def reference_log_probs(trainer: Trainer, params: Params, batches: Iterable[Batch]) -> dict[str, float]:
    """Of each reply, by its document's key. A row that comes again in a later epoch is not computed again."""

    @functools.partial(jax.jit, out_shardings=sharding(trainer.mesh))
    def score(params: Params, batch: Batch) -> jax.Array:
        with (
            jax.sharding.use_abstract_mesh(trainer.mesh.abstract_mesh),
            full_precision(trainer.model.compute_dtype),
        ):
            return reply_log_probs(trainer.model, params, batch)

    found: dict[str, float] = {}
    size, rows = trainer.micro_batch_size, _new_rows(batches)
    while group := list(islice(rows, size)):
        length = max(len(row.inputs) for _, row in group)
        batch = Batch(*(np.zeros((size, length), array.dtype) for array in group[0][1]))
        for index, (_, row) in enumerate(group):
            for whole, array in zip(batch, row, strict=True):
                whole[index, : len(array)] = array
        scores = np.asarray(score(params, trainer.place(functools.partial(batch_part, batch))))
        for (keys, _), values in zip(group, scores.tolist(), strict=False):
            found.update(zip(keys, values, strict=False))
    return found


def _new_rows(batches: Iterable[Batch]) -> Iterator[tuple[list[str], Batch]]:
    seen: set[str] = set()
    for batch in batches:
        for row in range(len(batch.inputs)):
            if not seen.issuperset(keys := document_keys(batch, row)):
                seen.update(keys)
                yield keys, Batch(*(array[row] for array in batch))
