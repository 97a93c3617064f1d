"""Any tokenizer.json, run by the `tokenizers` library."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from jaxlm.storage import fingerprint, write_text
from jaxlm.tokenizers.decoding import ByteDecoder, decoder_steps
from jaxlm.tokenizers.record import record_back_end
from jaxlm.unicode import well_formed

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
DOCUMENT_START, NAMED_TEMPLATES, UNEMBEDDED = "document_start", "named_chat_templates", "unembedded_tokens"


class HuggingFaceTokenizer:
    """A `tokenizers` pipeline with the `settings` of its tokenizer_config.json.

    Those hold the tokens that fill `ROLES`, the default `chat_template` and any `NAMED_TEMPLATES`, and
    `DOCUMENT_START` where raw text opens with another token than the roles imply.
    """

    def __init__(self, pipeline: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
        # Saved truncation, padding and dropout would silently change every count.
        pipeline.no_truncation()
        pipeline.no_padding()
        if isinstance(pipeline.model, tokenizers.models.BPE):
            pipeline.model.dropout = None
        pipeline.encode_special_tokens = True
        self.pipeline = pipeline
        self.settings = dict(settings)

        roles = {role: pipeline.token_to_id(settings[role]) for role in ROLES if settings.get(role)}
        special = {token.content for token in pipeline.get_added_tokens_decoder().values() if token.special}
        named = [settings[role] for role, id in roles.items() if id is not None]
        pipeline.add_special_tokens([token for token in named if token not in special])
        self._added = pipeline.get_added_tokens_decoder()
        self.control_tokens = {
            token.content: id for id, token in sorted(self._added.items()) if token.special
        }
        self._control_ids = frozenset(self.control_tokens.values())
        self.bos_id: int | None = roles.get("bos_token", roles.get("cls_token"))
        self.eos_id: int | None = roles.get("eos_token", roles.get("sep_token"))
        self.pad_id: int | None = roles.get("pad_token")
        self.chat_template: str | None = settings.get("chat_template")

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), (self.pipeline, self.settings)

    def description(self) -> dict[str, Any]:
        """The content of tokenizer.json."""
        return json.loads(self.pipeline.to_str())

    @cached_property
    def vocab_size(self) -> int:
        return max(self.pipeline.get_vocab().values()) + 1

    @cached_property
    def unassigned_ids(self) -> Sequence[int]:
        return sorted(set(range(self.vocab_size)).difference(self.pipeline.get_vocab().values()))

    @cached_property
    def unk_id(self) -> int | None:
        # Asked of the model, since configs name an unknown token even where none can come out.
        if isinstance(self.pipeline.model, tokenizers.models.Unigram):
            return self.description()["model"]["unk_id"]
        token = self.pipeline.model.unk_token
        return self.pipeline.token_to_id(token) if token else None

    @cached_property
    def fingerprint(self) -> str:
        description = self.description()
        steps = [description[step] for step in ("normalizer", "pre_tokenizer", "model")]
        added = [(token["id"], token["content"], token["special"]) for token in description["added_tokens"]]
        # No text gives these, so dropping them leaves the tokenizer's identity as it was.
        added += [(id, token, True) for token, id in self.settings.get(UNEMBEDDED, {}).items()]
        return fingerprint([steps, added])

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        texts = [well_formed(text) for text in texts]
        encoded = [each.ids for each in self.pipeline.encode_batch_fast(texts, add_special_tokens=False)]
        return [
            ids if self._control_ids.isdisjoint(ids) else self._without_control_ids(text, ids)
            for text, ids in zip(texts, encoded, strict=True)
        ]

    def _without_control_ids(self, text: str, ids: list[int]) -> list[int]:
        found = self._control_ids.intersection(ids)
        if all(id == self.unk_id and self._added[id].content not in text for id in found):
            return ids
        encoding = self.pipeline.encode(text, add_special_tokens=False)
        pieces = zip(encoding.ids, encoding.offsets, strict=True)
        return [plain for id, (start, end) in pieces for plain in self.as_text(id, text[start:end])]

    def as_text(self, id: int, source: str) -> list[int]:
        """`[id]`, or the ids that spell it if the model matched text as a control token, as Unigram can."""
        if id not in self._control_ids or (id == self.unk_id and self._added[id].content not in source):
            return [id]
        return [
            token.id for letter in self._added[id].content for token in self.pipeline.model.tokenize(letter)
        ]

    def frame(self, ids: Sequence[int], pair: Sequence[int] | None = None) -> list[int]:
        # The post-processor takes encodings, so it frames placeholders that are then swapped for the ids.
        texts = {-1: ids} if pair is None else {-1: ids, -2: pair}
        placeholders = [tokenizers.Encoding() for _ in texts]
        for index, placeholder in enumerate(placeholders):
            placeholder.pad(1, pad_id=self.vocab_size + index)
        framed = self.pipeline.post_process(placeholders[0], None if pair is None else placeholders[1]).ids
        return [id for slot in framed for id in texts.get(self.vocab_size - 1 - slot, [slot])]

    @cached_property
    def decoding_steps(self) -> dict[str, dict[str, Any]]:
        """The decoder's steps by type, which tell how pieces spell their text."""
        return {step["type"]: step for step in decoder_steps(self.pipeline)}

    @cached_property
    def _decoder(self) -> ByteDecoder:
        return ByteDecoder(self.pipeline)

    def decode(self, ids: Sequence[int]) -> str:
        if {"ByteLevel", "ByteFallback"}.isdisjoint(self.decoding_steps):
            return self.pipeline.decode([int(id) for id in ids], skip_special_tokens=False)
        return self._decoder.decode(ids)

    def token_bytes(self, id: int) -> bytes:
        return self._decoder.token_bytes(int(id))

    def write_files(self, folder: Path) -> None:
        """Write tokenizer.json, and a tokenizer_config.json that transformers 4 and 5 read alike."""
        settings = dict(self.settings)
        if named := settings.pop(NAMED_TEMPLATES, None):
            templates = ({"default": self.chat_template} if self.chat_template else {}) | named
            settings["chat_template"] = [{"name": name, "template": each} for name, each in templates.items()]
        tokens = {
            key: each for key, each in settings.items() if key.endswith("_token") and isinstance(each, str)
        }
        if extra := {key: token for key, token in tokens.items() if key not in ROLES}:
            settings["extra_special_tokens"] = extra
        if getattr(self.pipeline.pre_tokenizer, "add_prefix_space", False):  # or transformers 4 turns it off
            settings["add_prefix_space"] = True
        # Under a model's own class name, transformers would replace parts of tokenizer.json with its own.
        settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
        write_text(folder / "tokenizer.json", self.pipeline.to_str())
        write_text(
            folder / "tokenizer_config.json", json.dumps(settings, ensure_ascii=False, indent=1) + "\n"
        )

    def save(self, folder: Path) -> None:
        self.write_files(folder)
        record_back_end(folder, "tokenizers")

    def to_hugging_face(self) -> "HuggingFaceTokenizer":
        return self
