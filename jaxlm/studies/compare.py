"""Runs side by side. Those that differ only in their seed are one group."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict

from jaxlm.errors import UserError
from jaxlm.report.comparison import Comparison, Group
from jaxlm.report.seeds import Spread
from jaxlm.run.config_files import read_config
from jaxlm.run.folder import RunFolder
from jaxlm.run.identity import CORPUS, settings_identity
from jaxlm.storage import fingerprint, read_record
from jaxlm.studies.sweep import MARKER, VERSION

VALIDATION_KEYS = ("data.length", "data.layout", "data.isolate", "model.context", "train.loss")
OTHER_SECTIONS = {"model", "train", "mesh", "evaluate", "generate"}


@dataclass(frozen=True)
class _Finished:
    folder: RunFolder
    result: dict[str, Any]
    seed: int
    settings: dict[str, Any]
    """Its identity, with fingerprints for content, and what its measurements depend on."""
    others: dict[str, Any]
    """Settings that may change on resuming, such as the kernel and the mesh."""
    names: dict[str, str | None]
    """What its config calls the content."""
    validation: str

    @property
    def name(self) -> str:
        return Path(str(self.folder)).name


def compare_runs(runs: Sequence[str | Path]) -> Comparison:
    """A sweep's folder stands for its cells. An unfinished run is left out, and named in the notes."""
    finished, notes = [], []
    for name, folder in {str(folder): folder for run in runs for folder in _folders(run)}.items():
        if folder.is_run and (result := folder.read_result()):
            finished.append(_read(folder, result))
        else:
            notes.append(f"{Path(name).name} is not finished, and is left out.")
    if not finished:
        raise UserError("None of these runs is finished. Finish one with `jaxlm run`.")
    if len({fingerprint([run.settings, run.seed]) for run in finished}) < len(finished):
        # One run was made twice, so how it was computed is what is being compared.
        finished = [replace(run, settings=run.others | run.settings) for run in finished]

    groups: dict[str, dict[int, _Finished]] = defaultdict(dict)
    for run in finished:
        if groups[fingerprint(run.settings)].setdefault(run.seed, run) is not run:
            notes.append(f"{run.name} repeats another run's settings and seed, and is left out.")
    keys = dict.fromkeys(key for run in finished for key in run.settings)
    differing = [key for key in keys if len({repr(run.settings.get(key)) for run in finished}) > 1]
    members = [_group(list(group.values()), differing) for group in groups.values()]
    return Comparison(members, notes + _cautions(finished))


def _folders(run: str | Path) -> Iterator[RunFolder]:
    folder = RunFolder(run)
    if folder.is_run:
        yield folder
    elif folder.place.exists(MARKER):
        cells = read_record(folder.place.fetch(MARKER), "sweep", VERSION)["cells"]
        yield from (RunFolder(f"{folder}/{cell}") for cell in cells)
    else:
        raise UserError(f"{run} is neither a run nor a sweep. Give folders that `jaxlm run` made.")


def _read(folder: RunFolder, result: dict[str, Any]) -> _Finished:
    record = folder.read_record()
    latest = read_config(folder.place.fetch("config.toml"))  # a run may have been measured again
    settings: dict[str, Any] = settings_identity(record.config) | {
        "tokenizer": folder.read_tokenizer().fingerprint[:8],
        "corpus": (record.contents[CORPUS] or record.store)[:8],
        "base": record.base and record.base.weights[:8],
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
    return _Finished(folder, result, seed, settings, others, names, validation)


def _cautions(runs: Sequence[_Finished]) -> list[str]:
    sizes, cautions = defaultdict(set), []
    for run in runs:
        for row in run.result["scores"]:
            sizes[row["corpus"], row["source"]].add((row["documents"], row["bytes"]))
    if len({run.validation for run in runs}) > 1:
        cautions.append("The runs validate on different tokens or windows, so their losses do not compare.")
    if unlike := dict.fromkeys(corpus for (corpus, _), found in sizes.items() if len(found) > 1):
        cautions.append(
            f"The runs' {', '.join(unlike)} text differs, so bits per byte on it do not compare. "
            "Score them on the same text with evaluate.files."
        )
    return cautions


def _group(members: Sequence[_Finished], differing: Sequence[str]) -> Group:
    measures, curve, first = defaultdict(list), defaultdict(list), members[0]
    for run in members:
        measures["val_loss"].append(run.result["val_loss"])
        for row in run.result["scores"]:
            lossy = " (lossy)" if row["lossy_documents"] else ""
            measures[f"bits per byte, {row['corpus']} {row['source']}{lossy}"].append(row["bits_per_byte"])
        measures["tokens per second"].append(run.result["tokens_per_second"])
        for line in run.folder.read_metrics():
            if line.get("val_loss") is not None:
                curve[line["step"]].append(line["val_loss"])
    named = {key: f"{name} ({first.settings[key]})" for key, name in first.names.items() if name}
    return Group(
        runs=[run.name for run in members],
        settings={key: named.get(key, first.settings.get(key)) for key in differing},
        parameters=first.result["parameters"],
        measures={name: Spread(values) for name, values in measures.items() if None not in values},
        curve={step: Spread(values) for step, values in sorted(curve.items()) if len(values) == len(members)},
    )
