"""A study's conclusion, and the cautions that qualify it."""

from collections import defaultdict
from collections.abc import Iterable

from jaxlm.report.study_results import AVERAGE, Panel, Row, StudyResults, name_of
from jaxlm.report.study_tables import with_margin
from jaxlm.report.study_tasks import TaskResults, task_name

MOST_EPOCHS = 4
DEMONSTRATION = "This shows how a study works; publish no figure from it."


def conclusion(panel: Panel) -> str:
    """Which arm gives the best model, if one beats all the others."""
    best, rival, is_clear = panel.best_arm()
    gap = panel.change(best, AVERAGE, against=rival)
    if not gap.is_tested:
        claim = f"{best} leads, untested with one seed"
    elif is_clear:
        claim = f"{best} gives the best model"
    else:
        claim = f"no {panel.study.noun} clearly gives the best model"
    return f"At equal {panel.budget}, {claim}. Bits per sentence, {best} against {rival}: {with_margin(gap)}."


def cautions(results: StudyResults, tasks: TaskResults) -> list[str]:
    stored, found = results.stored, []
    parallel = stored["parallel"]
    if parallel["also_trained_on"]:
        found.append(
            f"The models or a tokenizer learnt from the test text, {parallel['name']}. {DEMONSTRATION}"
        )
    elif parallel["name"] == "sample":
        found.append(f"The sample is model-written. {DEMONSTRATION}")
    named = {
        "The control is called different, so distrust the verdicts": _control_differs(results, tasks),
        "The models trained on some of these tasks": [
            row["task"] for row in stored["tasks"] if row["trained_on"]
        ],
        "A tokenizer loses text of these tasks, so they do not compare": [
            row["task"] for row in stored["tasks"] if row.get("lossy")
        ],
        "The held-out text differs between models, so it does not compare": _held_out_differs(
            stored["scores"]
        ),
    }
    found += [f"{caution}: {', '.join(sorted(set(names)))}." for caution, names in named.items() if names]
    epochs = max(arm["most_epochs"] for arm in stored["arms"])
    if epochs > MOST_EPOCHS:
        found.append(
            f"The models read some text {epochs:.1f} times, and may have memorised it. "
            "Give more text, or lower the budget or data.temperature."
        )
    if results.main.bits(results.baseline, AVERAGE).shape[1] == 1:
        found.append("There is no score for each document, so intervals cover only the seeds.")
    if stored["cells_left"]:
        found.append(f"The study is unfinished: {stored['cells_left']:,} of its cells are not counted here.")
    return found


def _control_differs(results: StudyResults, tasks: TaskResults) -> list[str]:
    """Where the baseline with other seeds is called better or worse than the baseline."""
    changes = results.main.changes.items()
    return [
        name_of(language) for (arm, language), each in changes if arm == results.control and each.is_shown
    ] + [
        task_name(row["task"], row["language"])
        for row, change in zip(tasks.rows, tasks.changes, strict=True)
        if row["tokenizer"] == results.control and change and change.is_shown
    ]


def _held_out_differs(scores: Iterable[Row]) -> list[str]:
    sizes = defaultdict(set)
    for row in scores:
        if row["corpus"] == "held-out":
            sizes[row["size"], row["language"]].add(row["bytes"])
    return [name_of(language) for (_, language), found in sizes.items() if len(found) > 1]
