import random
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxlm.corpus import CorpusConfig, Document, read_documents
from jaxlm.prepare import PrepareConfig, clean_text, long_texts, shards, training_texts
from jaxlm.prepare.filters.quality import judge_quality

KHMER = "ឆ្មាតូចមួយលោតឡើងលើសាឡុង ហើយដេកលក់យ៉ាងស្កប់ស្កល់។"


def quality_fault(text, config):
    return getattr(judge_quality(Document(text), config), "reason", None)


@pytest.mark.parametrize(
    "text", ["می\u200cخواهم", "क्\u200dष", "👩\u200d💻", "你好，世界！（１２）", "a\tb\n"]
)
def test_cleaning_keeps_joiners_and_full_width_punctuation(text):
    assert clean_text(text) == text


def test_cleaning_composes_and_removes_control_characters():
    assert clean_text("\ufeffcafe\x00\u0301\x1b\r\n\x1b[32mb\x1b[0m\rc") == "café\nb\nc"


@pytest.mark.parametrize(
    "typed", ["\u09aa\u09dc\u09be\u09df", "\u095b\u0930\u093e", "\u0631\u0628\u0651\u064e"]
)
def test_cleaning_leaves_letters_and_marks_as_they_are_typed(typed):
    assert unicodedata.normalize("NFC", typed) != typed
    assert clean_text(f"{typed} cafe\u0301") == f"{typed} café"


@given(st.text() | st.text("e\u0301\u0323\r\n\x00\x85\ufeff\u1100\u1161\u09df\u09bc\u0651\u064e\u0627\u0654"))
def test_cleaning_twice_changes_nothing(text):
    cleaned = clean_text(text)
    assert clean_text(cleaned) == cleaned


def test_ordinary_prose_passes_the_filter_in_every_script():
    stories = [document.text for document in read_documents(CorpusConfig(files="sample"))]
    texts = [KHMER, "你好", *stories, *"\n".join(stories).splitlines()]
    assert {quality_fault(text, PrepareConfig()) for text in texts} == {None}


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("caf\ufffd cr\ufffdme", "garbled"),
        ("12 | 34 | 56 | a", "few_letters"),
        ("立即購買！" * 50, "repetitive"),
    ],
)
def test_the_filter_names_the_fault(text, fault):
    assert quality_fault(text, PrepareConfig()) == fault


def test_exact_copies_go_and_the_first_stays(store_of):
    report = store_of(["你好", "再见", "你好"]).report
    assert (report["documents_kept"], report["dropped"]) == (2, {"exact_duplicate": 1})
    assert [example["line"] for example in report["examples"]] == [3]


def test_copies_are_found_after_cleaning_and_kept_on_request(store_of):
    assert store_of(["café", "cafe\u0301"]).report["documents_kept"] == 1
    assert store_of(["café", "café"], deduplicate=False).report["documents_kept"] == 2


def test_near_copies_go_and_texts_that_share_half_stay(store_of, prose):
    near = [text[:100] + "XXXXXX" + text[106:] for text in prose[:50]]
    halves = [one[:150] + other[150:] for one, other in zip(prose[:50], prose[50:], strict=False)]
    assert store_of(prose + near + halves).report["dropped"] == {"near_duplicate": 50}


def test_near_copies_are_compared_after_folding(store_of, prose):
    wide = "".join(chr(ord(each) + 0xFEE0) if each.isalpha() else each for each in prose[1])
    copies = [prose[0].upper(), wide, prose[2].replace(" ", ", "), prose[3].replace("e", "é")]
    assert store_of(prose[:4] + copies).report["dropped"] == {"near_duplicate": 4}


def test_a_near_copy_goes_only_if_a_document_like_it_is_kept(store_of, texts_of, prose):
    """Each snapshot of a feed is like the one before, and the last has nothing of the first."""
    snapshots = [" ".join(prose[start : start + 30]) for start in range(101)]
    kept = texts_of(store_of(snapshots).train["und"])
    assert 15 < len(kept) < 40
    assert sum(any(text in each for each in kept) for text in prose[:130]) >= 125


@pytest.mark.parametrize("separator", ["\n", " ", ""])
@pytest.mark.parametrize("name", ["book.txt", "book.jsonl"])
def test_a_very_long_text_is_cut_into_documents_and_loses_nothing(
    store_of, texts_of, corpus_of, prose, monkeypatch, tmp_path, name, separator
):
    monkeypatch.setattr(long_texts, "LONG_BYTES", 10_000)
    monkeypatch.setattr(long_texts, "PIECE_CHARACTERS", 4000)
    book = separator.join(text.replace(" ", "") for text in prose)
    corpus = corpus_of([book], name)
    if name == "book.txt":
        (tmp_path / name).write_text(book)
    pieces = texts_of(store_of(corpus).train["und"])
    assert "".join(pieces) == book and max(map(len, pieces)) <= 6000
    assert all(piece.endswith(separator) for piece in pieces[:-1])


def test_long_translations_are_cut_and_held_out_at_the_same_lines(store_of, prose, monkeypatch, tmp_path):
    monkeypatch.setattr(shards, "LONG_BYTES", 20_000)
    monkeypatch.setattr(long_texts, "PIECE_LINES", 2)
    translations = {"de": prose[:100], "en": [text[:150] for text in prose[100:]]}
    for language, lines in translations.items():
        (tmp_path / f"{language}.txt").write_text("\n".join(lines))
    store = store_of(CorpusConfig(files=f"{tmp_path}/*.txt"), validation_fraction=0.1)
    german, english = (
        [number for number, line in enumerate(lines) if line in "".join(store.validation_texts(name))]
        for name, lines in zip(store.validation, translations.values(), strict=True)
    )
    assert german == english and len(german) == 10


def test_a_filter_that_eats_one_language_is_plain_to_see(store_of, prose):
    report = store_of([*prose, {"text": "\ufffd貓" * 9, "lang": "zh-TW"}]).report
    assert report["warnings"] == ["zho_Hant keeps only 0% of its bytes (garbled: 1)."]
    assert report["languages"]["zho_Hant"]["dropped"] == {"garbled": 1}
    assert [(each["language"], each["line"]) for each in report["examples"]] == [("zho_Hant", 201)]


@pytest.mark.slow
def test_every_language_of_wikipedia_keeps_its_bytes(store_of, shared_data):
    languages = store_of(CorpusConfig(files=shared_data("wikipedia"))).report["languages"]
    assert len(languages) == 8
    assert all(each["bytes_kept"] >= 0.95 * each["bytes_read"] for each in languages.values())


def distinct(texts, count):
    """By exact sets of 7-grams, each has under half of its own in all the earlier ones together."""
    seen, chosen = set(), []
    for text in texts:
        grams = {text[start : start + 7] for start in range(len(text) - 6)}
        if len(grams - seen) > len(grams) / 2 and len(chosen) < count:
            seen |= grams
            chosen.append(text)
    return chosen


@pytest.mark.parametrize("file", ["wikipedia/eng_Latn", "wikipedia/zho_Hant", "libreoffice_help/khm_Khmr"])
def test_planted_near_copies_of_real_text_go_and_distinct_texts_stay(corpus_of, shared_data, file):
    draw, documents = random.Random(0), read_documents(CorpusConfig(files=shared_data(f"{file}.jsonl.gz")))
    originals, copies = distinct((clean_text(each.text[:1000]) for each in documents), 400), []
    for text in originals:
        length = max(1, round(0.02 * len(text)))
        start = draw.randrange(len(text) - length)
        copies.append(text[:start] + "".join(draw.choices(text, k=length)) + text[start + length :])
    planted = set(map(clean_text, copies)) - set(originals)
    config = PrepareConfig(filter=False, skip="language,markup,mojibake", validation_fraction=0)
    kept = set(training_texts(corpus_of(originals + copies), config)["und"]())
    print(
        f"{file}: {len(planted - kept)}/{len(planted)} planted and {len(set(originals) - kept)} distinct went"
    )
    assert len(planted) > 100
    assert len(planted - kept) >= 0.95 * len(planted)
    assert len(set(originals) - kept) < 0.005 * len(originals)
