"""Compare finished runs. Those that differ only in their seed are one group."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from flax.traverse_util import flatten_dict

from jaxlm.errors import UserError
from jaxlm.intervals import Difference, Items, is_contaminated, only_a_loss, paired_difference
from jaxlm.report.comparison import Comparison, Group
from jaxlm.report.seeds import Spread
from jaxlm.run.folder import RunFolder
from jaxlm.run.identity import settings_identity
from jaxlm.run.summary import require_whole_logs
from jaxlm.storage import as_damage, fingerprint, read_record
from jaxlm.studies.sweep import MARKER, VERSION

VALIDATION_KEYS = ("data.length", "data.layout", "data.isolate", "model.context", "train.loss")
BASE_KEYS = ("base", "evaluate.context", "evaluate.max_bytes", "data.length")
OTHER_SECTIONS = {"model", "train", "mesh", "evaluate", "generate"}


@dataclass(frozen=True)
class Score:
    value: float
    items: Items | None
    """None if they cannot be paired with another model's."""
    corpus: str | None
    size: tuple[int, int] | None
    """Documents and bytes."""


@dataclass(frozen=True)
class _Run:
    folder: RunFolder
    parameters: int
    figures: dict[str, float | None]
    seed: int
    settings: dict[str, Any]
    """Its identity, with fingerprints for content, and what its measurements depend on."""
    others: dict[str, Any]
    """Settings that may change on resuming, such as the kernel and the mesh."""
    names: dict[str, str | None]
    """Its tokenizer, corpus and base, as its config names them."""
    tokens: str
    validation: str
    scores: dict[str, Score]
    base_scores: dict[str, Score]
    """Both by the measure's name."""

    @property
    def name(self) -> str:
        return Path(str(self.folder)).name


def compare_runs(runs: Sequence[str | Path]) -> Comparison:
    """Set runs side by side. A sweep's folder stands for its cells.

    An unfinished run is left out, and named in the notes.
    """
    finished, notes = [], []
    for name, folder in {str(folder): folder for run in runs for folder in _folders(run)}.items():
        result = folder.read_result() if folder.is_run else None
        if not result:
            notes.append(f"{Path(name).name} is not finished, and is left out.")
            continue
        with as_damage(f"{folder}/result.json"):
            finished.append(_read(folder, result))
        if result["step"] not in folder.checkpoints().steps:
            notes.append(f"{Path(name).name} has lost its last checkpoint, so its figures cannot be checked.")
    if not finished:
        raise UserError("None of these runs is finished. Finish one with `jaxlm run`.")
    configs = {fingerprint(run.settings) for run in finished}
    if len({fingerprint([run.settings, run.tokens]) for run in finished}) > len(configs):
        # The same text was prepared in two ways, so these runs are not seeds of one another.
        finished = [replace(run, settings=run.settings | {"tokens": run.tokens[:8]}) for run in finished]
    if len({fingerprint([run.settings, run.seed]) for run in finished}) < len(finished):
        # One run was made twice, so how it was computed is what is being compared.
        finished = [replace(run, settings=run.others | run.settings) for run in finished]

    groups: dict[str, dict[int, _Run]] = defaultdict(dict)
    for run in finished:
        if groups[fingerprint(run.settings)].setdefault(run.seed, run) is not run:
            notes.append(f"{run.name} repeats another run's settings and seed, and is left out.")
    keys = dict.fromkeys(key for run in finished for key in run.settings)
    differing = [key for key in keys if len({repr(run.settings.get(key)) for run in finished}) > 1]
    members = [_group(list(group.values()), differing) for group in groups.values()]
    return Comparison(members, notes + _cautions(finished), _bases(finished, differing))


def _folders(run: str | Path) -> Iterator[RunFolder]:
    folder = RunFolder(run)
    if folder.is_run:
        yield folder
    elif folder.place.exists(MARKER):
        with as_damage(f"{folder}/{MARKER}"):
            cells = [*map(str, read_record(folder.place.fetch(MARKER), "sweep", VERSION)["cells"])]
        earlier = [name for name in folder.place.names() if folder.place.exists(f"{name}/run.json")]
        yield from (RunFolder(f"{folder}/{cell}") for cell in dict.fromkeys(cells + earlier))
    else:
        raise UserError(f"{run} is neither a run nor a sweep. Give folders that `jaxlm run` made.")


def _read(folder: RunFolder, result: dict[str, Any]) -> _Run:
    record = folder.read_record()
    require_whole_logs(folder.logs, result["step"], result)
    latest = folder.read_latest_config()  # a run may have been measured again
    settings: dict[str, Any] = settings_identity(record.config) | {
        "tokenizer": folder.read_tokenizer().fingerprint[:8],
        "corpus": (record.contents.get("corpus") or record.contents.get("store") or "")[:8],
        "base": record.base and record.base.weights[:8],
        "code": fingerprint(record.code)[:8] if record.code else None,
        "evaluate.context": latest.evaluate.context,
        "evaluate.max_bytes": latest.evaluate.max_bytes,
    }
    others = flatten_dict(latest.model_dump(mode="json", include=OTHER_SECTIONS), sep=".")
    seed, _ = settings.pop("train.seed"), others.pop("train.seed")
    names = {
        "tokenizer": (latest.tokenizer.name or latest.tokenizer.extend) if latest.tokenizer else None,
        "corpus": " ".join(latest.corpus.files) if latest.corpus else latest.store,
        "base": latest.base,
    }
    validation = fingerprint([record.store, [settings[key] for key in VALIDATION_KEYS]])
    figures = {"val_loss": result["val_loss"], "tokens per second": result["tokens_per_second"]}
    return _Run(
        folder=folder,
        parameters=int(result["parameters"]),
        figures={name: None if value is None else float(value) for name, value in figures.items()},
        seed=seed,
        settings=settings,
        others=others,
        names=names,
        tokens=record.store,
        validation=validation,
        scores=_scores(result),
        base_scores=_scores(result["before"]) if result["before"] else {},
    )


def _scores(result: dict[str, Any]) -> dict[str, Score]:
    def named(name: str, row: dict[str, Any]) -> str:
        return name + " (lossy)" * bool(row.get("lossy_documents")) + " (trained on)" * is_contaminated(row)

    def items(row: dict[str, Any]) -> Items | None:
        return Items(**row["items"]) if row.get("items") and not row.get("lossy_documents") else None

    scores = {}
    for row in result["scores"]:
        name, size = (
            f"bits per byte, {row['corpus']} {row['source']}",
            (int(row["documents"]), int(row["bytes"])),
        )
        scores[named(name, row)] = Score(float(row["bits_per_byte"]), items(row), str(row["corpus"]), size)
    for row in result.get("tasks", ()):
        name = " ".join(filter(None, (f"{row['metric']},", row["task"], row["language"], row["group"])))
        scores[named(name, row)] = Score(float(row["value"]), items(row), None, None)
    return scores


def _cautions(runs: Sequence[_Run]) -> list[str]:
    sizes, cautions = defaultdict(set), []
    for run in runs:
        for name, score in run.scores.items():
            sizes[score.corpus, _without_marks(name)].add(score.size)
    if len({run.validation for run in runs}) > 1:
        cautions.append("The runs validate on different tokens or windows, so their losses do not compare.")
    unlike = dict.fromkeys(str(corpus) for (corpus, _), found in sizes.items() if len(found) > 1)
    if unlike:
        cautions.append(
            f"The runs' {', '.join(unlike)} text differs, so bits per byte on it do not compare. "
            "Score them on the same text with evaluate.files."
        )
    if any(run.base_scores for run in runs):
        cautions.append("A change from the base has a 95% interval over the test text, and not over seeds.")
    return cautions


def _group(members: Sequence[_Run], differing: Sequence[str]) -> Group:
    measures, curve, first = defaultdict(list), defaultdict(list), members[0]
    for run in members:
        scores = {name: score.value for name, score in run.scores.items()}
        for name, value in ({"val_loss": None} | scores | run.figures).items():
            measures[name].append(value)
        for line in run.folder.read_metrics():
            if line.get("val_loss") is not None:
                curve[line["step"]].append(line["val_loss"])
    named = {key: f"{name} ({first.settings[key]})" for key, name in first.names.items() if name}
    return Group(
        runs=[run.name for run in members],
        settings={key: named.get(key, first.settings.get(key)) for key in differing},
        parameters=first.parameters,
        measures={
            name: Spread(cast(list[float], values)) for name, values in measures.items() if None not in values
        },
        curve={step: Spread(values) for step, values in sorted(curve.items()) if len(values) == len(members)},
        against_base=_against_base(members),
    )


def _against_base(members: Sequence[_Run]) -> dict[str, Difference]:
    """Each measure's change from the base, paired by document, on the mean of the seeds."""
    found = {}
    for name, before in members[0].base_scores.items():
        scores = [run.scores[name] for run in members if name in run.scores]
        seeds = [score.items for score in scores if score.items]
        if (
            before.items
            and len(seeds) == len(members)
            and len({(each.data, len(each)) for each in seeds}) == 1
        ):
            totals = np.mean([each.totals for each in seeds], axis=0).tolist()
            found[name] = paired_difference(replace(seeds[0], totals=totals), before.items)
            if "(trained on)" in name:
                found[name] = only_a_loss(found[name])
    return found


def _bases(runs: Sequence[_Run], differing: Sequence[str]) -> list[Group]:
    """A column for each base, and another wherever it was measured on other text or in another way."""
    columns: list[tuple[_Run, dict[str, Score]]] = []
    for run in (run for run in runs if run.base_scores):
        for first, scores in columns:
            agrees = all(
                scores.get(name, score).size == score.size for name, score in run.base_scores.items()
            )
            if agrees and all(first.settings[key] == run.settings[key] for key in BASE_KEYS):
                scores |= run.base_scores
                break
        else:
            columns.append((run, dict(run.base_scores)))
    return [
        Group(
            runs=[],
            settings={key: run.settings[key] if key in BASE_KEYS else None for key in differing},
            parameters=None,
            measures={name: Spread([score.value]) for name, score in scores.items()},
            base=str(run.names["base"]),
        )
        for run, scores in columns
    ]


def _without_marks(name: str) -> str:
    return name.removesuffix(" (trained on)").removesuffix(" (lossy)")
