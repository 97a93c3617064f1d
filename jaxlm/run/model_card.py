"""What a run's model card says: where the model came from, what it read, and what was measured."""

from pathlib import PurePosixPath
from typing import Any

from jaxlm.intervals import compare_rows
from jaxlm.languages import find_language, language_name
from jaxlm.run.folder import RunFolder, RunRecord
from jaxlm.run.resolve import computes_as_base

Row = dict[str, Any]
NOTE = (
    "Measured by jaxlm when the run ended. Lower is better for bits per byte and for losses. "
    "Held-out text was set aside from the training data, and so resembles it."
)


def run_card(folder: RunFolder, record: RunRecord, step: int) -> dict[str, Any]:
    """The `card` of the checkpoint at `step`. Only the last one has been measured. No path is given away."""
    config, result = record.config, folder.read_measurement("result") or {}
    method = {"pairs": "DPO", "text": "training"}.get(record.records, "SFT")
    training = (
        f"{step:,} steps of {method} on batches of {config.train.batch_size} × {config.row_length:,} tokens"
    )
    if rank := config.adapt.lora_rank:
        training += f", with LoRA of rank {rank}"
    if config.base and _name(config.base) != _name(record.card.get("base", "")):
        training += f", going on from the run {_name(config.base.partition('/checkpoints/')[0])}"

    data = ", ".join(dict.fromkeys(map(_name, config.corpus.files if config.corpus else [str(config.store)])))
    if kept := result.get("preparation", {}).get("documents_kept"):
        data += f" ({kept:,} records)"
    drawn = [source["source"] for source in result.get("sources", ()) if source["share"]]
    languages = {code: language_name(code) for code in drawn if code != "und" and find_language(code) == code}
    card = record.card | {"training": training, "data": data, "languages": languages}
    if result.get("step") == step:
        card |= {"results": _results(result, record), "results_note": NOTE}
    return card


def _results(result: dict[str, Any], record: RunRecord) -> list[dict[str, str]]:
    before, rows = _figures(result.get("before") or {}), []
    if (loss := result["val_loss"]) is not None:
        measure = {"pairs": "DPO loss", "text": "loss per token"}.get(record.records, "loss per reply token")
        first = result["first_val_loss"] if _starts_as_base(result, record) else None
        rows.append(_row("held-out", measure, {"value": loss}, first and {"value": first}))
    return rows + [_row(*key, row, before.get(key)) for key, row in _figures(result).items()]


def _starts_as_base(result: dict[str, Any], record: RunRecord) -> bool:
    """After an extension or with other parts, the first loss is a damaged model's, and easily beaten."""
    config, base = record.config, record.base
    if base is None or not computes_as_base(config.model, base):
        return False
    return not config.tokenizer or result["vocab_size"] <= (base.tokenizer_size or base.model.vocab_dim)


def _figures(measured: dict[str, Any]) -> dict[tuple[str, str], Row]:
    """By what was scored and in which measure."""
    texts = {
        (f"{_name(row['corpus'])}, {_name(row['source'])}", "bits per byte"): row
        | {"value": row["bits_per_byte"]}
        for row in (*measured.get("scores", ()), *measured.get("replies", ()))
    }
    return texts | {
        (", ".join(filter(None, (_name(row["task"]), row["language"]))), row["metric"]): row
        for row in measured.get("tasks", ())
        if not row.get("group")
    }


def _row(scored: str, measure: str, after: Row, before: Row | None) -> dict[str, str]:
    interval = before and compare_rows(after, before)["difference_interval"]
    doubts = {"trained_on": "overlaps the training text", "lossy_documents": "the tokenizer loses text"}
    return {
        "On": scored,
        "Measure": measure,
        "Before": f"{before['value']:.3f}" if before else "",
        "After": f"{after['value']:.3f}",
        "Change, 95% interval": "{:+.3f} to {:+.3f}".format(*interval) if interval else "",
        "Caution": "; ".join(words for key, words in doubts.items() if after.get(key)),
    }


def _name(path: str) -> str:
    """The last step of a path or a URL. A pattern such as `*.jsonl` says little without its folder."""
    parts = PurePosixPath(path.partition("?")[0]).parts
    return "/".join(parts[-2:] if "*" in path.rpartition("/")[2] else parts[-1:])
