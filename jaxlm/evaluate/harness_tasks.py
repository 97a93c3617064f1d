"""Any task of lm-evaluation-harness, with jaxlm's intervals round the harness's own figures."""

import copy
import difflib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Self

import lm_eval
import numpy as np
from lm_eval.api.metrics import mean
from lm_eval.tasks import TaskManager

from jaxlm.errors import UserError
from jaxlm.evaluate.config import EvaluationConfig
from jaxlm.evaluate.harness import HarnessModel
from jaxlm.evaluate.journal import Journal
from jaxlm.evaluate.task import Row, result_row, telling
from jaxlm.intervals import Items
from jaxlm.languages import find_language
from jaxlm.model import LanguageModel
from jaxlm.storage import fingerprint

SHARES = ("acc", "exact_match", "pass")  # how the names of proportions begin


class HarnessTasks:
    def __init__(
        self, names: Sequence[str], config: EvaluationConfig, manager: TaskManager | None = None
    ) -> None:
        self.config = config
        self.left_out: set[tuple[str, int]] = set()
        self.names = [
            str(Path(name).expanduser()) if name.endswith((".yaml", ".yml")) else name for name in names
        ]
        folders = [str(Path(each).expanduser()) for each in config.include_path]
        self.manager = manager or _manager(self.names, folders)
        try:
            self.loaded = self.manager.load(self.names)
        except (OSError, ValueError, KeyError) as error:
            raise UserError(f"The harness cannot load {', '.join(names)}: {error}") from error
        unsafe = [name for name, task in self.loaded["tasks"].items() if getattr(task, "UNSAFE_CODE", False)]
        if unsafe and not config.run_generated_code:
            raise UserError(f"{unsafe[0]} runs code that the model writes. Allow it with run-generated-code.")

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint([self.names, list(self.texts())])

    def texts(self) -> Iterator[str]:
        for parts in self._documents.values():
            yield from _texts(*parts)

    def item_texts(self) -> list[list[str]]:
        """The question and its right answer, either of which may be the number of a choice."""
        return [
            _texts(*(choices[each] if each in range(len(choices)) else each for each in (question, target)))
            for question, target, *choices in self._documents.values()
        ]

    def keeping(self, is_kept: Sequence[bool]) -> Self:
        kept = copy.copy(self)
        kept.left_out = {key for key, stays in zip(self._documents, is_kept, strict=True) if not stays}
        return kept

    def parts(self) -> list[Self]:
        if len(self.names) == 1:
            return [self]
        return [type(self)([name], self.config, self.manager) for name in self.names]

    @cached_property
    def _documents(self) -> dict[tuple[str, int], list[Any]]:
        """The `_parts` of each, by its task and the harness's `doc_id`."""
        return {
            (name, number): _parts(task, document)
            for name, task in self.loaded["tasks"].items()
            for number, document in enumerate(islice(task.eval_docs, self.config.limit))
        }

    def run(self, model: LanguageModel, window: int, journal: Journal) -> list[Row]:
        config, groups = self.config, self.loaded.get("groups", {})
        report = lm_eval.simple_evaluate(
            HarnessModel(
                model,
                max_length=window,
                thinking=config.thinking,
                think_end=config.think_end,
                journal=journal,
            ),
            tasks=self.names,
            task_manager=self.manager,
            num_fewshot=config.shots,
            limit=config.limit,
            apply_chat_template=bool(config.chat_template),
            system_instruction=config.system,
            gen_kwargs=config.generation,
            confirm_run_unsafe_code=config.run_generated_code,
            bootstrap_iters=0,
        )
        rows = {}
        for name, task in self.loaded["tasks"].items():
            kept = [each for each in report["samples"][name] if (name, each["doc_id"]) not in self.left_out]
            rows[name] = _task_rows(name, task, kept, report["n-shot"].get(name))
        pooled = [row for group in groups.values() for row in _group_rows(group, groups, rows)]
        return pooled + [row for each in rows.values() for row in each]


def _manager(names: Sequence[str], folders: Sequence[str]) -> TaskManager:
    """An index of tasks. The harness's own are slow to index, so they are added only if needed."""
    missing = [folder for folder in folders if not Path(folder).is_dir()]
    if missing:
        raise UserError(f"There is no folder of tasks at {missing[0]}. Check the path.")
    for include_defaults in (False, True):
        manager = TaskManager(include_path=list(folders) or None, include_defaults=include_defaults)
        unknown = [name for name in names if name not in manager.all_tasks and not Path(name).is_file()]
        groups = [manager.task_index[name].cfg or {} for name in manager.all_groups]
        members = [member for group in groups for member in group.get("task", ())]
        is_whole = all(isinstance(member, str) and member in manager.task_index for member in members)
        if not unknown and (include_defaults or is_whole):
            return manager
    similar = difflib.get_close_matches(unknown[0], manager.all_tasks, n=3)
    remedy = f"Did you mean {' or '.join(similar)}?" if similar else "See `lm-eval ls tasks`."
    raise UserError(f"{unknown[0]} is no file, and no task of jaxlm or of the harness. {remedy}")


def _parts(task: Any, document: Any) -> list[Any]:
    """A document's question, its target and any choices."""
    choices = task.doc_to_choice(document) if task.OUTPUT_TYPE == "multiple_choice" else []
    return [task.doc_to_text(document), task.doc_to_target(document), *choices]


def _texts(question: Any, *answers: Any) -> list[str]:
    asked = [question] if isinstance(question, str) else []
    return asked + telling(answer for answer in answers if isinstance(answer, str))


def _task_rows(name: str, task: Any, samples: Sequence[dict[str, Any]], shots: int | None) -> list[Row]:
    measured = defaultdict(list)
    for sample in samples:
        for metric in sample["metrics"]:
            measured[metric, sample["filter"]].append(sample)
    subset = task.config.dataset_name or ""
    is_code = name.endswith(f"_{subset}") and (len(subset) == 2 or subset[3:4] == "_")
    rows = []
    for (metric, answer_filter), each in measured.items():
        data = fingerprint([[sample["doc_hash"], sample["target_hash"]] for sample in each])
        questions = [str(_parts(task, sample["doc"])) for sample in each]
        aggregate = task.aggregation().get(metric, mean)
        items = _items(metric, [sample[metric] for sample in each], questions, aggregate, data)
        items = replace(items, higher_is_better=task.higher_is_better().get(metric) is not False)
        baselines = _baselines(task, each) if metric.startswith("acc") else {}
        label = metric if answer_filter == "none" else f"{metric},{answer_filter}"
        language = find_language(subset) if is_code else None
        rows.append(result_row(name, language, label, items, count=len(each), shots=shots, **baselines))
    return rows


def _baselines(task: Any, samples: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The chance and majority baselines, unless a task has its own scoring or several right answers."""
    if task.OUTPUT_TYPE != "multiple_choice" or task.config.process_results or task.multiple_target:
        return {}
    choices = [tuple(task.doc_to_choice(sample["doc"])) for sample in samples]
    commonest = max(Counter(str(sample["target"]) for sample in samples).values())
    return {
        "chance": float(np.mean([1 / len(each) for each in choices])),
        "majority": commonest / len(samples) if len(set(choices)) == 1 else None,
    }


def _items(
    metric: str,
    values: Sequence[Any],
    questions: Sequence[str],
    aggregate: Callable[[list[Any]], float],
    data: str,
) -> Items:
    """The figure stays the harness's, and the copies of a question are one item of its interval."""
    if aggregate is not mean:
        return Items.of_statistic(lambda kept: float(aggregate([values[i] for i in kept])), questions, data)
    totals = list(map(float, values))
    is_share = metric.startswith(SHARES) and all(0 <= total <= 1 for total in totals)
    return Items(totals, [1] * len(totals), "questions", data, is_share=is_share).grouped(
        questions, "questions"
    )


def _group_rows(group: Any, groups: dict[str, Any], rows: dict[str, list[Row]]) -> list[Row]:
    """The means that a group such as MMLU asks for, over its members' items."""
    members = [
        row
        for name in group.child_names
        for row in (_group_rows(groups[name], groups, rows) if name in groups else rows[name])
    ]
    pooled = []
    for wanted in group.aggregate_metric_list or ():
        labels = [row["metric"] for row in members if row["metric"].partition(",")[0] == wanted.metric]
        for label in dict.fromkeys(labels) if wanted.aggregation == "mean" else ():
            if not wanted.filter_list or (label.partition(",")[2] or "none") in wanted.filter_list:
                parts = [row for row in members if row["metric"] == label]
                pooled.append(_pool(group.name, parts, wanted.weight_by_size))
    return pooled


def _pool(name: str, parts: Sequence[Row], by_size: bool) -> Row:
    sizes = [part["count"] if by_size else 1 for part in parts]
    members = [Items(**part["items"]) for part in parts]
    scales = [size / sum(items.weights) for size, items in zip(sizes, members, strict=True)]
    totals, weights = (
        [value * scale for items, scale in zip(members, scales, strict=True) for value in getattr(items, key)]
        for key in ("totals", "weights")
    )
    items = replace(
        members[0],
        exact=None,
        totals=totals,
        weights=weights,
        data=fingerprint([each.data for each in members]),
    )
    chances = [part["chance"] for part in parts]
    chance = None if None in chances else float(np.average(chances, weights=sizes))
    return result_row(
        name, None, parts[0]["metric"], items, count=sum(p["count"] for p in parts), chance=chance
    )
