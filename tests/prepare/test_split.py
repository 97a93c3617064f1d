import json
import random

import pytest

from jaxlm.corpus import CorpusConfig, layouts, load_parallel
from jaxlm.errors import UserError
from jaxlm.prepare import PrepareConfig, training_texts


def test_each_language_is_split_by_document_after_deduplication(store_of, prose, texts_of):
    records = [{"text": text, "lang": ("en", "th")[number % 2]} for number, text in enumerate(prose)]
    store = store_of(records * 2, validation_fraction=0.1)
    for language, own in [("eng_Latn", prose[::2]), ("tha_Thai", prose[1::2])]:
        train, held_out = texts_of(store.train[language]), texts_of(store.validation[language])
        assert len(held_out) == 10 and sorted(train + held_out) == sorted(own)
        assert store.validation_texts(language) == held_out


def test_the_split_follows_the_seed_and_not_the_order(store_of, prose):
    def held_out(records, seed):
        return set(store_of(records, validation_fraction=0.1, seed=seed).validation_texts("und"))

    assert held_out(prose, 0) == held_out(prose[::-1], 0) != held_out(prose, 1)


def test_one_long_text_holds_out_its_tail_in_pieces(store_of, prose, texts_of):
    text = "貓".join(prose)
    store, cut = store_of([text], validation_fraction=0.1), int(0.9 * len(text))
    pieces = texts_of(store.validation["und"])
    assert (texts_of(store.train["und"]), "".join(pieces), len(pieces)) == ([text[:cut]], text[cut:], 20)


def test_each_of_a_few_long_files_gives_its_tail(store_of, prose, texts_of):
    books = ["\n".join(text[::step] for text in prose[start::2]) for start in (0, 1) for step in (1, -1)]
    store = store_of(books, validation_fraction=0.05)
    heads, pieces = texts_of(store.train["und"]), store.validation_texts("und")
    assert (sum(map(len, pieces)), len(pieces)) == (pytest.approx(10_000, abs=4), 20)
    assert "".join(pieces) == "".join(book[len(head) :] for book, head in zip(books, heads, strict=True))
    assert store.report["documents_kept"] == 4 and store.report["bytes_kept"] == store.report["bytes_read"]


@pytest.mark.parametrize("sizes", [[15_000] * 60, [500, 500, 40_000] * 20])
def test_long_files_that_would_fill_the_cap_still_give_enough_pieces(store_of, texts_of, sizes):
    draw = random.Random(0)
    files = ["".join(draw.choices("abcdefghijklmnop  ", k=size)) + "." for size in sizes]
    store = store_of(files, validation_fraction=0.05, max_validation_bytes=80_000, deduplicate=False)
    pieces, trained = store.validation_texts("und"), "".join(texts_of(store.train["und"]))
    assert len(pieces) >= 20 and sum(map(len, pieces)) <= 80_000
    assert not any(piece in trained for piece in pieces)
    assert len(trained) + sum(map(len, pieces)) == store.report["bytes_kept"]


@pytest.mark.parametrize(("count", "fraction", "held_out"), [(200, 0.05, 20), (50, 0.05, 10), (200, 0.02, 4)])
def test_a_small_corpus_holds_out_more_unless_told(store_of, prose, count, fraction, held_out):
    assert len(store_of(prose[:count], validation_fraction=fraction).validation_texts("und")) == held_out


def test_holding_out_one_of_two_short_texts_is_plain_to_see(store_of, prose):
    (warning,) = store_of(["".join(prose[:6]), "".join(prose[6:10])], validation_fraction=0.05).report[
        "warnings"
    ]
    assert "holds out 40% of its bytes" in warning
    assert not store_of(prose, validation_fraction=0.5).report["warnings"]


@pytest.mark.parametrize("seed", range(4))
def test_the_book_that_is_most_of_a_corpus_is_never_held_out(store_of, prose, seed):
    store = store_of(["".join(prose[:9]), "a preface"], validation_fraction=0.05, seed=seed)
    assert store.validation_texts("und") == ["a preface"]


def test_translations_of_an_article_share_a_split(store_of):
    store, sample = store_of(CorpusConfig(files="sample"), validation_fraction=0.25), load_parallel("sample")
    held_out = {
        tuple(map(list(sample.documents(language)).index, store.validation_texts(language)))
        for language in sample.lines
    }
    assert [len(articles) for articles in held_out] == [3]


@pytest.mark.parametrize("joined", [False, True])
def test_a_tokenizer_learns_from_the_training_split_alone(store_of, corpus_of, prose, texts_of, joined):
    corpus = corpus_of(["".join(prose)] if joined else prose)
    learnt = training_texts(corpus, PrepareConfig(validation_fraction=0.1))["und"]
    assert (
        list(learnt()) == list(learnt()) == texts_of(store_of(corpus, validation_fraction=0.1).train["und"])
    )


def chat(system, question, answer):
    turns = zip(("system", "user", "assistant"), (system, question, answer), strict=True)
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


@pytest.mark.parametrize("as_chat", [False, True])
def test_records_that_share_a_prompt_share_a_split(store_of, prose, as_chat):
    asked = [
        (spelling, f"answer {n}")
        for text in prose[:40]
        for n, spelling in enumerate([text, text, text.upper()])
    ]
    records = [
        chat(answer, text, answer) if as_chat else {"prompt": text, "response": answer}
        for text, answer in asked
    ]
    held_out = "\n".join(store_of(records, validation_fraction=0.1).validation_texts("und")).lower()
    assert sorted(held_out.count(text) for text in prose[:40]) == [0] * 36 + [3] * 4


@pytest.mark.parametrize("unit", ["lines", "document"])
def test_aligned_files_hold_out_the_same_lines(store_of, prose, tmp_path, unit):
    translations = {
        "en": prose[:100],
        "fr": [text[: 330 - 3 * n] + "é" for n, text in enumerate(prose[100:])],
    }
    for language, lines in translations.items():
        (tmp_path / f"{language}.txt").write_text("\n".join(lines) + "\n")
    store = store_of(CorpusConfig(files=f"{tmp_path}/*.txt", unit=unit), validation_fraction=0.1)
    english, french = (
        [n for n, line in enumerate(lines) if line.strip() in "".join(store.validation_texts(name))]
        for name, lines in zip(store.validation, translations.values(), strict=True)
    )
    assert english == french and len(french) == 10


@pytest.mark.parametrize("layout", ["files in order", "files with ids", "one table", "pairs"])
def test_records_that_translate_each_other_share_a_split(store_of, prose, tmp_path, monkeypatch, layout):
    monkeypatch.setattr(layouts, "HEAD_CHARACTERS", 1000)
    texts = {"en": prose[:100], "fr": prose[100:]}
    rows = {name: [{"id": n, "text": text} for n, text in enumerate(own)] for name, own in texts.items()}
    pairs = [
        {"source": prose[n % 100], "target": prose[100 + n % 100][:: n // 100 or -1]} for n in range(200)
    ]
    files = {
        "files in order": {name: [{"text": text} for text in own] for name, own in texts.items()},
        "files with ids": {"en": rows["en"], "fr": [*rows["fr"][::-1], {"id": "x", "text": "chat"}]},
        "one table": {"all": [row | {"lang": name} for name in rows for row in rows[name]][:-1]},
        "pairs": {"en-fr": pairs},
    }[layout]
    for name, records in files.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    store = store_of(CorpusConfig(files=f"{tmp_path}/*.jsonl"), validation_fraction=0.1)
    english, french = (
        {n for n, text in enumerate(own[:99]) if text in store.validation_texts(name)}
        for name, own in zip(store.validation, texts.values(), strict=True)
    )
    assert english == french and 8 <= len(french) <= 11


def test_a_table_of_blanks_has_nothing_to_split(store_of, corpus_of):
    with pytest.raises(UserError):
        store_of(
            corpus_of([{"id": 1, "lang": name, "text": ""} for name in ("en", "fr")]), validation_fraction=0.1
        )


@pytest.mark.parametrize("order", [1, -1])
def test_varieties_each_keep_their_text_and_copies_share_a_split(store_of, prose, tmp_path, order):
    (tmp_path / "en.txt").write_text("\n".join(prose))
    british = [text[:150] + "our" + text[150:] if n % 2 else text for n, text in enumerate(prose)]
    (tmp_path / "en-GB.txt").write_text("\n".join(british[::order]))
    store = store_of(CorpusConfig(files=f"{tmp_path}/*.txt", unit="lines"), validation_fraction=0.05)
    assert [each["documents_kept"] for each in store.report["languages"].values()] == [200, 200]
    one, other = ({text[:100] for text in store.validation_texts(name)} for name in store.validation)
    assert one == other and 20 <= len(one) <= 40
