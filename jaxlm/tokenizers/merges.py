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
    """The library trains only from single characters, so each old token is spelt as one.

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
        trainer = trainers.BpeTrainer(
            vocab_size=len(self.pieces) + _with_spare(count),
            min_frequency=min_count,
            initial_alphabet=list(self.pieces),
            show_progress=console.is_terminal,
        )
        self.pipeline.train_from_iterator(self._respelt(texts()), trainer)
        return list(self._merges().values())[:count]

    def by_parity(
        self, texts: Mapping[str, Stream], parallel: Mapping[str, Sequence[str]], count: int
    ) -> list[Merge]:
        """Each merge comes from whichever language then needs the most tokens for the `parallel` lines."""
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

    def counts(self, texts: Stream) -> list[int]:
        """How often each merge that was learnt is made in the text, on the way to a longer token or not."""
        made: Counter[str] = Counter()
        for batch in _batches(self._respelt(texts())):
            made.update(token for row in self.pipeline.encode_batch(batch) for token in row.tokens)
        for left, right in reversed(self._learnt()):
            made[left] += made[left + right]
            made[right] += made[left + right]
        return [made[symbols] for symbols in self._merges()]

    def _respelt(self, texts: Iterable[str]) -> Iterator[str]:
        """A symbol for each token, with a blank wherever no merge may cross."""
        pipeline = self.tokenizer.pipeline
        token_bytes = cache(self.tokenizer.token_bytes)
        for batch in _batches(texts):
            for row in pipeline.encode_batch(batch, add_special_tokens=False):
                ids, words, symbols = row.ids, row.word_ids, []
                for index, id in enumerate(ids):
                    in_word = index and words[index] == words[index - 1]
                    if not (in_word and self.may_join(token_bytes(ids[index - 1]), token_bytes(id))):
                        symbols.append(" ")
                    symbols.append(chr(_FIRST_SYMBOL + id))
                yield "".join(symbols)

    def _learnt(self) -> list[Merge]:
        return json.loads(self.pipeline.to_str())["model"]["merges"]

    def _merges(self) -> dict[str, Merge]:
        """In the tokenizer's own spelling, by the symbols that each makes."""
        pieces, taken, merges = dict(self.pieces), set(self.pieces.values()), {}
        for left, right in self._learnt():
            if left not in pieces or right not in pieces:
                continue
            if (piece := pieces[left] + pieces[right]) not in taken and self.may_keep(piece):
                pieces[left + right] = piece
                taken.add(piece)
                merges[left + right] = (pieces[left], pieces[right])
        return merges


def _with_spare(count: int) -> int:
    """Some merges are dropped: those not kept, and those that spell a token which is never reached."""
    return count + count // 4 + 100


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    remaining = iter(texts)
    return iter(lambda: list(islice(remaining, 256)), [])


def own_merges(description: dict[str, Any]) -> list[Merge]:
    return [(left, right) for left, right in description["model"]["merges"]]


def with_entries(
    tokenizer: HuggingFaceTokenizer, pieces: Iterable[str], merges: Sequence[Merge]
) -> HuggingFaceTokenizer:
    """`pieces` take the next ids, and `merges` replace the tokenizer's."""
    description = tokenizer.description()
    # Added tokens join the model's vocabulary: otherwise loading would renumber them to follow it.
    entries = {piece: id for id, piece in enumerate(pieces, tokenizer.vocab_size)}
    description["model"] |= {"vocab": tokenizer.pipeline.get_vocab() | entries, "merges": merges}
    return HuggingFaceTokenizer(tokenizers.Tokenizer.from_str(json.dumps(description)), tokenizer.settings)


def with_merges(tokenizer: HuggingFaceTokenizer, merges: Sequence[Merge]) -> HuggingFaceTokenizer:
    """Each makes a new entry, and ranks after all the old ones."""
    return with_entries(tokenizer, map("".join, merges), [*own_merges(tokenizer.description()), *merges])


def splits(piece: str, vocabulary: Collection[str]) -> list[Merge]:
    halves = ((piece[:cut], piece[cut:]) for cut in range(1, len(piece)))
    return [(left, right) for left, right in halves if left in vocabulary and right in vocabulary]


def with_every_split(
    merges: Sequence[Merge], vocabulary: Collection[str], wanted: Collection[str]
) -> list[Merge]:
    """Any two neighbours that spell a `wanted` piece then make it, at the rank of its first merge."""
    known, result, waiting = set(merges), [], set(wanted)
    for merge in merges:
        result.append(merge)
        if (piece := "".join(merge)) in waiting:
            result += [split for split in splits(piece, vocabulary) if split not in known]
            waiting.remove(piece)
    return result
