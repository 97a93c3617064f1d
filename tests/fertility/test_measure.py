import pytest

from jaxlm.corpus import ParallelCorpus, load_parallel
from jaxlm.errors import UserError
from jaxlm.fertility import FertilityConfig, gini, measure_fertility
from jaxlm.tokenizers import load_tokenizer

BYTES = {"bytes": load_tokenizer("bytes")}
ENGLISH = ["a", "a a a", "a a", "a a a a a a"]


def corpus_of(**lines):
    return ParallelCorpus("text", lines, list("abcd"))


def test_pairing_leaves_no_doubt_about_a_constant_ratio():
    result = measure_fertility(corpus_of(eng_Latn=ENGLISH, deu_Latn=[line * 3 for line in ENGLISH]), BYTES)
    row, [summary] = result.row("bytes", "deu_Latn"), result.summaries
    assert (row.premium_low, row.premium, row.premium_high) == (3, 3, 3)
    assert (summary.mean_premium, summary.gini, summary.costliest_language) == (2, gini([1, 3]), "deu_Latn")


def test_intervals_repeat_by_seed_whatever_else_is_measured(sample):
    def interval(corpus, seed):
        row = measure_fertility(corpus, BYTES, FertilityConfig(seed=seed)).row("bytes", "tha_Thai")
        assert row.premium_low < row.premium < row.premium_high
        return row.premium_low, row.premium_high

    assert interval(sample, 0) == interval(load_parallel("sample", ["th", "en"]), 0) != interval(sample, 1)


def test_one_document_gives_no_interval():
    result = measure_fertility(ParallelCorpus("text", {"eng_Latn": ENGLISH}, ["same"] * 4), BYTES)
    assert (result.rows[0].premium, result.rows[0].premium_low) == (1, None)
    assert "no intervals" in result.notes[0]


def test_every_language_is_priced_for_saying_the_same():
    corpus = corpus_of(eng_Latn=["ab cd"] * 4, zho_Hant=["沙發沙發沙"] * 4)
    config = FertilityConfig(context=150, price=2, layers=3, kv_heads=2, head_size=4, cache_bits=16)
    row = measure_fertility(corpus, BYTES, config).row("bytes", "zho_Hant")
    assert row.words_in_context == 20  # 15 tokens say two English words
    assert row.cost_per_1m_words == 15
    assert row.kv_bytes_per_1k_words == 7500 * 2 * 3 * 2 * 4 * 2


def test_a_lossy_result_is_marked_and_neither_ranked_nor_averaged(word_piece):
    corpus = corpus_of(
        eng_Latn=ENGLISH, deu_Latn=[f"{line} {line}" for line in ENGLISH], amh_Ethi=["ድመት"] * 4
    )
    tokenizers = BYTES | {"bert": word_piece("a")}
    result = measure_fertility(corpus, tokenizers)
    summary = result.summaries[1]
    assert result.row("bert", "amh_Ethi").premium == 1 / 3
    assert [row.tokenizer for row in result.ranking("amh_Ethi")] == ["bytes"]
    assert (summary.lossy_languages, summary.mean_premium, summary.tokens) == (("amh_Ethi",), 1.5, 36)
    assert result.summaries[0].common_mean_premium == pytest.approx((1 + 44 / 20) / 2)
    assert [difference.lossy for difference in result.differences] == [False, False, True]

    result = measure_fertility(corpus, tokenizers, FertilityConfig(include_lossy=True))
    assert result.summaries[1].mean_premium == pytest.approx(10 / 9)
    assert result.ranking("amh_Ethi")[0].lossy


def test_a_lost_reference_leaves_nothing_to_average(word_piece):
    result = measure_fertility(corpus_of(eng_Latn=["cat"] * 4, deu_Latn=ENGLISH), {"bert": word_piece("a")})
    assert (result.summaries[0].languages, result.summaries[0].mean_premium) == (0, None)


@pytest.mark.parametrize("pieces", ["b", "a"], ids=["loses the reference", "keeps only the reference"])
def test_a_tokenizer_that_keeps_no_premium_is_unranked_and_leaves_the_others_ranked(word_piece, pieces):
    corpus = corpus_of(eng_Latn=["a"] * 4, deu_Latn=["b b"] * 4)
    result = measure_fertility(corpus, BYTES | {"whole": word_piece("a b"), "poor": word_piece(pieces)})
    assert [each.common_mean_premium for each in result.summaries] == [2, 1.5, None]


def test_differences_between_tokenizers_have_paired_intervals(word_piece):
    corpus = corpus_of(eng_Latn=ENGLISH, deu_Latn=["aa aa", "a", "aa", "a aa"])
    german = measure_fertility(corpus, BYTES | {"bert": word_piece("a aa")}).differences[1]
    assert (german.tokenizer, german.baseline, german.token_ratio) == ("bert", "bytes", 6 / 12)
    assert german.premium_difference == pytest.approx(6 / 12 - 12 / 20)
    assert german.token_ratio_low < german.token_ratio < german.token_ratio_high


def test_without_english_there_is_no_premium_until_a_reference_is_named():
    corpus = corpus_of(deu_Latn=ENGLISH, fra_Latn=[line * 2 for line in ENGLISH])
    assert [row.premium for row in measure_fertility(corpus, BYTES).rows] == [None, None]
    assert measure_fertility(corpus, BYTES, FertilityConfig(reference="fr")).rows[0].premium == 0.5
    with pytest.raises(UserError, match="no th as a reference"):
        measure_fertility(corpus, BYTES, FertilityConfig(reference="th"))


@pytest.mark.slow
def test_multilingual_bert_is_never_ranked_as_cheap_for_amharic(shared_data, hub):
    bert = load_tokenizer(hub("google-bert/bert-base-multilingual-cased"))
    result = measure_fertility(load_parallel(shared_data("flores200"), ["en", "am"]), BYTES | {"bert": bert})
    row = result.row("bert", "amh_Ethi")
    assert (round(row.premium, 2), round(row.unk_rate, 2), row.lossy) == (0.70, 0.95, True)
    assert [row.tokenizer for row in result.ranking("amh_Ethi")] == ["bytes"]
    assert result.summaries[1].mean_premium == 1
