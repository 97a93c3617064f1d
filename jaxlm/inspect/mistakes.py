"""Checks for five classic mistakes in a training pipeline, none of which keeps the loss from falling."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from jaxlm.data import positions_in_document
from jaxlm.inspect.origins import find_origins, following
from jaxlm.inspect.pipeline import Pipeline
from jaxlm.inspect.probes import Experiment, Leak, LossProbe, ModelProbe, Places, row_by_row
from jaxlm.progress import progress_bar

Status = Literal["passed", "failed", "chosen", "untested"]
Verdict = tuple[Status, str]


class Mistake(NamedTuple):
    wrong: str
    right: str
    remedy: str


MISTAKES = {
    "shift": Mistake(
        "Labels not shifted",
        "Labels are shifted",
        "Cut T+1 tokens: inputs are the first T, labels the last T. Shift once.",
    ),
    "future": Mistake(
        "The future is read",
        "The future is hidden",
        "Let query i read key j only if j ≤ i, in every layer that mixes time.",
    ),
    "boundary": Mistake(
        "No boundary between documents",
        "Documents are kept apart",
        "Number the documents, let tokens read only their own, restart positions, and score no label across.",
    ),
    "scoring": Mistake(
        "Padding or prompts scored",
        "Padding and prompts are not scored",
        "Take the weights from lengths and roles, align them with the labels, and use them in the loss.",
    ),
    "rows": Mistake(
        "Rows read each other",
        "Rows are independent",
        "Look for a reshape, mean or norm that runs over the batch axis.",
    ),
}
CUTS = 12
"""The most forward passes spent on the future, and on boundaries."""
POSITION_TOLERANCE = 0.05
"""Rotary positions may start anywhere, and then differ by rounding alone, which is coarse in bfloat16."""


@dataclass(frozen=True)
class Finding:
    name: str
    title: str
    status: Status
    """`chosen`: found, but asked for. `untested`: this batch gave no chance to see it."""
    evidence: str
    remedy: str | None


@dataclass(frozen=True)
class Checkup:
    findings: tuple[Finding, ...]

    @property
    def mistakes(self) -> list[str]:
        return [finding.name for finding in self.findings if finding.status == "failed"]

    @property
    def passed(self) -> bool:
        return not self.mistakes

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        lines = (f"{f.status:9}{f.title}: {f.evidence} {f.remedy or ''}".rstrip() for f in self.findings)
        return "\n".join(lines)


def check(pipeline: Pipeline) -> Checkup:
    """Probe a pipeline for all five mistakes, in some 30 forward passes at the batch's own shape."""
    with progress_bar("Probing") as advance:
        checks = _Checks(pipeline, advance)
        return Checkup(tuple(_finding(name, *getattr(checks, name)()) for name in MISTAKES))


def _finding(name: str, status: Status, evidence: str) -> Finding:
    wrong, right, remedy = MISTAKES[name]
    title = wrong if status in ("failed", "chosen") else right
    return Finding(name, title, status, evidence, remedy if status == "failed" else None)


class _Checks:
    """The checks, as a method for each mistake under its name."""

    def __init__(self, pipeline: Pipeline, on_pass: Callable[[], None]) -> None:
        self.pipeline = pipeline
        self.loss = LossProbe(pipeline) if pipeline.loss else None
        self.batch = self.loss.as_scored() if self.loss else pipeline.arrays
        self.inputs, self.labels = np.asarray(self.batch.inputs), np.asarray(self.batch.labels)
        self.origins = find_origins(pipeline, self.batch)
        self.documents = self.origins.documents
        self.real = self.documents != 0
        self.model = ModelProbe(pipeline, self.real, on_pass)

        after = following(self.documents, -1)
        self.inside = self.real & (after == self.documents)
        self.edges = self.real & (after > self.documents)
        fillers = [id for id in {*self.inputs[~self.real], pipeline.pad_id} if id is not None]
        into_padding = (after == 0) | ((after == -1) & np.isin(self.labels, fillers))
        if not pipeline.isolate:  # a last label that equals the filler may as well open the next document
            into_padding = after == 0
        self.padding = ~self.real | (self.origins.past_end & into_padding)
        self.crossings = self.origins.past_end & ~into_padding
        self.row_leak = self.model.first_leak(self._halves_of_batch())

    def shift(self) -> Verdict:
        counted = np.asarray(self.batch.weights) != 0
        compared = self.inside & counted
        by_loss = " The loss shifts the labels itself." if self.loss and self.loss.shifts else ""
        wrong = compared & (self.labels != following(self.inputs))
        if wrong.any():
            return "failed", f"{self._offset(compared)} {self._labels(wrong, 'not the next input')}{by_loss}"
        if self._scores(self.origins.wrong_next):
            return "failed", self._labels(
                self.origins.wrong_next, "not what follows in the document"
            ) + by_loss
        if not compared.any():
            return "untested", "No scored label has a next input to compare it with."
        return "passed", f"All {compared.sum():,} labels compared are the next input.{by_loss}"

    def future(self) -> Verdict:
        rng, time = np.random.default_rng(0), np.arange(self.real.shape[1])
        cuts = np.zeros((min(CUTS, len(time) - 1), len(self.real), 1), int)
        for row, real in enumerate(self.real):
            places = np.flatnonzero(real)[1:]
            if len(places):
                cuts[:, row, 0] = np.resize(
                    [places[0], places[-1], *rng.permutation(places[1:-1])], len(cuts)
                )
        if not cuts.any():
            return "untested", "No row has two real tokens."
        if leak := self._within_rows((time >= cut, time < cut) for cut in cuts):
            first = leak.changed[leak.row].argmax()
            return "failed", f"Changing the inputs from position {first} on {_moved(leak)}."
        return "passed", f"Changing the later inputs, at {len(cuts)} cuts a row, moved no earlier output."

    def boundary(self) -> Verdict:
        has_boundaries = self.pipeline.isolate and self.edges.any()
        faults = (
            [*self._attention_across_documents(), *self._positions_do_not_restart()] if has_boundaries else []
        )
        if self.pipeline.isolate and self._scores(self.crossings):
            faults.append(self._labels(self.crossings, "in the next document"))
        ahead = ~np.maximum.accumulate(self.real, axis=1) & (np.asarray(self.batch.segment_ids) == 0)
        if leak := self._within_rows([(ahead & self.real.any(axis=1, keepdims=True), self.real)]):
            faults.append(f"Changing the padding before the text {_moved(leak)}.")
        if faults:
            return "failed", " ".join(faults)
        if not self.pipeline.isolate:
            return "chosen", (
                "Isolation is off (data.isolate=false), as in GPT-2's and nanoGPT's training: a document "
                "reads those before it in its row, and its first token is scored as their continuation. "
                "So its loss depends on its neighbours. Bits per byte still scores each document alone."
            )
        if not self.edges.any():
            return "untested", "No row holds two documents." + self._unverified_note("end_id")
        return "passed", (
            f"At {self.edges.sum():,} boundaries, changing the earlier documents moved nothing in the later, "
            f"and no label across is scored.{self._unverified_note('end_id')}"
        )

    def scoring(self) -> Verdict:
        kinds = {"padding": self.padding, "prompt": self.origins.prompts}
        if faults := [self._labels(places, kind) for kind, places in kinds.items() if self._scores(places)]:
            return "failed", " ".join(faults)
        unknown = " Give documents and scored to test prompts." if self.pipeline.documents is None else ""
        if not any(places.any() for places in kinds.values()):
            return (
                "untested",
                f"The batch shows no padding and no prompt.{self._unverified_note('pad_id')}{unknown}",
            )
        counts = " and ".join(f"{places.sum():,} {kind}" for kind, places in kinds.items() if places.any())
        how = "leave the loss as it is when changed" if self.loss else "have weight 0"
        return "passed", f"All {counts} labels {how}.{unknown}"

    def rows(self) -> Verdict:
        if self.row_leak:
            return "failed", f"Changing only other rows {_moved(self.row_leak)}."
        rows = self.real.any(axis=1).sum()
        if rows < 2:
            return "untested", "The batch has only one row."
        return "passed", f"Of {rows} rows, none moved when the others were changed."

    def _halves_of_batch(self) -> Iterable[Experiment]:
        """Split the sequences by each bit of their index, so that every pair is tried both ways."""
        numbers = np.broadcast_to(np.arange(len(self.real))[:, None], self.real.shape)
        for bit in range((len(self.real) - 1).bit_length()):
            half = numbers >> bit & 1 == 1
            yield from ((half, ~half), (~half, half))

    def _within_rows(self, experiments: Iterable[Experiment], spared: Iterable[int] = ()) -> Leak | None:
        return self.model.first_leak(row_by_row(experiments) if self.row_leak else experiments, spared)

    def _attention_across_documents(self) -> Iterable[str]:
        # A model may find its boundaries by these ids, so they stay unless nothing else can be changed.
        markers = {*self.inputs[self.edges], *following(self.inputs)[self.edges], *self.inputs[~self.real]}
        last = self.documents.max(axis=1, keepdims=True)
        earlier = self.real & (self.documents < last)
        ordinary = earlier & ~np.isin(self.inputs, list(markers))
        free = ordinary if ordinary.any() else earlier
        numbers = np.unique(np.linspace(2, last.max(), CUTS).astype(int))
        experiments = ((free & (self.documents < number), self.documents >= number) for number in numbers)
        if leak := self._within_rows(experiments, markers):
            yield f"Changing only earlier documents {_moved(leak)}."

    def _positions_do_not_restart(self) -> Iterable[str]:
        positions = np.asarray(self.batch.positions)
        run_on = self.edges & (following(positions) == positions + 1)
        if run_on.any() and "positions" in self.pipeline.names:
            moved = self.model.movement(positions=np.asarray(positions_in_document(self.documents)))
            if moved[self.documents > 1].max() > POSITION_TOLERANCE:
                row, position = np.argwhere(run_on)[0]
                yield f"Positions do not restart at row {row}, position {position + 1}, and they matter."

    def _scores(self, places: Places) -> bool:
        return self.loss.scores_any(places) if self.loss else bool(self.batch.weights[places].any())

    def _labels(self, places: Places, kind: str) -> str:
        weighted = places & (np.asarray(self.batch.weights) != 0)
        if not weighted.any():
            return f"The loss ignores the weights: it moves with labels that are {kind}."
        row, position = np.argwhere(weighted)[0]
        return (
            f"Scored labels that are {kind}: {weighted.sum():,}, first at row {row}, position {position} "
            f"(input {self.inputs[row, position]}, label {self.labels[row, position]})."
        )

    def _offset(self, compared: Places) -> str:
        meanings = {
            0: "Each label is its own input, so the model learns to copy.",
            2: "The labels are shifted twice, so the model learns to skip a token.",
            -1: "The labels are shifted the wrong way, so the model learns to look back.",
        }
        for offset, meaning in meanings.items():
            if (self.labels == np.roll(self.inputs, -offset, axis=1))[compared].mean() > 0.5:
                return meaning
        return "The labels do not follow the inputs."

    def _unverified_note(self, marker: str) -> str:
        is_known = self.pipeline.documents is not None or getattr(self.pipeline, marker) is not None
        return "" if is_known else f" The segments were taken on trust: give documents or {marker}."


def _moved(leak: Leak) -> str:
    return f"moved the output at row {leak.row}, position {leak.position}, by {leak.size:.2g} of the largest"
