"""The byte tokenizer: a token for each UTF-8 byte, with no training."""

from collections.abc import Sequence
from pathlib import Path

from tokenizers import models

from jaxlm.storage import fingerprint
from jaxlm.tokenizers.byte_level import BOS, EOS, byte_level, spell, start_each_text
from jaxlm.tokenizers.hugging_face import HuggingFaceTokenizer
from jaxlm.tokenizers.protocol import after_start
from jaxlm.tokenizers.record import record_back_end
from jaxlm.unicode import well_formed

_TOKENS = [*(bytes([byte]) for byte in range(256)), BOS.encode(), EOS.encode()]


class ByteTokenizer:
    """Ids 0 to 255 are the bytes, 256 starts a document and 257 ends it."""

    vocab_size = 258
    bos_id = 256
    eos_id = 257
    unk_id = pad_id = chat_template = None
    unassigned_ids = ()
    fingerprint = fingerprint(b"bytes")

    @property
    def control_tokens(self) -> dict[str, int]:
        return {BOS: self.bos_id, EOS: self.eos_id}

    def encode(self, text: str) -> list[int]:
        return list(well_formed(text).encode())

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [self.encode(text) for text in texts]

    def frame(self, ids: Sequence[int], pair: Sequence[int] | None = None) -> list[int]:
        return after_start(self.bos_id, ids, pair)

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")

    def token_bytes(self, id: int) -> bytes:
        return _TOKENS[id] if 0 <= id < self.vocab_size else b""

    def save(self, folder: Path) -> None:
        self.to_hugging_face().write_files(folder)
        record_back_end(folder, "bytes")

    def to_hugging_face(self) -> HuggingFaceTokenizer:
        vocabulary = {spell(token): id for id, token in enumerate(_TOKENS)}
        pipeline = byte_level(models.BPE(vocabulary, []), r"[\s\S]{1,256}")
        pipeline.post_processor = start_each_text(BOS, self.bos_id)
        return HuggingFaceTokenizer(pipeline, {"bos_token": BOS, "eos_token": EOS})
