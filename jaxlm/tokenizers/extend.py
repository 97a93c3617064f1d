"""Teaching a BPE tokenizer further entries, while every old id keeps its meaning."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from fontTools import unicodedata
from tokenizers import models

from jaxlm.errors import UserError
from jaxlm.tokenizers.characters import dearer_after_a_space, is_split, with_characters
from jaxlm.tokenizers.hugging_face import FALLBACK_BYTE, HuggingFaceTokenizer
from jaxlm.tokenizers.merges import MergeLearner, own_merges, with_merges
from jaxlm.tokenizers.protocol import Tokenizer
from jaxlm.tokenizers.sentence_piece import SentencePieceTokenizer
from jaxlm.tokenizers.text import Stream, character_counts

MOST_NEW_ENTRIES = 2**17
"""The limit where no size is given."""
LONGEST_PIECE = 16
"""In characters: SentencePiece's default, for a base of its kind that no longer states one."""


def extend_tokenizer(
    base: Tokenizer, texts: Stream, vocab_size: int | None = None, min_count: int = 1
) -> Tokenizer:
    """Add the commonest characters and merges, up to `vocab_size`, that occur at least `min_count` times.

    Characters are made whole first, and merges join only whole characters. So few entries are mere steps
    towards others, and none holds parts of two characters.
    """
    old = base.to_hugging_face()
    if not isinstance(old.pipeline.model, models.BPE) or not (
        {"ByteLevel", "ByteFallback"} & old.decoding_steps.keys()
    ):
        raise UserError(
            "Only a BPE tokenizer that works on bytes, or falls back on them, can be extended. "
            "Choose such a base, or train a new tokenizer."
        )
    if vocab_size is not None and vocab_size <= base.vocab_size:
        raise UserError(
            f"The base already has {base.vocab_size:,} entries, and the vocabulary size is the new total. "
            f"For {vocab_size:,} more, give {base.vocab_size + vocab_size:,}."
        )
    longest = base.longest_piece if isinstance(base, SentencePieceTokenizer) else LONGEST_PIECE
    size = vocab_size or base.vocab_size + MOST_NEW_ENTRIES
    counts = {
        character: count
        for character, count in character_counts(texts()).items()
        if count >= min_count and is_split(old, character)
    }
    characters = list(counts) if vocab_size is None else _commonest(old, texts, counts, size, longest)
    new = _with_characters_that_fit(old, characters, size)
    new = with_merges(new, _learner(new, longest).by_frequency(texts, size - new.vocab_size, min_count))
    if isinstance(base, SentencePieceTokenizer):
        return base.with_pieces(
            [str(new.pipeline.id_to_token(id)) for id in range(old.vocab_size, new.vocab_size)]
        )
    return new


def _commonest(
    base: HuggingFaceTokenizer, texts: Stream, counts: Mapping[str, int], size: int, longest: int
) -> list[str]:
    """The characters that earn a place when they compete with merges, by frequency, for the room."""
    room = size - base.vocab_size
    characters = list(counts)[:room]
    if not characters:
        return []
    learner = _learner(trial := with_characters(base, characters), longest)
    learner.by_frequency(texts, room)
    # An entry for a character's first bytes comes just before the first character that needs it.
    entries: list[tuple[int, str]] = [(count, "") for count in learner.counts(texts)]
    steps = 0
    for id in range(base.vocab_size, trial.vocab_size):
        if (character := trial.token_bytes(id).decode(errors="ignore")) in counts:
            entries += [(counts[character], "")] * steps + [(counts[character], character)]
        steps = 0 if character else steps + 1
    entries.sort(key=lambda entry: -entry[0])
    return [character for _, character in entries[:room] if character]


def _with_characters_that_fit(
    base: HuggingFaceTokenizer, characters: list[str], size: int
) -> HuggingFaceTokenizer:
    rare: list[str] = []
    while True:
        extended = with_characters(base, characters + rare)
        if (excess := extended.vocab_size - size) > 0:
            characters, rare = characters[:-excess], []
        elif dearer := [each for each in dearer_after_a_space(base, extended) if each not in rare]:
            rare += dearer
        else:
            return extended


def _learner(tokenizer: HuggingFaceTokenizer, longest: int) -> MergeLearner:
    if "ByteLevel" in tokenizer.decoding_steps:  # its pattern holds all of its rules for cutting
        return MergeLearner(tokenizer, lambda left, right: bool(_whole(left) and _whole(right)))
    return MergeLearner(
        tokenizer, _in_one_word, lambda piece: len(piece) <= longest and not FALLBACK_BYTE.search(piece)
    )


def _whole(data: bytes) -> str:
    """The text, or nothing if it holds part of a character."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return ""


def _in_one_word(left: bytes, right: bytes) -> bool:
    """SentencePiece's strictest rules, which show only in its pieces: a space opens a word, a digit stands
    alone, and a word is in one script.
    """
    before, after = _whole(left)[-1:], _whole(right)[:1]
    if not before or not after or after.isspace() or before.isdigit() or after.isdigit():
        return False
    if _script(after) == "Zinh" or left == b" ":  # a combining mark takes its letter's script
        return True
    scripts = [script for character in _whole(left) if (script := _script(character)) != "Zinh"]
    return not before.isspace() and scripts[-1:] in ([], [_script(after)])


@cache
def _script(character: str) -> str:
    script = unicodedata.script(character)
    return "Hani" if script in ("Hira", "Kana") or character == "ー" else script


def new_token_pieces(base: Tokenizer, extended: Tokenizer) -> dict[int, list[int]]:
    """For each id that `extended` adds, the ids that `base` needs for the same text."""
    if base.fingerprint == extended.fingerprint:
        return {}
    old, new = base.to_hugging_face(), extended.to_hugging_face()
    if old.fingerprint != new.fingerprint and (difference := _difference(old, new)):
        raise UserError(
            f"The tokenizer is not an extension of the model's own: {difference}. "
            "Make one with `jaxlm train-tokenizer --extend`."
        )
    added = new.pipeline.get_added_tokens_decoder()
    return {
        id: base.encode(added[id].content)
        if id in added
        else [token.id for token in old.pipeline.model.tokenize(new.pipeline.id_to_token(id))]
        for id in range(old.vocab_size, new.vocab_size)
    }


def _difference(old: HuggingFaceTokenizer, new: HuggingFaceTokenizer) -> str | None:
    """The first way in which `new` is more than `old` with further entries, merges and added tokens."""
    vocabulary = new.pipeline.get_vocab()
    for piece, id in sorted(old.pipeline.get_vocab().items(), key=lambda item: item[1]):
        if vocabulary.get(piece) != id:
            return f"id {id} is no longer {piece!r}"
    added = new.pipeline.get_added_tokens_decoder()
    if old.pipeline.get_added_tokens_decoder().keys() - added or old.unassigned_ids != new.unassigned_ids:
        return "its control or added tokens differ"
    before, after = old.description(), new.description()
    entries = [piece for piece, id in vocabulary.items() if id >= old.vocab_size and id not in added]
    if before["model"]["type"] != "BPE":
        return "only BPE can be extended" if entries or _cutting(before) != _cutting(after) else None
    if _cutting(before) != _cutting(after) or not set(own_merges(before)) <= set(own_merges(after)):
        return "it cuts or merges text in another way"
    for piece in entries:
        if not old.pipeline.model.tokenize(piece):
            return f"the model's own cannot spell {piece!r}"
    return None


def _cutting(description: dict[str, Any]) -> list[Any]:
    options = {key: value for key, value in description["model"].items() if key not in ("vocab", "merges")}
    return [description["normalizer"], description["pre_tokenizer"], options]
