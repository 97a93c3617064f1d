"""The `Tokenizer` protocol, which every back end implements."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from jaxlm.tokenizers.hugging_face import DOCUMENT_START, HuggingFaceTokenizer


class Tokenizer(Protocol):
    """Text to ids and back. Picklable, so that worker processes can take one."""

    @property
    def vocab_size(self) -> int:
        """One past the largest id."""

    @property
    def bos_id(self) -> int | None: ...

    @property
    def eos_id(self) -> int | None: ...

    @property
    def unk_id(self) -> int | None: ...

    @property
    def pad_id(self) -> int | None: ...

    @property
    def chat_template(self) -> str | None:
        """The Jinja template that lays out a conversation, if the tokenizer came with one."""

    @property
    def control_tokens(self) -> dict[str, int]:
        """Special tokens by their spelling. `encode` never yields one from text that spells it."""

    @property
    def unassigned_ids(self) -> Sequence[int]:
        """Ids below `vocab_size` that stand for nothing."""

    @property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give equal ids; survives `save` and loading."""

    def encode(self, text: str) -> list[int]:
        """The text as given: no special tokens, truncation or padding."""

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]: ...

    def frame(self, ids: Sequence[int], pair: Sequence[int] | None = None) -> list[int]:
        """Add the special tokens that the model expects round one text's ids, or a pair's."""

    def decode(self, ids: Sequence[int]) -> str:
        """Control tokens are spelt out, and bytes that form no character become U+FFFD."""

    def token_bytes(self, id: int) -> bytes:
        """The bytes that one token stands for, which may be part of a character."""

    def save(self, folder: Path) -> None:
        """Write all that `load_tokenizer(folder)` needs, offline."""

    def to_hugging_face(self) -> HuggingFaceTokenizer:
        """The same tokenizer as the `tokenizers` library would hold it."""


def start_id(tokenizer: Tokenizer) -> int | None:
    """The token that opens raw text: `document_start` if one is set, else the start or the end token."""
    if isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.settings.get(DOCUMENT_START):
        return tokenizer.pipeline.token_to_id(str(tokenizer.settings[DOCUMENT_START]))
    return tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id


def without_document_start(tokenizer: Tokenizer) -> Tokenizer:
    """The same tokenizer, opening raw text with its start or end token even where those mark a turn."""
    if isinstance(tokenizer, HuggingFaceTokenizer) and DOCUMENT_START in tokenizer.settings:
        settings = {key: value for key, value in tokenizer.settings.items() if key != DOCUMENT_START}
        return HuggingFaceTokenizer(tokenizer.pipeline, settings)
    return tokenizer


def after_start(bos_id: int | None, ids: Sequence[int], pair: Sequence[int] | None) -> list[int]:
    """The default `frame`: the start token, if any, before each text."""
    start = [] if bos_id is None else [bos_id]
    return [*start, *ids] + ([] if pair is None else [*start, *pair])
