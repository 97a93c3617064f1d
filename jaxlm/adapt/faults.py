"""Echoes and loops, planted in good replies with negative weights, for unlikelihood training.

A weak model is far surer of a word that it can copy than of any new one, so greedy decoding copies. Good
replies alone hardly change that, since they never lead the model far into a copy.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from icu4py.breakers import WordBreaker

from jaxlm.tokenizers import Tokenizer

ECHO_SHARE, LOOP_SHARE = 0.5, 0.8
"""Of the replies."""
ECHO_WORDS, LOOP_WORDS = range(3, 8), range(1, 4)
LOOP_LENGTH = 6
"""In words. The model is sure of a repetition, and so learns from its penalty, only after a few."""
FREE_BYTES = 8
"""So much of a prompt may be copied, since a reply should name its subject."""
PENALTY = -2.0
"""The weight of a copied word's first token. The rest are unscored, or the model would learn to misspell."""

Words = list[list[int]]


def with_faults(
    tokenizer: Tokenizer, prompt: Sequence[int], reply: Sequence[int], random: np.random.Generator
) -> tuple[list[int], list[float]]:
    """The reply's ids and weights. It may open as an echo of the prompt, and say a few words twice."""
    asked, said = _words(tokenizer, prompt), _words(tokenizer, reply)
    weighed = [(word, [1.0] * len(word)) for word in said]

    def penalised(word: list[int], weight: float = PENALTY) -> tuple[list[int], list[float]]:
        return word, [weight] + [0.0] * (len(word) - 1)

    if len(said) > 3 and random.random() < LOOP_SHARE:
        place = int(random.integers(2, len(said) - 1))
        again = said[max(1, place - random.choice(LOOP_WORDS)) : place]
        weighed[place:place] = map(penalised, (again * LOOP_LENGTH)[: LOOP_LENGTH // len(again) * len(again)])
    if len(said) > 1 and random.random() < ECHO_SHARE:
        copied = asked[: random.choice(ECHO_WORDS)]
        before = accumulate((len(tokenizer.decode(word).encode()) for word in copied), initial=0)
        weighed[:1] = [
            penalised(word, PENALTY * (size >= FREE_BYTES))
            for word, size in zip(copied, before, strict=False)
        ]
    return [id for word, _ in weighed for id in word], [each for _, weights in weighed for each in weights]


def _words(tokenizer: Tokenizer, ids: Sequence[int]) -> Words:
    """The ids, cut where a word or the space before it starts. ICU finds words in scripts without spaces."""
    text, words = tokenizer.decode(ids), [list(ids[:1])]
    edges = set(accumulate(map(len, WordBreaker(text, ""))))
    for place in range(1, len(ids)):
        before = tokenizer.decode(ids[:place])
        if text.startswith(before) and len(before) in edges and not before[-1].isspace():
            words.append([])
        words[-1].append(ids[place])
    return words
