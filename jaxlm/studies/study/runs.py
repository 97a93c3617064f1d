"""A study's runs are ordinary ones, which share a compiled step, a rate search and their first steps."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from jaxlm.adapt.defaults import with_setting
from jaxlm.config import Trust
from jaxlm.run.config import RunConfig
from jaxlm.run.folder import RunFolder
from jaxlm.run.identity import settings_identity
from jaxlm.run.pipeline import Result, Run
from jaxlm.run.rate import RATE_SEARCH, run_trials, with_rate
from jaxlm.run.replay import REPLAY
from jaxlm.studies.study.arms import Arm, started_runs
from jaxlm.train import Trainer, TrainState
from jaxlm.train.checkpoints import Checkpoints
from jaxlm.train.shared_step import Compiled, rate_table, sharing_step

MOST_KEPT_CHECKPOINTS = 10
"""A trunk keeps each multiple of its fork. A branch that would leave so early starts afresh instead."""


@dataclass(frozen=True)
class Shared:
    """What all runs of a study have in common."""

    out: str
    test_texts: Sequence[str]
    trust_code: Trust
    compiled: Compiled = field(default_factory=dict)


def run_seed(arm: Arm, seed: int, shared: Shared) -> Result:
    """Train an arm's seed at each budget, and return the result at the study's own.

    The longer run is the trunk. The shorter leaves it, with the optimiser's state, where its decay begins.
    """
    longer, shorter = (pick(arm.steps, key=arm.steps.__getitem__) for pick in (max, min))
    config, fork = arm.config(seed, longer), fork_step(arm)
    if fork:
        config = with_setting(config, "train.keep_every", fork)
    trunk = arm.folder(shared.out, seed, longer)
    results = {longer: ArmRun(arm, config, trunk, shared).complete()}
    if shorter != longer:
        branch = arm.folder(shared.out, seed, shorter)
        results[shorter] = ArmRun(arm, arm.config(seed, shorter), branch, shared, trunk).complete()
    return results[arm.size.study.budget]


def fork_step(arm: Arm) -> int | None:
    """For how many steps an arm's two lengths have the same rates, and so are the same run."""
    shorter, longer = min(arm.steps.values()), max(arm.steps.values())
    optimizer = with_rate(arm.plan.config).optimizer
    ours, theirs = (rate_table(optimizer, steps)[: shorter - 1] for steps in (shorter, longer))
    fork = int(np.argmax(np.append(ours != theirs, True)))
    return fork if shorter < longer <= fork * MOST_KEPT_CHECKPOINTS else None


class ArmRun(Run):
    """A `trunk` is the finished, longer run of the same seed."""

    def __init__(
        self, arm: Arm, config: RunConfig, folder: RunFolder, shared: Shared, trunk: RunFolder | None = None
    ) -> None:
        super().__init__(config, folder, shared.trust_code, like=arm.plan)
        self.arm, self.out, self.trunk = arm, shared.out, trunk
        self.text.also_scored = shared.test_texts  # to keep them out of what the base writes for replay
        objective = arm.plan.record.records == "pairs" and config.dpo
        self.compiled = shared.compiled.setdefault(objective, {})

    def start(self) -> None:
        """A branch replays its trunk's samples. Its own would be fewer, and so give other batches."""
        super().start()
        if self.trunk and not self.folder.read_result(REPLAY) and (samples := self.trunk.read_result(REPLAY)):
            self.folder.write_result(samples, REPLAY)

    def _branches_from(self) -> RunFolder | None:
        return self.trunk or super()._branches_from()

    def _take_steps(self, checkpoints: Checkpoints, latest: int | None) -> TrainState:
        self.trainer = sharing_step(self.trainer, self.compiled)
        return super()._take_steps(checkpoints, latest)

    def _tuned_trainer(self, config: RunConfig) -> Trainer:
        return sharing_step(super()._tuned_trainer(config), self.compiled)

    def _first_state(self, checkpoints: Checkpoints, latest: int | None) -> TrainState:
        if latest is not None:
            return super()._first_state(checkpoints, latest)
        state = self._branched(checkpoints) or super()._first_state(checkpoints, None)
        is_auto = self.plan.config.optimizer.learning_rate == "auto"
        if is_auto and not self.rate_search and (search := self._earlier_search() or self._search(state)):
            self.folder.write_result(search, RATE_SEARCH)
        return state

    def _branched(self, checkpoints: Checkpoints) -> TrainState | None:
        """None where the trunk kept no such step, as when the second budget was asked for later."""
        if not (self.trunk and (fork := fork_step(self.arm))):
            return None
        kept = self.trunk.checkpoints()
        return self._restore(self.trunk, kept, fork, checkpoints) if fork in kept.steps else None

    def _earlier_search(self) -> Result | None:
        """The trunk's, or that of another seed. The control takes the baseline's."""
        arm = self.arm
        name = arm.size.study.baseline_name if arm.is_control else arm.name
        folders = [self.trunk] if self.trunk else started_runs(self.out, name, arm.size.name)
        searches = (folder.read_result(RATE_SEARCH) for folder in folders if self._is_kin(folder))
        return next(filter(None, searches), None)

    def _is_kin(self, folder: RunFolder) -> bool:
        ours, theirs = (settings_identity(each) for each in (self.plan.config, folder.read_record().config))
        return all(ours[key] == theirs.get(key) for key in ours.keys() - {"train.steps", "train.seed"})

    def _search(self, state: TrainState) -> Result | None:
        plan, study = self.plan, self.arm.size.study
        if plan.record.records == "pairs":  # their batches need the reference's scores, so the run searches
            return None
        config = with_rate(plan.config, study.first_rate)
        validation = functools.partial(plan.validation, self.trainer.micro_batch_size)
        return run_trials(
            config,
            self._tuned_trainer,
            state,
            self.read_part,
            validation,
            study.trial_share,
            self.compiled,
        )
