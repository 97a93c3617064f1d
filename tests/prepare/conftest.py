import itertools
import json
import random
import string

import numpy as np
import pytest

from jaxlm.corpus import CorpusConfig
from jaxlm.prepare import PrepareConfig, prepare
from jaxlm.tokenizers import load_tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    return load_tokenizer("bytes")


@pytest.fixture(scope="session")
def prose():
    """Two hundred texts with nothing in common."""
    draw = random.Random(0)
    return ["".join(draw.choices(string.ascii_lowercase + "    ", k=300)) for _ in range(200)]


@pytest.fixture(scope="session")
def texts_of():
    """The text of each document that the `bytes` tokenizer stored."""

    def decode(documents):
        rows = np.split(documents.tokens, documents.offsets[1:-1])
        return [bytes(row[1:-1].tolist()).decode() for row in rows]

    return decode


@pytest.fixture
def corpus_of(tmp_path):
    def write(records, name="corpus.jsonl", **settings):
        lines = (json.dumps({"text": each} if isinstance(each, str) else each) + "\n" for each in records)
        (tmp_path / name).write_text("".join(lines))
        return CorpusConfig(files=tmp_path / name, **settings)

    return write


@pytest.fixture
def store_of(tmp_path, corpus_of, tokenizer):
    """Prepares a corpus, or a list of records, in a new folder.

    Unless asked, nothing is held out, and made-up text keeps its label, or the lack of one.
    """
    numbers = itertools.count()

    def make(corpus, tokenizer=tokenizer, workers=1, test_texts=(), **settings):
        corpus = corpus_of(corpus) if isinstance(corpus, list) else corpus
        config = PrepareConfig(**{"validation_fraction": 0, "skip": "language,wrong_script"} | settings)
        folder = tmp_path / f"store{next(numbers)}"
        return prepare(corpus, config, tokenizer, folder, workers, test_texts=test_texts)

    return make
