"""A run's model card: where the model came from, what it trained on, and what was measured."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from jaxlm.adapt.synthetic import CORPUS, SYNTHETIC, authors
from jaxlm.evaluate.verdict import verdict
from jaxlm.hub.card import Stage, next_card
from jaxlm.intervals import MARGIN, Row, as_base, compare_rows, is_contaminated, left_out_share, pair_rows
from jaxlm.languages import find_language, language_name
from jaxlm.report.replies import MEASURES, PAIRED_SENTENCES
from jaxlm.report.verdict import UNCHECKED
from jaxlm.run.folder import RunFolder, RunRecord
from jaxlm.run.resolve import computes_as_base
from jaxlm.storage.places import is_url

NOTE = (
    "Measured by jaxlm in float32. Lower is better for bits per byte and for losses. Held-out text was set "
    f"aside from the training data, and so resembles it. Unchanged means within {MARGIN:.0%}."
)
_NAMES = ("corpus", "source", "task")


def run_card(folder: RunFolder, record: RunRecord, step: int, is_shipped: bool = True) -> dict[str, Any]:
    """The `card` of a run's weights at `step`. It gives away no path.

    Only the shipped weights have scores. A checkpoint of the same step may differ from them.
    """
    config, result = record.config, folder.read_measurement("result") or {}
    batch = f"{config.train.batch_size} × {config.row_length:,} tokens"
    training = f"{step:,} steps of {record.method} on batches of {batch}"
    if config.adapt.lora_rank:
        training += f", with LoRA of rank {config.adapt.lora_rank}"
    if config.adapt.frozen_bits:
        training += (
            f", trained beside {config.adapt.frozen_bits}-bit weights and added to the unquantised ones"
        )

    files = config.corpus.files if config.corpus else [str(config.store)]
    names = _short_names([*files, *config.replay.files])
    data = ", ".join(dict.fromkeys(names[file] for file in files))
    kept = result.get("preparation", {}).get("documents_kept")
    if kept:
        data += f" ({kept:,} records)"
    if config.replay.files and config.replay.share:
        data += ", with replay of " + ", ".join(names[file] for file in config.replay.files)
    for author in dict.fromkeys(authors(folder.read_measurement(SYNTHETIC)).values()):
        paired = "of its paired sentences, which train against echoes and loops and teach no answers"
        data += ", and synthetic chats " + (
            paired if author == CORPUS else f"by {_short_names([author])[author]}"
        )
    drawn = [source["source"] for source in result.get("sources", ()) if source["share"]]
    languages = {code: language_name(code) for code in drawn if code != "und" and find_language(code) == code}

    name = str(folder).rpartition("/")[2] if is_url(str(folder)) else folder.path.resolve().name
    card = next_card(record.card, Stage(name=name, training=training, data=data, languages=languages))
    if is_shipped and result.get("shipped_step", result.get("step")) == step:
        note = NOTE + UNCHECKED * bool(result.get("unchecked"))
        note += f" {PAIRED_SENTENCES}" * bool(result.get("paired_sentences"))
        card |= {"results": list(_results(result, record)), "results_note": note}
    return card


def _results(result: Row, record: RunRecord) -> Iterator[dict[str, str]]:
    # The validation loss leaves out no trained-on text, so it is given only where bits per byte is not.
    if record.records == "pairs" and result["val_loss"] is not None:
        first = result["first_val_loss"] if _starts_as_base(result, record) else None
        cells = _row("held-out", "loss per pair", {"value": result["val_loss"]}, first and {"value": first})
        caution = "partly on the pairs that chose the step" if record.config.train.early_stopping else ""
        yield cells | {"Verdict": "", "Caution": caution}

    rows, before = _rows(result), result.get("before")
    earlier = {id(new): old for new, old in pair_rows(rows, _rows(before or {}))}
    mixed = before and any(row["verdict"] == "mixed" for row in verdict(before, result))
    names = _short_names(row[key] for row in rows for key in _NAMES if key in row)
    on_files = {row.get("language") for row in rows if row.get("corpus") not in (None, "sample", "held-out")}
    for row in rows:
        parts = [*(names[row[key]] for key in _NAMES if key in row), row.get("language")]
        scored = ", ".join(dict.fromkeys(language_name(part) for part in parts if part and part != "und"))
        metric: str = row.get("metric", "bits per byte")
        measure = MEASURES.get(metric, metric) if row.get("task") == "replies" else metric
        cells = _row(scored, measure, row, earlier.get(id(row)))
        if mixed and "source" in row and cells["Verdict"] == "better":
            cells["Verdict"] = "mixed"
        # The packaged sample gives way to the user's own text in its language, unless it shows a loss.
        is_superseded = row.get("corpus") == "sample" and row.get("language") in on_files - {None}
        if not is_superseded or cells["Verdict"] == "worse":
            yield cells


def _rows(measured: Row) -> list[Row]:
    """Scores of text, of replies and of tasks, but not of a task's groups."""
    texts = [
        row | {"value": row["bits_per_byte"]}
        for key in ("scores", "replies")
        for row in measured.get(key, ())
    ]
    return texts + [row for row in measured.get("tasks", ()) if not row.get("group")]


def _starts_as_base(result: Row, record: RunRecord) -> bool:
    """Whether the first loss is the base's. After vocabulary expansion it is higher, and easily beaten."""
    config, base = record.config, record.base
    if base is None or not computes_as_base(config.model, base):
        return False
    return not config.tokenizer or result["vocab_size"] <= (base.tokenizer_size or base.model.vocab_dim)


def _row(scored: str, measure: str, after: Row, before: Row | None) -> dict[str, str]:
    paired = compare_rows(after, as_base(before)) if before else {}
    interval, left_out = paired.get("difference_interval"), left_out_share(after)
    cautions = {
        "overlaps the training text": is_contaminated(after),
        "the tokenizer loses text": after.get("lossy_documents"),
        f"{left_out:.1%} left out as trained on": left_out,
    }
    return {
        "On": scored,
        "Measure": measure,
        "Before": f"{before['value']:.3f}" if before else "",
        "After": f"{after['value']:.3f}",
        "Change, 95% interval": "{:+.3f} to {:+.3f}".format(*interval) if interval else "",
        "Verdict": paired.get("verdict", ""),
        "Caution": "; ".join(words for words, applies in cautions.items() if applies),
    }


def _short_names(paths: Iterable[str]) -> dict[str, str]:
    """Each path or URL by the fewest last steps that tell it from the others."""
    # A URL's user, password and query are dropped, since they may be secret.
    steps = {path: re.sub(r"\?.*|(?<=://)[^/]*@", "", path).rstrip("/").split("/") for path in paths}

    def shortest(own: list[str]) -> str:
        count = 2 if "*" in own[-1] else 1  # a pattern says little without its folder
        while any(other != own and other[-count:] == own[-count:] for other in steps.values()):
            count += 1
        return "/".join(own[-count:])

    return {path: shortest(own) for path, own in steps.items()}
