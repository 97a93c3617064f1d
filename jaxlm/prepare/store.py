"""The token store: every document's ids in one file, grouped by split and language."""

import hashlib
import json
import operator
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm.data.documents import TokenizedDocuments
from jaxlm.errors import UserError
from jaxlm.progress import progress_bar
from jaxlm.storage import Damaged, as_damage, fingerprint, fingerprint_file, read_record
from jaxlm.storage.migrations import store_1_start_id
from jaxlm.storage.places import Bucket, Place, place_at
from jaxlm.storage.ranges import RangedArray, view
from jaxlm.tokenizers import Tokenizer, start_id

MANIFEST, VERSION = "store.json", 2
TOKENS, LENGTHS, SCORED, VALIDATION = "tokens.bin", "lengths.bin", "scored.bin", "validation.jsonl"
STORE_FILES = (TOKENS, LENGTHS, SCORED, VALIDATION)
LENGTH_DTYPE = np.dtype("<i8")
# A larger store is read through only once on a machine, and again when one of its files is touched.
ALWAYS_CHECKED_BYTES = 1 << 30
HASHED_AT_ONCE = 1 << 22

REMEDY = "Restore the store, or prepare the text again in a new folder."

Manifest = dict[str, Any]
Arrays = dict[str, Any]
"""By file: a NumPy array, which may be mapped, or a `RangedArray`."""


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


def tokenizer_identity(tokenizer: Tokenizer) -> str:
    """A hash of how it encodes and frames documents, in which a base model and its chat model may differ."""
    return _identity(tokenizer, start_id(tokenizer))


def _identity(tokenizer: Tokenizer, start: int | None) -> str:
    return fingerprint([tokenizer.fingerprint, start, tokenizer.eos_id, tokenizer.chat_template])


def matching_starts(identity: str, tokenizer: Tokenizer) -> list[int | None]:
    """The start token with which this tokenizer has a store's `identity`, in a list. Empty for another's."""
    starts = start_id(tokenizer), store_1_start_id(tokenizer.bos_id, tokenizer.eos_id)
    return [start for start in starts if _identity(tokenizer, start) == identity]


@dataclass(frozen=True, eq=False)
class TokenStore:
    place: Place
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

    @property
    def folder(self) -> Path:
        """For a store in a bucket, a temporary folder that holds only its record and its held-out text."""
        return self.place.path

    def validation_texts(self, language: str) -> list[str]:
        """The cleaned text of each document or chat of `validation[language]`."""
        opening = json.dumps({"group": language}, ensure_ascii=False)[:-1].encode() + b","
        with (self.folder / VALIDATION).open("rb") as lines, as_damage(self.folder / VALIDATION):
            return [json.loads(line)["text"] for line in lines if line.startswith(opening)]


def read_manifest(folder: Path) -> Manifest:
    return fetch_manifest(Place(folder))


def fetch_manifest(place: Place) -> Manifest:
    if not place.exists(MANIFEST):
        raise UserError(f"{place} holds no finished preparation. Run `jaxlm prepare` to make or finish it.")
    return read_record(place.fetch(MANIFEST), "store", VERSION)


def open_store(folder: Path | str, tokenizer: Tokenizer, verify: bool = True) -> TokenStore:
    """A finished store, if this tokenizer made it and its checksums hold. Its tokens are read on demand.

    The folder may be a URL. Without `verify`, the tokens' checksum is left to someone else.
    """
    place = place_at(folder)
    manifest = fetch_manifest(place)
    with as_damage(f"{place}/{MANIFEST}"):
        starts = matching_starts(manifest["made_from"]["tokenizer"], tokenizer)
        if not starts:
            raise UserError(
                f"The tokens in {place} were made by another tokenizer. "
                "Use that one, or prepare the text again."
            )
        _require_files(place, manifest)
        arrays, splits = _open_arrays(place, manifest), dict[str, Any](train={}, validation={})
        if verify:
            _require_fingerprint(place, manifest, arrays)
        for group in manifest["groups"]:
            # Held-out tokens are few, and every validation reads them all.
            span, take = slice(*group["tokens"]), view if group["split"] == "train" else operator.getitem
            splits[group["split"]][group["group"]] = TokenizedDocuments(
                tokens=take(arrays[TOKENS], span),
                offsets=np.concatenate([[0], np.cumsum(arrays[LENGTHS][slice(*group["documents"])])]),
                scored=take(arrays[SCORED], span) if group["has_prompts"] else None,
                text_bytes=int(group["text_bytes"]),
                paired=group.get("paired", False),
            )
        about = {key: manifest[key] for key in ("fingerprint", "report", "has_chats")}
        return TokenStore(place, **splits, **about, start_id=starts[0])


def publish_store(bucket: Bucket) -> None:
    """Upload the store in the bucket's copy, whose tokens have been verified. The manifest marks it whole."""
    manifest = read_manifest(bucket.path)
    bucket.publish(*STORE_FILES)
    bucket.publish(MANIFEST)
    bucket.remembered([*_files(manifest), MANIFEST], lambda: manifest["fingerprint"])


def content_fingerprint(folder: Path, manifest: Manifest) -> str:
    """The store's name and its checksum: the layout, the lengths, and each group's tokens and flags."""
    return _fingerprint(manifest, _open_arrays(Place(folder), manifest))


def _fingerprint(manifest: Manifest, arrays: Arrays) -> str:
    spans = {
        (group["split"], group["group"], name): view(arrays[name], slice(*group["tokens"]))
        for group in manifest["groups"]
        for name in arrays.keys() - {LENGTHS}
    }
    with (
        progress_bar("Checking the tokens", sum(map(len, spans.values()))) as advance,
        ThreadPoolExecutor(8) as pool,
    ):
        digests = pool.map(lambda span: _digest(span, advance), spans.values())
        content = sorted(zip(spans, digests, strict=True))
    return fingerprint([manifest["groups"], fingerprint(arrays[LENGTHS].tobytes()), content])


def _digest(array: np.ndarray | RangedArray, advance: Callable[[int], None]) -> str:
    digest = hashlib.sha256()
    for start in range(0, len(array), HASHED_AT_ONCE):
        piece = array[start : start + HASHED_AT_ONCE]
        digest.update(piece.data)
        advance(len(piece))
    return digest.hexdigest()


def _files(manifest: Manifest) -> list[str]:
    return [TOKENS, LENGTHS, VALIDATION] + [SCORED] * (SCORED in manifest["sizes"])


def _open_arrays(place: Place, manifest: Manifest) -> Arrays:
    dtypes = {TOKENS: manifest["dtype"], LENGTHS: LENGTH_DTYPE, SCORED: bool}
    if manifest["dtype"] not in ("<u2", "<u4"):
        raise ValueError(f"its tokens are of type {manifest['dtype']}")
    arrays = {name: place.array(name, dtypes[name]) for name in _files(manifest) if name in dtypes}
    return arrays | {LENGTHS: arrays[LENGTHS][:]}  # sequences are laid out from all of them


def _require_files(place: Place, manifest: Manifest) -> None:
    for name in _files(manifest):
        listed = place.describe(name)
        if not listed or listed.size != manifest["sizes"][name]:
            raise Damaged(f"{place}/{name} is missing or cut short. {REMEDY}")
    if manifest["validation_checksum"] not in (None, fingerprint_file(place.fetch(VALIDATION))):
        raise Damaged(f"{place}/{VALIDATION} is damaged: its checksum differs. {REMEDY}")


def _require_fingerprint(place: Place, manifest: Manifest, arrays: Arrays) -> None:
    if isinstance(arrays[TOKENS], RangedArray) or manifest["sizes"][TOKENS] > ALWAYS_CHECKED_BYTES:
        found = place.remembered([*_files(manifest), MANIFEST], lambda: _fingerprint(manifest, arrays))
    else:
        found = _fingerprint(manifest, arrays)
    if found != manifest["fingerprint"]:
        raise Damaged(f"The tokens in {place} are damaged: their checksum differs. {REMEDY}")
