"""From a study's finished runs to `study.json`: all that the report needs, and no path."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxlm.corpus import ParallelCorpus
from jaxlm.errors import UserError
from jaxlm.intervals import MOST_GROUPS, is_contaminated
from jaxlm.report.study_results import CONTROL, MAIN
from jaxlm.run.folder import RunFolder
from jaxlm.run.loading import load
from jaxlm.run.pipeline import Result
from jaxlm.studies.study.arms import Arm, one_for_each_store
from jaxlm.studies.study.config import Budget
from jaxlm.studies.study.parallel import count_tokens, learnt_from, stored_scores
from jaxlm.studies.study.timing import seconds_per_sentence

MOST_DOCUMENTS = 150
"""Beyond so many documents, neighbours are joined. Intervals hardly change, and the file stays small."""

Row = dict[str, Any]


@dataclass(frozen=True)
class Finished:
    arm: Arm
    seed: int
    budget: Budget
    folder: RunFolder
    result: Result
    parallel: Result

    @property
    def where(self) -> Row:
        return {"tokenizer": self.arm.name, "size": self.arm.size.name, "budget": self.budget}


def gather(arms: Sequence[Arm], parallel: ParallelCorpus, out: str) -> dict[str, Any]:
    """Collect the results. A seed counts once every arm has finished it, so comparisons are paired."""
    cells = {
        (arm.name, arm.size.name, seed): _finished(arm, seed, parallel, out)
        for arm in arms
        for seed in arm.size.study.seeds
    }
    unpaired = {(size, seed) for (_, size, seed), found in cells.items() if not found}
    runs = [run for (_, size, seed), found in cells.items() if (size, seed) not in unpaired for run in found]
    study = arms[0].size.study
    main = [run for run in runs if (run.arm.size.name, run.budget) == (MAIN, study.budget)]
    if not main:
        raise UserError("No seed is finished in every arm yet. Go on with `jaxlm run`.")
    baselines = {run.arm.size.name: run.arm for run in runs if run.arm.name == study.baseline_name}
    config = baselines[MAIN].plan.config
    return {
        "budget": study.budget,
        "baseline": study.baseline_name,
        "control": CONTROL if study.control else None,
        "base": config.base and Path(config.base).name,
        "seeds": list(dict.fromkeys(run.seed for run in main)),
        "cells_left": sum((size, seed) in unpaired for _, size, seed in cells),
        "rate_searched": all(run.result.get("rate_search") for run in runs),
        "parallel": {
            "name": Path(parallel.name).name,
            "fingerprint": parallel.fingerprint,
            "documents": len(set(parallel.document_ids)),
            "sentences": len(parallel.document_ids),
            "also_trained_on": any(learnt_from(arm, parallel) for arm in one_for_each_store(arms)),
            "removed": baselines[MAIN].plan.store.report.get("test_text"),
        },
        "device": jax.devices()[0].device_kind,
        "sizes": [_size(arm) for arm in baselines.values()],
        "arms": list(_arms(runs)),
        "costs": _costs([run for run in main if run.seed == main[0].seed], parallel),
        "scores": [row for run in runs for row in _scores(run, parallel)],
        "tasks": list(task_rows([run for run in runs if run.budget == study.budget])),
    }


def _finished(arm: Arm, seed: int, parallel: ParallelCorpus, out: str) -> list[Finished]:
    """The cell's run at each budget, or none."""
    found = []
    for budget, steps in arm.steps.items():
        folder = arm.folder(out, seed, budget)
        result, scores = folder.read_measurement("result"), stored_scores(folder, arm, parallel)
        if not (result and scores and result["step"] == steps):
            return []
        found.append(Finished(arm, seed, budget, folder, result, scores))
    return found


def _size(baseline: Arm) -> Row:
    config = baseline.plan.config
    shape = config.model.model_dump(include={"layers", "width", "heads"})
    return {
        "name": baseline.size.name,
        **shape,
        "context": config.row_length,
        "dtype": config.model.compute_dtype.name,
    }


def _arms(runs: Sequence[Finished]) -> Iterator[Row]:
    groups: dict[tuple[str, ...], list[Finished]] = {}
    for run in runs:
        groups.setdefault(tuple(run.where.values()), []).append(run)
    for first, *others in groups.values():
        config, searches = first.arm.plan.config, [run.result.get("rate_search") for run in (first, *others)]
        model, rates = (
            config.model,
            {(each or config.optimizer.model_dump())["learning_rate"] for each in searches},
        )
        yield (first.where | first.arm.spending(first.budget)) | {
            "parameters": first.result["parameters"],
            "embedding_parameters": (1 if model.tied_head else 2) * model.vocab_dim * model.width,
            "fingerprint": first.arm.plan.tokenizer.fingerprint,
            "learning_rates": sorted(rates),
            "rate_trials": searches[0] and searches[0]["trials"],
        }


def _costs(runs: Sequence[Finished], parallel: ParallelCorpus) -> list[Row]:
    """Each arm's cost in tokens, cache and decoding time. The control has the baseline's."""
    study, compared = runs[0].arm.size.study, [run for run in runs if not run.arm.is_control]
    models = {run.arm.name: load(str(run.folder), trust_code=True) for run in compared}
    seconds = seconds_per_sentence(models, parallel, study.timed_sentences)
    rows = [
        row | {"decode_seconds_per_sentence": seconds[run.arm.name, row["language"]]}
        for run in compared
        for row in count_tokens(run.arm, parallel)
    ]
    return rows + [
        row | {"tokenizer": CONTROL}
        for row in rows
        if study.control and row["tokenizer"] == study.baseline_name
    ]


def _scores(run: Finished, parallel: ParallelCorpus) -> Iterator[Row]:
    held_out = [row for row in run.result["scores"] if row.get("corpus", "held-out") == "held-out"]
    for corpus, rows in ("held-out", held_out), ("parallel", run.parallel["scores"]):
        for row in rows:
            found = run.where | {"seed": run.seed, "corpus": corpus, "language": row["source"]}
            found |= {"bytes": row["bytes"], "bits_per_byte": round(row["bits_per_byte"], 5)}
            if corpus == "parallel":
                found["bits"] = _bits_by_document(row["items"], parallel.documents(row["source"]))
            yield found


def _bits_by_document(items: Row, documents: Sequence[str]) -> list[float]:
    """Bits by document, aligned across languages though scoring cuts long ones and skips empty ones."""
    ends = np.cumsum([len(text.encode()) for text in documents])
    owners = np.searchsorted(ends, np.cumsum(items["weights"]))
    return _joined(np.bincount(owners, items["totals"], len(documents)), MOST_DOCUMENTS, digits=1)


def task_rows(runs: Sequence[Finished]) -> Iterator[Row]:
    """Results of the tasks that all models of a size were given, since `[evaluate]` may have changed."""
    asked: dict[tuple[Any, ...], dict[tuple[str, int], tuple[Finished, Row]]] = defaultdict(dict)
    for run in runs:
        for row in (*run.result.get("tasks", ()), *run.parallel["tasks"]):
            if row.get("items") and not row.get("group"):
                questions = *map(row.get, ("language", "metric", "shots")), row["items"]["data"]
                asked[run.arm.size.name, row["task"], *questions][run.arm.name, run.seed] = run, row
    models, names = Counter(run.arm.size.name for run in runs), _short_names(task for _, task, *_ in asked)
    for (size, task, *_), answers in asked.items():
        for run, row in answers.values() if len(answers) == models[size] else ():
            items, chance = row["items"], row["chance"] and max(row["chance"], row.get("majority") or 0)
            yield run.where | {
                "seed": run.seed,
                "task": names[task],
                "language": row["language"],
                "metric": row["metric"],
                "chance": chance,
                "higher_is_better": items["higher_is_better"],
                "trained_on": is_contaminated(row),
                "lossy": bool(row.get("lossy_documents")),
                **{key: _joined(items[key], MOST_GROUPS, digits=4) for key in ("totals", "weights")},
            }


def _short_names(tasks: Iterable[str]) -> dict[str, str]:
    """Tasks' names without their folders, numbered where two would then be the same."""
    names, uses = {}, Counter[str]()
    for task in dict.fromkeys(tasks):
        name = re.sub("[^:]*/", "", task.rstrip("/"))
        uses[name] += 1
        names[task] = name if uses[name] == 1 else f"{name} ({uses[name]})"
    return names


def _joined(values: Any, most: int, digits: int) -> list[float]:
    groups = np.arange(len(values)) * min(most, len(values)) // len(values)
    return np.bincount(groups, values).round(digits).tolist()
