"""Language identification, on the sample corpus and against py3langid's own classifier."""

import pickle
import sys
from collections import Counter
from types import SimpleNamespace

import pytest

from jaxlm.corpus import (
    CorpusConfig,
    Document,
    Identifier,
    label_documents,
    load_identifier,
    load_parallel,
)
from jaxlm.corpus.naive_bayes import load_naive_bayes
from jaxlm.errors import UserError
from jaxlm.languages import contradicting_script, is_kept, language_label

SAMPLE = load_parallel("sample")
identify = Identifier()


def story(language, number=0):
    return SAMPLE.documents(language)[number]


def invented(text):
    """English in a cipher: a language in Latin letters that no identifier knows."""
    return text.lower().translate(str.maketrans("abcdefghijklmnopqrstuvwxyz", "uqzxokpfiwgnrlasbmvhedtcyj"))


@pytest.mark.parametrize("language", SAMPLE.lines)
def test_each_story_stays_whole_in_its_language_and_script(language):
    stories = SAMPLE.documents(language)
    assert identify.split(stories) == [[(language, text)] for text in stories]


def test_features_are_those_that_the_library_finds():
    from py3langid.langid import MODEL_FILE, LanguageIdentifier, visit_counts

    library = LanguageIdentifier.from_model_file(MODEL_FILE)
    for word, script in ("международного", "Cyrl"), ("understanding", "Latn"), ("ประเทศไทย", "Thai"):
        walk = (library.tk_nextmove, [row << 8 for row in library.tk_row], library.tk_output)
        expected = visit_counts(*walk, f" {word} ".encode()) - Counter(visit_counts(*walk, b" "))
        assert sorted(load_naive_bayes()._count_features([word], [script]).indices) == sorted(
            expected.elements()
        )


@pytest.mark.parametrize("text", ["", "ok", "12 345 678 90 12 345", "ދިވެހިރާއްޖޭގެ ޖުމްހޫރިއްޔާ", "山水天地人日月"])
def test_an_unsure_guess_is_und(text):
    assert identify(text) == "und"


def test_a_language_that_it_lacks_is_und_until_it_is_taught(tmp_path):
    stories = list(map(invented, SAMPLE.documents("eng_Latn")))
    assert set(identify.identify(stories)) == {"und"}
    (tmp_path / "sample.txt").write_text("\n".join(stories[:6]))
    config = CorpusConfig(files=("x",), language_samples={"Cipher": str(tmp_path / "sample.txt")})
    taught = pickle.loads(pickle.dumps(load_identifier(config)))
    assert set(taught.identify(stories[6:])) == {"Cipher"}
    assert taught.identify([story(language) for language in SAMPLE.lines]) == list(SAMPLE.lines)


@pytest.mark.parametrize(
    "pair", [("zho_Hant", "eng_Latn"), ("spa_Latn", "eng_Latn"), ("zho_Hans", "zho_Hant")]
)
def test_a_mixed_document_is_split_by_paragraph(pair):
    first, second = ([story(language, number).replace("\n", " ") for number in (0, 1)] for language in pair)
    text = "\n".join([first[0], second[0], first[1], second[1]])
    [parts] = label_documents([Document(text, source="a.txt")], identify)
    assert [(each.language, each.text) for each in parts] == [
        (pair[0], "\n".join(first)),
        (pair[1], "\n".join(second)),
    ]
    assert parts[0].article == parts[1].article is not None


def test_a_label_is_never_overruled():
    document = Document(story("spa_Latn"), "ast_Latn")
    assert label_documents([document], identify) == [[document]]


def test_a_fasttext_model_names_the_language_and_the_text_its_script(monkeypatch):
    model = SimpleNamespace(predict=lambda text: (["__label__cmn_Hani"], [0.9 if len(text) > 20 else 0.3]))
    monkeypatch.setitem(sys.modules, "fasttext", SimpleNamespace(load_model=lambda path: model))
    texts = [story("zho_Hant"), story("zho_Hans"), story("zho_Hant")[:10]]
    assert Identifier("glotlid.bin").identify(texts) == ["zho_Hant", "zho_Hans", "und"]


def test_a_file_that_is_no_fasttext_model_is_refused(tmp_path):
    pytest.importorskip("fasttext")
    (tmp_path / "model.bin").write_text("not a model at all")
    with pytest.raises(UserError, match="as a fastText model"):
        Identifier(str(tmp_path / "model.bin"))(story("eng_Latn"))


@pytest.mark.parametrize(
    ("label", "language", "script"),
    [
        ("tw", "zho_Hant", "Hant"),
        ("kr", "jpn_Jpan", "Jpan"),
        ("zh", "eng_Latn", "Latn"),
        ("zh-TW", "zho_Hans", "Hans"),
        ("zh", "jpn_Jpan", "Jpan"),
        ("zh", "zho_Hans", None),
        ("nan-TW", "eng_Latn", None),
        ("ami", "eng_Latn", None),
        ("Pangcah", "zho_Hant", None),
    ],
)
def test_a_script_contradicts_a_label(label, language, script):
    text = story(language)
    assert contradicting_script(language_label(label, text), text) == script


def test_a_region_leaves_the_script_open():
    assert language_label("nan-TW") == language_label("nan-TW", story("zho_Hant")) == "nan_Hant_TW"
    assert language_label("nan-TW", "Guá sī Tâi-uân lâng") == "nan_Latn_TW"


def test_what_is_kept():
    languages = ["zho_Hant", "zho_Hans", "eng_Latn_GB", "und", "Pangcah"]
    assert [each for each in languages if is_kept(each, ["zh"])] == ["zho_Hant", "zho_Hans"]
    assert [each for each in languages if is_kept(each, ["zh-TW", "en", "und"])] == [
        "zho_Hant",
        "eng_Latn_GB",
        "und",
    ]
    assert [each for each in languages if is_kept(each, ["pangcah"])] == ["Pangcah"]
