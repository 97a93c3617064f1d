"""A study's tasks and pairs. Arms are compared only where some model does better than chance."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from jaxlm.intervals import FEWEST_ITEMS
from jaxlm.report.study_results import Panel, Row, Tested, name_of, tested_together
from jaxlm.report.study_statistics import Estimate, Scores

Task = tuple[str, str | None, str]
"""A task's name, language and metric."""


@dataclass(frozen=True)
class TaskResults:
    panel: Panel
    rows: list[Row]
    """A row for each arm, on each task where some model is above chance."""
    changes: list[Tested | None]
    at_chance: list[str]
    """The tasks that are left out."""


def compare_tasks(panel: Panel) -> TaskResults:
    stored: dict[Task, dict[str, dict[int, Row]]] = defaultdict(lambda: defaultdict(dict))
    for row in panel.tasks:
        stored[row["task"], row["language"], row["metric"]][row["tokenizer"]][row["seed"]] = row
    baseline = panel.study.baseline
    about = {
        task: arms[baseline][panel.seeds[0]] for task, arms in stored.items() if len(arms) == len(panel.arms)
    }

    # A few items may all move alike in every seed, which would look like certainty.
    testable = {task: row for task, row in about.items() if len(row["totals"]) >= FEWEST_ITEMS}

    def scores(task: Task, arm: str, key: str = "totals") -> Scores:
        return np.array([stored[task][arm][seed][key] for seed in panel.seeds])

    def excess(task: Task, arm: str, over: Scores | float) -> Estimate:
        return Estimate.ratio(scores(task, arm) - over, scores(task, arm, "weights"))

    over_chance = tested_together(
        {
            (task, arm): excess(task, arm, row["chance"] * scores(task, arm, "weights"))
            for task, row in testable.items()
            for arm in panel.arms
            if row["chance"] is not None
        }
    )
    beaten = {task for (task, _), each in over_chance.items() if each.is_shown and each.estimate.value > 0}
    kept = [task for task, row in testable.items() if task in beaten or row["chance"] is None]
    tested = tested_together(
        {(task, arm): excess(task, arm, scores(task, baseline)) for task in kept for arm in panel.others}
    )
    rows, changes = [], []
    for task in kept:
        for arm in panel.arms:
            change = tested.get((task, arm))
            if change:
                change = replace(change, higher_is_better=about[task]["higher_is_better"])
            names = dict(zip(("task", "language", "metric"), task, strict=True))
            row = names | {"size": panel.size, "tokenizer": arm, "value": excess(task, arm, 0).value}
            row |= {
                "chance": about[task]["chance"],
                "against_baseline": change.verdict if change else "baseline",
            }
            rows.append(row | (change.columns("difference") if change else {}))
            changes.append(change)
    left_out = [
        task_name(*task[:2]) + " (too few items to tell)" * (task not in testable)
        for task in about
        if task not in kept
    ]
    return TaskResults(panel, rows, changes, left_out)


def task_name(task: str, language: str | None) -> str:
    return f"{task} in {name_of(language)}" if language else task
