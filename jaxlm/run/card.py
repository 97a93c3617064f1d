"""What a run's model card says: where the model came from, what it read, and what was measured."""

from pathlib import PurePosixPath
from typing import Any

from jaxlm.corpus.languages import find_language, language_name
from jaxlm.run.folder import RunFolder, RunRecord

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
        training += f", with LoRA of rank {rank} (merged)"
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
    def row(text: str, measure: str, before: float | None, after: float) -> dict[str, str]:
        first = "" if before is None or record.base is None else f"{before:.3f}"
        return {"Text": text, "Measure": measure, "Before": first, "After": f"{after:.3f}"}

    rows = []
    if result["val_loss"] is not None:
        measure = {"pairs": "DPO loss", "text": "loss per token"}.get(record.records, "loss per reply token")
        rows.append(row("held-out", measure, result["first_val_loss"], result["val_loss"]))
    before = result.get("before") or {}
    old = {(each["corpus"], each["source"]): each["bits_per_byte"] for each in before.get("scores", ())}
    for each in result["scores"]:
        key = each["corpus"], each["source"]
        rows.append(row(", ".join(map(_name, key)), "bits per byte", old.get(key), each["bits_per_byte"]))
    return rows


def _name(path: str) -> str:
    return PurePosixPath(path.partition("?")[0]).name
