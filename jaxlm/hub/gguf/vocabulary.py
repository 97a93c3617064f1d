"""A tokenizer as a GGUF vocabulary, and back. One that llama.cpp would run otherwise is refused."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import tokenizers
from gguf import GGUFWriter, TokenType
from tokenizers import AddedToken, models, normalizers

from jaxlm.errors import UserError
from jaxlm.hub.gguf.patterns import GPT2, PRE_TOKENIZERS, SPLITS_BY_NAME, TAKE_WHOLE_WORDS, PreTokenizer
from jaxlm.hub.layer_settings import unsupported
from jaxlm.tokenizers import Tokenizer
from jaxlm.tokenizers.byte_level import byte_level
from jaxlm.tokenizers.decoding import FALLBACK_BYTE, flat_steps
from jaxlm.tokenizers.hugging_face import HuggingFaceTokenizer
from jaxlm.tokenizers.merges import own_merges
from jaxlm.tokenizers.patterns import PATTERNS
from jaxlm.tokenizers.sentence_piece import SentencePieceTokenizer, piece_decoder, scored_bpe

# If a model's name matches, llama.cpp drops the blanks after each added token but these, as Phi-3 does.
_PHI3_NAME, _PHI3_UNSTRIPPED = re.compile(r"(phi)-?(3)", re.IGNORECASE), {"<unk>", "<s>", "<|endoftext|>"}
_RETRAIN = "Train with a tokenizer of a BPE kind and the default pattern, or export a folder."


@dataclass(frozen=True)
class Vocabulary:
    pieces: dict[int, tuple[str, TokenType]]
    pre_tokenizer: str | None = None
    """For byte-level BPE, which has `merges`. SentencePiece's kind has `scores` in their place."""
    merges: list[str] = field(default_factory=list)
    scores: dict[int, float] = field(default_factory=dict)
    adds_space: bool = False
    caveats: list[str] = field(default_factory=list)
    """The unusual texts that llama.cpp splits otherwise, as it does for the published model."""
    strips_like_phi3: bool = False

    def write(self, writer: GGUFWriter, size: int, name: str) -> None:
        writer.add_name(_PHI3_NAME.sub(r"\1 \2", name) + " (phi3 tokens)" * self.strips_like_phi3)
        pieces = [self.pieces.get(id, (f"[PAD{id}]", TokenType.UNUSED)) for id in range(size)]
        writer.add_tokenizer_model("gpt2" if self.pre_tokenizer else "llama")
        writer.add_tokenizer_pre(self.pre_tokenizer or "default")
        writer.add_token_list([piece for piece, _ in pieces])
        writer.add_token_types([int(kind) for _, kind in pieces])
        writer.add_add_space_prefix(self.adds_space)
        if self.pre_tokenizer:
            writer.add_token_merges(self.merges or ["no merges"])  # it needs one, and this never applies
        else:
            writer.add_token_scores([self.scores.get(id, 0.0) for id in range(size)])


def gguf_vocabulary(tokenizer: Tokenizer) -> Vocabulary:
    if isinstance(tokenizer, SentencePieceTokenizer):
        return _from_sentence_piece(tokenizer.proto())
    converted = tokenizer.to_hugging_face()
    description = converted.description()
    model = description["model"]
    if model["type"] != "BPE":
        _refuse(f"it is of the kind {model['type']}")
    if model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        _refuse("it marks where words go on or end")
    added = description["added_tokens"]
    stripping = {token["content"] for token in added if token["lstrip"] or token["rstrip"]}
    like_phi3 = "</s>" in stripping and {token["content"] for token in added} - stripping == _PHI3_UNSTRIPPED
    for token in added:
        if not token["special"] and (
            token["single_word"] or (token["content"] in stripping and not like_phi3)
        ):
            _refuse(f"its added token {token['content']!r} has rules for the text round it")
    _require_plain_decoder(description)
    _require_no_overlaps(converted)
    is_byte_level = "ByteLevel" in converted.decoding_steps
    if not (is_byte_level or model["byte_fallback"]):
        _refuse("it neither works on bytes nor falls back on them")
    vocabulary = (_from_byte_level if is_byte_level else _from_byte_fallback)(converted, description)
    if stripping and not like_phi3:
        return replace(vocabulary, caveats=[*vocabulary.caveats, f"blanks beside {min(stripping)}"])
    return replace(vocabulary, strips_like_phi3=like_phi3)


def read_pipeline(stated: dict[str, Any]) -> tokenizers.Tokenizer:
    """The tokenizer that llama.cpp makes of a file's `tokenizer.ggml` keys."""
    pieces, kinds = stated["tokens"], stated["token_type"]
    ids = {piece: id for id, piece in enumerate(pieces) if kinds[id] != TokenType.UNUSED}
    name = stated.get("pre")
    pairs = (merge.partition(" ")[::2] for merge in stated.get("merges", ()))
    merges = [(left, right) for left, right in pairs if {left, right, left + right} <= ids.keys()]
    if stated["model"] == "gpt2" and name in SPLITS_BY_NAME:
        pipeline = byte_level(
            models.BPE(ids, merges, ignore_merges=name in TAKE_WHOLE_WORDS), *SPLITS_BY_NAME[name]
        )
    elif stated["model"] in ("llama", "gemma4"):
        has_scores = stated["model"] == "llama"
        adds_space = has_scores and stated.get("add_space_prefix", True)
        unknown = pieces[kinds.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in kinds else None
        pipeline = tokenizers.Tokenizer(
            scored_bpe(ids, stated["scores"], unknown, byte_fallback=True)
            if has_scores
            else models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        )
        prefix = [normalizers.Prepend("▁")] if adds_space else []
        pipeline.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
        pipeline.decoder = piece_decoder(adds_space)
    else:
        key = "pre" if stated["model"] == "gpt2" else "model"
        raise unsupported(f"tokenizer.ggml.{key}", stated.get(key), "Use the model's Hugging Face folder")
    is_special = {TokenType.CONTROL: True, TokenType.UNKNOWN: True, TokenType.USER_DEFINED: False}
    added = [(piece, is_special[kinds[id]]) for piece, id in ids.items() if kinds[id] in is_special]
    stripping = ids.keys() - _PHI3_UNSTRIPPED if _PHI3_NAME.search(stated.get("general.name", "")) else set()
    pipeline.add_tokens(
        [
            AddedToken(piece, special=special, normalized=False, rstrip=piece in stripping)
            for piece, special in added
        ]
    )
    return pipeline


def _refuse(cause: str, remedy: str = _RETRAIN) -> NoReturn:
    raise UserError(f"llama.cpp would split text otherwise than this tokenizer does, since {cause}. {remedy}")


def _require_plain_decoder(description: dict[str, Any]) -> None:
    for step in flat_steps(description["decoder"]):
        match step:
            case {"type": "ByteLevel" | "ByteFallback" | "Fuse"} | {"type": "Metaspace", "replacement": "▁"}:
                pass
            case {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}:
                pass
            case {"type": "Strip", "content": " ", "start": 0 | 1, "stop": 0}:
                pass
            case _:
                raise UserError(
                    f"llama.cpp lacks this tokenizer's {step['type']} decoder step. Export a folder."
                )


def _require_no_overlaps(tokenizer: HuggingFaceTokenizer) -> None:
    """Where two added tokens overlap, `tokenizers` takes the leftmost, and llama.cpp the longest."""
    tokens = tokenizer.pipeline.get_added_tokens_decoder().items()
    added = {
        id: token.content for id, token in tokens if not token.special and token.content.strip().strip("▁")
    }
    by_prefix = defaultdict(list)
    for token in added.values():
        for end in range(1, len(token)):
            by_prefix[token[:end]].append(token)
    for left in added.values():
        for start in range(1, len(left)):
            for right in by_prefix.get(left[start:], ()):
                size, text = len(right.encode()), left[:start] + right
                if size < len(left.encode()):
                    continue
                found = [added[id] for id in tokenizer.encode(text) if id in added]
                if right not in found and all(len(token.encode()) <= size for token in found):
                    remedy = (
                        "Export a folder, or add words with tokenizer.extend, which makes merges of them."
                    )
                    _refuse(f"its added tokens {left!r} and {right!r} overlap, as in {text!r}", remedy)


def _pieces(tokenizer: HuggingFaceTokenizer) -> dict[int, tuple[str, TokenType]]:
    pieces = {id: (piece, TokenType.NORMAL) for piece, id in tokenizer.pipeline.get_vocab().items()}
    for id, token in tokenizer.pipeline.get_added_tokens_decoder().items():
        pieces[id] = (token.content, TokenType.CONTROL if token.special else TokenType.USER_DEFINED)
    return pieces


def _normal(pieces: dict[int, tuple[str, TokenType]]) -> Iterable[str]:
    return (piece for piece, kind in pieces.values() if kind == TokenType.NORMAL)


def _from_byte_level(tokenizer: HuggingFaceTokenizer, description: dict[str, Any]) -> Vocabulary:
    forms = {step["type"] for step in flat_steps(description["normalizer"])}
    if forms - {"NFC"}:
        _refuse(f"it normalises text ({', '.join(sorted(forms))})")
    caveats = ["text that is not in Unicode's NFC form"] * bool(forms)
    pieces, merges = _pieces(tokenizer), own_merges(description)
    splits = tuple(split for step in flat_steps(description["pre_tokenizer"]) for split in _splits(step))
    # With no merges, no split matters.
    name, caveat = PRE_TOKENIZERS.get(splits, PreTokenizer("" if merges else "gpt-2"))
    if not name:
        _refuse("it has no such pattern for words built in")
    caveats += [caveat] if caveat else []
    takes_whole_words = description["model"]["ignore_merges"]
    name = "llama-bpe" if takes_whole_words and name == "dbrx" else name
    if takes_whole_words != (name in TAKE_WHOLE_WORDS):
        by_merges = models.BPE(description["model"]["vocab"], merges).tokenize
        if lost := next((piece for piece in _normal(pieces) if len(by_merges(piece)) > 1), None):
            _refuse(f"no merges lead to its entry {lost!r}")
    return Vocabulary(pieces, name, [" ".join(merge) for merge in merges], caveats=caveats)


def _splits(step: dict[str, Any]) -> list[str]:
    """A step of the pre-tokenizer as patterns that split round their matches."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [GPT2] if step["use_regex"] else []
        case {"type": "Digits", "individual_digits": True}:
            return [r"\p{N}"]
        case {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": pattern}}:
            return [pattern]
        case {"type": "Split", "behavior": "Removed", "invert": True, "pattern": {"Regex": pattern}} if (
            pattern in (GPT2, *PATTERNS.values())  # these leave nothing to remove
        ):
            return [pattern]
    _refuse(f"it has no such {step['type']} step")


def _from_byte_fallback(tokenizer: HuggingFaceTokenizer, description: dict[str, Any]) -> Vocabulary:
    """A SentencePiece model as a tokenizer.json. Each piece scores by the rank of its first merge."""
    adds_space, marks_spaces, caveats = False, False, []
    for step in flat_steps(description["normalizer"]) + flat_steps(description["pre_tokenizer"]):
        match step:
            case {"type": "Prepend", "prepend": "▁"}:
                adds_space = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                marks_spaces = True
            case {"type": "Metaspace", "replacement": "▁", "split": False}:
                marks_spaces = True
                if step["prepend_scheme"] != "never":
                    adds_space = True
                    caveats.append("text that opens with a space or follows a control token")
            case {"type": "Split", "pattern": {"String": " "}} if marks_spaces:
                pass  # Gemma's, which finds no space left
            case _:
                _refuse(f"it has no such {step['type']} step")
    if not marks_spaces:
        _refuse("it does not write a space as ▁")
    vocabulary, pieces = description["model"]["vocab"], _pieces(tokenizer)
    ranked = reversed(list(enumerate(own_merges(description))))
    scores = {vocabulary["".join(merge)]: -float(rank) for rank, merge in ranked}
    for id, (piece, kind) in pieces.items():
        if FALLBACK_BYTE.fullmatch(piece):
            pieces[id] = (piece, TokenType.BYTE)
        elif kind == TokenType.USER_DEFINED and "▁" in piece and id in scores:
            pieces[id] = (piece, TokenType.NORMAL)  # or llama.cpp would print the ▁
    for piece in _normal(pieces):
        parts = [token.value for token in tokenizer.pipeline.model.tokenize(piece)]
        if len(parts) == 2 and "".join(parts) == piece:
            _refuse(f"it would join {parts[0]!r} and {parts[1]!r}, for which there is no merge")
    return Vocabulary(pieces, scores=scores, adds_space=adds_space, caveats=caveats)


def _from_sentence_piece(proto: Any) -> Vocabulary:
    training, normalizing = proto.trainer_spec, proto.normalizer_spec
    needs = {
        "model_type=bpe": training.model_type == training.BPE,
        "byte_fallback=true": training.byte_fallback,
        "normalization_rule_name=identity": not normalizing.precompiled_charsmap,
        "remove_extra_whitespaces=false": not normalizing.remove_extra_whitespaces,
        "treat_whitespace_as_suffix=false": not training.treat_whitespace_as_suffix,
    }
    if lacking := [need for need, is_met in needs.items() if not is_met]:
        _refuse(f"it runs only SentencePiece models made with {' and '.join(lacking)}")
    # GGUF numbers the kinds of piece as SentencePiece does, and matches a user's symbol in the raw text.
    pieces = {
        id: (
            each.piece.replace("▁", " ") if each.type == each.USER_DEFINED else each.piece,
            TokenType(each.type),
        )
        for id, each in enumerate(proto.pieces)
    }
    has_symbols = any(kind == TokenType.USER_DEFINED for _, kind in pieces.values())
    return Vocabulary(
        pieces,
        scores={id: each.score for id, each in enumerate(proto.pieces)},
        adds_space=normalizing.add_dummy_prefix,
        caveats=["text that holds a user-defined symbol"] * (has_symbols and normalizing.add_dummy_prefix),
    )
