import json
import random
import re
import textwrap
import unicodedata
from collections import Counter

import numpy as np
import pytest

from jaxlm.corpus import CorpusConfig, Document, load_parallel, read_documents
from jaxlm.errors import UserError
from jaxlm.prepare import (
    PrepareConfig,
    holds_test_text,
    open_store,
    trained_shares,
    training_texts,
    without_test_text,
)
from jaxlm.prepare.letters import Letters, folded, without_spans
from jaxlm.prepare.overlap import Passages, ScoredPassages, document_texts
from jaxlm.prepare.search import SHORT, Patterns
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
    "look-alikes": lambda text: text.translate(str.maketrans("aeopيةى颱", "аеорیهي颱")),
    "invisible": "\u00ad\u034f\u2060".join,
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
def test_a_buried_sentence_is_cut_out_however_it_is_written(store_without, prose, texts_of, change):
    planted = [bury(CHANGES[change](each), text) for each, text in zip(SENTENCES, prose, strict=False)]
    store = store_without(planted + prose[len(SENTENCES) :], ["\n".join(SENTENCES)])
    assert {text.replace(" ", "") for text in texts_of(store.train["und"])} == {
        text.replace(" ", "") for text in prose
    }
    assert (store.report["dropped"], store.report["test_text"]["trimmed"]) == ({}, len(SENTENCES))


def test_the_index_finds_what_a_plain_search_finds():
    draw = random.Random(0)
    lines = sorted({"".join(draw.choices("ab", k=draw.randrange(3, 41))) for _ in range(100)})
    texts = [
        "".join(draw.choices([*lines[::3], *"ab" * 49, *"." * 40], k=draw.randrange(50))) for _ in range(99)
    ]
    patterns, letters = Letters.of(lines), Letters.of(texts)
    index = Patterns(patterns, patterns.offsets[:-1], patterns.offsets[1:])
    numbers, starts, _ = index.search(letters)
    found = zip(
        letters.offsets.searchsorted(starts, "right") - 1, np.argsort(index.numbers)[numbers], strict=True
    )

    def holds(text, line):
        return (
            re.search(rf"(^|\.){'[.]*'.join(line)}(\.|$)", text)
            if len(line) < 20
            else line in text.replace(".", "")
        )

    expected = {(t, n) for t, text in enumerate(texts) for n, line in enumerate(lines) if holds(text, line)}
    assert set(found) == expected and {len(lines[n]) < 20 for _, n in expected} == {True, False}


@pytest.mark.parametrize("sentence", ["Cats purr.", "Go on!", "貓叫。", "turn on the light"])
def test_a_short_sentence_is_cut_where_it_is_a_sentence(store_without, prose, texts_of, sentence):
    inside = f"{prose[2]} big {sentence[:-1]}x {prose[3]}"
    wrapped = f"{prose[0]}!\n{sentence.replace(' ', chr(10))}\n{prose[1]}"
    store = store_without([wrapped, inside], [f"Dogs bark.\n{sentence}\n1."])
    kept = sorted(map(str.split, texts_of(store.train["und"])))
    assert kept == sorted([f"{prose[0]}! {prose[1]}".split(), inside.split()])


@pytest.mark.parametrize(
    "frame",
    ["1) {}", "Anna - {}", "[INST] {} [/INST]", "She asked, {}", "She asked '{}'", "7,{}", "他说，{}"],
)
def test_a_short_sentence_is_found_after_any_mark(frame):
    for sentence in "Where do you live?", "今天天气很好。":
        assert holds_test_text([sentence])(frame.format(sentence))
    assert holds_test_text(["Where do you live?"])("1) where do you live?")


def test_a_common_phrase_stays_in_prose(monkeypatch):
    holds = holds_test_text(["Of course.", "For example.", "Known fact.", "当然。", "今天天气很好。"])
    texts = ["He came, of course.", "Of course, he came.", "Tea (for example) is hot.", "A well-known fact."]
    texts += ["他来了，当然。", "他说，今天天气很好的时候再去。"]
    assert not list(filter(holds, texts))
    monkeypatch.setattr("jaxlm.prepare.letters.CHARACTERS_AT_ONCE", 1)
    assert not list(filter(holds, texts)) and holds("He said, Of course.")


@pytest.mark.parametrize("as_one_text", [False, True])
@pytest.mark.parametrize(
    "frame",
    [
        "Home | News | Sport | Weather | About us | {}",
        "{} - The Daily Example News Online",
        "{} - BBC News",
        "Posted by the editorial staff writer on {}",
        "Country of manufacture: {}",
        "Colour: {}",
    ],
)
def test_boilerplate_that_shares_its_line_is_held(prose, frame, as_one_text):
    pages = [frame.format(text) for text in prose]
    passages = ScoredPassages(["\n".join(pages[:20])] if as_one_text else pages[:20])
    stretches = passages.stretches(passages.among(passages.held_by(pages[20:])))
    left = map(without_spans, passages.texts, stretches)
    assert folded("".join(left)) == folded("".join(prose[:20]))
    assert not len(passages.find(pages[20:]))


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
    odd, plain = Letters.of(["", "a\uffff\0b", "…", "Ａ ٣ʼ"]), Letters.of(["", "ab", "", "a3"])
    assert (odd.data, odd.offsets.tolist()) == (plain.data, [0, 0, 2, 2, 4])


def test_stretches_are_the_characters_that_are_held(prose):
    menu, footer = "Home\nNews\nAbout us\n", "\n© The Island Daily. All rights reserved."
    passages = Passages([f"{menu}Ferries run again. Cats purr. 船回來了。{footer}"])
    training = [f"{menu}{prose[0]}. Cats\npurr. Ferries run against the wind.{footer}"]
    (spans,) = passages.stretches(passages.among(passages.held_by(training)))
    assert [passages.texts[0][start:end] for start, end in spans] == [menu, " Cats purr.", footer[2:]]


@pytest.mark.parametrize("answers", [1, 5, 60])
def test_a_test_question_goes_however_often_it_is_asked(store_without, prose, answers):
    questions = [f"How much is the {thing}?" for thing in ("tea", "big lantern", "kettle")]
    asked = [{"prompt": question, "response": text} for question in questions for text in prose[:answers]]
    others = [{"prompt": "How much is the rice?", "response": text} for text in prose[:9]]
    store = store_without(asked + others, ["\n".join(questions)] * 2)
    assert (store.report["dropped"], store.report["documents_kept"]) == ({"test_text": len(asked)}, 9)


def test_a_question_of_short_sentences_goes(store_without, prose):
    question = "Tom has 13 apples. Ann has 12 pears. He eats one. How many are left?"
    records = [{"prompt": text, "response": prose[0]} for text in (question, "How many are left?")]
    assert store_without(records, [question]).report["dropped"] == {"test_text": 1}


def test_an_idiom_or_a_label_of_a_test_chat_costs_no_chat(store_without, prose):
    idiom = "Let me know if you have any other questions!"
    tests = [
        Document("", prompt=prose[0], response=f"{prose[1]}\n{idiom}"),
        Document("", prompt=prose[2], response="Yes."),
    ]
    records = [{"prompt": text, "response": reply} for text in prose[2:9] for reply in (idiom, "Yes.")]
    store = store_without(records, [text for each in tests for text in document_texts(each)])
    assert store.report["dropped"] == {"test_text": 2}


def test_boilerplate_of_the_test_text_is_held_but_not_worth_removing(prose):
    pages = [
        f"Home\nNews\n{text}\nAll text on this site may be shared\nunder a free licence" for text in prose
    ]
    passages = Passages(pages[100:])
    assert not len(passages.find(pages[:100])) and len(passages.held_by(pages[:100]))


@pytest.mark.parametrize("kind", ["a collection", "overlapping chunks"])
def test_held_out_text_is_cut_out_of_other_documents(store_of, prose, texts_of, kind):
    sentences = [f"{text[:70].strip()}." for text in prose]
    posts = [" ".join(sentences[n : n + 4]) for n in range(0, 196, 4 if kind == "a collection" else 2)]
    collections = [textwrap.fill("\n\n".join([*posts, prose[0][99:]]), 60)] * (kind == "a collection")
    store = store_of(posts + collections, validation_fraction=0.1)
    held_out, trained = (
        " ".join(store.validation_texts("und")),
        "".join("".join(texts_of(store.train["und"])).split()),
    )
    places = Counter((each in held_out, each.replace(" ", "") in trained) for each in sentences[:196])
    # Neighbours that are both held out are half unseen already, and the score leaves out the rest.
    assert places[True, False] >= 20 and places[False, False] == 0
    assert places[True, True] <= (0 if collections else places[True, False] / 2)


@pytest.mark.parametrize("text", [" ".join(SENTENCES[:2] + SENTENCES[5:6]), "".join(SENTENCES[2:5])])
def test_a_chunk_loses_the_broken_sentence_at_its_edge_only_if_that_is_scored_too(text):
    passages, other = Passages([text]), "Nothing here is scored by anyone."
    chunks = [f"{other} {text[:-14]}", f"{text[9:]} {other}", f"Well now. {text} So long."]
    cuts = passages.stretches_in(chunks, passages.distinctive)
    rest = [without_spans(*each).strip() for each in zip(chunks, cuts, strict=True)]
    assert rest == [other, other, "Well now. So long."]


def test_a_language_that_only_repeats_itself_is_not_used_up(store_of, prose):
    records = [
        {"text": "\n".join(prose[:2] * 9), "lang": "fr"},
        *({"text": each, "lang": "en"} for each in prose[2:]),
    ]
    store = store_of(records, validation_fraction=0.1, filter=False)
    assert store.report["bytes_kept"] == store.report["bytes_read"]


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
    store = store_without(["yes", "Oh, yes indeed", "好。"], ["Who is it?\nYes!", "好"])
    assert texts_of(store.train["und"]) == ["Oh, yes indeed"]


def test_a_book_loses_only_the_lines_concerned(store_without, prose, texts_of):
    lines = [*prose[:50], "Yes.", *prose[50:]]
    test = [SENTENCES[0], "Yes.", SENTENCES[2]]
    store = store_without(["\n".join([*lines[:100], *test, *lines[100:]])], ["\n".join(test)])
    assert texts_of(store.train["und"])[0].split() == " ".join([*prose[:50], *prose[50:]]).split()
    assert (store.report["test_text"]["documents"], store.report["test_text"]["trimmed"]) == (0, 1)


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
    assert trained_shares(store, tokenizer, texts, 1) == pytest.approx([1, 0, 0.5, 1, 1, 0], abs=0.04)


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
    assert report["languages"]["und"]["test_text"]["trimmed"] == 1
    assert "differs in: test text" in cli("prepare", text[0], "-t", "bytes", "--out", tmp_path / "store")[0]


def cut_once(letters, pieces):
    """Each text that is left when one occurrence of one piece is removed."""
    found = (match for piece in pieces if piece for match in re.finditer(re.escape(piece), letters))
    return (letters[: match.start()] + letters[match.end() :] for match in found)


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
        gap = " " if len(folded(sentence)) >= SHORT else ". "  # a short one counts only as a sentence
        records[number]["text"] = f"{text[:place]}{gap}{planted[number]}{gap}{text[place:]}"
    for number, record in enumerate(records):
        record["text"] = f"{number} {record['text']} {len(record['text'])}"
    config = PrepareConfig(clean=False, filter=False, deduplicate=False, validation_fraction=0)
    tests = [line for language in languages for line in ntrex.lines[language]]
    streams = training_texts(corpus_of(records), config, tests)
    kept = {text.partition(" ")[0]: text for stream in streams.values() for text in stream()}
    missed = [sentence for number, sentence in planted.items() if sentence in kept.get(str(number), "")]
    # Wikipedia has some of the shortest test sentences too, such as "Oh, no!".
    whole = [line for line in map(folded, tests) if len(line) < SHORT]
    lost = [
        number
        for number, record in enumerate(records)
        if number not in planted
        and kept.get(str(number)) != record["text"]
        and folded(kept.get(str(number), "")) not in cut_once(folded(record["text"]), whole)
    ]
    print(
        f"{200 - len(missed)} of 200 went, and {len(lost)} of {len(records) - 200} others. Missed: {missed}"
    )
    assert len(missed) <= 2 and len(lost) < 0.001 * (len(records) - 200)


@pytest.mark.parametrize(
    ("written", "typed"),
    [
        ("Бүгін қаланың көшелері ғажап", "Бугін каланын кошелері гажап"),
        ("അവൻ അവൾ അവർ", "അവന്\u200d അവള്\u200d അവര്\u200d"),
        ("ፀሐይ በሠማይ ላይ", "ጸሀይ በሰማይ ላይ"),
        ("ئەمڕۆ دێم", "ئه\u200cمرو دیم"),
        ("میں یہاں ہوں", "مین یہان ہون"),
        ("मैं वहाँ हूँ", "मैं वहां हूं"),
        ("Ɖeviwo le aƒe me", "Deviwo le afe me"),
        ("សេចក្ដីថ្លែងការណ៍", "សេចក្តីថ្លែងការណ៍"),
        ("ဝန်ကြီးဌာန", "၀န်ကြီးဌာန"),
        ("Le cœur de Lætitia", "Le coeur de Laetitia"),
    ],
)
def test_letters_that_a_keyboard_lacks_match_those_typed_for_them(written, typed):
    assert len(Passages([f"{written}."]).held_by([f"{typed}."]))
