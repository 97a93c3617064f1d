import csv

import pytest

from jaxlm.corpus import language_code, language_name
from jaxlm.errors import UserError
from jaxlm.languages import find_language

SPELLINGS = {
    "eng_Latn": ["en", "EN", "eng", "English", " english ", "eng_latn"],
    "eng_Latn_GB": ["en-GB", "en_uk", "eng-GB", "English (United Kingdom)"],
    "zho_Hant": [
        "zh-TW",
        "zh_tw",
        "ZH TW",
        "zho-TW",
        "zh-Hant",
        "Traditional Chinese",
        "Taiwan Chinese",
        "Chinese (Traditional)",
    ],
    "zho_Hans": ["zh", "zho-CN", "zh-Hans-CN", "中文", "mainland Chinese"],
    "zho_Hant_HK": ["zh-HK"],
    "arb_Arab": ["ar", "Arabic"],
    "kor_Hang": ["ko"],
    "prs_Arab": ["prs"],
}


@pytest.mark.parametrize("code", SPELLINGS)
def test_usual_spellings_give_one_code(code):
    assert {language_code(spelling) for spelling in [code, *SPELLINGS[code]]} == {code}


def test_every_flores_code_stays_as_it_is_and_has_a_name_of_its_own(shared_data):
    with (shared_data("petrov2023") / "token_totals.csv").open(encoding="utf-8") as file:
        codes = [row["code"] for row in csv.DictReader(file)]
    assert list(map(language_code, codes)) == codes
    assert len(set(map(language_name, codes)) - set(codes)) == 204


@pytest.mark.parametrize("word", ["text", "src", "dev", "notes", "label", "sentence_id", "<script>", ""])
def test_everyday_words_are_no_languages(word):
    assert find_language(word) is None
    with pytest.raises(UserError, match="not a language"):
        language_code(word)
