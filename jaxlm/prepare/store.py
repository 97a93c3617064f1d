"""The token store: every document's ids in one file, grouped by split and language."""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Int

from jaxlm.errors import UserError
from jaxlm.storage import Damaged, as_damage, fingerprint, fingerprint_file, read_record
from jaxlm.storage.digests import remembered
from jaxlm.tokenizers import Tokenizer, start_id

MANIFEST, VERSION = "store.json", 2
TOKENS, LENGTHS, SCORED, VALIDATION = "tokens.bin", "lengths.bin", "scored.bin", "validation.jsonl"
STORE_FILES = (TOKENS, LENGTHS, SCORED, VALIDATION)
LENGTH_DTYPE = np.dtype("<i8")
# A larger store is read through only once on a machine, and again when one of its files is touched.
ALWAYS_CHECKED_BYTES = 1 << 30

Manifest = dict[str, Any]


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


def tokenizer_identity(tokenizer: Tokenizer) -> str:
    """A base model and its chat model may encode alike, and still frame documents differently."""
    return _identity(tokenizer, start_id(tokenizer))


def _identity(tokenizer: Tokenizer, start: int | None) -> str:
    return fingerprint([tokenizer.fingerprint, start, tokenizer.eos_id, tokenizer.chat_template])


def identities(tokenizer: Tokenizer) -> dict[str, int | None]:
    """Each that a store made by this tokenizer may record, with its start token. Version 1 chose another."""
    starts = tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id, start_id(tokenizer)
    return {_identity(tokenizer, start): start for start in starts}


@dataclass(frozen=True, eq=False)
class TokenizedDocuments:
    """Documents end to end: number i is `tokens[offsets[i] : offsets[i + 1]]`."""

    tokens: Int[np.ndarray, "tokens"]
    offsets: Int[np.ndarray, "documents+1"]
    scored: Bool[np.ndarray, "tokens"] | None = None
    """Whether each token counts as a label. None when all do."""
    text_bytes: int = 0
    paired: bool = False
    """Whether documents 2k and 2k + 1 are the chosen and the rejected side of a preference."""

    @property
    def lengths(self) -> Int[np.ndarray, "documents"]:
        return np.diff(self.offsets)

    @classmethod
    def from_lists(
        cls, documents: Sequence[Sequence[int]], scored: Sequence[Sequence[bool]] | None = None
    ) -> Self:
        lengths = [len(ids) for ids in documents]
        if scored is not None and [len(flags) for flags in scored] != lengths:
            raise ValueError("`scored` needs one flag for each token of each document.")
        return cls(
            tokens=np.fromiter(chain.from_iterable(documents), np.uint32),
            offsets=np.cumsum([0, *lengths], dtype=np.int64),
            scored=None if scored is None else np.fromiter(chain.from_iterable(scored), bool),
        )


@dataclass(frozen=True, eq=False)
class TokenStore:
    folder: Path
    train: dict[str, TokenizedDocuments]
    validation: dict[str, TokenizedDocuments]
    """By language, like `train`. A language with too little text has no entry."""
    fingerprint: str
    """A hash of the tokens, their documents, splits and languages."""
    report: dict[str, Any]
    """What was read, kept and dropped, as `jaxlm prepare --json` prints it."""
    has_chats: bool = False
    start_id: int | None = None
    """The token that opens its raw text."""

    def validation_texts(self, language: str) -> list[str]:
        """The cleaned text of each document or chat of `validation[language]`."""
        opening = json.dumps({"group": language}, ensure_ascii=False)[:-1].encode() + b","
        with (self.folder / VALIDATION).open("rb") as lines, as_damage(self.folder / VALIDATION):
            return [json.loads(line)["text"] for line in lines if line.startswith(opening)]


def read_manifest(folder: Path) -> Manifest:
    if not (folder / MANIFEST).exists():
        raise UserError(f"{folder} holds no finished preparation. Run `jaxlm prepare` to make or finish it.")
    return read_record(folder / MANIFEST, "store", VERSION)


def open_store(folder: Path | str, tokenizer: Tokenizer) -> TokenStore:
    """A finished store, if this tokenizer made it and its checksums hold. Its tokens are memory-mapped."""
    folder = Path(folder).expanduser().absolute()
    manifest, starts = read_manifest(folder), identities(tokenizer)
    with as_damage(folder / MANIFEST):
        if (identity := manifest["made_from"]["tokenizer"]) not in starts:
            raise UserError(
                f"The tokens in {folder} were made by another tokenizer. "
                "Use that one, or prepare the text again."
            )
        _require_intact(folder, manifest)
        arrays, splits = _map_arrays(folder, manifest), dict[str, Any](train={}, validation={})
        for group in manifest["groups"]:
            span = slice(*group["tokens"])
            splits[group["split"]][group["group"]] = TokenizedDocuments(
                tokens=arrays[TOKENS][span],
                offsets=np.concatenate([[0], np.cumsum(arrays[LENGTHS][slice(*group["documents"])])]),
                scored=arrays[SCORED][span] if group["has_prompts"] else None,
                text_bytes=int(group["text_bytes"]),
                paired=group.get("paired", False),
            )
        about = {key: manifest[key] for key in ("fingerprint", "report", "has_chats")}
        return TokenStore(folder, **splits, **about, start_id=starts[identity])


def content_fingerprint(folder: Path, manifest: Manifest) -> str:
    """The store's name and its checksum: the layout, the lengths, and each group's tokens and flags."""
    arrays = _map_arrays(folder, manifest)
    spans = {
        (group["split"], group["group"], name): arrays[name][slice(*group["tokens"])]
        for group in manifest["groups"]
        for name in arrays.keys() - {LENGTHS}
    }
    with ThreadPoolExecutor() as pool:
        digests = pool.map(lambda span: hashlib.sha256(span.data).hexdigest(), spans.values())
        content = sorted(zip(spans, digests, strict=True))
    return fingerprint([manifest["groups"], fingerprint(arrays[LENGTHS].tobytes()), content])


def _map_arrays(folder: Path, manifest: Manifest) -> dict[str, np.ndarray]:
    dtypes = {TOKENS: manifest["dtype"], LENGTHS: LENGTH_DTYPE, SCORED: bool}
    if manifest["dtype"] not in ("<u2", "<u4"):
        raise ValueError(f"its tokens are of type {manifest['dtype']}")
    names = [TOKENS, LENGTHS] + [SCORED] * (SCORED in manifest["sizes"])
    return {name: np.memmap(folder / name, dtypes[name], "r") for name in names}


def _require_intact(folder: Path, manifest: Manifest) -> None:
    remedy = "Restore the store, or prepare the text again in a new folder."
    names = [TOKENS, LENGTHS, VALIDATION] + [SCORED] * (SCORED in manifest["sizes"])
    for name in names:
        if not (folder / name).is_file() or (folder / name).stat().st_size != manifest["sizes"][name]:
            raise Damaged(f"{folder / name} is missing or cut short. {remedy}")
    if manifest["validation_checksum"] not in (None, fingerprint_file(folder / VALIDATION)):
        raise Damaged(f"{folder / VALIDATION} is damaged: its checksum differs. {remedy}")
    if manifest["sizes"][TOKENS] <= ALWAYS_CHECKED_BYTES:
        found = content_fingerprint(folder, manifest)
    else:
        paths = [folder / name for name in (*names, MANIFEST)]
        found = remembered(paths, lambda: content_fingerprint(folder, manifest))
    if found != manifest["fingerprint"]:
        raise Damaged(f"The tokens in {folder} are damaged: their checksum differs. {remedy}")
