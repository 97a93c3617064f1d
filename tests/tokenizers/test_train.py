import json

import pytest
import tiktoken
from hypothesis import given
from hypothesis import strategies as st
from tiktoken.load import load_tiktoken_bpe

from jaxlm.errors import UserError
from jaxlm.tokenizers import TokenizerConfig, build_tokenizer, load_tokenizer, token_labels
from jaxlm.tokenizers.ranks import to_tiktoken

KINDS = [
    "bpe",
    "parity-bpe",
    "superbpe",
    "parity-superbpe",
    "char-bpe",
    "unigram",
    "wordpiece",
    "word",
    "char",
]


def train(texts, **settings):
    streams = {language: [text].copy for language, text in texts.items()}
    return build_tokenizer(TokenizerConfig(**settings), streams)


def count(tokenizer, lines):
    return sum(map(len, tokenizer.encode_batch(lines)))


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_text_gives_the_same_tokenizer_of_the_size_asked(made, streams, kind):
    config = TokenizerConfig(
        kind=kind, vocab_size=1500, balance_on="sample" if kind.startswith("parity") else None
    )
    again = build_tokenizer(config, dict(reversed(streams.items())))
    assert again.fingerprint == made(kind).fingerprint
    assert again.vocab_size == 1500 or (kind == "char" and again.vocab_size < 1500)


def test_words_get_unrelated_ids_and_an_unseen_word_is_unknown_except_to_bpe():
    text = {"eng_Latn": "the dog saw the dogs and a dog"}
    words, bpe = train(text, kind="word", vocab_size=100), train(text, kind="bpe", vocab_size=300)
    [dog], [dogs] = words.encode("dog"), words.encode("dogs")
    assert len({dog, dogs, words.unk_id}) == 3
    assert words.encode("cat") == [words.unk_id]
    assert bpe.unk_id is None and bpe.decode(bpe.encode("cat 猫")) == "cat 猫"


@pytest.mark.parametrize("name", ["wordpiece", "bert"])
def test_wordpiece_frames_texts_as_bert_does(made, name):
    tokenizer = made(name)
    a, b = tokenizer.encode("a"), tokenizer.encode("b")
    assert token_labels(tokenizer, tokenizer.frame(a)) == ["[CLS]", "a", "[SEP]"]
    assert token_labels(tokenizer, tokenizer.frame(a, b)) == ["[CLS]", "a", "[SEP]", "b", "[SEP]"]


@pytest.mark.parametrize("kind", KINDS[:-1])
@pytest.mark.parametrize("word", ["किताब", "น้ำ"])
def test_marks_do_not_cut_a_word(made, kind, word):
    assert len(made(kind).pipeline.pre_tokenizer.pre_tokenize_str(word)) == 1


@pytest.mark.parametrize(
    ("pattern", "persian"), [("qwen35", 2), ("deepseek-v3", 2), ("bloom", 1), ("joiners", 1)]
)
def test_every_pattern_keeps_marks_and_some_keep_joiners(pattern, persian):
    words = ["किताब", "น้ำ", "می‌خواهم"]
    tokenizer = train({"und": "\n".join(words)}, kind="bpe", vocab_size=400, pattern=pattern)
    assert [len(ids) for ids in tokenizer.encode_batch(words)] == [1, 1, persian]


def test_superbpe_starts_as_bpe_and_then_crosses_spaces_but_not_sentences_or_numbers():
    text = {"und": "by the way it is one of the best in 2024. by the way\nit is. " * 20}
    words = train(text, kind="bpe", vocab_size=279)
    tokenizer = train(text, kind="superbpe", vocab_size=300, word_share=0.5)
    assert all(tokenizer.token_bytes(id) == words.token_bytes(id) for id in range(279))
    pieces = [tokenizer.token_bytes(id) for id in tokenizer.encode(text["und"])]
    assert b" by the way" in pieces and max(len(piece.split()) for piece in pieces) <= 4
    assert all(len(piece) == 1 for piece in pieces if b"\n" in piece or b"2" in piece)
    assert not any(b"." in piece[:-1] for piece in pieces)


def test_char_bpe_never_joins_parts_of_two_characters_as_bpe_does(made):
    def straddling(tokenizer):
        pieces = map(tokenizer.token_bytes, range(tokenizer.vocab_size))
        broken = [piece for piece in pieces if piece.decode(errors="ignore").encode() != piece]
        return [piece for piece in broken if any(byte & 0xC0 != 0x80 for byte in piece[1:])]

    assert straddling(made("bpe")) and not straddling(made("char-bpe"))


def test_languages_are_not_balanced_on_test_text(streams, sample):
    config = TokenizerConfig(kind="parity-bpe", vocab_size=400, balance_on="sample", languages=("en", "th"))
    unseen = set(sample["eng_Latn"][:3] + sample["tha_Thai"]).__contains__
    assert (
        build_tokenizer(config, streams, unseen=unseen).fingerprint
        != build_tokenizer(config, streams).fingerprint
    )
    with pytest.raises(UserError, match="test text"):
        build_tokenizer(config, streams, unseen=set(sample["tha_Thai"]).__contains__)


def test_characters_take_one_token_each_and_the_rarest_go_first():
    tokenizer = train({"und": "aaa bb\nc\n "}, kind="char", vocab_size=7)
    assert token_labels(tokenizer, tokenizer.encode("ab c\n")) == ["a", "b", " ", "<|unknown|>", "\n"]


def test_parity_bpe_evens_out_what_plain_bpe_does_not(made, sample):
    def spread(tokenizer):
        counts = [count(tokenizer, lines) for lines in sample.values()]
        return max(counts) / min(counts)

    assert spread(made("parity-bpe")) < 1.03 and spread(made("bpe")) > 1.25
    assert spread(made("parity-superbpe")) < 1.03 and spread(made("superbpe")) > 1.25


def test_parity_bpe_goes_on_when_a_language_runs_out_of_merges(sample):
    texts = {"eng_Latn": "\n".join(sample["eng_Latn"]), "tha_Thai": "แมว"}
    assert train(texts, kind="parity-bpe", vocab_size=500, balance_on="sample").vocab_size == 500


def test_a_weight_equals_repeating_the_text(sample):
    english, thai = "\n".join(sample["eng_Latn"]), "\n".join(sample["tha_Thai"])
    texts = {"eng_Latn": english, "tha_Thai": thai}
    weighted = train(texts, kind="bpe", vocab_size=600, weights={"en": 3})
    repeated = train(texts | {"b": english, "c": english}, kind="bpe", vocab_size=600)
    assert weighted.fingerprint == repeated.fingerprint


def test_a_language_gets_cheaper_as_its_weight_grows(streams, sample):
    configs = (TokenizerConfig(kind="bpe", vocab_size=800, weights={"th": w}) for w in (0, 0.2, 1, 5))
    counts = [count(build_tokenizer(config, streams), sample["tha_Thai"]) for config in configs]
    assert counts == sorted(set(counts), reverse=True)


@pytest.mark.parametrize("kind", ["bpe", "parity-bpe"])
def test_tiktoken_itself_reads_the_export_and_gives_the_same_ids(made, kind, texts, tmp_path, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    tokenizer = made(kind)
    to_tiktoken(tokenizer).write_files(tmp_path)
    rest = json.loads((tmp_path / "encoding.json").read_bytes())
    encoding = tiktoken.Encoding(
        kind,
        pat_str=rest["pat_str"],
        special_tokens=rest["special_tokens"],
        mergeable_ranks=load_tiktoken_bpe(str(tmp_path / "encoding.tiktoken")),
    )
    assert encoding.encode_ordinary_batch(texts) == tokenizer.encode_batch(texts)
    assert load_tokenizer(tmp_path / "encoding.tiktoken").encode_batch(texts) == tokenizer.encode_batch(texts)

    @given(st.text() | st.text(sorted(set("".join(texts))), min_size=20))
    def check(text):
        assert encoding.encode_ordinary(text) == tokenizer.encode(text)

    check()


@pytest.mark.parametrize(
    ("texts", "settings", "expected"),
    [
        ({"und": "a"}, {"kind": "bpe", "vocab_size": 100}, "at least 258"),
        ({"und": " \n"}, {"kind": "bpe", "vocab_size": 300}, "no text"),
        ({"eng_Latn": "a"}, {"kind": "bpe", "vocab_size": 300, "weights": {"th": 2}}, "tha_Thai"),
        ({"und": "a"}, {"kind": "parity-bpe", "vocab_size": 300}, "two or more"),
        (
            {"en": "a", "fi": "b"},
            {"kind": "parity-bpe", "vocab_size": 300, "balance_on": "sample"},
            "fin_Latn",
        ),
    ],
)
def test_what_cannot_be_trained_is_refused(texts, settings, expected):
    with pytest.raises(UserError, match=expected):
        train(texts, **settings)
