"""A vocabulary audit: its tokens by script, and its Traditional and Simplified Chinese ones."""

from collections import Counter
from dataclasses import dataclass
from functools import cache

from fontTools import unicodedata

from jaxlm.fertility.chinese import to_simplified, to_traditional
from jaxlm.tokenizers import Tokenizer

FRAGMENT, NO_SCRIPT, MIXED = "Part of a character", "No script", "Mixed"
LONGEST_KEPT = 20


@dataclass(frozen=True, kw_only=True)
class VocabularyAudit:
    tokenizer: str
    tokens: int
    """How many there are, without control tokens and unassigned ids."""
    scripts: dict[str, int]
    """Tokens by the script of their characters, most first."""
    han: int
    traditional_only: int
    simplified_only: int
    longest_han: list[str]
    """The longest Han tokens, longest first, as in the next two."""
    longest_traditional_only: list[str]
    longest_simplified_only: list[str]


def audit_vocabulary(name: str, tokenizer: Tokenizer) -> VocabularyAudit:
    skipped = {*tokenizer.control_tokens.values(), *tokenizer.unassigned_ids}
    scripts: Counter[str] = Counter()
    han = []
    for piece in (tokenizer.token_bytes(id) for id in range(tokenizer.vocab_size) if id not in skipped):
        script = _script_of_token(piece)
        scripts[script] += 1
        if script == "Han":
            han.append(piece.decode())
    han.sort(key=lambda token: -sum(_script(character) == "Han" for character in token))
    forms = [(token, set(map(_form, token)) - {None}) for token in han]
    traditional, simplified = ([token for token, found in forms if found == {form}] for form in "TS")
    return VocabularyAudit(
        tokenizer=name,
        tokens=scripts.total(),
        scripts=dict(scripts.most_common()),
        han=len(han),
        traditional_only=len(traditional),
        simplified_only=len(simplified),
        longest_han=han[:LONGEST_KEPT],
        longest_traditional_only=traditional[:LONGEST_KEPT],
        longest_simplified_only=simplified[:LONGEST_KEPT],
    )


def _script_of_token(piece: bytes) -> str:
    try:
        scripts = set(map(_script, piece.decode())) - {NO_SCRIPT}
    except UnicodeDecodeError:
        return FRAGMENT
    return MIXED if len(scripts) > 1 else next(iter(scripts), NO_SCRIPT)


@cache
def _script(character: str) -> str:
    name = unicodedata.script_name(unicodedata.script(character))
    return NO_SCRIPT if name in ("Common", "Inherited", "Unknown") else name


@cache
def _form(character: str) -> str | None:
    """`T` or `S` if OpenCC converts it and the other script's standard lacks it as an everyday character.

    So 后 and 乾 belong to both scripts, and Japanese forms such as 国 count as Simplified.
    """
    if to_simplified(character) != character and not _within(character, "gb2312", 0xB0A1, 0xD7F9):
        return "T"
    if to_traditional(character) != character and not _within(character, "big5", 0xA440, 0xC67E):
        return "S"
    return None


def _within(character: str, standard: str, first: int, last: int) -> bool:
    """Whether it is in the standard's first level, of everyday characters."""
    return first <= int.from_bytes(character.encode(standard, "ignore")) <= last
