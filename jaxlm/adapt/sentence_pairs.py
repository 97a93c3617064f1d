"""Chats made of a corpus alone: one sentence is the prompt, and a related one the reply."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import regex
from icu4py.breakers import SentenceBreaker

from jaxlm.adapt.exchanges import Exchange
from jaxlm.data import TokenizedDocuments
from jaxlm.evaluate.reply_checks import echoes, loops, stem_matrix
from jaxlm.tokenizers import Tokenizer

BLOCKS, BLOCK_TOKENS = 512, 4096
"""How much of a source is read."""
MOST_SENTENCES, SENTENCE_BYTES = 20_000, range(24, 400)
PROMPT_TOKENS, REPLY_TOKENS = 64, 32
PROMPT_QUANTILE, REPLY_QUANTILE = 0.5, 0.15
"""Of the sentences' lengths. These are the limits where a language takes many tokens."""
MOST_SIMILARITY = 0.6
"""A closer sentence would teach the model to echo."""
ROUNDS = 4
"""Little text runs out of replies first, and new prompts for them beat reading the same pairs again."""

_FULL_STOP = regex.compile(r"\p{Sentence_Terminal}$")


def sample_sentences(documents: TokenizedDocuments, tokenizer: Tokenizer, seed: int) -> list[str]:
    """Distinct whole sentences from random places of a source, shuffled."""
    random, controls = np.random.default_rng(seed), set(tokenizer.control_tokens.values())
    starts = np.sort(random.permutation(np.arange(0, len(documents.tokens), BLOCK_TOKENS))[:BLOCKS])
    sentences = []
    for start in starts:
        ids = documents.tokens[start : start + BLOCK_TOKENS].tolist()
        texts = [
            tokenizer.decode(list(run))
            for is_control, run in groupby(ids, controls.__contains__)
            if not is_control
        ]
        found = [each.strip() for text in texts for each in SentenceBreaker(text, "")]
        sentences += found[bool(start) : -1 if len(ids) == BLOCK_TOKENS else None]  # the edges are cut
    sentences = [each for each in dict.fromkeys(sentences) if len(each.encode()) in SENTENCE_BYTES]
    stopped = list(filter(_FULL_STOP.search, sentences))
    if 4 * len(stopped) > len(sentences):  # then the rest are headings and lists; Thai has no full stop
        sentences = stopped
    shuffled = (sentences[index] for index in random.permutation(len(sentences))[:MOST_SENTENCES])
    return [each for each in shuffled if not loops(each)]


def related_sentences(sentences: Sequence[str], tokenizer: Tokenizer) -> Iterator[Exchange]:
    """Each short sentence with its nearest by TF-IDF. No sentence is a reply twice in a round."""
    stems = stem_matrix(sentences)
    vectors = stems * np.log((1 + len(sentences)) / stems.sum(axis=0))
    vectors = (vectors / np.sqrt((vectors * vectors).sum(axis=1) + 1e-9)[:, None]).tocsr()
    by_stem, sizes = vectors.T.tocsr(), np.array([len(tokenizer.encode(each)) for each in sentences])
    is_short = sizes <= max(REPLY_TOKENS, np.quantile(sizes, REPLY_QUANTILE))
    is_waiting = sizes <= max(PROMPT_TOKENS, np.quantile(sizes, PROMPT_QUANTILE))
    for _ in range(ROUNDS):
        is_free = is_short.copy()
        for index in np.flatnonzero(is_waiting).tolist():
            similarity = (vectors[[index]] @ by_stem).toarray()[0]
            similarity *= is_free & (similarity < MOST_SIMILARITY)
            nearest = int(similarity.argmax())
            prompt, reply = sentences[index], sentences[nearest]
            if similarity[nearest] and not echoes(reply, prompt):
                is_free[[index, nearest]] = is_waiting[index] = False
                yield Exchange(prompt, reply)
