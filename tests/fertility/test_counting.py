import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxlm.corpus.parallel import UnalignedCorpus
from jaxlm.errors import UserError
from jaxlm.fertility import measure_fertility, workers
from jaxlm.fertility.counting import Tally, Text
from jaxlm.fertility.words import word_spans
from jaxlm.tokenizers import load_tokenizer

BYTES = load_tokenizer("bytes")


def row_of(tokenizer, *lines):
    corpus = UnalignedCorpus("text", {"und": list(lines)}, {"und": ["one"] * len(lines)})
    return measure_fertility(corpus, {"it": tokenizer}).rows[0]


def words(text):
    return [text[start:end] for start, end in zip(*word_spans(text), strict=True)]


def test_words_follow_icu():
    assert words("小貓跳上沙發") == ["小貓", "跳上", "沙發"]
    assert words("แมวกินปลา") == ["แมว", "กิน", "ปลา"]
    assert words("🐈 Don't pay 3.50, 𐌰𐌱 — ok?") == ["Don't", "pay", "3.50", "𐌰𐌱", "ok"]
    assert words("") == []


def test_a_worked_example_in_bytes():
    row = row_of(BYTES, "a cat", "貓!")
    assert (row.tokens, row.bytes, row.characters, row.words, row.vocabulary_used) == (9, 9, 7, 3, 8)
    assert (row.tokens_per_word, row.whole_words, row.split_tokens) == (3, 1 / 3, 3 / 9)
    assert (row.exact_lines, row.round_trip_loss, row.lossy, row.premium) == (1, 0, False, None)


def test_a_worked_example_with_unknown_and_normalised_words(word_piece):
    row = row_of(word_piece("the cat ##s cafe"), "the cats", "The dog", "café")
    assert (row.tokens, row.words, row.unk_rate, row.exact_lines) == (6, 5, 1 / 6, 1 / 3)
    assert row.whole_words == 3 / 5  # the, The and café; neither cats nor the unknown dog
    assert row.round_trip_loss == pytest.approx(4 / 17)  # d, o, g and é
    assert row.lossy


def test_text_dropped_without_an_unk_is_loss_too(word_piece):
    row = row_of(word_piece("viet"), "việt")
    assert (row.unk_rate, row.round_trip_loss, row.lossy) == (0, 0.25, True)


def test_a_line_that_comes_back_with_spaces_is_not_exact(word_piece):
    row = row_of(word_piece("小 貓"), "小貓", "貓")
    assert (row.exact_lines, row.round_trip_loss) == (0.5, 0)


def test_text_that_is_not_nfc_is_counted_as_given():
    row = row_of(BYTES, "cafe\u0301", "tea")
    assert (row.tokens, row.non_nfc_lines, row.nfc_tokens) == (9, 1, 8)


@given(
    st.lists(st.text(st.sampled_from("a1 \n\r\t\0é貓🐈\u0301\ud800"), max_size=12), min_size=1, max_size=4)
)
def test_any_text_adds_up_in_bytes(lines):
    text = Text(lines)
    counts = Tally(BYTES).count(text)
    assert counts.line_tokens.sum() == counts.bytes
    assert counts.exact_lines == len(lines)
    assert counts.whole_words == sum(len(word.encode()) == 1 for line in text.lines for word in words(line))


@pytest.mark.parametrize(
    "name",
    ["openai-community/gpt2", "google-bert/bert-base-multilingual-cased", "FacebookAI/xlm-roberta-base"],
)
def test_whole_words_agree_with_the_librarys_offsets(hub, sample, name):
    tokenizer = load_tokenizer(hub(name))
    lines = [line for lines in sample.lines.values() for line in lines[:12]]
    expected = 0
    for line in lines:
        encoding = tokenizer.pipeline.encode(line, add_special_tokens=False)
        tokens = list(zip(encoding.ids, encoding.offsets, strict=True))
        for start, end in zip(*word_spans(line), strict=True):
            met = [id for id, (a, b) in tokens if a < end and b > start and tokenizer.token_bytes(id).strip()]
            expected += len(met) == 1 and met != [tokenizer.unk_id]
    assert Tally(tokenizer).count(Text(lines)).whole_words == expected


def test_batches_and_processes_change_nothing(sample, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr("loky.ProcessPoolExecutor")  # small input starts none
        alone = measure_fertility(sample, {"bytes": BYTES}, workers=2)
    monkeypatch.setattr(workers, "BATCH_CHARACTERS", 2000)
    monkeypatch.setattr(workers, "WORTH_SHARING", 1)
    assert measure_fertility(sample, {"bytes": BYTES}, workers=2) == alone


def test_an_endless_line_is_refused(monkeypatch):
    monkeypatch.setattr(workers, "MAX_LINE_CHARACTERS", 10)
    with pytest.raises(UserError, match="Line 2"):
        row_of(BYTES, "short", "far too long")


@pytest.mark.parametrize(
    ("language", "text", "expected"),
    [
        ("nan_Latn", "Tâi-uân ū chi̍t-ê lâi--ah - hó", ["Tâi-uân", "ū", "chi̍t-ê", "lâi--ah", "hó"]),
        (
            "ami_Latn",
            "Nga'ay ho, 'orip no fafahiyan a^ loma'.",
            ["Nga'ay", "ho", "'orip", "no", "fafahiyan", "a^", "loma'"],
        ),
        ("Tâi-lô", "To-siā", ["To-siā"]),
        ("eng_Latn", "A 'well-known' cat's", ["A", "well", "known", "cat's"]),
    ],
)
def test_words_keep_the_signs_that_their_language_spells_with(language, text, expected):
    assert [text[start:end] for start, end in zip(*word_spans(text, language), strict=True)] == expected
