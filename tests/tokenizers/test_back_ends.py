"""What the protocol promises, on every back end."""

import pickle

import pytest
import tiktoken
from hypothesis import given
from hypothesis import strategies as st

from jaxlm.tokenizers import StreamDecoder, decode_after, load_tokenizer, save_for_transformers

LOSSLESS = [
    "bytes",
    "bpe",
    "parity-bpe",
    "superbpe",
    "char-bpe",
    "unigram",
    "r50k_base",
    "gpt2",
    "sentencepiece-bpe",
]
EVERY = [*LOSSLESS, "word", "char", "wordpiece", "bert", "t5", "smollm2", "sentencepiece-unigram"]


@pytest.mark.parametrize("name", LOSSLESS)
def test_any_text_round_trips_with_no_unknown_token(made, name):
    tokenizer = made(name)

    @given(st.text().filter(lambda text: "▁" not in text))  # SentencePiece's own spelling of a space
    def check(text):
        ids = tokenizer.encode(text)
        assert tokenizer.decode(ids) == text
        assert tokenizer.unk_id not in ids

    check()


@pytest.mark.parametrize("name", EVERY)
def test_text_that_spells_a_control_token_stays_text(made, name):
    tokenizer = made(name)
    controls = set(tokenizer.control_tokens.values()) - {tokenizer.unk_id}
    assert controls
    for spelling in tokenizer.control_tokens:
        for text in (spelling, f"a {spelling}{spelling} b"):
            ids = tokenizer.encode(text)
            assert controls.isdisjoint(ids)
            if name in [*LOSSLESS, "smollm2"]:
                assert tokenizer.decode(ids) == text


@pytest.mark.parametrize("name", EVERY)
def test_a_lone_surrogate_reads_as_the_replacement_character(made, name):
    tokenizer = made(name)
    assert tokenizer.encode_batch(["a\ud83d b", "\udc08"]) == tokenizer.encode_batch(["a\ufffd b", "\ufffd"])


@pytest.mark.parametrize(
    ("name", "character"),
    [("o200k_base", "a"), ("o200k_base", " "), ("o200k_base", "猫"), ("cl100k_base", " "), ("bpe", " ")],
)
def test_a_million_of_one_character_round_trip(made, name, character):
    text = character * 1_000_000
    assert made(name).decode(made(name).encode(text)) == text


def test_a_long_blank_is_cut_as_tiktoken_cuts_it(made):
    text = "a" + " " * 100_001 + "b\n"  # long enough for the safe path, short enough for tiktoken
    assert made("o200k_base").encode(text) == made("o200k_base").encoding.encode_ordinary(text)


@pytest.mark.parametrize("name", [name for name in EVERY if name not in ("gpt2", "parity-bpe")])
def test_saving_and_pickling_change_nothing(made, name, texts, tmp_path):
    def facts(tokenizer):
        roles = (tokenizer.bos_id, tokenizer.eos_id, tokenizer.unk_id, tokenizer.pad_id)
        rest = (
            tokenizer.fingerprint,
            tokenizer.vocab_size,
            tokenizer.control_tokens,
            tokenizer.chat_template,
        )
        return roles, rest, tokenizer.encode_batch(texts), tokenizer.frame([5], [6])

    made(name).save(tmp_path)
    assert (
        facts(load_tokenizer(tmp_path)) == facts(pickle.loads(pickle.dumps(made(name)))) == facts(made(name))
    )


def test_an_encoding_gives_tiktokens_ids(made, texts):
    assert made("r50k_base").encode_batch(texts) == tiktoken.get_encoding("r50k_base").encode_batch(texts)


@pytest.mark.parametrize("name", ["gpt2", "smollm2", "bert", "t5"])
def test_ids_framing_and_roles_equal_transformers(made, reference, name, texts):
    ours, theirs = made(name), reference(name)
    assert ours.encode_batch(texts) == theirs(texts, add_special_tokens=False)["input_ids"]
    first, second = ours.encode("A cat"), ours.encode("sat down")
    assert ours.frame(first) == theirs("A cat")["input_ids"]
    assert ours.frame(first, second) == theirs("A cat", "sat down")["input_ids"]
    assert ours.eos_id == (theirs.sep_token_id if name == "bert" else theirs.eos_token_id)
    assert ours.pad_id == theirs.pad_token_id


@pytest.mark.parametrize(
    "name",
    [
        "bytes",
        "bpe",
        "superbpe",
        "parity-superbpe",
        "char-bpe",
        "char",
        "word",
        "wordpiece",
        "cl100k_base",
        "sentencepiece-bpe",
        "sentencepiece-unigram",
    ],
)
def test_transformers_reads_an_export_and_gives_the_same_ids(made, name, texts, transformers, tmp_path):
    ours = made(name)
    save_for_transformers(ours, tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert theirs(texts)["input_ids"] == [ours.frame(ids) for ids in ours.encode_batch(texts)]


@pytest.mark.parametrize("name", EVERY)
def test_streamed_pieces_join_to_the_decoded_text(made, name, texts):
    tokenizer = made(name)
    for ids in tokenizer.encode_batch(texts):
        decoder = StreamDecoder(tokenizer)
        assert "".join([*(decoder.push([id]) for id in ids), decoder.flush()]) == tokenizer.decode(ids)


def test_streaming_holds_back_an_unfinished_character(made):
    decoder = StreamDecoder(made("bytes"))
    assert [decoder.push([byte]) for byte in "牠 🐈".encode()] == ["", "", "牠", " ", "", "", "", "🐈"]
    assert (decoder.push(list("猫".encode()[:2])), decoder.flush()) == ("", "\ufffd")


@pytest.mark.parametrize("name", ["sentencepiece-bpe", "t5", "word"])
def test_a_continuation_keeps_its_leading_space(made, name):
    tokenizer = made(name)
    context, whole = tokenizer.encode("in the"), tokenizer.encode("in the morning")
    assert decode_after(tokenizer, context, whole[len(context) :]) == " morning"
