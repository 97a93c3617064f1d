"""Vocabulary expansion: further entries for a BPE tokenizer, while every old id keeps its meaning."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, partial
from typing import Any

from fontTools import unicodedata
from tokenizers import models

from jaxlm.errors import UserError
from jaxlm.tokenizers.characters import dearer_after_a_space, is_split, with_characters
from jaxlm.tokenizers.decoding import FALLBACK_BYTE
from jaxlm.tokenizers.hugging_face import HuggingFaceTokenizer
from jaxlm.tokenizers.merges import Merge, MergeLearner, own_merges, with_merges
from jaxlm.tokenizers.protocol import Tokenizer
from jaxlm.tokenizers.sentence_piece import SentencePieceTokenizer
from jaxlm.tokenizers.text import Stream, character_counts

MOST_NEW_ENTRIES = 2**17
"""The limit where no size is given."""
LONGEST_PIECE = 16
"""In characters: SentencePiece's default, for a base of its kind that no longer states one."""
SMALLEST_SAMPLE, CHARACTERS_PER_ENTRY = 2_000_000, 1000
"""A sample has at least the first number of characters, and at most the second for each new entry."""
SAMPLED_COUNT = 50
"""How often a sample needs to hold an entry that occurs `min_count` times in the whole text."""


def extend_tokenizer(
    base: Tokenizer, texts: Stream, vocab_size: int | None = None, min_count: int = 1, sample: bool = True
) -> Tokenizer:
    """Add the commonest characters and merges, up to `vocab_size`, that occur at least `min_count` times.

    Characters are made whole first, and merges join only whole characters. So few entries are mere steps
    towards others, and none holds parts of two characters. With `sample`, a large text is counted
    from a sample of it.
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
    room = size - base.vocab_size
    if sample:
        share = _sample_share(sum(map(len, texts())), room, min_count)
        texts, min_count = partial(_every_so_often, texts, share), math.ceil(min_count * share)

    counts = {
        character: count
        for character, count in character_counts(texts()).items()
        if count >= min_count and is_split(old, character)
    }
    if vocab_size is None or not counts:
        new = _with_characters_that_fit(old, list(counts), size)
        merges = _learner(new, longest).by_frequency(texts, size - new.vocab_size, min_count)
    else:
        # No merge is commoner than its characters, so those that win a place also serve fewer characters.
        trial = with_characters(old, list(counts)[:room])
        learnt = _learner(trial, longest).with_counts(texts, room, min_count)
        new = _with_characters_that_fit(old, _commonest(old, trial, counts, learnt.values(), room), size)
        merges = _possible(learnt, new)[: size - new.vocab_size]
    new = with_merges(new, merges)
    if isinstance(base, SentencePieceTokenizer):
        return base.with_pieces(
            [str(new.pipeline.id_to_token(id)) for id in range(old.vocab_size, new.vocab_size)]
        )
    return new


def _sample_share(characters: int, entries: int, min_count: int) -> float:
    """The share of a text in which the rarest new entry is still seen some dozens of times."""
    enough = min(CHARACTERS_PER_ENTRY * entries, characters * SAMPLED_COUNT / min_count)
    return min(1, max(SMALLEST_SAMPLE, enough) / max(1, characters))


def _every_so_often(texts: Stream, share: float) -> Iterator[str]:
    """A systematic sample: texts from all through the stream, with this `share` of its characters."""
    owed = 0.0
    for text in texts():
        owed += share * len(text)
        if owed > 0:
            owed -= len(text)
            yield text


def _commonest(
    base: HuggingFaceTokenizer,
    trial: HuggingFaceTokenizer,
    counts: Mapping[str, int],
    merge_counts: Iterable[int],
    room: int,
) -> list[str]:
    """The characters of `trial` that earn a place when they compete with merges, by frequency."""
    entries: list[tuple[int, str]] = []
    # An entry for a character's first bytes comes just before the first character that needs it.
    steps = 0
    for id in range(base.vocab_size, trial.vocab_size):
        character = trial.token_bytes(id).decode(errors="ignore")
        if character in counts:
            entries += [(counts[character], "")] * steps + [(counts[character], character)]
        steps = 0 if character else steps + 1
    entries += [(count, "") for count in merge_counts]  # after the characters, which so win ties
    entries.sort(key=lambda entry: -entry[0])
    return [character for _, character in entries[:room] if character]


def _possible(merges: Iterable[Merge], tokenizer: HuggingFaceTokenizer) -> list[Merge]:
    """The merges whose halves are the tokenizer's entries, or are made by earlier ones among them."""
    pieces, possible = set(tokenizer.pipeline.get_vocab()), []
    for left, right in merges:
        if left in pieces and right in pieces:
            pieces.add(left + right)
            possible.append((left, right))
    return possible


def _with_characters_that_fit(
    base: HuggingFaceTokenizer, characters: list[str], size: int
) -> HuggingFaceTokenizer:
    """Add the commonest characters that fit, and the rare ones that would otherwise get dearer by it."""
    rare: list[str] = []
    while True:
        extended = with_characters(base, characters + rare)
        excess = extended.vocab_size - size
        if excess > 0:
            characters, rare = characters[:-excess], []
            continue
        dearer = [each for each in dearer_after_a_space(base, extended) if each not in rare]
        if not dearer:
            return extended
        rare += dearer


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
    """Whether SentencePiece's strictest rules allow a merge.

    A space opens a word, a digit stands alone, and a word is in one script.
    """
    before, after = _whole(left)[-1:], _whole(right)[:1]
    if not before or not after or after.isspace() or before.isdigit() or after.isdigit():
        return False
    if _script(after) == "Zinh" or left == b" ":  # a combining mark takes its letter's script
        return True
    scripts = [script for script in map(_script, _whole(left)) if script != "Zinh"]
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
    difference = old.fingerprint != new.fingerprint and _difference(old, new)
    if difference:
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
