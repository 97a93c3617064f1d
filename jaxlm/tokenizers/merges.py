"""Learning further BPE merges on top of a tokenizer's own, and adding them to it."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import Any

import tokenizers
from tokenizers import models, pre_tokenizers, trainers

from jaxlm.progress import console
from jaxlm.tokenizers.hugging_face import HuggingFaceTokenizer
from jaxlm.tokenizers.text import Stream

Merge = tuple[str, str]
_FIRST_SYMBOL = 0x10000  # no blanks and no surrogates from here on


class MergeLearner:
    """Continued BPE training. The library starts from single characters, so each old token is spelt as one.

    Merges stay within the tokenizer's words, join only neighbours whose bytes pass `may_join`, and make
    only pieces that pass `may_keep`.
    """

    def __init__(
        self,
        tokenizer: HuggingFaceTokenizer,
        may_join: Callable[[bytes, bytes], bool],
        may_keep: Callable[[str], bool] = lambda piece: True,
    ) -> None:
        self.tokenizer, self.may_join, self.may_keep = tokenizer, may_join, may_keep
        self.pieces = {chr(_FIRST_SYMBOL + id): piece for piece, id in tokenizer.pipeline.get_vocab().items()}
        self.pipeline = tokenizers.Tokenizer(models.BPE())
        self.pipeline.pre_tokenizer = pre_tokenizers.WhitespaceSplit()

    def by_frequency(self, texts: Stream, count: int, min_count: int = 0) -> list[Merge]:
        """Up to `count` merges, commonest first, each of a pair that occurs at least `min_count` times."""
        self._train(self._respelt(texts()), count, min_count)
        return list(self._merges().values())[:count]

    def with_counts(self, texts: Stream, count: int, min_count: int = 0) -> dict[Merge, int]:
        """The merges of `by_frequency` and some spare ones, each with how often it applies in the text."""
        words: Counter[str] = Counter()

        def tallied() -> Iterator[str]:
            for text in self._respelt(texts()):
                words.update(text.split())
                yield text

        self._train(tallied(), count, min_count)
        made: Counter[str] = Counter()
        tokenize = self.pipeline.model.tokenize
        for word, times in words.items():
            for token in tokenize(word):
                made[token.value] += times
        for left, right in reversed(self._learnt()):
            made[left] += made[left + right]
            made[right] += made[left + right]
        return {merge: made[symbols] for symbols, merge in self._merges().items()}

    def by_parity(
        self, texts: Mapping[str, Stream], parallel: Mapping[str, Sequence[str]], count: int
    ) -> list[Merge]:
        """Parity-aware BPE: each merge serves the language with the most tokens in the `parallel` lines."""
        trainer = trainers.ParityBpeTrainer(
            num_merges=_with_spare(count),
            initial_alphabet=list(self.pieces),
            show_progress=console.is_terminal,
        )
        trainer.train_from_iterator(
            self.pipeline,
            train_iterators=[self._respelt(stream()) for stream in texts.values()],
            dev_iterators=[self._respelt(parallel[language]) for language in texts],
        )
        return list(self._merges().values())[:count]

    def _train(self, respelt: Iterator[str], count: int, min_count: int) -> None:
        trainer = trainers.BpeTrainer(
            vocab_size=len(self.pieces) + _with_spare(count),
            min_frequency=min_count,
            initial_alphabet=list(self.pieces),
            show_progress=console.is_terminal,
        )
        self.pipeline.train_from_iterator(respelt, trainer)

    def _respelt(self, texts: Iterable[str]) -> Iterator[str]:
        """Spell each text with a symbol for each token, and a blank wherever no merge may cross."""
        token_bytes = cache(self.tokenizer.token_bytes)
        may_join = cache(lambda left, right: self.may_join(token_bytes(left), token_bytes(right)))
        for batch in _batches(texts):
            for encoding in self.tokenizer.pipeline.encode_batch(batch, add_special_tokens=False):
                symbols, last_id = [], -1
                last_word: int | None = -1
                for id, word in zip(encoding.ids, encoding.word_ids, strict=True):
                    if word != last_word or not may_join(last_id, id):
                        symbols.append(" ")
                    symbols.append(chr(_FIRST_SYMBOL + id))
                    last_id, last_word = id, word
                yield "".join(symbols)

    def _learnt(self) -> list[Merge]:
        return json.loads(self.pipeline.to_str())["model"]["merges"]

    def _merges(self) -> dict[str, Merge]:
        """The merges to keep, in the tokenizer's own spelling, keyed by the symbols that each makes."""
        pieces, taken, merges = dict(self.pieces), set(self.pieces.values()), {}
        for left, right in self._learnt():
            if left not in pieces or right not in pieces:
                continue
            piece = pieces[left] + pieces[right]
            if piece not in taken and self.may_keep(piece):
                pieces[left + right] = piece
                taken.add(piece)
                merges[left + right] = (pieces[left], pieces[right])
        return merges


def _with_spare(count: int) -> int:
    """Learn extra merges, since some are dropped: those refused, and those that spell an existing token."""
    return count + count // 4 + 100


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    remaining = iter(texts)
    return iter(lambda: list(islice(remaining, 256)), [])


def own_merges(description: dict[str, Any]) -> list[Merge]:
    return [(left, right) for left, right in description["model"]["merges"]]


def with_entries(
    tokenizer: HuggingFaceTokenizer, pieces: Iterable[str], merges: Sequence[Merge]
) -> HuggingFaceTokenizer:
    """A tokenizer in which `pieces` take the next ids, and `merges` replace the old list."""
    description = tokenizer.description()
    # Added tokens join the model's vocabulary: otherwise loading would renumber them to follow it.
    entries = {piece: id for id, piece in enumerate(pieces, tokenizer.vocab_size)}
    description["model"] |= {"vocab": tokenizer.pipeline.get_vocab() | entries, "merges": merges}
    return HuggingFaceTokenizer(tokenizers.Tokenizer.from_str(json.dumps(description)), tokenizer.settings)


def with_merges(tokenizer: HuggingFaceTokenizer, merges: Sequence[Merge]) -> HuggingFaceTokenizer:
    """Append merges. Each makes a new entry, and ranks after all the old ones."""
    return with_entries(tokenizer, map("".join, merges), [*own_merges(tokenizer.description()), *merges])


def splits(piece: str, vocabulary: Collection[str]) -> list[Merge]:
    halves = ((piece[:cut], piece[cut:]) for cut in range(1, len(piece)))
    return [(left, right) for left, right in halves if left in vocabulary and right in vocabulary]


def with_every_split(
    merges: Sequence[Merge], vocabulary: Collection[str], wanted: Collection[str]
) -> list[Merge]:
    """Add merges so that any two neighbours that spell a `wanted` piece make it, at its first rank."""
    known, result, waiting = set(merges), [], set(wanted)
    for merge in merges:
        result.append(merge)
        piece = "".join(merge)
        if piece in waiting:
            result += [split for split in splits(piece, vocabulary) if split not in known]
            waiting.remove(piece)
    return result
