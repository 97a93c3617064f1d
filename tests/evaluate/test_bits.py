import json
import math
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxlm.corpus import Document
from jaxlm.errors import UserError
from jaxlm.evaluate import bits_per_byte, read_sources, score
from jaxlm.evaluate.log_probs import slide
from jaxlm.intervals import paired_difference
from jaxlm.model import forward
from jaxlm.tokenizers import TokenizerConfig, build_tokenizer, start_id

CONTEXT = 16


@pytest.fixture(scope="module")
def model(make_model):
    return make_model(CONTEXT)


def next_token_log_probs(model, ids):
    """The reference: one forward pass for one token."""
    padded = np.array([ids + [0] * (CONTEXT - len(ids))])
    logits = jax.jit(forward, static_argnums=0)(model.config, model.params, padded)[0]
    return np.asarray(jax.nn.log_softmax(logits[0, len(ids) - 1]))


def reference_nats(model, text):
    ids, nats = [start_id(model.tokenizer), *text.encode()], 0
    for place in range(1, len(ids)):
        start = max(0, math.ceil((place - CONTEXT) / (CONTEXT // 2))) * (CONTEXT // 2)
        nats -= next_token_log_probs(model, ids[start:place])[ids[place]]
    return nats


def test_a_uniform_model_scores_the_log_of_its_vocabulary_for_each_byte(model):
    uniform = replace(model, params=jax.tree.map(np.zeros_like, model.params))
    (row,) = bits_per_byte(uniform, {"cat": ["猫"]})
    assert (row.tokens, row.bytes) == (3, 3)
    assert row.bits_per_byte == pytest.approx(math.log2(model.config.vocab_size))


def test_short_and_long_documents_match_scoring_token_by_token(model):
    texts = [
        "a",
        "",
        "小貓跳上沙發，牠睡著了。",
        "exactly 16 bytes",
        "seventeen bytes..",
        "hi",
        "<|endoftext|>",
    ]
    (row,) = bits_per_byte(model, {"all": texts})
    nats = sum(reference_nats(model, text) for text in texts)
    assert row.tokens == row.bytes == len("".join(texts).encode())
    assert row.bits_per_byte == pytest.approx(nats / math.log(2) / row.bytes, rel=1e-5)
    assert (row.loss, row.lossy_documents) == (pytest.approx(nats / row.tokens, rel=1e-5), 0)


@given(st.integers(0, 60), st.integers(1, 12))
def test_sliding_scores_each_token_once_with_half_a_context_behind_it(length, context):
    windows = list(slide(0, range(length), [True] * length, context))
    scored = [(id, place) for w in windows for place, id in enumerate(w.ids) if w.scored[place]]
    assert [id for id, _ in scored] == list(range(1, length))
    assert all(min(id, context // 2) <= place <= context for id, place in scored)


def test_a_continuation_is_scored_after_its_context(model):
    log_probs = next_token_log_probs(model, [5, 6])
    best, worst = int(log_probs.argmax()), int(log_probs.argmin())
    found = score(model, [([5, 6], [best]), ([5, 6], [worst]), ([5], [])])
    assert [each.log_prob for each in found] == pytest.approx(
        [log_probs[best], log_probs[worst], 0], rel=1e-5
    )
    assert [each.is_greedy for each in found] == [True, False, True]


@pytest.mark.parametrize("pair", [([], [1]), ([1], [9999]), ([9999], [1])])
def test_ids_that_cannot_be_scored_are_refused(model, pair):
    with pytest.raises(UserError):
        score(model, [pair])


def test_only_the_reply_of_a_dialogue_counts(model):
    (row,) = bits_per_byte(model, {"chat": [Document("2+2\nfour", prompt="2+2", response="four")]})
    assert (row.tokens, row.bytes, row.lossy_documents) == (4, 4, 0)
    assert row.loss * 4 == pytest.approx(
        reference_nats(model, "2+2four") - reference_nats(model, "2+2"), rel=1e-5
    )


def test_text_that_the_tokenizer_loses_is_marked(model):
    letters = build_tokenizer(TokenizerConfig(kind="char"), {"eng_Latn": lambda: ["abc"]})
    (row,) = bits_per_byte(replace(model, tokenizer=letters), {"mixed": ["cab", "a猫"]})
    assert (row.documents, row.lossy_documents) == (2, 1)


def test_a_limit_on_bytes_cuts_between_characters(model):
    (row,) = bits_per_byte(model, {"cats": ["猫猫", "狗狗", "猫"]}, max_bytes=10)
    assert (row.documents, row.bytes, row.lossy_documents) == (2, 9, 0)


def test_a_long_document_is_cut_at_the_same_bytes_whatever_the_tokenizer(model):
    text = "the cat sat on the mat. " * 110 + "x" * 2600
    merges = build_tokenizer(
        TokenizerConfig(kind="bpe", vocab_size=264), {"eng_Latn": lambda: ["the cat sat"] * 9}
    )
    uniform = replace(model, params=jax.tree.map(np.zeros_like, model.params))
    by_byte, by_merge = (
        bits_per_byte(each, {"long": text})[0] for each in (uniform, replace(uniform, tokenizer=merges))
    )
    assert (by_byte.items.unit, len(by_byte.items), by_byte.items.weights) == (
        "blocks",
        10,
        by_merge.items.weights,
    )
    # Every token costs a uniform model the same, and only the first half has any merges.
    assert by_merge.items.totals[6:] == pytest.approx(by_byte.items.totals[6:])
    assert sum(by_merge.items.totals) == pytest.approx(by_merge.tokens * math.log2(model.config.vocab_size))
    assert paired_difference(by_merge.items, by_byte.items).verdict == "better"


def test_lines_of_one_article_count_once_and_few_documents_give_no_interval(model):
    lines = [Document(f"line {number}", article=str(number // 10)) for number in range(30)]
    articles, alone = bits_per_byte(model, {"articles": lines, "alone": [line.text for line in lines]})
    assert (articles.items.unit, len(articles.items), articles.interval) == ("articles", 3, None)
    assert alone.interval[0] < alone.bits_per_byte < alone.interval[1]


def test_a_file_is_one_row_and_a_parallel_corpus_is_a_row_for_each_language(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "aligned").mkdir()
    for name, text in {"notes.txt": "x", "aligned/en.txt": "a\nb\n", "aligned/zh-TW.txt": "甲\n乙\n"}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "table.csv").write_text("en,zh-TW\na,甲\n")
    assert list(read_sources(["notes.txt", "aligned/en.txt"])) == ["notes.txt", "aligned/en.txt"]
    assert list(read_sources(["aligned"])) == list(read_sources(["table.csv"])) == ["eng_Latn", "zho_Hant"]
    assert list(read_sources(["sample", "aligned"], ["zh-TW"])) == ["sample: zho_Hant", "aligned: zho_Hant"]
    assert len(read_sources(["sample"])["tha_Thai"]) == 12
    with pytest.raises(UserError, match="holds no fra_Latn"):
        read_sources(["aligned"], ["fr"])


def test_a_folder_of_parallel_text_needs_no_txt_endings_and_may_be_still_packed(tmp_path):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/eng_Latn.dev").write_text("a\n")
    (tmp_path / "dev/zho_Hant.dev").write_text("甲\n")
    shutil.make_archive(tmp_path / "packed/corpus", "zip", tmp_path / "dev")
    for folder in ("dev", "packed"):
        rows = read_sources([str(tmp_path / folder)])
        assert {name: rows[name][0].text.strip() for name in rows} == {"eng_Latn": "a", "zho_Hant": "甲"}


def test_the_command_gives_a_row_for_each_file_with_the_promised_keys(model, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxlm.cli.eval.load_model", lambda *_: model)
    (tmp_path / "big5.txt").write_text("小貓", encoding="cp950")
    error, output = cli("eval", "MODEL", tmp_path / "big5.txt", "--encoding", "cp950", "--json")
    (row,) = json.loads(output)["rows"]
    assert (error, row["source"], row["tokens"], row["bytes"]) == (None, str(tmp_path / "big5.txt"), 6, 6)
    assert row["loss"] == pytest.approx(reference_nats(model, "小貓") / 6, rel=1e-5)
    assert row["bits_per_byte"] == pytest.approx(row["loss"] / math.log(2))
