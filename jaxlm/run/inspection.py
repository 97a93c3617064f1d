"""Open a config, a run or the user's code as a pipeline for `jaxlm inspect`. No run folder is made."""

import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import numpy as np
import optax

from jaxlm.config import import_object, require_trust
from jaxlm.data import Batch
from jaxlm.data.mixture import Mixture
from jaxlm.errors import UserError
from jaxlm.inspect import Pipeline
from jaxlm.model import ModelConfig, Params, hidden_states, init_params
from jaxlm.objectives import NextToken
from jaxlm.run.base import describe_base, load_base
from jaxlm.run.code import named_code
from jaxlm.run.config import RunConfig
from jaxlm.run.config_files import read_config
from jaxlm.run.folder import RunFolder
from jaxlm.run.plan import Plan, new_plan, resumed_plan
from jaxlm.run.text import Text

STEPS_SEARCHED = 32


def open_pipeline(
    source: RunConfig | str | Path,
    overrides: Sequence[str] = (),
    *,
    step: int | None = 0,
    most_rows: int | None = None,
    trust_code: bool = False,
) -> Pipeline:
    """A config's or a run's batch at `step`, or the pipeline that `module:object` is or returns.

    With no `step`, it is the early batch that shows most. `most_rows` keeps the sequences that show most.
    The model has the config's architecture and random weights, since no mask depends on training.
    """
    if isinstance(source, str) and re.fullmatch(r"[\w.]+:\w+", source):
        return _own_pipeline(source, overrides)
    with _planned(source, overrides, trust_code) as plan:
        mixture = plan.mixture
        if step is None:
            step = max(range(STEPS_SEARCHED), key=lambda step: _interest(mixture[step]).any(axis=0).sum())
        batch = mixture[step]
        rows = _telling_rows(batch, most_rows)
        documents, scored = zip(*_documents_drawn(mixture, step, rows), strict=True)

    config = plan.config
    plain = config.model.model_copy(update={"kernel": "plain"})  # a run checks other kernels against this one
    params = functools.cache(lambda: _probing_params(plain))
    model = jax.jit(lambda params, batch: _hidden(plain, params, batch))
    masked_loss = NextToken(function=config.train.loss).loss
    loss = jax.jit(lambda params, batch: masked_loss(plain, params, None, batch, None)[:2])
    return Pipeline(
        Batch(*(array[rows] for array in batch)),
        model=lambda batch: model(params(), batch),
        loss=lambda batch: loss(params(), batch),
        documents=documents,
        scored=scored,
        isolate=config.data.isolate,
        window=plain.window if all(layer.window for layer in plain.layer_configs) else None,
        tokenizer=plan.tokenizer,
    )


def _own_pipeline(name: str, overrides: Sequence[str]) -> Pipeline:
    if overrides:
        raise UserError(f"{overrides[0]} would change a config, and {name} is code. Leave it out.")
    found = import_object(name)
    pipeline = found() if callable(found) else found
    if not isinstance(pipeline, Pipeline):
        raise UserError(
            f"{name} gives a {type(pipeline).__name__}. Let it return jaxlm.inspect.Pipeline(batch, model)."
        )
    return pipeline


@contextmanager
def _planned(source: RunConfig | str | Path, overrides: Sequence[str], trust_code: bool) -> Iterator[Plan]:
    with TemporaryDirectory(prefix="jaxlm-") as scratch:
        if not isinstance(source, RunConfig) and (run := RunFolder(source)).is_run:
            if overrides:
                raise UserError(f"A run's settings are fixed. To change them, inspect {source}/config.toml.")
            record = run.read_record()
            settings = record.model_dump(exclude={"config": {"evaluate": {"custom"}, "train": {"trackers"}}})
            require_trust(named_code(settings), trust_code, run)
            yield resumed_plan(Text(record.config, scratch), run, record.contents, None, record.base)
        else:
            config = read_config(source, overrides, trust_code=trust_code)
            base = load_base(config, trust_code) if config.base else None
            yield new_plan(Text(config, scratch), base, describe_base(base, config) if base else None)


def _interest(batch: Batch) -> np.ndarray:
    """For each sequence, whether it holds a boundary, and whether it holds padding."""
    return np.stack([batch.segment_ids.max(axis=1) > 1, batch.segment_ids.min(axis=1) == 0], axis=1)


def _telling_rows(batch: Batch, most: int | None) -> list[int]:
    interest = _interest(batch)
    first_of_each = interest.argmax(axis=0)[interest.any(axis=0)]
    ranked = [*first_of_each.tolist(), *np.argsort(-interest.sum(axis=1), kind="stable").tolist()]
    return sorted(list(dict.fromkeys(ranked))[:most])


def _documents_drawn(mixture: Mixture, step: int, rows: list[int]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Every document that those sequences touch, as the store has it, and which of its tokens are scored."""
    drawn, found = mixture.rows(step), {}
    for source, spans in (drawn[row] for row in rows):
        for first, last in np.searchsorted(source.offsets, spans - [0, 1], side="right"):
            for number in range(first, last + 1):
                span = slice(*source.offsets[number - 1 : number + 1])
                ids = np.array(source.tokens[span])
                flags = np.ones(len(ids), bool) if source.scored is None else np.array(source.scored[span])
                found[source, number] = ids, flags
    return list(found.values())


def _hidden(config: ModelConfig, params: Params, batch: Batch) -> jax.Array:
    """The final hidden states. They show any leak that logits would, in far less memory."""
    return hidden_states(config, params, batch.inputs, batch.positions, batch.segment_ids)[0]  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnums=0)
def _probing_params(config: ModelConfig) -> Params:
    """Random weights with noise on every parameter, since a gate that starts at zero would hide a leak."""
    params = init_params(config, jax.random.key(0))
    return optax.tree.add_scale(params, config.init_std, optax.tree.random_like(jax.random.key(1), params))
