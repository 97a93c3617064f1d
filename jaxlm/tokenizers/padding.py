"""Encode texts as a padded batch, with their special tokens and an attention mask."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from jaxlm.errors import UserError
from jaxlm.tokenizers.protocol import Tokenizer

LONGEST_SEQUENCE = 2**22


class PaddedRows(NamedTuple):
    ids: list[list[int]]
    attention_mask: list[list[int]]
    """1 for a real token and 0 for padding. It comes from lengths, since the pad id may also be real."""


def encode_padded(
    tokenizer: Tokenizer,
    texts: Sequence[str],
    pairs: Sequence[str] | None = None,
    *,
    frame: bool = True,
    length: int | None = None,
    side: Literal["left", "right"] = "right",
) -> PaddedRows:
    """Each text, with its pair if any, padded to `length` or to the longest. Nothing is cut."""
    if pairs is not None and len(pairs) != len(texts):
        raise UserError(f"There are {len(texts)} texts but {len(pairs)} pairs. Give one pair for each text.")
    if side not in ("left", "right"):
        raise UserError(f"Cannot pad on the side {side!r}. Choose left or right.")
    if length is not None and length > LONGEST_SEQUENCE:
        raise UserError(f"Cannot pad to {length:,} tokens. Give a length of at most {LONGEST_SEQUENCE:,}.")
    seconds = [None] * len(texts) if pairs is None else tokenizer.encode_batch(pairs)
    sequences = [
        tokenizer.frame(first, second) if frame else first + (second or [])
        for first, second in zip(tokenizer.encode_batch(texts), seconds, strict=True)
    ]
    longest = max(map(len, sequences), default=0)
    width = longest if length is None else length
    if longest > width:
        raise UserError(f"A text takes {longest:,} tokens, more than {width:,}. Pad to at least {longest:,}.")

    def padded(ids: list[int], filler: int) -> list[int]:
        padding = [filler] * (width - len(ids))
        return padding + ids if side == "left" else ids + padding

    pad_id = next(id for id in (tokenizer.pad_id, tokenizer.eos_id, 0) if id is not None)
    masks = [padded([1] * len(ids), 0) for ids in sequences]
    return PaddedRows([padded(ids, pad_id) for ids in sequences], masks)
