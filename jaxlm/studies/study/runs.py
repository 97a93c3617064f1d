"""A study's runs are ordinary ones, which share a compiled step, a rate search and their first steps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxlm.adapt.defaults import with_setting
from jaxlm.config import Trust
from jaxlm.run.config import RunConfig
from jaxlm.run.folder import RunFolder
from jaxlm.run.identity import settings_identity
from jaxlm.run.job import Job
from jaxlm.run.pipeline import Result, run_job
from jaxlm.run.plan import sibling_plan
from jaxlm.run.rate import RATE_SEARCH, RateSearch, with_rate
from jaxlm.studies.study.arms import Arm, started_runs
from jaxlm.train.optimizer import learning_rates

MOST_KEPT_CHECKPOINTS = 10
"""A trunk keeps each multiple of its fork. A branch that would leave so early starts afresh instead."""


@dataclass(frozen=True)
class Shared:
    """What all runs of a study have in common."""

    out: str
    test_texts: Sequence[str]
    trust_code: Trust


def run_seed(arm: Arm, seed: int, shared: Shared) -> Result:
    """Train an arm's seed at each budget, and return the result at the study's own.

    The longer run is the trunk. The shorter leaves it, with the optimiser's state, where its decay begins.
    """
    longer, shorter = (pick(arm.steps, key=arm.steps.__getitem__) for pick in (max, min))
    config, fork = arm.config(seed, longer), fork_step(arm)
    if fork:
        config = with_setting(config, "train.keep_every", fork)
    trunk = arm.folder(shared.out, seed, longer)
    results = {longer: _run(arm, config, trunk, shared)}
    if shorter != longer:
        branch = arm.folder(shared.out, seed, shorter)
        results[shorter] = _run(arm, arm.config(seed, shorter), branch, shared, trunk)
    return results[arm.size.study.budget]


def fork_step(arm: Arm) -> int | None:
    """For how many steps an arm's two lengths have the same rates, and so are the same run."""
    shorter, longer = min(arm.steps.values()), max(arm.steps.values())
    optimizer = with_rate(arm.plan.config).optimizer
    ours, theirs = (learning_rates(optimizer, steps, shorter - 1) for steps in (shorter, longer))
    fork = int(np.argmax(np.append(ours != theirs, True)))
    return fork if shorter < longer <= fork * MOST_KEPT_CHECKPOINTS else None


def _run(
    arm: Arm, config: RunConfig, folder: RunFolder, shared: Shared, trunk: RunFolder | None = None
) -> Result:
    """A `trunk` is the finished, longer run of the same seed."""
    study, fork = arm.size.study, fork_step(arm)
    search = RateSearch(study.first_rate, study.trial_share, _earlier_search(arm, config, folder, shared.out))
    job = Job(config, folder, shared.trust_code, like=arm.plan, also_scored=shared.test_texts)
    return run_job(replace(job, trunk=trunk, fork=fork, search=search))


def _earlier_search(arm: Arm, config: RunConfig, folder: RunFolder, out: str) -> Result | None:
    """The rate search of another seed with the same settings. The control takes the baseline's."""
    if arm.plan.config.optimizer.learning_rate != "auto":
        return None
    ours = settings_identity(sibling_plan(arm.plan, config, folder).config)
    for other in started_runs(
        out, arm.size.study.baseline_name if arm.is_control else arm.name, arm.size.name
    ):
        theirs = settings_identity(other.read_record().config)
        is_alike = all(ours[key] == theirs.get(key) for key in ours.keys() - {"train.steps", "train.seed"})
        if is_alike and other.read_result(RATE_SEARCH):
            return other.read_result(RATE_SEARCH)
    return None
