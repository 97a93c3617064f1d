"""Finding test text in documents. Lengths are in the letters of `letters.py`."""

import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate, groupby, pairwise

import numpy as np
from jaxtyping import Bool, Int, UInt64

from jaxlm.corpus import CorpusConfig, Document, read_documents
from jaxlm.prepare.duplicates import MULTIPLIER, hash64
from jaxlm.prepare.letters import LINE_END, SENTENCE_END, TERMINATORS, letters_of
from jaxlm.storage import fingerprint
from jaxlm.tokenizers import well_formed

SHORTEST, SHORT, LONG, PIECE = 10, 20, 40, 60
FEW_DOCUMENTS, MANY_DOCUMENTS, LARGE_CORPUS = 4, 20, 1000
TEMPLATE_REPEATS = 3
BOOK_BYTES = 50_000
WHOLE = -1
"""In place of a passage's number: the document is nothing but a short test text, or one of its lines."""
# A line, or up to 1,000 characters of a longer one.
LINE = re.compile(r"[^\n]{0,1000}\n|[^\n]{1,1000}(?:\Z|[ 。])|[^\n]{1,1000}")
SENTENCE = re.compile(rf"[^\n{TERMINATORS}]*[\n{TERMINATORS}]+|.+")

Hits = Int[np.ndarray, "hits 2"]
"""Each row is a document's number and that of a passage which it holds."""


def document_texts(document: Document) -> list[str]:
    """What a test document keeps out of training. Its system prompt is no test text."""
    if not any(turn["role"] == "system" for turn in document.messages or ()):
        return [document.text]
    chats = filter(None, (document.messages, document.rejected))
    return ["\n".join(turn["content"] for turn in chat if turn["role"] != "system") for chat in chats]


def texts_fingerprint(texts: Iterable[str]) -> str:
    """Their order and their repeats make no difference."""
    return fingerprint(sorted({hash64(well_formed(text).encode()) for text in texts}))


def read_test_texts(files: Sequence[str], corpus: CorpusConfig) -> list[str]:
    """The text of files that will be scored, read with the corpus's settings."""
    if not files:
        return []
    reading = corpus.model_copy(update={"files": tuple(files), "group_by": "language"})
    return [text for document in read_documents(reading) for text in document_texts(document)]


def holds_test_text(test_texts: Sequence[str]) -> Callable[[str], bool]:
    """The rule for one text alone, where no corpus says which phrases are stock."""
    passages = Passages(test_texts)
    return lambda text: bool(
        len(passages.holders(passages.find([well_formed(text)]), passages.lengths < SHORT))
    )


def is_worth_trimming(
    sizes: Int[np.ndarray, "documents"], group_sizes: Int[np.ndarray, "documents"] | int
) -> Bool[np.ndarray, "documents"]:
    """A book, or a tenth of a language, loses only the lines that hold test text. Sizes are in bytes."""
    return sizes >= np.clip(group_sizes / 10, 1000, BOOK_BYTES)


class Passages:
    """The lines and sentences of some test texts, indexed for one pass over a corpus."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.fingerprint = texts_fingerprint(texts)
        self._short_lines: set[bytes] = set()
        uses: Counter[bytes] = Counter()
        for marked in set(map(_marked_letters, texts)):
            uses.update(_passages(marked))
            self._short_lines.update(_short_lines(marked))
        self._passages = sorted(uses)
        self._numbers = {passage: number for number, passage in enumerate(self._passages)}
        self.lengths = np.array([len(each) for each in self._passages], int)
        self._is_template = np.array([uses[each] >= TEMPLATE_REPEATS for each in self._passages], bool)
        self._anchors = [
            _Anchors([each for each in self._passages if len(each) < SHORT], width=8, stride=3),
            _Anchors([each for each in self._passages if len(each) >= SHORT], width=16, stride=4),
        ]

    def __bool__(self) -> bool:
        return bool(self._passages or self._short_lines)

    def find(self, texts: Sequence[str]) -> Hits:
        letters = letters_of(texts) if self else []
        sentence_ends = cache(
            lambda text: set(accumulate(map(len, _sentences(_marked_letters(texts[text])))))
        )
        hits = {
            (text, number)
            for text, start, number in self._search(letters)
            # A few words turn up inside other sentences by chance.
            if self.lengths[number] >= SHORT or start + self.lengths[number] in sentence_ends(text)
        }
        hits |= {(text, WHOLE) for text, each in enumerate(letters) if self._is_short_line(each)}
        return np.array(sorted(hits), np.int64).reshape(-1, 2)

    def stock_phrases(self, hits: Hits, documents: int) -> Bool[np.ndarray, "passages"]:
        """Which passages so many of these documents hold that they are idiom or boilerplate."""
        allowed = np.select(
            [self.lengths < SHORT, self.lengths < LONG, self._is_template],
            [1, FEW_DOCUMENTS, max(FEW_DOCUMENTS, documents // 1000)],
            max(MANY_DOCUMENTS, documents // 10),
        )
        return np.bincount(hits[hits[:, 1] != WHOLE, 1], minlength=len(allowed)) > allowed

    def holders(self, hits: Hits, is_stock: Bool[np.ndarray, "passages"]) -> Int[np.ndarray, "documents"]:
        """The documents that hold more than stock phrases."""
        return np.unique(hits[~np.append(is_stock, False)[hits[:, 1]], 0])

    def doubtful(
        self, hits: Hits, is_stock: Bool[np.ndarray, "passages"], documents: int
    ) -> Int[np.ndarray, "documents"]:
        """Holders of a few words alone, in a corpus too small to show whether those are a stock phrase."""
        if documents >= LARGE_CORPUS:
            return hits[:0, 0]
        sure = self.holders(hits, is_stock | (self.lengths < SHORT))
        return np.setdiff1d(self.holders(hits, is_stock), sure)

    def covers(self, lines: Sequence[str], is_stock: Bool[np.ndarray, "passages"]) -> list[bool]:
        """Whether each line of a document is test text. A short one is, if it stands beside some."""
        letters = letters_of(lines)
        ends = np.cumsum([len(each) for each in letters])
        holds = np.zeros(len(lines), bool)
        for _, start, number in self._search([b"".join(letters)]):
            if not is_stock[number]:
                first, last = np.searchsorted(ends, [start, start + self.lengths[number] - 1], side="right")
                holds[first : last + 1] = True
        may_be = [holds[n] or not each or self._is_short_line(each) for n, each in enumerate(letters)]
        runs = (list(run) for _, run in groupby(range(len(lines)), may_be.__getitem__))
        return [covered for run in runs for covered in [bool(holds[run].any())] * len(run)]

    def share_held(self, text: str, is_held: Bool[np.ndarray, "passages"], wholes: set[bytes]) -> float:
        """How much of a test text lies in these passages, or in lines that were whole documents."""
        marked = _marked_letters(text)
        letters = _unmarked(marked)
        held = {each for each in _passages(marked) if is_held[self._numbers[each]]}
        if short := _short_lines(marked) & wholes:
            # A heading or a `Yes.` proves nothing about a long text.
            held |= {each for each in short if len(each) >= SHORT or each == letters}
        if not held or letters in held:
            return float(bool(held))
        covered = np.zeros(len(letters), bool)
        for _, start, number in self._search([letters]):
            if self._passages[number] in held:
                covered[start : start + self.lengths[number]] = True
        return float(covered.mean())

    def checksums(self) -> Int[np.ndarray, "passages"]:
        """By these a store remembers its stock phrases, without their words."""
        return np.array([zlib.crc32(each) for each in self._passages], np.int64)

    def _is_short_line(self, letters: bytes) -> bool:
        return len(letters) < LONG and letters in self._short_lines

    def _search(self, texts: Sequence[bytes]) -> Iterator[tuple[int, int, int]]:
        """For each passage found: the text's number, the place in it, and the passage's number."""
        joined, starts = b"\0".join(texts), np.cumsum([0, *(len(each) + 1 for each in texts)])
        for anchors in self._anchors:
            for start, length in anchors.candidates(joined):
                if (number := self._numbers.get(joined[start : start + length])) is not None:
                    text = int(starts.searchsorted(start, side="right")) - 1
                    yield text, start - int(starts[text]), number


class _Anchors:
    """Text is probed at every `stride`th byte, so a passage is indexed at its first `stride` places."""

    def __init__(self, passages: Sequence[bytes], width: int, stride: int) -> None:
        self.width, self.stride = width, stride
        span = width + stride - 1
        openings = _window_hashes(b"".join(each[:span] for each in passages), width, 1)
        offsets = np.tile(np.arange(stride), len(passages))
        keys = openings[np.repeat(span * np.arange(len(passages)), stride) + offsets]
        lengths = np.repeat([len(each) for each in passages], stride)
        # Passages that open alike share their entries, so a template costs no more than its lengths.
        entries = np.column_stack([keys.view(np.int64), offsets, lengths]).astype(np.int64)
        entries = entries[np.lexsort(entries.T[::-1])]
        is_new = np.diff(entries, axis=0, prepend=entries[:1] + 1).any(axis=1)
        self.keys, self.places = entries[is_new, 0], entries[is_new, 1:]
        bits = min(len(keys).bit_length() + 7, 25)
        self.shift = np.uint64(64 - bits)
        self.sieve = np.zeros(1 << bits, bool)
        self.sieve[keys >> self.shift] = True

    def candidates(self, text: bytes) -> Iterator[tuple[int, int]]:
        """The start and length of each stretch that opens as a passage of that length does."""
        if not len(self.keys):
            return
        hashes = _window_hashes(text, self.width, self.stride)
        probes = np.flatnonzero(self.sieve.take((hashes >> self.shift).view(np.int64)))
        keys = hashes[probes].view(np.int64)
        is_known = self.keys.take(self.keys.searchsorted(keys), mode="clip") == keys
        firsts, ends = (self.keys.searchsorted(keys[is_known], side).tolist() for side in ("left", "right"))
        for place, first, end in zip((probes[is_known] * self.stride).tolist(), firsts, ends, strict=True):
            for offset, length in self.places[first:end].tolist():
                if offset <= place:
                    yield place - offset, length


def _window_hashes(data: bytes, width: int, stride: int) -> UInt64[np.ndarray, "windows"]:
    """A hash of `width` bytes, a multiple of eight, from every `stride`th place."""
    if len(data) < width:
        return np.zeros(0, np.uint64)
    hashes = np.zeros((len(data) - width) // stride + 1, np.uint64)
    for offset in range(0, width, 8):
        hashes ^= np.ndarray(hashes.shape, "<u8", data, offset, (stride,))
        hashes *= np.uint64(MULTIPLIER)
    return hashes


def _marked_letters(text: str) -> bytes:
    return letters_of([well_formed(text)], with_breaks=True)[0]


def _unmarked(marked: bytes) -> bytes:
    return marked.translate(None, SENTENCE_END + LINE_END)


def _sentences(marked: bytes) -> list[bytes]:
    return list(filter(None, marked.replace(LINE_END, SENTENCE_END).split(SENTENCE_END)))


def _whole_sentences(marked: bytes) -> list[bytes]:
    """A line's end is not one's, since text may be wrapped."""
    return marked.replace(LINE_END, b"").split(SENTENCE_END)


def _short_lines(marked: bytes) -> set[bytes]:
    return {line for line in map(_unmarked, [marked, *marked.split(LINE_END)]) if 0 < len(line) < LONG}


def _passages(marked: bytes) -> set[bytes]:
    """Each short line or sentence, and from the start of each, as few as make a long passage."""
    passages = {line for line in _short_lines(marked) if len(line) >= SHORTEST}
    passages.update(each for each in _whole_sentences(marked) if SHORT <= len(each) < LONG)
    sentences = _sentences(marked)
    letters, bounds, last = b"".join(sentences), [0, *accumulate(map(len, sentences))], 0
    for start in bounds:
        while last < len(bounds) and bounds[last] < start + LONG:
            last += 1
        if last == len(bounds):
            break
        length = bounds[last] - start
        pieces = max(1, length // PIECE)  # so that a part of a very long sentence is found too
        cuts = [start + length * piece // pieces for piece in range(pieces + 1)]
        passages.update(letters[begin:end] for begin, end in pairwise(cuts))
    return passages
