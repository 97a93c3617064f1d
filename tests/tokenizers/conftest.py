import io
from functools import cache

import pytest

from jaxlm.corpus import load_parallel
from jaxlm.tokenizers import TokenizerConfig, build_tokenizer, load_tokenizer

PUBLISHED = {
    "gpt2": "openai-community/gpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "bert": "google-bert/bert-base-cased",
    "t5": "google-t5/t5-small",
}


@pytest.fixture(scope="session")
def sample():
    return load_parallel("sample").lines


@pytest.fixture(scope="session")
def streams(sample):
    return {language: lines.copy for language, lines in sample.items()}


@pytest.fixture(scope="session")
def made(request, sample, streams, tmp_path_factory):
    """`made("bpe")` is a tokenizer of that kind or name, made once."""

    def sentence_piece(kind):
        sentencepiece = pytest.importorskip("sentencepiece", reason="needs the sentencepiece extra")
        model, path = io.BytesIO(), tmp_path_factory.mktemp("sentencepiece") / "tokenizer.model"
        like_llama = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sample["eng_Latn"] + sample["rus_Cyrl"]),
            model_writer=model,
            model_type=kind,
            vocab_size=600,
            byte_fallback=True,
            minloglevel=2,
            num_threads=1,
            **(like_llama if kind == "bpe" else {}),
        )
        path.write_bytes(model.getvalue())
        return load_tokenizer(path)

    @cache
    def make(name):
        if name == "bytes":
            return load_tokenizer(name)
        if name.endswith("_base"):
            request.getfixturevalue("tiktoken_cache")
            return load_tokenizer(name)
        if name in PUBLISHED:
            return load_tokenizer(request.getfixturevalue("hub")(PUBLISHED[name]))
        if name.startswith("sentencepiece-"):
            return sentence_piece(name.partition("-")[2])
        balance_on = "sample" if name.startswith("parity") else None
        return build_tokenizer(TokenizerConfig(kind=name, vocab_size=1500, balance_on=balance_on), streams)

    return make


@pytest.fixture(scope="session")
def reference(transformers, hub):
    """`reference("gpt2")` is transformers' own tokenizer."""
    return cache(lambda name: transformers.AutoTokenizer.from_pretrained(hub(PUBLISHED[name])))


@pytest.fixture(scope="session")
def texts(sample):
    """Two lines of each language, and the shapes of text on which patterns and merges tend to differ."""
    awkward = [
        "",
        " a",
        "a  b\n\n  c \n",
        "x\r\ny\t",
        "1234567 I'LL don't",
        "🐈‍⬛ é e\u0301",
        "می‌خواهم",
        "a!!\n\n/b",
    ]
    return [line for lines in sample.values() for line in lines[:2]] + awkward
