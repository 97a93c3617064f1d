"""Token, word and loss counts of lines of text. They add up, so text can be counted in any batches."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import chain
from typing import Self

import numpy as np
from jaxtyping import Int

from jaxlm.fertility.words import word_spans
from jaxlm.languages import UNKNOWN_LANGUAGE
from jaxlm.tokenizers import Tokenizer, well_formed
from jaxlm.unicode import code_points

# Tokenizers add and drop blanks freely, so tokens are lined up with words by their non-blank bytes.
BLANKS = b" \t\n\r"


@dataclass(frozen=True)
class Counts:
    line_tokens: Int[np.ndarray, " line"]
    frequencies: Counter[int]
    bytes: int
    characters: int
    words: int
    whole_words: int
    unknown_tokens: int
    splitting_tokens: int
    exact_lines: int
    lost_characters: float
    visible_characters: int
    non_nfc_lines: int
    nfc_tokens: int

    def is_lossy(self, max_loss: float) -> bool:
        return bool(
            self.unknown_tokens > max_loss * self.line_tokens.sum()
            or self.lost_characters > max_loss * self.visible_characters
        )

    @classmethod
    def total(cls, parts: Sequence[Self]) -> Self:
        frequencies: Counter[int] = Counter()
        for part in parts:
            frequencies.update(part.frequencies)
        sums = [sum(getattr(part, field.name) for part in parts) for field in fields(cls)[2:]]
        return cls(np.concatenate([part.line_tokens for part in parts]), frequencies, *sums)


class Text:
    """A batch of lines, with the counts and word boundaries that need no tokenizer."""

    def __init__(self, lines: Sequence[str], language: str = UNKNOWN_LANGUAGE) -> None:
        self.lines = [well_formed(line) for line in lines]
        joined = "\n".join(self.lines)
        points = code_points(joined)
        self.bytes = b"".join(map(str.encode, self.lines))
        self.line_starts = _running_total(np.array([len(line) + 1 for line in self.lines]))
        widths = np.uint8(1) + (points > 0x7F) + (points > 0x7FF) + (points > 0xFFFF)
        is_visible = ~np.isin(points, np.frombuffer(BLANKS, np.uint8), kind="sort")
        self.visible_characters = int(is_visible.sum())
        self.visible_before = _running_total(widths * is_visible)
        self.word_starts, self.word_ends = (
            self.visible_before[edge] for edge in word_spans(joined, language)
        )
        composed = (unicodedata.normalize("NFC", line) for line in self.lines)
        self.nfc = {index: line for index, line in enumerate(composed) if line != self.lines[index]}


class Tally:
    """Counts text under one tokenizer, whose vocabulary it holds as arrays."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.pieces = np.empty(tokenizer.vocab_size, object)
        self.visible_bytes = np.full(tokenizer.vocab_size, -1)
        self.splits_character = np.zeros(tokenizer.vocab_size, bool)
        self.unknown = -1 if tokenizer.unk_id is None else tokenizer.unk_id

    def _look_up(self, ids: Int[np.ndarray, " type"]) -> None:
        """Look tokens up when first seen, so that a short text does not pay for a large vocabulary."""
        for id in ids[self.visible_bytes[ids] < 0].tolist():
            self.pieces[id] = piece = b"" if id == self.unknown else self.tokenizer.token_bytes(id)
            self.visible_bytes[id] = len(_non_blank(piece))
            self.splits_character[id] = piece.decode(errors="ignore").encode() != piece

    def count(self, text: Text) -> Counts:
        rows = self.tokenizer.encode_batch(text.lines)
        line_tokens = np.fromiter(map(len, rows), np.int32)
        ids = np.fromiter(chain.from_iterable(rows), np.int64, line_tokens.sum())
        frequencies = np.bincount(ids)
        seen = np.flatnonzero(frequencies)
        self._look_up(seen)

        spelt = b"".join(self.pieces[ids].tolist()) == text.bytes and self.unknown not in seen
        longest = int(line_tokens.argmax())  # shows a decoder that puts spaces between the pieces
        if spelt and self.tokenizer.decode(rows[longest]) == text.lines[longest]:
            exact_lines, lost = len(rows), 0.0
            ends = np.cumsum(self.visible_bytes[ids])
            whole_words = self._whole_words(text, ids, ends - self.visible_bytes[ids], ends)
        else:
            exact_lines, lost, whole_words = self._compare_lines(text, rows)
        composed = self.tokenizer.encode_batch(list(text.nfc.values()))
        return Counts(
            line_tokens,
            Counter(dict(zip(seen.tolist(), frequencies[seen].tolist(), strict=True))),
            bytes=len(text.bytes),
            characters=sum(map(len, text.lines)),
            words=len(text.word_starts),
            whole_words=whole_words,
            unknown_tokens=int((ids == self.unknown).sum()),
            splitting_tokens=int(frequencies[seen] @ self.splits_character[seen]),
            exact_lines=exact_lines,
            lost_characters=lost,
            visible_characters=text.visible_characters,
            non_nfc_lines=len(text.nfc),
            nfc_tokens=len(ids) + sum(map(len, composed)) - int(line_tokens[list(text.nfc)].sum()),
        )

    def _compare_lines(self, text: Text, rows: list[list[int]]) -> tuple[int, float, int]:
        """Count exact lines, lost characters and whole words, where the tokens do not spell the text."""
        exact_lines, lost, spans = 0, 0.0, []
        for line, start, row in zip(text.lines, text.line_starts, rows, strict=False):
            ids = np.array(row, np.int64)
            spelt = b"".join(self.pieces[ids].tolist())
            if _non_blank(spelt) == _non_blank(line.encode()) and self.unknown not in row:
                exact_lines += self.tokenizer.decode(row) == line
                edges = text.visible_before[start] + _running_total(self.visible_bytes[ids])
                spans.append((ids, edges[:-1], edges[1:]))
                continue
            lost += lost_share(line, spelt.decode(errors="ignore")) * len(_non_blank(line.encode()).decode())
            encoding = self.tokenizer.to_hugging_face().pipeline.encode(line, add_special_tokens=False)
            ids, offsets = np.array(encoding.ids, np.int64), np.array(encoding.offsets, np.int64)
            self._look_up(ids)
            starts, ends = text.visible_before[start + offsets.reshape(-1, 2).T]
            spans.append((ids, starts, ends))
        return exact_lines, lost, self._whole_words(text, *map(np.concatenate, zip(*spans, strict=True)))

    def _whole_words(
        self,
        text: Text,
        ids: Int[np.ndarray, " token"],
        starts: Int[np.ndarray, " token"],
        ends: Int[np.ndarray, " token"],
    ) -> int:
        """How many words meet exactly one token, which is not UNK. Blank tokens meet none."""
        met = _running_total((self.visible_bytes[ids] > 0) + 2 * (ids == self.unknown))
        first, last = (
            np.searchsorted(ends, text.word_starts, "right"),
            np.searchsorted(starts, text.word_ends),
        )
        return int((met[last] - met[first] == 1).sum())


def lost_share(text: str, returned: str) -> float:
    """Round-trip loss: the share of characters that did not come back, blanks, case and form aside."""
    before, after = (
        "".join(unicodedata.normalize("NFKC", each).casefold().split()) for each in (text, returned)
    )
    return 0.0 if before == after else (Counter(before) - Counter(after)).total() / max(len(before), 1)


def _non_blank(data: bytes) -> bytes:
    return data.translate(None, BLANKS)


def _running_total(values: np.ndarray) -> Int[np.ndarray, " n+1"]:
    totals = np.zeros(len(values) + 1, np.int64)
    np.cumsum(values, out=totals[1:])
    return totals
