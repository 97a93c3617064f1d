"""A language in a path may be the text's subject, and not its language."""

import pytest

from jaxlm.corpus import CorpusConfig, list_files, read_documents
from jaxlm.errors import UserError

# Model-written.
ENGLISH = "This essay is about how I learnt French at school, and why I found the grammar so much harder."
FRENCH = "Cette rédaction raconte comment j'ai appris le français à l'école, et pourquoi c'était difficile."


def languages(files, **settings):
    return [each.language for each in read_documents(CorpusConfig(files=files, **settings))]


def test_only_a_code_labels_a_document(save):
    names = ["german/week1.md", "latin.html", "tut.html", "essay_french.pdf", "news.zh-TW.md", "th/thai.md"]
    files = list_files(CorpusConfig(files=save(dict.fromkeys(names, "a")))).files
    assert {file.in_folder: file.label for file in files} == dict.fromkeys(names) | {
        "news.zh-TW.md": "zh-TW",
        "th/thai.md": "th",
    }


def test_markdown_that_a_stored_run_read_as_text_keeps_its_label(save):
    [file] = list_files(CorpusConfig(files=save({"german/week1.md": ENGLISH}), endings=["txt"])).files
    assert (file.format, file.language) == ("text", "deu_Latn")


@pytest.mark.parametrize("name", ["essay_french.txt", "german/week1.txt"])
def test_a_text_file_plainly_in_another_language_is_refused(save, name):
    path = save({name: ENGLISH})
    with pytest.raises(UserError, match=r"reads as English.*language='eng_Latn'"):
        languages(path)
    assert languages([{"path": path, "language": "French"}]) == ["fra_Latn"]


@pytest.mark.parametrize(
    ("name", "text", "language"),
    [
        ("essay_french.txt", FRENCH, "fra_Latn"),
        ("essay_french.txt", f"{ENGLISH}\n" * 9 + FRENCH, "fra_Latn"),
        ("fr.txt", ENGLISH, "fra_Latn"),
        ("scots.txt", ENGLISH, "sco_Latn"),
    ],
)
def test_any_other_label_stands(save, name, text, language):
    assert languages(save({name: text})) == [language]
