"""Reading the tasks that a config names, before any model is loaded, and running them."""

import importlib.util
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from jaxtyping import Bool

from jaxlm.corpus.named import is_named
from jaxlm.errors import UserError
from jaxlm.evaluate.benchmarks import sib200, xcopa
from jaxlm.evaluate.chat_form import ChatForm
from jaxlm.evaluate.config import EvaluationConfig
from jaxlm.evaluate.journal import Journal
from jaxlm.evaluate.log_probs import for_scoring, size_of, window_of
from jaxlm.evaluate.parallel import next_sentence, translate, true_translation
from jaxlm.evaluate.replies import read_reply_test
from jaxlm.evaluate.seen import MOST_LEFT_OUT, Seen, is_leaked, trained_on
from jaxlm.evaluate.tables import read_pairs, read_questions
from jaxlm.evaluate.task import Bundle, Itemised, Row, Task
from jaxlm.evaluate.wording import read_wording
from jaxlm.model import LanguageModel

BENCHMARKS = {"xcopa": xcopa, "sib200": sib200}
FROM_PARALLEL: dict[str, Callable[[str, EvaluationConfig, str], Sequence[Task]]] = {
    "true-translation": true_translation,
    "next-sentence": next_sentence,
    "translate": translate,
}
BUILT_IN = (*BENCHMARKS, *FROM_PARALLEL)
PARALLEL_CORPUS = "flores200"
HARNESS = "harness:"
TASK_FILES = (".yaml", ".yml")
TABLES = (".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".parquet")


def read_tasks(config: EvaluationConfig, encoding: str = "utf-8") -> list[Task]:
    tasks: list[Task] = [task for path in config.pairs for task in read_pairs(path, config.limit, encoding)]
    for_harness = []
    form = None if config.chat_template is False else ChatForm(config.system, bool(config.thinking))
    takes_chat_settings = config.replies or any(map(_is_own_table, config.tasks))
    for name in dict.fromkeys(config.tasks):
        kind, _, data = name.partition(":")
        if kind in BENCHMARKS:
            tasks += BENCHMARKS[kind](data or None, config)
        elif kind in FROM_PARALLEL:
            corpus = data or PARALLEL_CORPUS
            tasks += FROM_PARALLEL[kind](corpus, config, "utf-8" if is_named(corpus) else encoding)
        elif _is_own_table(name):
            found = read_questions(name, config.shots or 0, config.limit, encoding)
            tasks += [replace(task, chat_form=form) for task in found]
        else:
            for_harness.append(name.removeprefix(HARNESS))
    if for_harness:
        if not importlib.util.find_spec("lm_eval"):
            raise UserError(
                f"{for_harness[0]} is no file and none of {', '.join(BUILT_IN)}. "
                "For the tasks of lm-evaluation-harness, install jaxlm[harness]."
            )
        from jaxlm.evaluate.harness_tasks import HarnessTasks

        tasks.append(HarnessTasks(for_harness, config))
    elif config.generation:
        raise UserError("Only the harness's tasks take settings for generation. Leave them out.")
    elif not takes_chat_settings and (config.chat_template or config.system or config.thinking is not None):
        raise UserError(
            "Only replies, your own tables and the harness's tasks take a chat template or its settings. "
            "Leave them out."
        )
    if config.replies:
        tasks.append(read_reply_test(config, encoding))
    if config.wording or config.terms:
        tasks.append(read_wording(config, encoding))
    return tasks


def run_task(
    model: LanguageModel, task: Task, context: int | None = None, journal: Journal | None = None
) -> list[Row]:
    model, window = for_scoring(model, size_of(task.texts())), window_of(model, context)
    method = {"window": window, "dtype": np.dtype(model.config.compute_dtype).name}
    return [row | method for row in task.run(model, window, journal or Journal())]


def task_rows(
    model: LanguageModel, task: Task, context: int | None, journal: Journal, own: Seen, by_any: Seen
) -> list[Row]:
    """Run a task without the items that are seen `by_any` model, and say how many this one trained on."""
    parts = task.parts() if isinstance(task, Bundle) else [task]
    return [row for part in parts for row in _marked_rows(model, part, context, journal, own, by_any)]


def _marked_rows(
    model: LanguageModel, task: Task, context: int | None, journal: Journal, own: Seen, by_any: Seen
) -> list[Row]:
    items = task.item_texts() if isinstance(task, Itemised) else [[text] for text in task.texts()]

    def leaks(seen: Seen) -> Bool[np.ndarray, " item"]:
        return np.array([any(is_leaked(text, seen) for text in texts) for texts in items] or [False])

    marks, leaked = {"trained_on": trained_on(float(leaks(own).mean()), own), "left_out": 0.0}, leaks(by_any)
    if isinstance(task, Itemised) and 0 < leaked.mean() <= MOST_LEFT_OUT:
        task, marks["left_out"] = task.keeping((~leaked).tolist()), float(leaked.mean())
    # The wording test has a `left_out` of its own, for terms.
    return [
        row | {key: row.get(key, mark) for key, mark in marks.items()}
        for row in run_task(model, task, context, journal)
    ]


def names_task(name: str) -> bool:
    """Whether a word of the command line cannot be meant as text to score."""
    if name.partition(":")[0] in BUILT_IN or name.startswith(HARNESS) or name.endswith(TASK_FILES):
        return True
    return bool(re.fullmatch(r"[\w-]+", name)) and not is_named(name) and not Path(name).exists()


def _is_own_table(name: str) -> bool:
    if name.partition(":")[0] in BUILT_IN or name.startswith(HARNESS) or name.endswith(TASK_FILES):
        return False
    return Path(name).expanduser().is_file() or "/" in name or name.lower().endswith(TABLES)
