import io
import json
import shutil
import zipfile
from pathlib import Path

import openpyxl
import pytest

from jaxlm.corpus import CorpusConfig, list_files, load_corpus, load_parallel, read_documents, read_rows
from jaxlm.corpus.fingerprints import first_corpus_fingerprint
from jaxlm.errors import UserError
from jaxlm.prepare import open_store
from jaxlm.tokenizers import load_tokenizer


def read(files, **settings):
    return list(read_documents(CorpusConfig(files=files, **settings)))


def by_language(documents):
    names = dict.fromkeys(each.language for each in documents)
    return {name: [each.text for each in documents if each.language == name] for name in names}


def test_every_format_gives_the_same_sentences_in_both_views(save, layout, sentences):
    path = save(layout)
    corpus, documents = load_corpus(path), read(path, unit="lines")
    assert corpus.lines == by_language(documents) == sentences
    assert len(set(corpus.document_ids)) == 4
    articles = {
        each.article: {other.text for other in documents if other.article == each.article}
        for each in documents
    }
    assert sorted(map(sorted, articles.values())) == sorted(
        map(sorted, zip(*sentences.values(), strict=True))
    )


@pytest.mark.slow
def test_every_format_gives_the_same_counts_in_every_command(cli, save, layout, sentences, tmp_path):
    def result(*arguments):
        error, out = cli(*arguments, "--json")
        assert error is None
        return json.loads(out)

    path, sizes = save(layout), {name: len("".join(lines).encode()) for name, lines in sentences.items()}
    rows = result("fertility", path, "-t", "bytes")["rows"]
    assert {row["language"]: row["tokens"] for row in rows} == sizes

    result(
        "prepare",
        path,
        "-t",
        "bytes",
        "--unit",
        "lines",
        "--no-clean",
        "--validation-fraction",
        0,
        "--out",
        tmp_path / "store",
    )
    stored = open_store(tmp_path / "store", load_tokenizer("bytes")).train
    assert {name: len(own.tokens) - 2 * 4 for name, own in stored.items()} == sizes

    model = shutil.copytree(Path(__file__).parents[1] / "fixtures/b4469f6/finished", tmp_path / "run")
    rows = result("eval", model, path, "--unit", "lines")["rows"]
    assert sorted((row["documents"], row["bytes"]) for row in rows) == sorted(
        (4, each) for each in sizes.values()
    )


def test_a_doubtful_name_is_a_language_only_beside_a_plain_one(save):
    names = {
        "a/cr/x.txt": "und",
        "b/part_aa.txt": "und",
        "b/part_ar.txt": "und",
        "c/cat.txt": "cat_Latn",
        "c/en.txt": "eng_Latn",
    }
    assert [each.language for each in read(save(dict.fromkeys(names, "Text")))] == list(names.values())


def test_the_first_fingerprint_of_a_corpus_can_still_be_found(save):
    """The value is what b4469f6 gave, to which english.txt had no language and the others were no text."""
    folder = save({"english.txt": "A cat", "th.txt": "แมว", "_more.txt": "A dog", "a.csv": "text\nA bird"})
    assert first_corpus_fingerprint(CorpusConfig(files=folder)) == "eae6b4c6986de44e"


def test_files_of_unequal_length_are_not_taken_for_translations(save):
    assert {each.article for each in read(save({"en.txt": "a\nb", "th.txt": "ก"}), unit="lines")} == {None}


@pytest.mark.parametrize(
    "files",
    [
        {"a.csv": "document,en,th\nx,A cat,แมว\n,A dog,หมา\ny,A bird,นก\n"},
        {"en.txt": "A cat\nA dog\nA bird", "th.txt": "แมว\nหมา\nนก", "document_ids.txt": "x\nx\ny"},
    ],
)
def test_the_lines_of_an_article_make_one_document(save, files):
    assert by_language(read(save(files))) == {
        "eng_Latn": ["A cat\nA dog", "A bird"],
        "tha_Thai": ["แมว\nหมา", "นก"],
    }


def test_excels_unicode_text_is_a_table(save):
    path = save({"a.txt": "id\ten\tfr\r\n1\tA cat\tUn chat\r\n".encode("utf-16")})
    assert load_corpus(path, encoding="utf-16").lines == {"eng_Latn": ["A cat"], "fra_Latn": ["Un chat"]}


def test_prose_with_tabs_stays_prose(save):
    text = "\tIt was late.\nNo\tone came.\n"
    assert read(save({"a.txt": text}))[0].text == text


def test_a_sheet_of_records_is_read_by_its_own_headers(save):
    [document] = read(save({"a.csv": "My export\n\nID;Instruction;Output\n1;Add 1 and 1.;2\n"}))
    assert (document.prompt, document.response, document.line) == ("Add 1 and 1.", "2", 4)
    assert read(save({"b.csv": 'title,Body\nA,"One\ntwo"\n'}), text_field="body")[0].text == "One\ntwo"


@pytest.mark.parametrize(
    ("files", "language"),
    [
        ({"a.csv": "English,Chinese\nWe talk.,我們說話。\nRain.,下雨了。"}, "zho_Hant"),
        ({"a.csv": "English,Chinese\nWe talk.,我们说话。\nRain.,下雨了。"}, "zho_Hans"),
        ({"a.csv": "en,zh-CN\nWe talk.,我們說話。\nRain.,下雨了。"}, "zho_Hans"),
        ({"en.txt": "We talk.\nRain.", "zh.txt": "我們說話。\n下雨了。"}, "zho_Hant"),
        ({"a.csv": "lang,text\nen,Rain.\nzh,我們說話。\nzh,下雨了。"}, "zho_Hant"),
        ({"a.csv": "en,sr\nA cat,Jedna mačka"}, "srp_Latn"),
    ],
)
def test_the_text_says_which_script_where_the_name_does_not(save, files, language):
    path = save(files)
    assert set(load_corpus(path).lines) == set(by_language(read(path))) == {"eng_Latn", language}
    assert language in load_corpus(path, [language[:3]]).lines


@pytest.mark.parametrize(
    "files",
    [
        {"a.csv": "en,Hàn-jī,Tâi-lô\nThanks,多謝,To-siā\nTaiwan,台灣,Tâi-uân"},
        {"en.txt": "Thanks\nTaiwan", "Hàn-jī.txt": "多謝\n台灣", "Tâi-lô.txt": "To-siā\nTâi-uân"},
    ],
)
def test_users_name_their_own_varieties(save, files):
    path = save(files)
    assert set(load_parallel(path).lines) == set(by_language(read(path))) == {"eng_Latn", "Hàn-jī", "Tâi-lô"}
    assert list(load_parallel(path, ["Tâi-lô"], reference="Hàn-jī").lines) == ["Tâi-lô", "Hàn-jī"]
    assert read(save({"b.txt": "To-siā"}), language="Tâi-lô")[0].language == "Tâi-lô"


def test_a_catalogue_is_compared_on_what_is_translated(save):
    entries = 'msgid "Cat"\nmsgstr "แมว"\n\n#, fuzzy\nmsgid "Dog"\nmsgstr "แมว"\n\nmsgid "Bird"\nmsgstr ""\n'
    corpus = load_corpus(save({"th.po": entries}))
    assert corpus.lines == {"eng_Latn": ["Cat"], "tha_Thai": ["แมว"]}
    assert "1 fuzzy" in corpus.notes[0] and "2 of 3" in corpus.notes[1]


def test_locales_line_up_by_key_and_not_by_order(save):
    plural = "{n, plural, one {# cat} other {# cats}}"
    english, thai = {"a": "Cat", "b": "Dog %s", "c": "Bird", "d": plural}, {"b": "หมา %s", "a": "แมว"}
    corpus = load_corpus(save({"en.json": json.dumps(english), "th.json": json.dumps(thai)}))
    assert corpus.lines == {"eng_Latn": ["Cat", "Dog"], "tha_Thai": ["แมว", "หมา"]}
    assert "plural" in corpus.notes[0] and "1 of 3" in corpus.notes[1]


def test_a_locale_with_one_list_keeps_its_other_messages_and_loses_its_own_tags(save):
    messages = {
        "a": "Press <Enter>",
        "b": "<kbd>Tab</kbd> <Link to='/'>home</Link>",
        "faq": [{"text": "Why?"}],
    }
    documents = read(save({"en.json": json.dumps(messages)}))
    assert [each.text for each in documents] == ["Press <Enter>", "Tab home", "Why?"]


def test_subtitles_are_running_text_unless_cut_into_lines(save):
    cues = (
        "1\n00:00:01,000 --> 00:00:02,000\nThe cat\nsleeps.\n\n2\n00:00:03,000 --> 00:00:04,000\n小貓\n睡覺\n"
    )
    assert [each.text for each in read(save({"film.srt": cues}))] == ["The cat sleeps.\n小貓睡覺"]


@pytest.mark.parametrize("streamed_from", [100, 1 << 25])
def test_an_array_is_read_whole_or_streamed(save, monkeypatch, streamed_from):
    monkeypatch.setattr("jaxlm.corpus.formats.json_files.STREAMED_FROM_CHARACTERS", streamed_from)
    texts = [f"{n} 貓" * (n % 7) ** 5 + "]" for n in range(30)]
    array = json.dumps([{"text": text} for text in texts], indent=1, ensure_ascii=False)
    assert [(each.line, each.text) for each in read(save({"a.json": array}))] == list(enumerate(texts, 1))
    with pytest.raises(UserError, match="not JSON"):
        read(save({"a.json": array[:-5]}))


ENTITIES = '<!DOCTYPE tmx [<!ENTITY a "ha">]><tmx><tu><tuv xml:lang="en"><seg>&a;</seg></tuv></tu></tmx>'


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("en.yaml", "cat: A cat", "markup"),
        ("strings.xml", "<resources><string>A cat</string></resources>", "markup"),
        ("wiki_00", '<doc id="1" title="Cat">\nA cat\n</doc>', "markup"),
        ("strings.txt", "<resources>\n  <string>A cat</string>\n</resources>", "markup"),
        ("en.js", "export default {cat: 'A cat'}", "markup"),
        ("cmn.txt", "A cat.\t貓。\tCC-BY 2.0\n" * 5, "no header"),
        ("eng-sentences.txt", "".join(f"{n}\tA cat sat.\n" for n in range(9)), "no header"),
        ("settings.json", '{"theme": "dark"}', "no field 'text'"),
        ("a.json", '[{"text": "a"}, {"text": "b"', "not JSON"),
        ("a.csv", "en,th,A cat,แมว\nen,th,A dog,หมา\n", "no header"),
        ("a.tmx", ENTITIES, "entities"),
        ("a.tmx", "<tmx>" + "<a>" * 300 + "</a>" * 300 + "</tmx>", "depth"),
        ("a.tmx", "<tmx><tu>" + "<a/>" * 100_001 + "</tu></tmx>", "100,000 elements"),
        ("en.json", '{"a":' * 70 + '"b"' + "}" * 70, "64 deep"),
    ],
    ids=lambda value: value[:12],
)
def test_structure_that_cannot_be_read_is_refused_by_name(save, name, content, cause):
    path = save({name: content})
    for view in read, load_corpus:
        with pytest.raises(UserError, match=f"{name}.*{cause}"):
            view(path)


def test_markup_is_text_when_the_user_says_so(save):
    assert read(save({"page.html": "<html>A</html>"}), format="text")[0].text == "<html>A</html>"


@pytest.mark.parametrize(
    ("part", "cause"),
    [("<a>" * 300, "256"), ("<!DOCTYPE a []><a/>", "entities"), (" " * 99_999, "unpacks")],
    ids=range(3),
)
def test_a_workbook_has_limits(save, monkeypatch, part, cause):
    monkeypatch.setattr("jaxlm.corpus.formats.sheets.MAX_WORKBOOK_BYTES", 90_000)
    openpyxl.Workbook().save(buffer := io.BytesIO())
    with zipfile.ZipFile(buffer, "a", zipfile.ZIP_DEFLATED) as package:
        package.writestr("xl/sharedStrings.xml", part)
    with pytest.raises(UserError, match=cause):
        read(save({"a.xlsx": buffer.getvalue()}))


def test_a_folder_gives_all_its_text_and_lists_the_rest(save):
    kept = ["_2019/b.txt", "_part1.txt", "copyright/case1.txt", "news/a.txt"]
    rest = {
        "._a.txt": b"\0\5",
        ".git/a.txt": "a",
        "README.txt": "a",
        "a.yaml": "a",
        "sources.csv": "url,year\na,1",
    }
    folder = save(dict.fromkeys(kept, "Text") | rest)
    listing = list_files(CorpusConfig(files=folder))
    assert [file.in_folder for file in listing.files] == kept
    assert set(listing.skipped) == {str(folder / name.partition("/")[0]) for name in rest}


def test_a_glob_passes_over_hidden_files_as_a_folder_does(save, capsys):
    folder = save({"en.txt": "A cat", "._en.txt": b"\0\5\26\7\0\2\0\0"})
    assert [each.text for each in read(folder / "*.txt")] == ["A cat"]
    assert "._en.txt: hidden" in capsys.readouterr().err


@pytest.mark.parametrize(
    "files",
    [
        {"a.csv": "Minimal pairs\n\n Good ;BAD\n軟體;软件\n"},
        {"a.txt": "good\tbad\n軟體\t软件\n"},
        {"a.json": '[{"Good": "軟體", "bad": "软件"}]'},
    ],
)
def test_rows_come_by_the_names_that_were_asked_for(save, files):
    [row] = read_rows(save(files), ["good", "bad"])
    assert row.cells == {"good": "軟體", "bad": "软件"}
    with pytest.raises(UserError, match=r"a\.\w+, (row|line|item) \d: no column 'ugly'"):
        row.text("ugly")
