"""Readable labels for tokens, even for one that holds only part of a character."""

from collections.abc import Sequence
from itertools import groupby, islice

from jaxlm.tokenizers.hugging_face import HuggingFaceTokenizer
from jaxlm.tokenizers.protocol import Tokenizer

BYTE_MARKS = "¹²³⁴"


def token_labels(tokenizer: Tokenizer, ids: Sequence[int]) -> list[str]:
    """Each token's text. `猫¹²` and `猫³` share the three bytes of 猫, and `\\xe7` is a stray byte."""
    if isinstance(tokenizer, HuggingFaceTokenizer) and "WordPiece" in tokenizer.decoding_steps:
        return [tokenizer.pipeline.id_to_token(id) or "" for id in ids]  # only its ## tells where words go on
    pieces = [tokenizer.token_bytes(id) for id in ids]
    text = b"".join(pieces).decode(errors="surrogateescape")
    characters = (index for index, character in enumerate(text) for _ in _bytes(character))
    marks = (BYTE_MARKS[place] for character in text for place in range(len(_bytes(character))))

    def label(piece: bytes) -> str:
        parts = []
        for index, run in groupby(islice(characters, len(piece))):
            data, held = _bytes(text[index]), "".join(next(marks) for _ in run)
            parts.append(data.decode(errors="backslashreplace") + ("" if len(held) == len(data) else held))
        return "".join(parts)

    return [label(piece) for piece in pieces]


def _bytes(character: str) -> bytes:
    return character.encode(errors="surrogateescape")
