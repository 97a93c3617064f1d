"""Text normalised for decontamination: its letters and digits alone, and the places where it breaks.

Spacing, punctuation, case, accents, invisible characters, Unicode form and look-alike letters make no
difference. A letter becomes one byte, a kana or an Ethiopic syllable two, and a Han character three, so
that a length stands for about as much in every script.
"""

import sys
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import regex
from jaxtyping import Int, UInt8, UInt32

from jaxlm.unicode import code_points

LETTER_VALUES = 250
PAUSE, SENTENCE_END, LINE_END, TEXT_END = BREAKS = (252, 253, 254, 255)
MARK = 251
"""Any other punctuation or symbol. A sentence may begin after it, as after a list's number."""
PROSE_MARKS = list(",;-–—'’")
"""Between a word and a lower-case letter, these only carry a sentence on."""
SEPARATOR = "\uffff"  # a noncharacter
BREAK_CHARACTERS = {
    PAUSE: ':|\t"“”„«»「」『』•',
    SENTENCE_END: ".!?。।॥؟۔።։។။།",
    LINE_END: "\n\r\u2028\u2029",
    TEXT_END: SEPARATOR,
}
# In each group, what people type for the first. Case is folded already, so Cyrillic в stands for В.
CONFUSABLE = (
    *"aаαɑ bвβɓ cс dđðɗɖ eеεɛəәǝє fƒ gɣ hнηһħң iіιӏ jј kкκƙқҡҝ lł mмμ nνŋɲ oоοøɔө pрρ".split(),  # noqa: SIM905
    *"sѕ tтτŧ vʋ xхχҳ yуυƴүұ zζ гғґ чҷҹ жҗ".split(),  # noqa: SIM905
    *("يیىےېێ", "كکڪ", "هةہھە", "اٱ", "وۆۇۈ", "نں", "رڕ", "لڵ"),
    *("台臺", "裡裏", "著着", "為爲", "一ー", "零〇", "តដ", "0ဝ", "ဥဉ"),
    # A consonant and its form without a vowel, which is also typed with a virama; and the two nasal signs.
    *("ണൺ", "നൻ", "രർ", "ലൽ", "ളൾ", "കൿ", "তৎ", "\u0902\u0901"),
    # Ethiopic's homophones, with each vowel.
    *(
        "".join(chr(ord(each) + vowel) for each in group)
        for group in ("ሀሐኀ", "ሰሠ", "አዐ", "ጸፀ")
        for vowel in range(7)
    ),
)
_PLAIN = {ord(other): group[0] for group in CONFUSABLE for other in group[1:]}
_PLAIN |= {ord("แ"): "เเ", ord("æ"): "ae", ord("œ"): "oe", ord("þ"): "th"}
# Arabic's tatweel and the apostrophes that Unicode counts as letters are ornaments too.
_IS_LETTER = regex.compile(
    r"(?V1)[[\p{L}\p{M}\p{N}\p{Cn}]--[\p{Default_Ignorable_Code_Point}\u0640\u02b9-\u02bf\ua78c]]"
).match
# Tibetan and Ethiopic have a dot for a space.
_IS_MARK = regex.compile(r"(?V1)[[\p{P}\p{S}]--[\u0f0b\u1361]]").match
_NO_LETTERS = bytes([0, MARK, *BREAKS])
CHARACTERS_AT_ONCE = 1 << 16
UNSEEN = 0xFFFFFFFF

Places = Int[np.ndarray, "places"]
Span = tuple[int, int]

_table = np.full(sys.maxunicode + 1, UNSEEN, "<u4")


@dataclass(frozen=True, eq=False)
class Letters:
    """The letters of some texts, end to end."""

    data: bytes
    places: Places
    """Of each break: how many letters come before it."""
    kinds: UInt8[np.ndarray, "places"]

    @classmethod
    def of(cls, texts: Sequence[str]) -> Self:
        joined = SEPARATOR.join(["", *(text.replace(SEPARATOR, " ") for text in texts), ""])
        marked = b"".join(_marked_pieces(joined))
        values = np.frombuffer(marked, np.uint8)
        breaks = np.flatnonzero(values > LETTER_VALUES)
        return cls(marked.translate(None, _NO_LETTERS), breaks - np.arange(len(breaks)), values[breaks])

    @property
    def offsets(self) -> Int[np.ndarray, "texts+1"]:
        return self.places[self.kinds == TEXT_END]

    def breaks(self, *kinds: int) -> Places:
        """The distinct places of these breaks, and of the texts' ends."""
        places = self.places[np.isin(self.kinds, [*kinds, TEXT_END])]
        return places[np.diff(places, prepend=-1) > 0]


def folded(text: str) -> bytes:
    """A text's letters alone."""
    pieces = (text[at : at + CHARACTERS_AT_ONCE] for at in range(0, len(text), CHARACTERS_AT_ONCE))
    return b"".join(_spellings(piece).tobytes().translate(None, _NO_LETTERS) for piece in pieces)


def character_spans(text: str, starts: Places, ends: Places) -> list[Span]:
    """Spans of a text's letters as spans of its characters, each with its closing punctuation."""
    values = _spellings(text.replace(SEPARATOR, " ")).view(np.uint8).reshape(-1, 4)
    letters_through = np.cumsum(((values > 0) & (values <= LETTER_VALUES)).sum(axis=1))
    firsts = np.where(starts, letters_through.searchsorted(starts, "right"), 0)
    stops = letters_through.searchsorted(ends, "right")

    def before_space(place: int) -> int:  # a space goes with the word after it, as in tokens
        return place - (0 < place < len(text) and text[place - 1] == " ")

    return [(before_space(a), before_space(b)) for a, b in zip(firsts.tolist(), stops.tolist(), strict=True)]


def byte_spans(text: str, spans: Sequence[Span]) -> Int[np.ndarray, "spans 2"]:
    """Spans of a text's characters as spans of its UTF-8."""
    starts = np.flatnonzero(np.frombuffer(f"{text} ".encode(), np.uint8) & 0xC0 != 0x80)
    return starts[np.array(spans, int).reshape(-1, 2)]


def without_spans(text: str, spans: Sequence[Span]) -> str:
    bounds = [0, *(place for span in spans for place in span), len(text)]
    return "".join(text[start:end] for start, end in zip(bounds[::2], bounds[1::2], strict=True))


def _marked_pieces(text: str) -> Iterator[bytes]:
    """The text's letters, breaks and marks."""
    padded = f" {text}  "  # a mark is judged by one character before it and two after
    for at in range(0, len(text), CHARACTERS_AT_ONCE):
        piece = padded[at : at + CHARACTERS_AT_ONCE + 3]
        spellings, characters = _spellings(piece[1:-2]), code_points(piece).view("<U1")
        marks = np.flatnonzero(spellings == MARK)
        before, mark, after, second = characters[marks + np.arange(4)[:, None]]
        goes_on = np.strings.islower(np.where(np.strings.isspace(after), second, after))
        spellings[marks[np.isin(mark, PROSE_MARKS) & np.strings.isalpha(before) & goes_on]] = 0
        yield spellings.tobytes().translate(None, b"\0")


def _spellings(text: str) -> UInt32[np.ndarray, "characters"]:
    """Up to four bytes for each character, padded with zeros."""
    points = code_points(text)
    spellings = _table.take(points)
    if spellings.max(initial=0) == UNSEEN:  # the table fills as characters are met
        for point in np.unique(points[spellings == UNSEEN]).tolist():
            _table[point] = int.from_bytes(_fold(chr(point))[:4], "little")
        spellings = _table.take(points)
    return spellings


def _fold(character: str) -> bytes:
    # By way of upper case, so that Turkish ı and I meet.
    plain = unicodedata.normalize("NFKD", character).upper().casefold()
    return b"".join(map(_spell, unicodedata.normalize("NFKD", plain).translate(_PLAIN)))


def _spell(character: str) -> bytes:
    for kind, characters in BREAK_CHARACTERS.items():
        if character in characters:
            return bytes([kind])
    if _IS_MARK(character):
        return bytes([MARK])
    if unicodedata.combining(character) or not _IS_LETTER(character):
        return b""
    point = ord(str(unicodedata.decimal(character, character)))
    if 0x3400 <= point < 0xA4D0 or 0x20000 <= point < 0x40000:
        width = 3
    else:
        width = 2 if 0x3040 <= point < 0x3130 or 0x1200 <= point < 0x13A0 else 1
    return bytes(1 + point // LETTER_VALUES**place % LETTER_VALUES for place in range(width))
