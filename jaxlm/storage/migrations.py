"""How each older record becomes a current one. Files stay as they are: this happens whenever one is read.

To change a format, raise its version, add a step here, a row to docs/formats.md and a fixture to
tests/fixtures. A step spells out its keys, since the code's own names and defaults will move on.
"""

from collections.abc import Callable
from typing import Any

Record = dict[str, Any]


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
    """It ships its last step. A loss of the user's had no KL penalty, and the card names no lineage."""
    config, card = record["config"], dict(record.get("card", {}))
    unchanged = ["train.early_stopping", *["replay.divergence"] * bool(config["train"]["loss"])]
    if config["base"]:
        folder = config["base"].partition("/checkpoints/")[0].rstrip("/").rpartition("/")[2]
        parent = config["base"] if config["base"] == card.get("base") else folder
        card["lineage"] = [{"name": name} for name in dict.fromkeys([card.get("base"), parent]) if name]
    method = "DPO" if record.get("records") == "pairs" else "next-token prediction"
    return record | {"chosen": [*record.get("chosen", ()), *unchanged], "card": card, "method": method}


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
    added: Record = {"validation_checksum": None, "has_chats": False, "test_texts": None, "stock_phrases": []}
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
