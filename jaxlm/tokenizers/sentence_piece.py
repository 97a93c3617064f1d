"""SentencePiece `.model` files, run by the `sentencepiece` extra."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from jaxlm.errors import UserError
from jaxlm.storage import atomic, fingerprint
from jaxlm.tokenizers.byte_level import start_each_text
from jaxlm.tokenizers.hugging_face import HuggingFaceTokenizer
from jaxlm.tokenizers.merges import splits
from jaxlm.tokenizers.protocol import after_start
from jaxlm.tokenizers.record import record_back_end
from jaxlm.unicode import well_formed

MODEL_FILE = "sentencepiece.model"


class SentencePieceTokenizer:
    chat_template = None
    unassigned_ids = ()

    def __init__(self, model: bytes, name: str = "This file") -> None:
        try:
            import sentencepiece

            self.processor = processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        except ImportError as error:
            raise UserError(
                f"{name} is a SentencePiece model. Run: pip install sentencepiece protobuf"
            ) from error
        except RuntimeError as error:
            raise UserError(f"{name} is not a whole SentencePiece model. Fetch it again.") from error
        self.model = model
        self.fingerprint = fingerprint(model)
        self.vocab_size: int = processor.vocab_size()
        roles = (processor.bos_id(), processor.eos_id(), processor.unk_id(), processor.pad_id())
        self.bos_id, self.eos_id, self.unk_id, self.pad_id = (id if id >= 0 else None for id in roles)
        control_ids = (id for id in range(self.vocab_size) if processor.is_control(id) or id == self.unk_id)
        self.control_tokens: dict[str, int] = {processor.id_to_piece(id): id for id in control_ids}
        self.adds_space = processor.normalize("a").startswith("▁")

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), (self.model,)

    def encode(self, text: str) -> list[int]:
        return self.processor.encode(well_formed(text))

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return self.processor.encode([well_formed(text) for text in texts]) if texts else []

    def frame(self, ids: Sequence[int], pair: Sequence[int] | None = None) -> list[int]:
        return after_start(self.bos_id, ids, pair)

    def decode(self, ids: Sequence[int]) -> str:
        text = b"".join(map(self.token_bytes, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_space else text

    def token_bytes(self, id: int) -> bytes:
        if not 0 <= id < self.vocab_size:
            return b""
        piece = self.processor.id_to_piece(int(id))
        return (
            bytes.fromhex(piece[3:5]) if self.processor.is_byte(int(id)) else piece.replace("▁", " ").encode()
        )

    def save(self, folder: Path) -> None:
        with atomic(folder / MODEL_FILE) as scratch:
            scratch.write_bytes(self.model)
        record_back_end(folder, "sentencepiece")

    def proto(self) -> Any:
        """The model's protocol buffer: a copy, which may be changed."""
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

        return ModelProto.FromString(self.model)

    @property
    def longest_piece(self) -> int:
        return self.proto().trainer_spec.max_sentencepiece_length

    def with_pieces(self, pieces: Sequence[str]) -> "SentencePieceTokenizer":
        """The model with new pieces, which take the next ids and score below all the others."""
        proto = self.proto()
        score = np.float32(min(piece.score for piece in proto.pieces))
        for piece in pieces:
            score = min(score - 1, np.nextafter(score, -np.inf, dtype=np.float32))
            proto.pieces.add(piece=piece, score=score)
        proto.trainer_spec.vocab_size = len(proto.pieces)
        return SentencePieceTokenizer(proto.SerializeToString())

    def to_hugging_face(self) -> HuggingFaceTokenizer:
        return self._converted

    @cached_property
    def _converted(self) -> HuggingFaceTokenizer:
        proto = self.proto()
        training, normalizing = proto.trainer_spec, proto.normalizer_spec
        scores = {piece.piece: piece.score for piece in proto.pieces}
        piece_ids = {piece: id for id, piece in enumerate(scores)}
        symbols = [piece.piece for piece in proto.pieces if piece.type == piece.USER_DEFINED]
        if training.model_type not in (training.UNIGRAM, training.BPE) or training.treat_whitespace_as_suffix:
            raise UserError(
                "This SentencePiece model has no tokenizer.json form. Use a Unigram or BPE model."
            )
        pipeline = tokenizers.Tokenizer(
            models.Unigram(list(scores.items()), self.unk_id, training.byte_fallback)
            if training.model_type == training.UNIGRAM
            # A user-defined symbol is looked up whole.
            else scored_bpe(
                piece_ids, list(scores.values()), training.unk_piece, training.byte_fallback, bool(symbols)
            )
        )
        if symbols:  # as added tokens, each would start a new text, with its opening space
            longest_first = "|".join(map(re.escape, sorted(symbols, key=len, reverse=True)))
            pipeline.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(longest_first), "isolated")
        steps: list[normalizers.Normalizer] = []
        if normalizing.precompiled_charsmap:
            steps.append(normalizers.Precompiled(normalizing.precompiled_charsmap))
        if normalizing.remove_extra_whitespaces:
            steps.append(normalizers.Replace(tokenizers.Regex(r"\A +| +\z|(?<= ) +"), ""))
        prefix = [normalizers.Prepend("▁")] if self.adds_space else []
        pipeline.normalizer = normalizers.Sequence([*steps, *prefix, normalizers.Replace(" ", "▁")])
        pipeline.decoder = piece_decoder(self.adds_space)
        pipeline.add_special_tokens(list(self.control_tokens))
        ids = {
            "bos_token": self.bos_id,
            "eos_token": self.eos_id,
            "unk_token": self.unk_id,
            "pad_token": self.pad_id,
        }
        roles = {role: proto.pieces[id].piece for role, id in ids.items() if id is not None}
        if self.bos_id is not None:
            pipeline.post_processor = start_each_text(roles["bos_token"], self.bos_id)
        return HuggingFaceTokenizer(pipeline, roles)


def scored_bpe(
    ids: dict[str, int],
    scores: Sequence[float],
    unknown: str | None,
    byte_fallback: bool,
    ignore_merges: bool = False,
) -> models.BPE:
    """BPE from scored pieces. SentencePiece joins any neighbours that spell one, so each split is a merge."""
    ranked = sorted(ids, key=lambda piece: -scores[ids[piece]])
    merges = [merge for piece in ranked for merge in splits(piece, ids)]
    return models.BPE(
        ids,
        merges,
        unk_token=unknown,
        fuse_unk=True,
        byte_fallback=byte_fallback,
        ignore_merges=ignore_merges,
    )


def piece_decoder(adds_space: bool) -> decoders.Decoder:
    strip = [decoders.Strip(" ", left=1)] if adds_space else []
    return decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip])
