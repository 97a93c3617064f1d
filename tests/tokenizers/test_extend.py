import io
import random
from collections import Counter
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxlm.errors import UserError
from jaxlm.tokenizers import (
    TokenizerConfig,
    build_tokenizer,
    encode_chat,
    load_tokenizer,
    new_token_pieces,
    save_for_transformers,
)
from jaxlm.tokenizers.extend import extend_tokenizer
from jaxlm.tokenizers.hugging_face import HuggingFaceTokenizer
from jaxlm.tokenizers.merges import MergeLearner
from jaxlm.tokenizers.sentence_piece import SentencePieceTokenizer

LARGE = [pytest.param(name, marks=pytest.mark.slow) for name in ("smollm2", "r50k_base")]
BASES = ["bytes", "bpe", "sentencepiece-bpe", *LARGE]
MORE = 300


@pytest.fixture(scope="module")
def extended(made, streams):
    return cache(lambda name: extend_tokenizer(made(name), streams["zho_Hant"], made(name).vocab_size + MORE))


@pytest.mark.parametrize("name", BASES)
def test_old_ids_stay_and_each_new_token_is_made_of_old_ones(made, extended, name):
    base, new = made(name), extended(name)
    assert (new.vocab_size, new.control_tokens) == (base.vocab_size + MORE, base.control_tokens)
    assert (new.bos_id, new.eos_id, new.chat_template) == (base.bos_id, base.eos_id, base.chat_template)
    assert all(new.token_bytes(id) == base.token_bytes(id) for id in range(base.vocab_size))
    pieces = new_token_pieces(base, new)
    assert list(pieces) == list(range(base.vocab_size, new.vocab_size))
    for id, old in pieces.items():
        assert len(old) > 1 and b"".join(map(base.token_bytes, old)) == new.token_bytes(id)


@pytest.mark.parametrize("name", BASES)
def test_every_new_token_is_reached_by_merges_and_none_is_added(made, extended, name):
    description = extended(name).to_hugging_face().description()
    assert description["added_tokens"] == made(name).to_hugging_face().description()["added_tokens"]
    pipeline = extended(name).to_hugging_face().pipeline
    for id in range(made(name).vocab_size, extended(name).vocab_size):
        assert [token.id for token in pipeline.model.tokenize(pipeline.id_to_token(id))] == [id]


@pytest.mark.parametrize("name", BASES)
def test_the_language_gets_cheaper_and_no_text_dearer(made, extended, name, sample):
    base, new, chinese = made(name), extended(name), "\n".join(sample["zho_Hant"])
    assert len(new.encode(chinese)) < 0.7 * len(base.encode(chinese))
    assert new.decode(new.encode(chinese)) == chinese

    @given(st.text() | st.text(sorted(set(chinese + "abc  ")), min_size=20))
    def check(text):
        before, after = base.encode(text), new.encode(text)
        assert len(after) <= len(before) and new.decode(after) == base.decode(before)

    check()


@pytest.mark.parametrize("name", BASES)
def test_a_new_han_token_stays_whole_after_a_space_or_a_word(made, extended, name):
    base, new = made(name), extended(name)
    tokens = {
        id: new.token_bytes(id).decode(errors="ignore") for id in range(base.vocab_size, new.vocab_size)
    }
    words = {id: word for id, word in tokens.items() if word.isalpha()}
    assert len(words) > MORE / 3
    for id, word in words.items():
        assert len(new.encode(f"a {word}")) <= len(new.encode("a")) + 2
        assert new.encode(f"a{word}")[-1] == id


@pytest.mark.parametrize("name", LARGE)
def test_no_han_character_gets_dearer_and_other_scripts_keep_their_ids(made, extended, name, sample):
    base, new = made(name), extended(name)
    texts = [space + chr(point) for point in range(0x4E00, 0xA000) for space in ("", " ")]
    assert all(
        len(a) <= len(b) for a, b in zip(new.encode_batch(texts), base.encode_batch(texts), strict=True)
    )
    others = [line for language in ("eng_Latn", "rus_Cyrl", "hin_Deva") for line in sample[language]]
    assert new.encode_batch(others) == base.encode_batch(others)


@pytest.mark.slow
def test_a_new_letter_of_two_bytes_stays_whole_after_a_space(made):
    new = extend_tokenizer(made("r50k_base"), ["ж ж"].copy, made("r50k_base").vocab_size + 1)
    assert new.encode(" ж") == [*new.encode(" "), new.vocab_size - 1]


def test_no_new_entry_holds_parts_of_two_characters(made, extended):
    new = extended("bytes")
    for data in map(new.token_bytes, range(258, new.vocab_size)):
        whole = data.decode(errors="ignore").encode()
        assert whole == data or (not whole and data[0] >= 0xE0)


def sentence_piece(lines, **options):
    sentencepiece = pytest.importorskip("sentencepiece", reason="needs the sentencepiece extra")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        minloglevel=2,
        num_threads=1,
        **options,
    )
    return SentencePieceTokenizer(model.getvalue())


def test_a_sentencepiece_base_keeps_its_ids_through_ties_and_user_symbols(sample, streams, tmp_path):
    proto = sentence_piece(sample["eng_Latn"], user_defined_symbols=["<turn>", "<t>"]).proto()
    for piece in proto.pieces:
        piece.score = piece.score // 100
    base = SentencePieceTokenizer(proto.SerializeToString())
    texts = [*sample["eng_Latn"], "the <turn> the", "<t><turn>a"]
    assert base.to_hugging_face().encode_batch(texts) != base.processor.encode(texts), "ties must matter"
    save_for_transformers(extend_tokenizer(base, streams["zho_Hant"], 700), tmp_path)
    assert load_tokenizer(tmp_path).encode_batch(texts) == base.processor.encode(texts)


def test_user_symbols_survive_as_a_tokenizer_json(sample):
    base = sentence_piece(sample["eng_Latn"], user_defined_symbols=["<turn>", "<t>", "a.b"])
    texts = ["the <turn> the", "<t><turn>a", "<turn>", "a.b axb"]
    assert base.to_hugging_face().encode_batch(texts) == base.processor.encode(texts)


@pytest.mark.parametrize("as_json", [False, True])
def test_a_sentencepiece_base_keeps_digits_scripts_and_words_apart(sample, as_json):
    base = sentence_piece(sample["eng_Latn"], split_digits=True)
    text = "2024年 貓cat貓。 the the " + "ж" * 40
    new = extend_tokenizer(base.to_hugging_face() if as_json else base, [text].copy, 700)
    pieces = [new.token_bytes(id).decode(errors="replace") for id in new.encode(text)]
    assert pieces[:9] == [" ", "2", "0", "2", "4", "年", " 貓", "cat", "貓"]
    assert pieces[9:12] == ["。", " the", " the"] and max(map(len, pieces)) == 16


def test_auto_adds_what_training_will_meet_often_enough(made, sample, streams, tmp_path):
    made("bytes").save(tmp_path)
    config = TokenizerConfig(extend=str(tmp_path), vocab_size="auto", min_count=20, languages=("zho_Hant",))
    text = "\n".join(sample["zho_Hant"])
    size = len(text.encode()) - text.count("\n")
    for share, least in (1, 20), (0.5, 40), (4, 5):
        new = build_tokenizer(config, streams, training_bytes=share * size)
        assert all(text.encode().count(new.token_bytes(id)) >= least for id in range(258, new.vocab_size))
        for character, count in Counter(text.replace("\n", "")).items():
            assert len(new.encode(character)) == 1 or count < least


def test_control_tokens_that_are_added_later_are_spelt_by_the_base(made, extended):
    pipeline = extended("bpe").pipeline.from_str(extended("bpe").pipeline.to_str())
    pipeline.add_special_tokens(["<|turn|>"])
    pieces = new_token_pieces(made("bpe"), HuggingFaceTokenizer(pipeline, extended("bpe").settings))
    assert len(pieces) == MORE + 1 and made("bpe").decode(pieces[max(pieces)]) == "<|turn|>"


@pytest.mark.slow
def test_an_extension_survives_export_with_its_chat_template(made, extended, texts, transformers, tmp_path):
    ours = extended("smollm2")
    save_for_transformers(ours, tmp_path)
    theirs, chat = (
        transformers.AutoTokenizer.from_pretrained(tmp_path),
        [{"role": "user", "content": texts[21]}],
    )
    assert theirs(texts)["input_ids"] == ours.encode_batch(texts)
    assert theirs.apply_chat_template(chat, return_dict=False) == encode_chat(ours, chat).ids
    assert len(new_token_pieces(made("smollm2"), load_tokenizer(tmp_path))) == MORE


def test_an_extension_can_be_extended_from_a_config(made, extended, streams, tmp_path):
    extended("bpe").save(tmp_path)
    twice = build_tokenizer(TokenizerConfig(extend=str(tmp_path), vocab_size=1900), streams)
    assert len(new_token_pieces(made("bpe"), twice)) == 400


def test_a_tokenizer_adds_nothing_to_itself(made):
    assert new_token_pieces(made("word"), made("word")) == {}
    assert new_token_pieces(made("bytes"), made("bytes").to_hugging_face()) == {}


def test_a_tokenizer_that_is_no_extension_is_refused_in_one_line(made, extended):
    others = [(made("bpe"), made(name)) for name in ("parity-bpe", "bytes", "word")]
    for base, other in [*others, (extended("bpe"), made("bpe")), (made("bpe"), extended("bytes"))]:
        with pytest.raises(UserError, match=r"\AThe tokenizer is not an extension[^\n]*\Z"):
            new_token_pieces(base, other)


@pytest.mark.parametrize(
    ("name", "size", "expected"),
    [("wordpiece", 2000, "Only a BPE"), ("bpe", 400, "For 400 more, give 1,900")],
)
def test_what_cannot_be_extended_is_refused(made, streams, name, size, expected):
    with pytest.raises(UserError, match=expected):
        extend_tokenizer(made(name), streams["zho_Hant"], size)


def test_a_large_text_is_counted_from_a_sample_of_all_its_parts(made, sample, monkeypatch):
    base, read = made("bytes"), []
    texts = sample["zho_Hant"] * 21 + sample["rus_Cyrl"] * 7
    texts[: -7 * 120] = random.Random(0).sample(
        texts[: -7 * 120], 21 * 120
    )  # or a sample meets the same lines
    whole = extend_tokenizer(base, texts.copy, base.vocab_size + 100, sample=False)
    by_count = extend_tokenizer(base, texts.copy, min_count=400, sample=False)
    respelt = MergeLearner._respelt
    monkeypatch.setattr(
        MergeLearner, "_respelt", lambda self, texts: read.extend(texts) or respelt(self, read)
    )
    monkeypatch.setattr("jaxlm.tokenizers.extend.SMALLEST_SAMPLE", 0)
    monkeypatch.setattr("jaxlm.tokenizers.extend.CHARACTERS_PER_ENTRY", 200)
    sampled = extend_tokenizer(base, texts.copy, base.vocab_size + 100)
    assert sum(map(len, read)) == pytest.approx(20_000, rel=0.02)
    for language in "zho_Hant", "rus_Cyrl":
        text = "\n".join(sample[language])
        assert len(sampled.encode(text)) == pytest.approx(len(whole.encode(text)), rel=0.03)
    read.clear()
    added = extend_tokenizer(base, texts.copy, min_count=400).vocab_size - base.vocab_size
    assert sum(map(len, read)) == pytest.approx(sum(map(len, texts)) / 8, rel=0.02)
    assert added == pytest.approx(by_count.vocab_size - base.vocab_size, rel=0.2)
