"""Loading, training or extending the tokenizer that a config describes."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain, repeat, zip_longest

from jaxlm.errors import UserError
from jaxlm.languages import find_language
from jaxlm.tokenizers import train
from jaxlm.tokenizers.config import TokenizerConfig
from jaxlm.tokenizers.extend import extend_tokenizer
from jaxlm.tokenizers.load import load_tokenizer
from jaxlm.tokenizers.protocol import Tokenizer
from jaxlm.tokenizers.superbpe import merge_across_words
from jaxlm.tokenizers.text import Stream
from jaxlm.unicode import well_formed

# Up to 2,000 characters, ending where no word is cut if there is such a place.
_PASSAGE = re.compile(r".{1,2000}(?:\Z|(?<=\n)(?=\S)|(?<=\S)(?= )|(?=。))|.{2000}", re.DOTALL)


def build_tokenizer(
    config: TokenizerConfig,
    texts: Mapping[str, Stream],
    training_bytes: float | None = None,
    unseen: Callable[[str], bool] = lambda line: True,
) -> Tokenizer:
    """The config's tokenizer. `texts` maps each language to a function that streams its texts.

    `training_bytes` is how much of this text a model will train on, for `vocab_size = "auto"`. By default,
    all of it once. Languages are balanced only on lines that are `unseen` in each, so not on test text.
    """
    if config.name is not None:
        return load_tokenizer(config.name)
    streams = _weighted_streams(texts, config)

    def everything() -> Iterator[str]:
        return chain.from_iterable(stream() for stream in streams.values())

    if config.vocab_size == "auto":
        epochs = training_bytes / sum(len(text.encode()) for text in everything()) if training_bytes else 1
        min_count = max(2, math.ceil(config.min_count / epochs))
        return extend_tokenizer(load_tokenizer(str(config.extend)), everything, min_count=min_count)
    if config.kind == "char":
        return train.train_char(everything, config.vocab_size)
    assert config.vocab_size is not None
    if config.extend is not None:
        return extend_tokenizer(load_tokenizer(config.extend), everything, config.vocab_size)
    match config.kind:
        case "word":
            return train.train_word(everything, config.vocab_size)
        case "wordpiece":
            return train.train_wordpiece(everything, config.vocab_size)
        case "unigram":
            return train.train_unigram(everything, config.vocab_size, config.pattern)
        case "char-bpe":
            return train.train_char_bpe(everything, config.vocab_size, config.pattern)
    size = config.vocab_size
    if config.crosses_words:
        size -= round((1 - config.word_share) * max(0, size - train.SMALLEST_BYTE_LEVEL))
    parallel = _parallel_lines(config.balance_on, list(streams), unseen) if config.is_parity_aware else None
    words = (
        train.train_parity_bpe(streams, parallel, size, config.pattern)
        if parallel
        else train.train_bpe(everything, size, config.pattern)
    )
    return merge_across_words(words, streams, config.vocab_size, parallel) if config.crosses_words else words


def _parallel_lines(
    corpus: str | None, languages: list[str], unseen: Callable[[str], bool]
) -> dict[str, list[str]]:
    codes = {language: code for language in languages if (code := find_language(language))}
    if len(languages) < 2 or len(codes) < len(languages):
        raise UserError(
            f"Parity needs two or more known languages, and the text is in {', '.join(languages)}. "
            "Name each file for its language, as in tha_Thai.txt, or give records a lang field."
        )
    name = "flores200:dev" if corpus in (None, "flores200") else str(corpus)
    from jaxlm.corpus import load_parallel  # a model imports its tokenizer, and needs no file readers

    parallel = load_parallel(name, codes.values())
    # Line by line, as fertility counts them.
    columns = ("\n".join(parallel.documents(code)).split("\n") for code in codes.values())
    rows = [row for row in zip_longest(*columns, fillvalue="") if all(map(unseen, row))]
    if not rows:
        raise UserError(f"Every line of {name} is also test text. Give balance_on another parallel corpus.")
    return {language: [well_formed(row[index]) for row in rows] for index, language in enumerate(codes)}


def _weighted_streams(texts: Mapping[str, Stream], config: TokenizerConfig) -> dict[str, Stream]:
    def known(name: str) -> str:
        found = name if name in texts else find_language(name) or name
        if found not in texts:
            raise UserError(f"There is no text in {found} to train on. The languages are {', '.join(texts)}.")
        return found

    weights = {known(name): weight for name, weight in config.weights.items()}
    if config.languages:
        weights |= dict.fromkeys(texts.keys() - map(known, config.languages), 0)
    streams: dict[str, Stream] = {
        language: partial(_passages, texts[language], weights.get(language, 1))
        for language in sorted(texts)
        if weights.get(language, 1) > 0 and any(text.strip() for text in texts[language]())
    }
    if not streams:
        raise UserError("There is no text to train a tokenizer on. Check the files and the weights.")
    return streams


def _passages(texts: Stream, weight: float) -> Iterator[str]:
    """The text in short passages, evenly skipped or repeated so that its length is scaled by `weight`."""
    owed = 0.0
    for text in texts():
        for passage in _PASSAGE.findall(well_formed(text)):
            owed += weight * len(passage)
            copies = int(max(0, -(-owed // len(passage))))
            owed -= copies * len(passage)
            yield from repeat(passage, copies)
