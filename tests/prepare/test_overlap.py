import json
import random
import textwrap
import unicodedata

import pytest

from jaxlm.corpus import CorpusConfig, load_parallel, read_documents
from jaxlm.errors import UserError
from jaxlm.prepare import (
    PrepareConfig,
    holds_test_text,
    open_store,
    trained_shares,
    training_texts,
    without_test_text,
)
from jaxlm.prepare.letters import letters_of
from jaxlm.prepare.overlap import Passages
from jaxlm.tokenizers import TokenizerConfig, build_tokenizer, load_tokenizer

SENTENCES = [
    "The café's owner painted every chair blue before the festival.",
    "Kırmızı balıkçı teknesi sabah erkenden limandan ayrıldı.",
    "颱風過後，漁港的船隻全部平安歸來。",
    "고양이가 창가에 앉아서 밖을 바라본다.",
    "แมวตัวเล็กกระโดดขึ้นไปนอนหลับบนโซฟาสีเขียว",
    "عادت قوارب الصيد إلى الميناء بعد العاصفة.",
    "がっこうのとしょかんでほんをよみました。",
]
CHANGES = {
    "same": str,
    "upper": str.upper,
    "decomposed": lambda text: unicodedata.normalize("NFD", text),
    "spaced": "\u200b \n".join,
    "unspaced": lambda text: "".join(text.split()),
    "full width": lambda text: text.translate({point: point + 0xFEE0 for point in range(0x21, 0x7F)}),
}


def bury(sentence, text):
    return text[:150] + sentence + text[150:]


@pytest.fixture(params=["while preparing", "afterwards"])
def store_without(request, store_of, tokenizer, tmp_path):
    """Both ways of leaving test text out must agree."""

    def make(records, test_texts):
        if request.param == "while preparing":
            return store_of(records, test_texts=test_texts)
        return without_test_text(store_of(records), tokenizer, test_texts, tmp_path / "copy", 1)

    return make


@pytest.mark.parametrize("change", CHANGES)
def test_a_buried_sentence_costs_its_document_however_it_is_written(store_without, prose, texts_of, change):
    planted = [
        bury(CHANGES[change](sentence), text) for sentence, text in zip(SENTENCES, prose, strict=False)
    ]
    store = store_without(planted + prose[20:], ["\n".join(SENTENCES)])
    assert texts_of(store.train["und"]) == prose[20:]
    assert store.report["dropped"] == {"test_text": len(SENTENCES)}
    assert (store.report["documents_kept"], store.report["tokens"]) == (180, 180 * 302)


def test_the_index_finds_what_a_plain_search_finds():
    draw = random.Random(0)
    lines = sorted({"".join(draw.choices("ab", k=draw.randrange(10, 100))) for _ in range(100)})
    texts = ["".join(draw.choices([*lines[::3], *"ab" * 99], k=draw.randrange(50))) for _ in range(200)]
    passages = Passages(lines)
    found = {(text, number) for text, number in passages.find(texts).tolist() if number >= 0}
    assert found == {
        (t, n)
        for t, text in enumerate(texts)
        for n, line in enumerate(lines)
        if (line in text if len(line) >= 20 else text.endswith(line))
    }


def test_a_few_words_count_where_they_end_a_sentence_once():
    passages = Passages(["They bullied me!", "It is very bad."])
    hits = passages.find(
        ["So they BULLIED me. Then", "they bullied men", "Oh it is very bad", "No, it is very bad!"]
    )
    assert passages.holders(hits, passages.stock_phrases(hits, 1000)).tolist() == [0]


def test_in_a_small_corpus_a_few_words_go_and_their_document_stays(store_without, prose, texts_of):
    store = store_without([f"{prose[0]}。他們欺負我！{prose[1]}", *prose[2:]], ["他們欺負我。"])
    assert sorted(texts_of(store.train["und"])) == sorted([f"{prose[0]}。{prose[1]}", *prose[2:]])
    assert store.report["test_text"] == {"documents": 0, "trimmed": 1, "bytes": 18}


def test_a_short_sentence_of_a_test_paragraph_is_found_alone(prose):
    page = "漁船全部平安歸來。港口今天重新開放，市場也恢復營業。The harbour is open once again."
    for sentence in "漁船全部平安歸來。", "The harbour is open once again.":
        assert holds_test_text([page])(bury(sentence, prose[0]))


def test_a_sentence_is_found_wherever_it_stood_in_the_test_text(prose):
    page = f"A heading\n{prose[0]}. {SENTENCES[0]} {prose[1]}."
    assert holds_test_text([textwrap.fill(page, 30)])(bury(SENTENCES[0], prose[2]))
    assert holds_test_text([page])(bury(prose[1][:200], prose[2]))
    assert not holds_test_text([page])(bury("A heading. The café's owner painted", prose[2]))


def test_characters_that_have_no_letters_hide_nothing():
    assert letters_of(["", "a\uffff\0b", "…", "Ａ b"]) == [b"", *letters_of(["ab", "", "ab"])]


@pytest.mark.parametrize(
    ("phrase", "uses", "dropped"),
    [
        ("Thank you very much.", 1, 0),
        ("Thank you very much for your attention.", 5, 0),
        ("Thank you very much for your attention.", 4, 4),
        (SENTENCES[0], 20, 20),
        ("All text on this site may be shared under a free licence.", 150, 0),
    ],
)
def test_a_stock_phrase_costs_no_document(store_without, prose, tokenizer, phrase, uses, dropped):
    store = store_without([bury(phrase, text) for text in prose[:uses]] + prose[uses:], [phrase])
    assert store.report["documents_kept"] == 200 - dropped
    assert trained_shares(store, tokenizer, [phrase, "other"], 1) == [0, 0]


def test_a_shared_template_costs_nothing_and_a_shared_question_its_record(store_without, prose):
    template = "Below is a question from the examination of last spring. Answer it in one line.\n"
    records = [{"prompt": template + text, "response": "Yes."} for text in prose[:8]]
    store = store_without(records, [template + text for text in prose[7:12]])
    assert store.report["dropped"] == {"test_text": 1}


def test_a_preference_goes_with_both_its_sides(store_without, prose):
    records = [{"prompt": "Why?", "chosen": prose[n], "rejected": prose[n + 9]} for n in range(3)]
    store = store_without(records, [prose[10]])
    assert store.report["dropped"] == {"test_text": 1}
    assert store.train["und"].paired and len(store.train["und"].lengths) == 4


def test_a_document_that_is_a_test_line_goes_however_short(store_without, texts_of):
    store = store_without(["yes", "Oh, yes indeed", "好。"], ["Who is it?\nYes!\n好"])
    assert texts_of(store.train["und"]) == ["Oh, yes indeed"]


def test_a_book_loses_only_the_lines_concerned(store_without, prose, texts_of):
    lines = [*prose[:50], "Yes.", *prose[50:]]
    test = [SENTENCES[0], "Yes.", SENTENCES[2]]
    store = store_without(["\n".join([*lines[:100], *test, *lines[100:]])], ["\n".join(test)])
    assert texts_of(store.train["und"]) == ["\n".join(lines)]
    assert store.report["test_text"] == {
        "documents": 0,
        "trimmed": 1,
        "bytes": len("\n".join(test).encode()) + 1,
    }


def test_training_on_nothing_but_test_text_is_refused(store_without, prose):
    with pytest.raises(UserError, match="score other text"):
        store_without(["\n".join(prose)], prose)


def test_an_earlier_store_stays_as_it_is(store_of, prose, tokenizer, tmp_path):
    store = store_of(prose, validation_fraction=0.1)
    held_out = store.validation_texts("und")
    assert without_test_text(store, tokenizer, [*SENTENCES, held_out[0]], tmp_path / "copy", 1) is store
    copy = without_test_text(store, tokenizer, prose[:50], tmp_path / "copy", 1)
    assert copy.validation_texts("und") == held_out and copy.fingerprint != store.fingerprint
    assert open_store(store.folder, tokenizer).fingerprint == store.fingerprint
    assert (
        without_test_text(store, tokenizer, prose[:50], tmp_path / "copy", 1).fingerprint == copy.fingerprint
    )


@pytest.mark.parametrize("kind", ["bpe", "unigram", "wordpiece", "char"])
def test_a_store_says_how_much_of_each_text_it_trained_on(store_of, prose, kind):
    tokenizer = build_tokenizer(
        TokenizerConfig(kind=kind, vocab_size=400), {"und": lambda: prose[:20] + SENTENCES[:3]}
    )
    store = store_of([*prose[:20], bury(f" {SENTENCES[2]} ", prose[20]), "yes"], tokenizer)
    texts = [prose[0], prose[99], f"{prose[1]}\n{prose[98]}", SENTENCES[2], "yes", f"yes\n{prose[97]}"]
    assert trained_shares(store, tokenizer, texts, 1) == [1, 0, pytest.approx(0.5, abs=0.05), 1, 1, 0]


def test_the_commands_keep_test_text_from_the_store_and_the_tokenizer(cli, corpus_of, prose, tmp_path):
    (tmp_path / "test.txt").write_text(SENTENCES[2])
    text = [
        *corpus_of([*prose[1:], bury(SENTENCES[2], prose[0])]).files,
        "--test-text",
        tmp_path / "test.txt",
    ]
    cli("train-tokenizer", *text, "--kind", "char", "--out", tmp_path / "char")
    tokenizer = load_tokenizer(tmp_path / "char")
    assert tokenizer.encode("颱") == [tokenizer.unk_id]
    report = json.loads(cli("prepare", *text, "-t", "bytes", "--out", tmp_path / "store", "--json")[1])
    assert report["languages"]["und"]["dropped"] == {"test_text": 1}
    assert "differs in: test text" in cli("prepare", text[0], "-t", "bytes", "--out", tmp_path / "store")[0]


@pytest.mark.slow
def test_sentences_planted_in_wikipedia_go_and_other_documents_stay(corpus_of, shared_data):
    languages = ["eng_Latn", "zho_Hant", "arb_Arab"]
    ntrex, draw = load_parallel(str(shared_data("ntrex128/ntrex128.tar.gz")), languages), random.Random(0)
    files = [shared_data(f"wikipedia/{language}.jsonl.gz") for language in languages]
    records = [
        {"text": each.text, "lang": each.language} for each in read_documents(CorpusConfig(files=files))
    ]
    planted = {}
    for number in draw.sample(range(len(records)), 200):
        sentence, text = draw.choice(ntrex.lines[records[number]["lang"]]), records[number]["text"]
        planted[number], place = " ".join(sentence.upper()), draw.randrange(len(text))
        records[number]["text"] = f"{text[:place]} {planted[number]} {text[place:]}"
    for number, record in enumerate(records):
        record["text"] = f"{number} {record['text']} {len(record['text'])}"
    config = PrepareConfig(clean=False, filter=False, deduplicate=False, validation_fraction=0)
    tests = [line for language in languages for line in ntrex.lines[language]]
    streams = training_texts(corpus_of(records), config, tests)
    kept = {text.partition(" ")[0]: text for stream in streams.values() for text in stream()}
    missed = [sentence for number, sentence in planted.items() if sentence in kept.get(str(number), "")]
    lost = [n for n, each in enumerate(records) if n not in planted and kept.get(str(n)) != each["text"]]
    print(
        f"{200 - len(missed)} of 200 went, and {len(lost)} of {len(records) - 200} others. Missed: {missed}"
    )
    assert len(missed) <= 2 and len(lost) < 0.001 * (len(records) - 200)
