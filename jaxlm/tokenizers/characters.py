"""Vocabulary expansion by characters: each gets one token, which it keeps wherever it stands."""

from collections.abc import Sequence
from itertools import pairwise

import regex

from jaxlm.tokenizers.byte_level import spell, unspell
from jaxlm.tokenizers.hugging_face import HuggingFaceTokenizer
from jaxlm.tokenizers.merges import Merge, own_merges, with_entries, with_every_split

_LETTER = regex.compile(r"[\p{L}\p{M}]")


def is_split(tokenizer: HuggingFaceTokenizer, character: str) -> bool:
    """Whether the character's own bytes take several tokens. One that is normalised away takes none."""
    ids = tokenizer.encode(character)
    pieces = [piece for id in ids if (piece := tokenizer.token_bytes(id).removeprefix(b" "))]
    return len(pieces) > 1 and b"".join(pieces) == character.encode()


def with_characters(tokenizer: HuggingFaceTokenizer, characters: Sequence[str]) -> HuggingFaceTokenizer:
    """The tokenizer with a token for each character, and any entries that their first bytes need."""
    merges = own_merges(tokenizer.description())
    if "ByteLevel" not in tokenizer.decoding_steps:
        return with_entries(tokenizer, characters, merges)
    joins = _joins(tokenizer, characters)
    old = tokenizer.pipeline.get_vocab()
    pieces = [piece for piece in dict.fromkeys(map("".join, joins)) if piece not in old]
    return with_entries(tokenizer, pieces, _ranked(merges, joins, characters, {*old, *pieces}))


def _joins(tokenizer: HuggingFaceTokenizer, characters: Sequence[str]) -> list[Merge]:
    """The merges that take each character from the base's pieces to one."""
    ranks: dict[Merge, int] = {}
    for character in characters:
        parts = [token.value for token in tokenizer.pipeline.model.tokenize(spell(character.encode()))]
        while len(parts) > 1:
            pairs = list(pairwise(parts))
            index = min(range(len(pairs)), key=lambda index: ranks.get(pairs[index], len(ranks)))
            ranks.setdefault(pairs[index], len(ranks))
            parts[index : index + 2] = ["".join(pairs[index])]
    return list(ranks)


def _ranked(
    merges: list[Merge], joins: list[Merge], characters: Sequence[str], vocabulary: set[str]
) -> list[Merge]:
    """The base's merges with `joins` among them, so that a new letter forms before a neighbour takes from it.

    A base may merge a space with a letter's first byte. A letter of two bytes goes ahead of all merges.
    A longer one shares its first bytes with others, so instead the merges that would take from it wait.
    """
    letters = [character.encode() for character in characters if _LETTER.match(character)]
    short = {spell(letter) for letter in letters if len(letter) == 2}
    cuts = [(letter[:cut], letter[cut:]) for letter in letters if letter[2:] for cut in range(1, len(letter))]
    heads, tails = ({spell(cut[side]) for cut in cuts} for side in (0, 1))

    def takes_from_letter(merge: Merge) -> bool:
        left, right = merge
        return right in heads or (left in tails and not 0x80 <= unspell(right)[0] < 0xC0)

    # An old token that was made by way of such a merge must now be made of whole letters too.
    rerouted: set[str] = set()
    for merge in merges:
        piece = "".join(merge)
        holds_short = not piece.isascii() and not short.isdisjoint(map("".join, pairwise(piece)))
        if holds_short or takes_from_letter(merge) or not rerouted.isdisjoint(merge):
            rerouted.add(piece)
    merges = with_every_split(merges, vocabulary, rerouted)
    ranked = [
        *(join for join in joins if "".join(join) in short),
        *(merge for merge in merges if not takes_from_letter(merge)),
        *joins,
        *filter(takes_from_letter, merges),
    ]
    return list(dict.fromkeys(ranked))


def dearer_after_a_space(base: HuggingFaceTokenizer, extended: HuggingFaceTokenizer) -> list[str]:
    """The rare characters that now cost more after a space, since `_ranked` delays the base's merges."""
    if "ByteLevel" not in base.decoding_steps:
        return []
    new = (extended.token_bytes(id) for id in range(base.vocab_size, extended.vocab_size))
    leads = {data[0] for data in new if data[0] >= 0xE0}
    if not leads:
        return []
    before, after = base.pipeline.model.tokenize, extended.pipeline.model.tokenize
    characters = (character for character in map(chr, range(0x800, 0x32400)) if character.isprintable())
    spaced = {each: spell(b" " + data) for each in characters if (data := each.encode())[0] in leads}
    return [character for character, word in spaced.items() if len(after(word)) > len(before(word))]
