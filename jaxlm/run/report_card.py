"""A report card: all that `jaxlm eval` measures of one model, or of several on the same items."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from jaxlm.corpus import Document
from jaxlm.corpus.named import is_named
from jaxlm.errors import UserError
from jaxlm.evaluate import EvaluationConfig, read_sources, read_tasks
from jaxlm.evaluate.bits import documents_to_score, searched_texts, text_row
from jaxlm.evaluate.journal import Journal
from jaxlm.evaluate.log_probs import Reach, for_scoring, size_of, window_of
from jaxlm.evaluate.ranking import rank
from jaxlm.evaluate.seen import Seen, seen_in_training
from jaxlm.evaluate.task import Row, Task
from jaxlm.evaluate.tasks import task_rows
from jaxlm.evaluate.verdict import decode_seconds
from jaxlm.intervals import beside
from jaxlm.model import LanguageModel
from jaxlm.run.loading import find_run, load
from jaxlm.run.stores import trained_stores
from jaxlm.storage import fingerprint
from jaxlm.storage.places import is_url
from jaxlm.tokenizers import start_id

Card = dict[str, Any]
Model = str | Path | LanguageModel
HUB_ID = re.compile(r"([\w.-]+/)?[\w-]+(\.\d[\w-]*)*")


def report_card(
    model: Model,
    config: EvaluationConfig,
    against: Model | Sequence[Model] | None = None,
    *,
    reading: Mapping[str, Any] | None = None,
    load_model: Callable[[str], LanguageModel] = lambda name: load(name, dtype="float32"),
) -> Card:
    """Score a model on what `config` names, and compare it `against` another. With a list, rank them all.

    Text that any of them trained on is left out for all. `reading` holds fields of `CorpusConfig`.
    Named models are loaded one at a time. If this is killed, the same call resumes.
    """
    reading = reading or {}
    found = read_sources(config.files, config.languages, **reading)
    sources = {name: documents_to_score(documents, config.max_bytes) for name, documents in found.items()}
    tasks = read_tasks(config, reading.get("encoding", "utf-8"))
    if not (sources or tasks):
        raise UserError(
            "There is nothing to score. Give files, --pairs, --task, --replies, --wording or --terms."
        )
    others = [against] if isinstance(against, Model) else list(against or ())
    is_ranked = bool(sources and others) and not isinstance(against, Model)

    given = [each if isinstance(each, LanguageModel) else str(each) for each in (model, *others)]
    trained = [trained_stores(each) if isinstance(each, str) else [None] for each in given]
    tokenizers = [stores[0][1] for stores in trained if stores[0]]
    tokenizers = tokenizers or [each[1] for stores in trained for each in stores if each]
    documents = [each for own in sources.values() for each in own]
    texts = [text for each in tokenizers for one in documents for text in searched_texts(each, one)]
    *seen, by_any = seen_in_training([*texts, *(text for task in tasks for text in task.texts())], trained)

    models, results, seconds, journals = [], [], [], []
    for number, (each, own) in enumerate(zip(given, seen, strict=True)):
        loaded = load_model(each) if isinstance(each, str) else each
        journals.append(Journal.of(loaded, config.non_defaults()))
        results.append(_measure(loaded, sources, tasks, config.context, journals[-1], own, by_any))
        seconds.append(decode_seconds(loaded) if is_ranked else 0.0)
        is_lost = isinstance(each, str) and bool(find_run(each)) and not trained[number][0]
        name = each if isinstance(each, str) else f"model {number + 1}"
        models.append(_describe(name, loaded) | {"store_is_missing": is_lost, "unchecked": own["unchecked"]})
        del loaded  # before the next one takes its memory
    for journal in journals:
        journal.discard()

    first, *rest = results
    card: Card = {
        "models": models,
        "settings": config.non_defaults(),
        "rows": _beside(first, rest[0]) if rest else first,
    }
    if len(rest) > 1:
        card["others"] = {
            each["name"]: _beside(rows, first) for each, rows in zip(models[2:], rest[1:], strict=True)
        }
    if is_ranked:
        card["ranking"] = rank(models, [rows[: len(sources)] for rows in results], seconds)
    return card


def names_model(name: str) -> bool:
    """Whether a word of the command line is a MODEL, and not text to score."""
    path = Path(name).expanduser()
    if is_named(name) or is_url(name):
        return False
    if name.lower().endswith(".gguf") or find_run(name):
        return True
    if path.exists():
        return path.is_dir() and any(path.glob("*.safetensors"))
    return bool(HUB_ID.fullmatch(name)) and not Path(path.parts[0]).exists()


def _measure(
    model: LanguageModel,
    sources: Mapping[str, list[Document]],
    tasks: Sequence[Task],
    context: int | None,
    journal: Journal,
    own: Seen,
    by_any: Seen,
) -> list[Row]:
    scorer = for_scoring(model, size_of(each.text for documents in sources.values() for each in documents))
    window, seen = window_of(model, context), fingerprint([own, by_any])
    rows = [
        journal.once(
            [source, list(map(repr, documents)), seen],
            partial(text_row, scorer, source, documents, Reach(window, window), own, by_any),
        )
        for source, documents in sources.items()
    ]
    return rows + [row for task in tasks for row in task_rows(model, task, context, journal, own, by_any)]


def _describe(name: str, model: LanguageModel) -> dict[str, Any]:
    start = start_id(model.tokenizer)
    start_token = None if start is None else model.tokenizer.decode([start])
    return {"name": name, "parameters": model.parameter_count, "start_token": start_token}


def _beside(rows: Sequence[Row], others: Sequence[Row]) -> list[Row]:
    return [beside(*both) for both in zip(rows, others, strict=True)]
