"""Run a tokenizer.json's decoder on bytes, since a token may hold only part of a character."""

import json
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import tokenizers
from tokenizers import decoders

from jaxlm.tokenizers.byte_level import unspell

FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
Step = dict[str, Any]


def decoder_steps(pipeline: tokenizers.Tokenizer) -> list[Step]:
    return flat_steps(json.loads(pipeline.decoder.__getstate__()) if pipeline.decoder else None)


def flat_steps(stage: Step | None) -> list[Step]:
    """The steps of a normaliser, pre-tokenizer or decoder, out of any sequences."""
    if stage and stage["type"] == "Sequence":
        parts = next(value for key, value in stage.items() if key != "type")
        return [step for part in parts for step in flat_steps(part)]
    return [stage] if stage else []


class ByteDecoder:
    """The library's decoder would let one stray byte spoil the whole characters beside it."""

    def __init__(self, pipeline: tokenizers.Tokenizer) -> None:
        self.pipeline, self.added = pipeline, pipeline.get_added_tokens_decoder()
        steps = decoder_steps(pipeline)
        kinds = [step["type"] for step in steps]
        # Steps act on each piece until one joins the pieces, and from then on they act on the text.
        joined = next((n + 1 for n, kind in enumerate(kinds) if kind in ("ByteLevel", "Fuse")), len(steps))
        self.piece_steps = [(step, _library_decoder([step])) for step in steps[:joined]]
        self.text_steps = steps[joined:]
        if any(step.get("prepend_scheme", "never") != "never" for step in steps[:joined]):
            self.text_steps.insert(0, {"type": "Strip", "content": " ", "start": 1, "stop": 0})
        self.finish = _library_decoder(self.text_steps)
        self.piece_bytes = cache(self._piece_bytes)

    def decode(self, ids: Sequence[int]) -> str:
        text = b"".join(map(self.piece_bytes, map(int, ids))).decode(errors="replace")
        return self.finish.decode([text]) if text and self.text_steps else text

    def token_bytes(self, id: int) -> bytes:
        """What the token adds in the middle of a text."""
        data = self._piece_bytes(id)
        for step in self.text_steps:
            if step["type"] == "Replace" and "String" in step["pattern"]:
                data = data.replace(step["pattern"]["String"].encode(), step["content"].encode())
        return data

    def _piece_bytes(self, id: int) -> bytes:
        piece = self.pipeline.id_to_token(id) or ""
        if id in self.added and self.added[id].special:
            return piece.encode()
        for step, decoder in self.piece_steps:
            match step["type"]:
                case "ByteLevel" if id not in self.added:
                    return unspell(piece)
                case "ByteFallback" if byte := FALLBACK_BYTE.fullmatch(piece):
                    return bytes.fromhex(byte[1])
                case "WordPiece":
                    piece = piece.removeprefix(step["prefix"])
                case "BPEDecoder":
                    piece = piece.replace(step["suffix"], " ")
                case "Metaspace":
                    piece = piece.replace(step["replacement"], " ")
                case "Replace" | "Strip" if piece:
                    piece = decoder.decode([piece])
        return piece.encode()


def _library_decoder(steps: list[Step]) -> decoders.Decoder:
    decoder = decoders.Sequence([])
    decoder.__setstate__(json.dumps({"type": "Sequence", "decoders": steps}).encode())
    return decoder
