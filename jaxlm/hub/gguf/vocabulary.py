"""A tokenizer as llama.cpp would run it, if it would cut text in the same way."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from gguf import GGUFWriter, TokenType
from tokenizers import models

from jaxlm.errors import UserError
from jaxlm.tokenizers import Tokenizer
from jaxlm.tokenizers.hugging_face import FALLBACK_BYTE, HuggingFaceTokenizer
from jaxlm.tokenizers.merges import own_merges
from jaxlm.tokenizers.patterns import PATTERNS, SPLITS, for_oniguruma
from jaxlm.tokenizers.sentence_piece import SentencePieceTokenizer

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CL100K = for_oniguruma(PATTERNS["cl100k_base"])
# The splits that a tokenizer makes in turn → llama.cpp's name for them. It only approximates o200k_base's
# and Tekken's patterns, and cuts marks and capitals otherwise, so those are not here.
PRE_TOKENIZERS = {
    (_GPT2,): "gpt-2",
    (for_oniguruma(PATTERNS["gpt2"]),): "gpt-2",
    (r"\p{N}", _GPT2): "smollm",
    SPLITS["llama3"]: "dbrx",
    (_CL100K,): "dbrx",
    (*SPLITS["bloom"], r"\p{N}"): "viking",
    **{SPLITS[name]: name for name in ("qwen2", "qwen35", "deepseek-v3", "bloom", "superbpe")},
}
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
    """The unusual texts that llama.cpp cuts otherwise, as it does for the published model."""

    def write(self, writer: GGUFWriter, rows: int) -> None:
        pieces = [self.pieces.get(id, (f"[PAD{id}]", TokenType.UNUSED)) for id in range(rows)]
        writer.add_tokenizer_model("gpt2" if self.pre_tokenizer else "llama")
        writer.add_tokenizer_pre(self.pre_tokenizer or "default")
        writer.add_token_list([piece for piece, _ in pieces])
        writer.add_token_types([int(kind) for _, kind in pieces])
        writer.add_add_space_prefix(self.adds_space)
        if self.pre_tokenizer:
            writer.add_token_merges(self.merges or ["no merges"])  # it needs one, and this never applies
        else:
            writer.add_token_scores([self.scores.get(id, 0.0) for id in range(rows)])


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
    for token in description["added_tokens"]:
        if not token["special"] and (token["lstrip"] or token["rstrip"] or token["single_word"]):
            _refuse(f"its added token {token['content']!r} has rules for the text round it")
    if "ByteLevel" in converted.decoding_steps:
        return _from_byte_level(converted, description)
    if not model["byte_fallback"]:
        _refuse("it neither works on bytes nor falls back on them")
    return _from_byte_fallback(converted, description)


def _refuse(cause: str, remedy: str = _RETRAIN) -> NoReturn:
    raise UserError(f"llama.cpp would cut text otherwise than this tokenizer does, since {cause}. {remedy}")


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    if stage and stage["type"] == "Sequence":
        return [
            step for part in stage.get("normalizers", stage.get("pretokenizers", [])) for step in _steps(part)
        ]
    return [stage] if stage else []


def _pieces(tokenizer: HuggingFaceTokenizer) -> dict[int, tuple[str, TokenType]]:
    pieces = {id: (piece, TokenType.NORMAL) for piece, id in tokenizer.pipeline.get_vocab().items()}
    for id, token in tokenizer.pipeline.get_added_tokens_decoder().items():
        pieces[id] = (token.content, TokenType.CONTROL if token.special else TokenType.USER_DEFINED)
    return pieces


def _normal(pieces: dict[int, tuple[str, TokenType]]) -> Iterable[str]:
    return (piece for piece, kind in pieces.values() if kind == TokenType.NORMAL)


def _from_byte_level(tokenizer: HuggingFaceTokenizer, description: dict[str, Any]) -> Vocabulary:
    normalizers = {step["type"] for step in _steps(description["normalizer"])}
    if normalizers - {"NFC"}:
        _refuse(f"it normalises text ({', '.join(sorted(normalizers))})")
    caveats = ["text that is not in Unicode's NFC form"] * bool(normalizers)
    pieces, merges = _pieces(tokenizer), own_merges(description)
    splits = tuple(split for step in _steps(description["pre_tokenizer"]) for split in _splits(step))
    name = PRE_TOKENIZERS.get(splits, None if merges else "gpt-2")  # with no merges, no cut matters
    if name is None:
        _refuse("it has no such pattern for words built in")
    if splits == (_CL100K,):
        caveats.append("text that ends in spaces after a line break")
    if description["model"]["ignore_merges"]:  # a word that is an entry is taken whole
        if name == "dbrx":
            name = "llama-bpe"
        else:
            by_merges = models.BPE(description["model"]["vocab"], merges).tokenize
            if lost := next((piece for piece in _normal(pieces) if len(by_merges(piece)) > 1), None):
                _refuse(f"no merges lead to its entry {lost!r}")
    return Vocabulary(pieces, name, [" ".join(merge) for merge in merges], caveats=caveats)


def _splits(step: dict[str, Any]) -> list[str]:
    """A step of the pre-tokenizer as patterns that cut round their matches."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [_GPT2] if step["use_regex"] else []
        case {"type": "Digits", "individual_digits": True}:
            return [r"\p{N}"]
        case {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": pattern}}:
            return [pattern]
        case {"type": "Split", "behavior": "Removed", "invert": True, "pattern": {"Regex": pattern}} if (
            pattern in (_GPT2, *PATTERNS.values())  # these leave nothing to remove
        ):
            return [pattern]
    _refuse(f"it has no such {step['type']} step")


def _from_byte_fallback(tokenizer: HuggingFaceTokenizer, description: dict[str, Any]) -> Vocabulary:
    """A SentencePiece model as a tokenizer.json. Each piece scores by the rank of its first merge."""
    adds_space, marks_spaces, caveats = False, False, []
    for step in _steps(description["normalizer"]) + _steps(description["pre_tokenizer"]):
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
