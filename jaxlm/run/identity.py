"""A run's identity: all that decides its weights. Only a config with the same identity resumes a folder."""

from collections.abc import Mapping
from typing import Any

from flax.traverse_util import flatten_dict

from jaxlm.corpus.fingerprints import first_corpus_fingerprint
from jaxlm.errors import UserError
from jaxlm.model.config import HOW_COMPUTED
from jaxlm.run.code import code_fingerprints, edited_modules, named_code
from jaxlm.run.config import RunConfig
from jaxlm.run.folder import Contents, RunRecord

SECTIONS = (
    "prepare",
    "tokenizer",
    "chat",
    "data",
    "model",
    "objective",
    "adapt",
    "replay",
    "synthetic",
    "dpo",
    "optimizer",
)
PATHS = ("tokenizer.name", "tokenizer.extend", "tokenizer.balance_on", "chat.template", "replay.files")
MAY_CHANGE = tuple(f"model.{key}" for key in HOW_COMPUTED)
"""These change how a run is computed, and not what. So does all of `[train]` but these:"""
TRAIN_KEYS = ("steps", "batch_size", "seed", "loss", "early_stopping")
IN_WORDS = {
    "corpus": "the corpus or how it is read",
    "store": "its tokens",
    "tokenizer": "the tokenizer",
    "balance_on": "the text that the tokenizer is balanced on",
    "template": "the borrowed chat template",
    "replay": "the text to replay",
    "base": "the base's weights",
}


def settings_identity(config: RunConfig) -> dict[str, Any]:
    """The settings in the identity, by dotted key. Paths are left out, since their content counts."""
    settings = config.model_dump(mode="json")
    sections = {name: settings[name] or {} for name in SECTIONS}
    dotted = flatten_dict(sections | {"train": {key: settings["train"][key] for key in TRAIN_KEYS}}, sep=".")
    return {key: value for key, value in dotted.items() if key not in PATHS + MAY_CHANGE}


def code_identity(config: RunConfig) -> dict[str, str]:
    """The user's modules that decide the weights."""
    return code_fingerprints(named_code(settings_identity(config)))


def contents_as_stored(stored: RunRecord, config: RunConfig, contents: Contents) -> Contents:
    """A run of the first format knows its corpus as jaxlm then read it: fewer files, and fewer languages."""
    if stored.test_texts is None and config.corpus and contents["corpus"] != stored.contents.get("corpus"):
        return contents | {"corpus": first_corpus_fingerprint(config.corpus)}
    return contents


def require_same(stored: Mapping[str, Any], wanted: Mapping[str, Any], folder: object) -> None:
    differences = [
        IN_WORDS.get(key) or f"{key} ({stored.get(key)} there, {wanted.get(key)} here)"
        for key in {**wanted, **stored}
        if stored.get(key) != wanted.get(key)
    ]
    _refuse(differences, folder)


def require_same_code(stored: dict[str, str] | None, current: dict[str, str], folder: object) -> None:
    _refuse(
        [f"the code of {name}, which has been edited" for name in edited_modules(stored, current)], folder
    )


def _refuse(differences: list[str], folder: object) -> None:
    if differences:
        raise UserError(
            f"{folder} holds another run, which differs in {', '.join(differences[:4])}. "
            "Choose another --out; to go on from its weights there, set base to this folder."
        )
