"""A report card: all that `jaxlm eval` measures of one model, or of two on the same items."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from jaxlm.corpus import Document
from jaxlm.errors import UserError
from jaxlm.evaluate import EvaluationConfig, bits_per_byte, read_sources, read_tasks, run_task
from jaxlm.evaluate.bits import first_bytes
from jaxlm.evaluate.journal import Journal
from jaxlm.evaluate.task import Row, Task
from jaxlm.intervals import beside
from jaxlm.model import LanguageModel
from jaxlm.prepare import TokenStore, document_texts, trained_shares
from jaxlm.run.loading import find_run, load
from jaxlm.run.stores import trained_stores
from jaxlm.tokenizers import Tokenizer, start_id

Card = dict[str, Any]


def report_card(
    model: str | Path,
    config: EvaluationConfig,
    against: str | Path | None = None,
    *,
    reading: Mapping[str, Any] | None = None,
    load_model: Callable[[str], LanguageModel] = lambda name: load(name, dtype="float32"),
) -> Card:
    """Score MODEL on what `config` names. `reading` holds fields of `CorpusConfig`.

    The models are loaded one after the other. If this is killed, the same call goes on where it was.
    """
    reading = reading or {}
    found = read_sources(config.files, config.languages, **reading)
    sources = {name: list(first_bytes(documents, config.max_bytes)) for name, documents in found.items()}
    tasks = read_tasks(config, reading.get("encoding", "utf-8"))
    if not (sources or tasks):
        raise UserError(
            "There is nothing to score. Give files, --pairs, --task, --replies, --wording or --terms."
        )

    names = [str(each) for each in (model, against) if each is not None]
    models, results, journals = zip(
        *(_measure(name, load_model(name), sources, tasks, config) for name in names), strict=True
    )
    for journal in journals:
        journal.discard()
    rows = results[0] if against is None else [beside(*both) for both in zip(*results, strict=True)]
    return {"models": list(models), "settings": config.non_defaults(), "rows": rows}


def trained_on(store: TokenStore, tokenizer: Tokenizer, groups: Sequence[Iterable[str]]) -> list[float]:
    """For each group of texts, the share of its characters that the store's training split holds."""
    listed = [list(texts) for texts in groups]
    every = list(dict.fromkeys(text for texts in listed for text in texts))
    shares = dict(zip(every, trained_shares(store, tokenizer, every) if every else (), strict=True))
    return [sum(shares[t] * len(t) for t in texts) / max(1, sum(map(len, texts))) for texts in listed]


def texts_of(documents: Iterable[Document]) -> list[str]:
    return [text for document in documents for text in document_texts(document)]


def _measure(
    name: str,
    model: LanguageModel,
    sources: Mapping[str, list[Document]],
    tasks: Sequence[Task],
    config: EvaluationConfig,
) -> tuple[dict[str, Any], list[Row], Journal]:
    journal = Journal.of(model, config.non_defaults())

    def bits(source: str) -> Row:
        return asdict(bits_per_byte(model, {source: sources[source]}, config.context)[0])

    results = [
        [journal.once([source, list(map(repr, documents))], partial(bits, source))]
        for source, documents in sources.items()
    ]
    results += [run_task(model, task, config.context, journal) for task in tasks]

    run = find_run(name)
    stores = trained_stores(run[0]) if run else []
    groups = [*map(texts_of, sources.values()), *(list(task.texts()) for task in tasks)]
    found = [trained_on(store, model.tokenizer, groups) for store in stores if store]
    shares = [max((each[index] for each in found), default=None) for index in range(len(results))]
    start = start_id(model.tokenizer)
    description = {
        "name": name,
        "parameters": model.parameter_count,
        "start_token": None if start is None else model.tokenizer.decode([start]),
        "store_is_missing": len(found) < len(stores),
    }
    rows = [row | {"trained_on": share} for rows, share in zip(results, shares, strict=True) for row in rows]
    return description, rows, journal
