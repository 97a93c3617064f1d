"""A run's stored results: whether they still stand, and writing them."""

from typing import Any

import jax

from jaxlm.errors import UserError
from jaxlm.progress import console, stage
from jaxlm.run.base import BaseUnavailable
from jaxlm.run.job import Job
from jaxlm.run.rate import RATE_SEARCH
from jaxlm.run.start import Run
from jaxlm.run.stores import LostStore
from jaxlm.run.summary import require_whole_logs, summarise_training
from jaxlm.train.checkpoints import Checkpoints
from jaxlm.train.hosts import from_first_host
from jaxlm.train.validation import has_overfit

Result = dict[str, Any]


def selection_losses(run: Run, step: int | None) -> dict[int, float]:
    """The losses that early stopping has gone by, by step, up to this one."""
    if step is None or not run.plan.config.train.early_stopping:
        return {}
    steps = range(run.plan.record.first_step + 1, step + 1)
    lines = [line for line in from_first_host(run.job.folder.read_metrics) if line["step"] in steps]
    return {line["step"]: line["selection_loss"] for line in lines if line.get("selection_loss") is not None}


def is_trained(run: Run, step: int | None) -> bool:
    """Whether training ends at this step."""
    return step == run.plan.config.train.steps or has_overfit([*selection_losses(run, step).values()])


def resume_point(run: Run, checkpoints: Checkpoints) -> int | None:
    """The last whole checkpoint. A stored result is void unless training ended there, with its logs whole."""
    folder, latest = run.job.folder, checkpoints.latest_whole()
    has_ended = is_trained(run, latest)

    def check() -> None:
        if latest is not None and has_ended:
            require_whole_logs(folder.logs, latest, folder.read_measurement("result"))
        elif folder.place.exists("result.json"):
            if latest is None:
                raise UserError(
                    f"{folder} was finished, but its checkpoints are gone. "
                    "Restore them, or delete its result.json to train it again."
                )
            console.print(f"{folder} was finished, but lacks its last checkpoint. Its result is void.")
            folder.forget_results()

    from_first_host(check)
    return latest


def stored_result(run: Run) -> Result | None:
    """The earlier result, unless the config now asks for other measurements or its weights are gone."""
    folder = run.job.folder
    result = from_first_host(lambda: folder.read_measurement("result"))
    if not result or result.get("measured_with") != run.measured_with:
        return None
    is_last = result.get("shipped_step", result["step"]) == result["step"]
    return result if is_last or folder.shipped().steps else None


def measure_base(run: Run) -> Result | None:
    """The base's scores, which are computed once. None if there is no base, or it is gone."""
    base = run.base
    if base is None:
        return None

    def measure() -> Result:
        model = base()
        with stage("Scoring the base"):
            return run.measure(model)

    try:
        key = {"measured_with": run.measured_with} | run.measurer.comparable_with()
        return run.context.cached.get("before", measure, lambda: key)
    except BaseUnavailable:
        return None


def write_result(run: Run, shipped_step: int, found: Result) -> Result:
    """Add the training's totals, and write the plot, the page and at last `result.json`."""
    folder, config = run.job.folder, run.plan.config
    result = summarise_training(folder.logs, run.plan.record.first_step, shipped_step) | found
    result["stopped_early"] = result["step"] < config.train.steps
    result[RATE_SEARCH] = folder.read_result(RATE_SEARCH)
    folder.plot_loss()
    if run.base:
        folder.write_page(result)
    folder.write_result(result)
    return result


def result_without_tokens(job: Job, lost: LostStore) -> Result:
    """A finished run whose store is lost cannot be measured again, but keeps the result that it has."""
    folder, config = job.folder, job.config
    result = folder.read_measurement("result") if jax.process_count() == 1 else None
    if not result:
        raise lost
    last = folder.read_latest_config()
    premium_on = {"premium_on": config.evaluate.premium_on or last.evaluate.premium_on}
    steps = config.train.steps if "steps" in config.train.model_fields_set else last.train.steps
    asked = config.evaluate.model_copy(update=premium_on), config.generate, steps, result["step"]
    if asked != (last.evaluate, last.generate, last.train.steps, folder.checkpoints().latest_whole()):
        raise lost
    require_whole_logs(folder.logs, result["step"], result)
    console.print(f"The tokens of {folder} are gone, so this is its result as it was last measured.")
    return result
