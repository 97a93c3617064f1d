"""How each older record becomes a current one. Files stay as they are: this happens whenever one is read.

To change a format, raise its version, add a step here, a row to docs/formats.md and a fixture to
tests/fixtures. A step spells out its keys, since the code's own names and defaults will move on.
"""

import re
from collections.abc import Callable
from typing import Any

Record = dict[str, Any]


def language_as_hashed(label: str, language: str) -> str:
    """A file's language in a corpus's fingerprint, where `nan-TW` and the like were once Simplified."""
    is_implied = "hant" not in label.lower() and language[:3] not in ("zho", "yue")
    return re.sub(r"_Hant(?=_(TW|HK|MO)$)", "_Hans", language) if is_implied else language


def _run_1(record: Record) -> Record:
    """Its keys were phrases. It held back no test text, and kept no fingerprint of users' code."""
    phrases = {
        "corpus": "the corpus or how it is read",
        "tokenizer": "the tokenizer",
        "balance_on": "the text that the tokenizer is balanced on",
    }
    contents = {key: record["contents"][phrase] for key, phrase in phrases.items()}
    contents["store"] = record["store"] if record["config"]["store"] else None
    record = record | {"contents": contents, "test_texts": None, "code": None}
    record["pinned"] = {"corpus.endings": ["txt", "jsonl", "ndjson", "json", "parquet"]}
    if not record["config"]["base"]:
        return record
    # It had the same defaults with a base as without, so none of the later ones applies.
    sections = {
        "train": "steps batch_size micro_batch_size validate_every",
        "data": "length",
        "replay": "share divergence",
        "adapt": "fit_tokens",
        "optimizer": "learning_rate warmup_steps schedule decay_fraction final_fraction weight_decay beta1 "
        "beta2 interpolation",
    }
    return record | {"chosen": [f"{name}.{key}" for name, keys in sections.items() for key in keys.split()]}


def _run_2(record: Record) -> Record:
    """It read and cleaned fewer kinds of text, ships its last step, and made no chats of its own.

    It gave no KL penalty to a user's loss, or to chats.
    """
    config, card = record["config"], dict(record.get("card", {}))
    unchanged = [
        *("train.early_stopping", "replay.chats", "synthetic.share"),
        *["replay.divergence"] * (bool(config["train"]["loss"]) or record.get("records", "text") != "text"),
    ]
    unchanged += ["model.dropout"] * (not config["model"]["dropout"])
    if config["base"]:
        folder = config["base"].partition("/checkpoints/")[0].rstrip("/").rpartition("/")[2]
        parent = config["base"] if config["base"] == card.get("base") else folder
        names = [name for name in dict.fromkeys([card.get("base"), parent]) if name]
        card["lineage"] = [{"name": name, "parents": names[:place][-1:]} for place, name in enumerate(names)]
    method = "DPO" if record.get("records") == "pairs" else "next-token prediction"
    endings = "txt xml jsonl ndjson json arb xlsx xlsm xliff xlf sdlxliff po pot srt vtt ass ssa"
    endings += " parquet csv tsv tmx"
    skipped = ["mojibake", "markup", "boilerplate", "language", "error_page", "spam", "wrong_script"]
    pinned = {"corpus.endings": endings.split(), "prepare.skip": skipped} | record.get("pinned", {})
    config = config | {"prepare": config["prepare"] | {"skip": skipped}}
    if config["corpus"]:
        config["corpus"] = config["corpus"] | {"endings": pinned["corpus.endings"]}
    chosen = [*record.get("chosen", ()), *unchanged]
    return record | {
        "config": config,
        "chosen": chosen,
        "pinned": list(pinned),
        "card": card,
        "method": method,
    }


def store_1_start_id(bos_id: int | None, eos_id: int | None) -> int | None:
    """The token that opens each document in a store of version 1, and in copies made of one."""
    return eos_id if bos_id is None else bos_id


def _checkpoint_1(record: Record) -> Record:
    return record | {"checksums": {}}


def _checkpoint_2(record: Record) -> Record:
    """It holds every weight."""
    return record | {"base": None}


def _checkpoint_3(record: Record) -> Record:
    """Its checksums are all fingerprints, which is still one of the kinds."""
    return record


def _store_1(record: Record) -> Record:
    """Its fingerprint still checks its tokens. It held back no test text."""
    added: Record = {"validation_checksum": None, "has_chats": False, "test_texts": None}
    return record | added


def _study_1(record: Record) -> Record:
    """It has one size and one budget, and no score for each document, so intervals cover seeds alone."""
    where = {"size": "main", "budget": record["budget"]}
    scores = [row | where | {"bits": [row["bits_per_byte"] * row["bytes"]]} for row in record["scores"]]
    arms = [arm | where | {"learning_rates": []} for arm in record["arms"]]
    sizes = [{"name": "main", **record["model"]}]
    added = {"sizes": sizes, "tasks": [], "control": None, "base": None, "rate_searched": False}
    return record | added | {"cells_left": 0, "scores": scores, "arms": arms}


MIGRATIONS: dict[tuple[str, int], Callable[[Record], Record]] = {
    ("run", 1): _run_1,
    ("run", 2): _run_2,
    ("checkpoint", 1): _checkpoint_1,
    ("checkpoint", 2): _checkpoint_2,
    ("checkpoint", 3): _checkpoint_3,
    ("store", 1): _store_1,
    ("study", 1): _study_1,
}
"""By kind and the version that a step reads. It returns the next version."""
