"""Decontamination: the passages of scored text, and which of them other text holds.

A passage is a sentence or a line, or a window of a long one, or a part of a line that recurs.
Lengths are in the letters of `letters.py`.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise, takewhile

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxlm.corpus import CorpusConfig, Document, read_documents
from jaxlm.prepare.duplicates import hash64
from jaxlm.prepare.letters import LINE_END, SENTENCE_END, Letters, Places, Span, character_spans
from jaxlm.prepare.search import LONGEST, SHORT, Numbers, Patterns, counting
from jaxlm.prepare.templates import (
    FEWEST_PAGES,
    NOTHING,
    NUMBER,
    SHORTEST,
    Spans,
    outline,
    recurring_fields,
    recurring_runs,
)
from jaxlm.storage import fingerprint
from jaxlm.unicode import well_formed

COPIED_SHARE = 0.1
_NO_NUMBER = re.compile(f"[^{NUMBER}{NOTHING}]+")

Hits = Int[np.ndarray, "hits 2"]
"""Pairs of a document's number and that of a passage which it holds."""
Chosen = Bool[np.ndarray, "passages"]


def document_texts(document: Document) -> list[str]:
    """The test texts of a document: prose as it is, and of a dialogue the question and the whole exchange.

    Each of those is put on one line, since it is one item. A system prompt is no test text.
    """
    if not document.is_dialogue:
        return [document.text]
    pair = [{"role": "user", "content": document.prompt}, {"role": "assistant", "content": document.response}]
    items = []
    for chat in filter(None, (document.messages or pair, document.rejected)):
        turns = [turn for turn in chat if turn["role"] != "system"]
        items += [list(takewhile(lambda turn: turn["role"] != "assistant", turns)), turns]
    return [one_line("\n".join(turn["content"] or "" for turn in item)) for item in items]


def one_line(text: str) -> str:
    """The text with each line end as a sentence's end."""
    return ". ".join(text.splitlines())


def texts_fingerprint(texts: Iterable[str]) -> str:
    """A fingerprint that ignores order and repeats."""
    return fingerprint(sorted({hash64(well_formed(text).encode()) for text in texts}))


def read_test_texts(files: Sequence[str], corpus: CorpusConfig) -> list[str]:
    """The text of files that will be scored, read with the corpus's settings."""
    if not files:
        return []
    reading = corpus.model_copy(update={"files": tuple(files), "group_by": "language"})
    return [text for document in read_documents(reading) for text in document_texts(document)]


def holds_test_text(test_texts: Sequence[str]) -> Callable[[str], bool]:
    """A predicate for text that is checked one piece at a time."""
    passages = Passages(test_texts)
    return lambda text: bool(len(passages.find([well_formed(text)])))


class Passages:
    """The passages of some scored texts, indexed for one pass over a corpus.

    A passage is `distinctive` if it tells a text from the others, unlike a shared instruction, a site's menu
    or a few words inside a line. Only those are worth removing from training.
    """

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = list(map(well_formed, texts))
        self.fingerprint = texts_fingerprint(self.texts)
        letters = Letters.of(self.texts)
        self._letters, self._offsets = letters.data, letters.offsets
        # These have an entry for each place where a passage stands.
        spans, *templates = self._spans(letters)
        every = np.hstack([spans, *templates])
        self._starts: Places = every[0]
        self._ends: Places = every[1]
        self._is_template = np.arange(len(self._starts)) >= spans.shape[1]
        self._text = self._offsets.searchsorted(self._starts, "right") - 1
        self._line = letters.breaks(LINE_END).searchsorted(self._starts, "right") - 1
        self._patterns = Patterns(letters, self._starts, self._ends)
        self._a_start = np.zeros(len(self), int)
        self._a_start[self._patterns.numbers] = self._starts
        self._is_own = self._find_own(letters)
        self.distinctive = self.among(self._patterns.numbers[self._is_own])

    def __len__(self) -> int:
        return len(self._patterns)

    def among(self, numbers: Numbers) -> Chosen:
        return np.bincount(numbers, minlength=len(self)) > 0

    def find(self, documents: Sequence[str]) -> Hits:
        """The distinctive passages that each document holds."""
        if not self:
            return np.zeros((0, 2), np.int64)
        letters = Letters.of(documents)
        numbers, starts, _ = self._patterns.search(letters)
        keys = (letters.offsets.searchsorted(starts, "right") - 1) * len(self) + numbers
        return np.column_stack(np.divmod(np.unique(keys[self.distinctive[numbers]]), len(self)))

    def common_phrases(self, hits: Hits) -> Chosen:
        """Short sentences inside a scored line that many documents hold, such as a country's name."""
        is_alone = np.bincount(self._line, self._is_own)[self._line] == 1
        is_item = self._is_own & (is_alone | (self._ends - self._starts >= LONGEST))
        is_common = np.bincount(hits[:, 1], minlength=len(self)) >= FEWEST_PAGES
        return is_common & ~self.among(self._patterns.numbers[is_item])

    def held_by(self, documents: Sequence[str]) -> Numbers:
        """All the passages that any of these documents holds."""
        return np.unique(self._patterns.search(Letters.of(documents))[0]) if self else np.zeros(0, int)

    def are_leaked(self, held: Chosen) -> Bool[np.ndarray, "texts"]:
        """Whether most of what is distinctive in each text is `held`."""
        return self._shares(held, self._text, len(self.texts)) > 0.5

    def of_copied_texts(self, held: Chosen) -> Chosen:
        """The distinctive passages of the texts of which more is `held` than chance explains."""
        is_copied = self._shares(held, self._text, len(self.texts)) > COPIED_SHARE
        return self.among(self._patterns.numbers[self._is_own & is_copied[self._text]])

    def leaking_dialogues(self, hits: Hits) -> Int[np.ndarray, "documents"]:
        """Those that give away most of a scored line. A dialogue cannot be trimmed, so an idiom is spared."""
        is_leaked = self._shares(self.among(hits[:, 1]), self._line, 0) > 0.5
        leaked = self.among(self._patterns.numbers[self._is_own & is_leaked[self._line]])
        return np.unique(hits[leaked[hits[:, 1]], 0])

    def stretches(self, held: Chosen) -> list[list[Span]]:
        """For each scored text, the characters that lie in these passages."""
        is_held = held[self._patterns.numbers]
        return _stretches(self.texts, self._offsets, self._starts[is_held], self._ends[is_held], SHORTEST)

    def stretches_in(self, documents: Sequence[str], chosen: Chosen) -> list[list[Span]]:
        """For each other document, the stretches of scored text that have one of these passages in them."""
        letters = Letters.of(documents)
        numbers, starts, ends = self._patterns.search(letters)
        # Far apart, so that no stretch joins two documents.
        shifts = 2 * SHORT * (letters.offsets.searchsorted(starts, "right") - 1)
        firsts, _ = _merged(starts + shifts, ends + shifts, SHORT)
        stretch = firsts.searchsorted(starts + shifts, "right")
        goes = np.isin(stretch, stretch[chosen[numbers]])
        spans = self._to_edges(letters, numbers[goes], starts[goes], ends[goes])
        return _stretches(documents, letters.offsets, *spans, SHORT)

    def _to_edges(
        self, letters: Letters, numbers: Numbers, starts: Places, ends: Places
    ) -> tuple[Places, Places]:
        """Extend matches to their text's edge if scored text agrees: chunks are cut inside sentences."""
        shifts, texts = self._a_start[numbers] - starts, letters.offsets.searchsorted(starts, "right")
        for firsts, lasts in (letters.offsets[texts - 1], ends), (starts, letters.offsets[texts]):
            for at in np.flatnonzero(lasts - firsts < 3 * LONGEST):
                first, last, shift = firsts[at], lasts[at], shifts[at]
                if letters.data[first:last] == self._letters[first + shift : last + shift]:
                    starts[at], ends[at] = first, last
        return starts, ends

    def _spans(self, letters: Letters) -> list[Spans]:
        """The sentences and lines, and then any templates."""
        return [np.stack(_passage_spans(letters))]

    def _shares(self, held: Chosen, owners: Numbers, count: int) -> Float[np.ndarray, "owners"]:
        lengths = (self._ends - self._starts) * self._is_own
        whole = np.bincount(owners, lengths, count)
        return np.bincount(owners, lengths * held[self._patterns.numbers], count) / np.maximum(whole, 1)

    def _find_own(self, letters: Letters) -> Bool[np.ndarray, "places"]:
        """Where a passage is distinctive of the text that it stands in."""
        starts, ends, numbers = self._starts, self._ends, self._patterns.numbers

        def reaches(breaks: Places) -> Bool[np.ndarray, "places"]:
            return np.isin(starts, breaks, kind="table") & np.isin(ends, breaks, kind="table")

        # A word or two count as an item only if they are a whole text, or a line that ends as a sentence.
        is_sentence = np.isin(ends, letters.breaks(SENTENCE_END), kind="table")
        is_line = reaches(letters.breaks(LINE_END)) & (is_sentence | (ends - starts >= SHORT // 2))
        is_telling = (is_line | (ends - starts >= SHORT)) & ~self._is_template

        copies: dict[bytes, int] = {}  # a text that is repeated counts once
        originals = [copies.setdefault(letters.data[a:b], len(copies)) for a, b in pairwise(self._offsets)]
        pairs = np.unique((np.array(originals, int)[self._text] * len(self) + numbers)[~self._is_template])
        uses = np.bincount(pairs % max(len(self), 1), minlength=len(self))[numbers]
        rarest = np.full(len(self.texts), len(self.texts))
        np.minimum.at(rarest, self._text[is_telling], uses[is_telling])
        is_shared = (uses > 2 * rarest[self._text]) & ~self._is_template

        # A window over a menu's lines starts at another letter in every text, so the letters decide.
        firsts, lasts = _merged(starts[is_shared], ends[is_shared], gap=0)
        is_covered = ends <= np.append(0, lasts)[firsts.searchsorted(starts, "right")]
        is_touched = starts < np.append(0, lasts)[firsts.searchsorted(ends)]
        is_wrapped = ends > letters.breaks(LINE_END)[self._line + 1]
        return is_telling & ~np.where(is_wrapped, is_touched, is_covered)


class ScoredPassages(Passages):
    """With the templates too. They stay in training, so only scoring looks for them."""

    def _spans(self, letters: Letters) -> list[Spans]:
        return [*super()._spans(letters), recurring_fields(letters), recurring_runs(letters)]


class Forms(Passages):
    """The templates that recur but for their numbers, such as a dateline, or that consist of symbols."""

    def __init__(self, texts: Sequence[str]) -> None:
        super().__init__([outline(well_formed(text)) for text in texts])

    def held_by(self, documents: Sequence[str]) -> Numbers:
        return super().held_by(list(map(outline, documents)))

    def stretches(self, held: Chosen) -> list[list[Span]]:
        """Without the numbers, which training may not hold."""
        return [
            [found.span() for span in spans for found in _NO_NUMBER.finditer(text, *span)]
            for text, spans in zip(self.texts, super().stretches(held), strict=True)
        ]

    def _spans(self, letters: Letters) -> list[Spans]:
        return [np.zeros((2, 0), int), recurring_runs(letters)]


def united(spans: Sequence[Span]) -> list[Span]:
    """The same characters, in order and without overlaps."""
    starts, ends = np.array(spans, int).reshape(-1, 2).T
    starts, ends = _merged(starts, ends, gap=0)
    return list(zip(starts.tolist(), ends.tolist(), strict=True))


def _passage_spans(letters: Letters) -> tuple[Places, Places]:
    """Sentences, both ending at line ends and running over them as wrapped text does, and short lines."""

    def between(*kinds: int, below: float = np.inf) -> Int[np.ndarray, "2 spans"]:
        breaks = letters.breaks(*kinds)
        return np.stack([breaks[:-1], breaks[1:]])[:, np.diff(breaks) < below]

    sentences, line_ends = between(SENTENCE_END, LINE_END), letters.breaks(LINE_END)
    # A short sentence also opens a window, or a line of short sentences would have nothing distinctive.
    short = sentences[0, sentences[1] - sentences[0] < SHORT]
    runs = np.stack([short, np.minimum(short + LONGEST, line_ends[line_ends.searchsorted(short, "right")])])
    wholes = between(LINE_END, below=LONGEST), between(below=LONGEST)
    starts, ends = np.hstack([sentences, between(SENTENCE_END), runs, *wholes])
    lengths = ends - starts
    counts = (lengths >= SHORTEST) * (1 + np.maximum(lengths - LONGEST + SHORT - 1, 0) // SHORT)
    # Windows overlap by half, and the last one ends with its sentence.
    ends = np.minimum(np.repeat(starts, counts) + SHORT * counting(counts) + LONGEST, np.repeat(ends, counts))
    widths = np.repeat(np.minimum(lengths, LONGEST), counts)
    starts, widths = np.divmod(np.unique((ends - widths) * 64 + widths), 64)
    return starts, starts + widths


def _merged(starts: Places, ends: Places, gap: int) -> tuple[Places, Places]:
    order = starts.argsort()
    starts, reached = starts[order], np.maximum.accumulate(ends[order])
    is_first = starts > np.append(-np.inf, reached[:-1] + gap)
    return starts[is_first], reached[np.roll(is_first, -1)]


def _stretches(
    texts: Sequence[str], offsets: Places, starts: Places, ends: Places, gap: int
) -> list[list[Span]]:
    order = starts.argsort()
    bounds = starts[order].searchsorted(offsets)
    found: list[list[Span]] = [[] for _ in texts]
    for number in np.flatnonzero(np.diff(bounds)).tolist():
        own = order[bounds[number] : bounds[number + 1]]
        spans = _merged(starts[own] - offsets[number], ends[own] - offsets[number], gap)
        found[number] = character_spans(texts[number], *spans)
    return found
