"""A study from end to end: plan each arm, run its seeds, measure, and write the page."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
from flax.traverse_util import flatten_dict

from jaxlm.config import Config
from jaxlm.corpus import ParallelCorpus
from jaxlm.errors import UserError
from jaxlm.evaluate import bits_per_byte
from jaxlm.report.study import FILES, RESULTS, VERSION, write_study_report
from jaxlm.run.config import RunConfig
from jaxlm.run.config_files import read_settings
from jaxlm.run.folder import RunFolder
from jaxlm.run.loading import load
from jaxlm.run.pipeline import Result, Run
from jaxlm.storage import write_record
from jaxlm.storage.places import place_at
from jaxlm.studies.study.arms import (
    Arm,
    arm_settings,
    cell_name,
    count_tokens,
    in_measured_languages,
    learnt_from,
    plan_arm,
    read_parallel,
    sentences,
)
from jaxlm.studies.study.config import StudyConfig
from jaxlm.studies.study.timing import seconds_per_sentence
from jaxlm.studies.sweep import Cell, claim_folder, run_cells

SET_BY_STUDY = {
    "tokenizer": "from study.tokenizers",
    "train.steps": "from its budget",
    "train.seed": "from study.seeds",
    "data.weigh_by": "to bytes",
}


class _Section(Config):
    study: StudyConfig


def read_study(
    config: str | Path, overrides: Sequence[str] = (), trust_code: bool = False
) -> tuple[StudyConfig, dict[str, dict[str, Any]]]:
    """The `[study]` section, and each arm's settings."""
    settings = read_settings(config, overrides, trust_code=trust_code)
    study = _Section.parse({"study": settings.pop("study", {})}).study
    if "sweep" in settings:
        raise UserError("A study is a sweep over tokenizers and seeds already. Remove [sweep].")
    given = {*settings, *flatten_dict(settings, sep=".")}
    if key := next((key for key in SET_BY_STUDY if key in given), None):
        raise UserError(
            f"A study sets {key} itself, {SET_BY_STUDY[key]}. Remove it, or unset it with `{key}=`."
        )
    arms = {name: arm_settings(settings, study, name) for name in study.tokenizers}
    for each in arms.values():
        RunConfig.parse(each)
    return study, arms


def cell_names(study: StudyConfig) -> list[str]:
    """Seed by seed, so that a study that is cut short has something of every tokenizer."""
    return [cell_name(name, seed) for seed in study.seeds for name in study.tokenizers]


def run_study(
    config: str | Path,
    out: str | Path,
    overrides: Sequence[str] = (),
    *,
    cell: int | None = None,
    trust_code: bool = False,
) -> Result:
    """Run or resume a study. With `cell` it trains one model only; a last call without it writes the page."""
    study, settings = read_study(config, overrides, trust_code)
    parallel = read_parallel(study)
    claim_folder(out, cell_names(study), cell)
    arms = [plan_arm(name, each, study, str(out), sentences(parallel)) for name, each in settings.items()]
    parallel = in_measured_languages(parallel, study, arms[0].plan)
    costs = [row for arm in arms for row in count_tokens(arm, parallel, study)]

    plans = {cell_name(arm.name, seed): arm.plan for arm in arms for seed in study.seeds}

    def run(cell: Cell) -> Result:
        result = Run(cell.config, RunFolder(f"{out}/{cell.name}"), like=plans[cell.name]).complete()
        return result | {"parallel": _score_parallel(result["run_dir"], cell.config, parallel)}

    runs = run_cells([arm.cell(seed) for seed in study.seeds for arm in arms], out, cell, run)
    place = place_at(out)
    if cell is not None or any("error" in run for run in runs):
        return {"run_dir": str(place), "runs": runs}

    results = _gather(study, arms, parallel, costs, {run["name"]: run for run in runs})
    write_record(place.path / RESULTS, "study", VERSION, results)
    findings = write_study_report(results, place.path)
    for name in (RESULTS, *FILES):
        place.publish(name)
    return {"run_dir": str(place), "runs": runs, "findings": findings, "page": f"{place}/index.html"}


def _score_parallel(run: str, config: RunConfig, parallel: ParallelCorpus) -> list[dict[str, Any]]:
    folder, context = RunFolder(run), config.evaluate.context or config.row_length
    stored = folder.read_measurement("parallel")
    if stored is None or stored.get("measured_with") != [parallel.fingerprint, context]:
        sources = {language: parallel.documents(language) for language in parallel.lines}
        rows = bits_per_byte(load(run, dtype="float32", trust_code=True), sources, context)
        stored = {"measured_with": [parallel.fingerprint, context], "scores": [asdict(row) for row in rows]}
        folder.write_result(stored, "parallel")
    return stored["scores"]


def _gather(
    study: StudyConfig,
    arms: Sequence[Arm],
    parallel: ParallelCorpus,
    costs: list[dict[str, Any]],
    runs: dict[str, Result],
) -> dict[str, Any]:
    """All that the report needs, and no path, so that it can be kept and rebuilt anywhere."""
    first = {arm.name: runs[cell_name(arm.name, study.seeds[0])] for arm in arms}
    models = {name: load(run["run_dir"], trust_code=True) for name, run in first.items()}
    seconds = seconds_per_sentence(models, parallel, study.timed_sentences)
    scores = [
        {"tokenizer": arm.name, "seed": seed, "corpus": corpus, "language": row["source"]}
        | {"bytes": row["bytes"], "bits_per_byte": round(row["bits_per_byte"], 5)}
        for arm in arms
        for seed in study.seeds
        for corpus, key in (("held-out", "scores"), ("parallel", "parallel"))
        for row in runs[cell_name(arm.name, seed)][key]
        if row.get("corpus", corpus) == corpus
    ]
    config = arms[0].plan.config
    tables = 1 if config.model.tied_head else 2
    return {
        "budget": "compute" if study.flops else "text",
        "baseline": study.baseline or arms[0].name,
        "seeds": study.seeds,
        "parallel": {
            "name": Path(parallel.name).name,
            "fingerprint": parallel.fingerprint,
            "documents": len(set(parallel.document_ids)),
            "sentences": len(parallel.document_ids),
            "also_trained_on": any(learnt_from(arm, parallel) for arm in arms),
            "removed": arms[0].plan.store.report.get("test_text"),
        },
        "model": config.model.model_dump(include={"layers", "width", "heads"})
        | {"context": config.row_length, "dtype": config.model.compute_dtype.name},
        "device": jax.devices()[0].device_kind,
        "arms": [
            arm.spending()
            | {"parameters": first[arm.name]["parameters"], "fingerprint": arm.plan.tokenizer.fingerprint}
            | {"embedding_parameters": tables * models[arm.name].params["embedding"].size}
            for arm in arms
        ],
        "costs": [
            row | {"decode_seconds_per_sentence": seconds[row["tokenizer"], row["language"]]} for row in costs
        ],
        "scores": scores,
    }
