"""A run's stages, in order: plan, replay, score the base, train, and judge. A rerun does what is left."""

from collections.abc import Callable, Sequence
from pathlib import Path

from jaxlm.adapt.mixing import with_added_sources
from jaxlm.adapt.synthetic import CORPUS, SYNTHETIC, authors
from jaxlm.evaluate.verdict import judge
from jaxlm.progress import Timeline, stage, timeline
from jaxlm.run.config import RunConfig
from jaxlm.run.config_files import read_config
from jaxlm.run.folder import RunFolder
from jaxlm.run.job import Job
from jaxlm.run.results import (
    Result,
    measure_base,
    result_without_tokens,
    resume_point,
    stored_result,
    write_result,
)
from jaxlm.run.start import Run, compiling_for_scoring, open_job, start_run
from jaxlm.run.stores import LostStore
from jaxlm.run.summary import expected_seconds, summarise_plan, warn_if_not_exportable
from jaxlm.run.text import Text
from jaxlm.run.trackers import Tracker
from jaxlm.run.training import shipped_weights, train_run
from jaxlm.train.hosts import first_host_first, from_first_host


def run_config(
    config: RunConfig | str | Path,
    out: str | Path,
    overrides: Sequence[str] = (),
    *,
    trust_code: bool = False,
    prepared: str | Path | None = None,
    trackers: Sequence[Tracker] = (),
    on_plan: Callable[[Result], None] = lambda summary: None,
) -> Result:
    """Run a config in the folder `out`, or resume it there, and return what `result.json` holds.

    Runs that name the same `prepared` folder share cleaned text, tokenizers and token stores.
    `on_plan` receives the part of the result that is known before training. Every host calls this alike.
    """
    config = read_config(config, overrides, trust_code=trust_code)
    return run_job(Job(config, RunFolder(out), trust_code, prepared, trackers), on_plan)


def run_job(job: Job, on_plan: Callable[[Result], None] = lambda summary: None) -> Result:
    """`run_config`, with the further choices that a `Job` has."""
    with timeline() as stages:
        opened = open_job(job)
        with job.folder.claimed():
            try:
                with stage("Preparing the text"), compiling_for_scoring(opened):
                    run = first_host_first(lambda: start_run(opened))
            except LostStore as lost:
                result = result_without_tokens(job, lost)
            else:
                result = _complete(run, opened.text, stages, on_plan)
    return {"run_dir": str(job.folder), **result}


def _complete(run: Run, text: Text, stages: Timeline, on_plan: Callable[[Result], None]) -> Result:
    plan = run.plan
    checkpoints = run.job.folder.checkpoints(plan.config.train.keep_last)
    latest = resume_point(run, checkpoints)
    stored = stored_result(run)
    if stored and (stored.get("before") or not measure_base(run)):
        return stored
    stages.expected = expected_seconds(plan, run.trainer, latest)

    context = with_added_sources(run.context, plan.replay, lambda: text.test_texts)
    summary = summarise_plan(plan, run.trainer, context.mixture)
    if CORPUS in authors(run.job.folder.read_measurement(SYNTHETIC)).values():
        summary["paired_sentences"] = True
    on_plan(summary | {"premiums": run.measurer.premiums(plan.tokenizer)})
    warn_if_not_exportable(plan)

    with checkpoints:  # the last one is written while the model is scored
        last = train_run(run, context, checkpoints, latest, meanwhile=lambda: measure_base(run))
        before = measure_base(run)
        step, params = shipped_weights(run, checkpoints, last)
        model = plan.with_weights(params)
        with stage("Scoring the model"):
            after = run.measure(model)

    base = plan.record.base
    verdict = base and (judge(model, base.model, before, after) if before else [])
    found = summary | after | {"before": before, "verdict": verdict, "stage_seconds": dict(stages.seconds)}
    return from_first_host(lambda: write_result(run, step, found))
