"""Perturbation tests of a model and a loss: change some tokens, and see what moves that should not."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxlm.data import Batch
from jaxlm.errors import UserError
from jaxlm.inspect.origins import following
from jaxlm.inspect.pipeline import Pipeline

TOLERANCE = 1e-5
"""A share of the largest output. A sound mask moves nothing, but a long sum may round anew."""

Places = Bool[np.ndarray, "batch time"]
Experiment = tuple[Places, Places]
"""Which inputs to change, and which outputs must then stay as they were."""


class Leak(NamedTuple):
    row: int
    position: int
    size: float
    """How far that output moved, as a share of the largest output."""
    changed: Places


class ModelProbe:
    def __init__(self, pipeline: Pipeline, real: Places, on_pass: Callable[[], None]) -> None:
        self.pipeline, self.real, self.on_pass = pipeline, real, on_pass
        self.inputs = np.asarray(pipeline.arrays.inputs)
        scrambled = other_ids(self.inputs, self.inputs[real])
        self.outputs = self._run()
        if not np.isfinite(self.outputs[real]).all():
            raise UserError("The model's output is not finite at real tokens. Check its ids and its mask.")
        self.scale = float(np.abs(self.outputs[real]).max()) or 1.0
        if self.movement()[real].max() > TOLERANCE:
            raise UserError("The model gives two outputs for one batch. Turn dropout off, or fix its key.")
        if self.movement(inputs=scrambled)[real].max() <= TOLERANCE:
            raise UserError(
                "The model's output does not depend on its inputs. "
                "Make it read the batch that it is given, with weights that are not zero."
            )

    def movement(self, **arrays: np.ndarray) -> Float[np.ndarray, "batch time"]:
        moved = np.abs(self._run(**arrays) - self.outputs).max(axis=-1) / self.scale
        return np.where(np.isnan(moved), np.inf, moved)

    def first_leak(self, experiments: Iterable[Experiment], spared: Iterable[int] = ()) -> Leak | None:
        """The first experiment that moves an output. Tokens become `spared` ids only if no others exist."""
        ordinary = np.setdiff1d(self.inputs[self.real], list(spared))
        others = other_ids(self.inputs, ordinary if len(ordinary) > 1 else self.inputs[self.real])
        for changed, must_stay in experiments:
            must_stay = must_stay & self.real
            if changed.any() and must_stay.any():
                moved = np.where(must_stay, self.movement(inputs=np.where(changed, others, self.inputs)), 0)
                if moved.max() > TOLERANCE:
                    row, position = np.unravel_index(moved.argmax(), moved.shape)
                    return Leak(int(row), int(position), float(moved.max()), changed)
        return None

    def _run(self, **arrays: np.ndarray) -> Float[np.ndarray, "batch time features"]:
        if self.pipeline.model is None:
            raise UserError("There is no model to probe. Give a function from the batch to its logits.")
        outputs = _first(self.pipeline.model(self.pipeline.changed(**arrays)))
        if np.shape(outputs)[:2] != self.inputs.shape:
            raise UserError(
                f"The model returned the shape {np.shape(outputs)} for inputs of {self.inputs.shape}. "
                "Return logits or hidden states for every position."
            )
        self.on_pass()
        return np.asarray(outputs, np.float32).reshape(*self.inputs.shape, -1)


class LossProbe:
    """Finds which labels the loss really scores, whatever the weights say."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.batch = pipeline, pipeline.arrays
        self.ids = _choices(np.setdiff1d(self.batch.inputs[self.batch.segment_ids != 0], pipeline.ignore_id))
        self.value = self._run()
        if not np.isfinite(self.value):
            raise UserError("The loss is not finite. Check that the batch scores something, with valid ids.")
        self.noise = abs(self._run() - self.value)
        if self.noise > TOLERANCE * abs(self.value):
            raise UserError("The loss gives two values for one batch. Turn dropout off, or fix its key.")
        self.shifts = self._shifts_labels_itself()

    def as_scored(self) -> Batch:
        """The batch with each label under the position whose output it is compared with."""
        if not self.shifts:
            return self.batch
        labels, weights = np.asarray(self.batch.labels), np.asarray(self.batch.weights)
        return self.batch._replace(labels=following(labels, -1), weights=following(weights))

    def scores_any(self, places: Places) -> bool:
        labels = np.asarray(self.batch.labels)
        if self.shifts:
            places = np.pad(places[:, :-1], ((0, 0), (1, 0)))
        places = places & (labels >= 0) & (labels != self.pipeline.ignore_id)
        changed = np.where(places, other_ids(labels, self.ids), labels)
        return bool(places.any()) and self._differs(self.value, labels=changed)

    def _shifts_labels_itself(self) -> bool:
        """Whether the loss shifts the labels, as transformers' does.

        It then reads the second label, but neither the first label nor the last input.
        """
        inputs, labels = np.array(self.batch.inputs), np.full(self.batch.labels.shape, self.ids[0])
        everything = {"labels": labels, "weights": np.ones(labels.shape)}
        value = self._run(**everything)
        inputs[:, -1] = other_ids(inputs, self.ids)[:, -1]
        labels[:, 0] = self.ids[-1]
        if self._differs(value, inputs=inputs, **everything):
            return False
        labels[:, 1:2] = self.ids[-1]
        return self._differs(value, **everything)

    def _differs(self, value: float, **arrays: np.ndarray) -> bool:
        return not abs(self._run(**arrays) - value) <= 4 * self.noise

    def _run(self, **arrays: np.ndarray) -> float:
        assert self.pipeline.loss is not None
        value = _first(self.pipeline.loss(self.pipeline.changed(**arrays)))
        return float(np.asarray(value, np.float64).sum())


def other_ids(ids: Int[np.ndarray, "batch time"], choices: np.ndarray) -> Int[np.ndarray, "batch time"]:
    """A different id for each, drawn from the batch so that it lies in the model's vocabulary."""
    choices = _choices(choices)
    drawn = np.random.default_rng(0).integers(len(choices), size=ids.shape)
    return np.where(choices[drawn] == ids, choices[drawn - 1], choices[drawn])


def row_by_row(experiments: Iterable[Experiment], most_rows: int = 4) -> Iterator[Experiment]:
    """Repeat experiments on single sequences, so that a leak between sequences is not counted twice."""
    for changed, must_stay in experiments:
        for row in np.flatnonzero(changed.any(axis=1))[:most_rows]:
            alone = (np.arange(len(changed)) == row)[:, None]
            yield changed & alone, must_stay & alone


def _choices(ids: np.ndarray) -> Int[np.ndarray, " choices"]:
    distinct = np.unique(ids)
    if len(distinct) < 2:
        raise UserError("The batch holds fewer than two different tokens. Give one with real text.")
    return distinct


def _first(result: Any) -> Any:
    """The first of several results, since logits may come with a cache, and a sum with its count."""
    return result[0] if isinstance(result, tuple) else result
