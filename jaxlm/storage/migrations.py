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
    return record | {"contents": contents, "test_texts": None, "code": None}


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
    ("checkpoint", 1): _checkpoint_1,
    ("checkpoint", 2): _checkpoint_2,
    ("checkpoint", 3): _checkpoint_3,
    ("store", 1): _store_1,
    ("study", 1): _study_1,
}
"""By kind and the version that a step reads. It returns the next version."""
