"""SuperBPE's second stage: merges across spaces, on top of a BPE that was learnt within words."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import regex

from jaxlm.tokenizers.byte_level import byte_level, unspell
from jaxlm.tokenizers.hugging_face import HuggingFaceTokenizer
from jaxlm.tokenizers.merges import MergeLearner, with_merges
from jaxlm.tokenizers.patterns import SPLITS
from jaxlm.tokenizers.text import Stream
from jaxlm.tokenizers.train import finish

MOST_WORDS = 4
"""The most words in a token. Longer phrases are boilerplate of the training text."""
_NUMBER = regex.compile(r"\p{N}+")
_SENTENCE_ENDS = tuple(mark.encode() for mark in "\n\r.!?。！？।۔؟።")


def merge_across_words(
    words: HuggingFaceTokenizer,
    texts: Mapping[str, Stream],
    vocab_size: int,
    parallel: Mapping[str, Sequence[str]] | None = None,
) -> HuggingFaceTokenizer:
    """Learn merges across spaces, within a line and a sentence. With `parallel`, by the parity rule."""
    uncut = finish(byte_level(words.pipeline.model, *SPLITS["superbpe"]))
    learner = MergeLearner(uncut, _in_one_sentence, lambda piece: len(unspell(piece).split()) <= MOST_WORDS)
    count = vocab_size - uncut.vocab_size
    if parallel is None:
        return with_merges(uncut, learner.by_frequency(partial(_without_numbers, *texts.values()), count))
    streams = {language: partial(_without_numbers, stream) for language, stream in texts.items()}
    return with_merges(uncut, learner.by_parity(streams, parallel, count))


def _in_one_sentence(left: bytes, right: bytes) -> bool:
    return not left.endswith(_SENTENCE_ENDS) and not right.startswith((b"\n", b"\r"))


def _without_numbers(*streams: Stream) -> Iterator[str]:
    """The texts with each number as 0, so that numbers keep the first stage's tokens."""
    return (_NUMBER.sub("0", text) for stream in streams for text in stream())
