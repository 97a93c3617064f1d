"""The sentences here are model-written."""

import pytest

from jaxlm.errors import UserError
from jaxlm.evaluate import EvaluationConfig, Score, read_tasks, run_task

TAIWAN = [
    "請先安裝這個軟體再重新開機。",
    "這部電腦的記憶體已經不夠用了。",
    "這個版本不支援舊的格式與字型。",
    "我們都支持他出來參加這次選舉。",
]
MAINLAND = [
    "他写的软件卖给了很多公司。",
    "这台机器的内存比去年的大一倍。",
    "新的版本已经支持很多种语言。",
    "国内存在很多不同的看法和意见。",
]


def wording(**settings):
    (test,) = read_tasks(EvaluationConfig(**settings))
    return test


@pytest.fixture
def chinese(tmp_path):
    for name, lines in ("zh-TW.txt", TAIWAN * 2), ("zh-CN.txt", MAINLAND):
        (tmp_path / name).write_text("\n".join(lines))
    return wording(wording=str(tmp_path), sentences_per_term=1)


@pytest.fixture
def scored_by(model, monkeypatch):
    def run(test, log_prob):
        def score(_, pairs, *rest):
            return [Score(log_prob(bytes(ids).decode()), False) for _, ids in pairs]

        monkeypatch.setattr("jaxlm.evaluate.wording.score", score)
        return run_task(model, test)

    return run


def test_each_sentence_comes_in_two_scripts_and_two_wordings(chinese):
    texts = set(chinese.texts())
    assert len(texts) == 2 * 2 * 4  # terms, sides, versions
    assert {
        "他寫的軟體賣給了很多公司。",
        "他寫的軟件賣給了很多公司。",
        "他写的软体卖给了很多公司。",
        MAINLAND[0],
    } <= texts


def test_other_senses_and_parts_of_words_are_left_out(chinese):
    assert {term.words[0] for term in chinese.frames} == {"軟體", "記憶體"}
    reasons = {term.words[0]: reason for term, reason in chinese.left_out.items()}
    assert (reasons["支援"], reasons["程式"]) == ("Taiwan text also has 支持", "Taiwan also writes 程序")
    assert not any("看法" in text for text in chinese.texts())


def test_script_and_wording_are_told_apart(chinese, scored_by):
    rows = scored_by(
        chinese, lambda text: any(each in text for each in "這寫") - ("體" in text or "体" in text) / 2
    )
    found = {(row["metric"], row["language"]): row["value"] for row in rows if not row["group"]}
    assert found == {
        ("prefers Taiwan wording", "zho_Hant"): 0,
        ("prefers Taiwan wording", "zho_Hans"): 0,
        ("prefers Traditional script", None): 1,
    }


def test_a_model_that_only_likes_the_original_sentence_has_no_preference(chinese, scored_by):
    main, from_taiwan, from_mainland, *_ = scored_by(
        chinese, lambda text: float(text in TAIWAN or "寫的軟件" in text or "的內存比" in text)
    )
    assert (main["value"], from_taiwan["value"], from_mainland["value"]) == (0.5, 1, 0)


def test_a_model_that_only_likes_short_text_has_no_preference(uniform, tmp_path):
    stems = ["real", "organ", "recogn", "apolog", "critic", "emphas", "summar", "minim", "maxim", "special"]
    terms = [(f"{stem}ise", f"{stem}ize") for stem in stems] + [("colour", "color"), ("flavour", "flavor")]
    (tmp_path / "terms.csv").write_text("UK,US\n" + "\n".join(map(",".join, terms)))
    sentences = [
        f"{who} wrote {word} on the board." for term in terms for word in term for who in ("Ann", "Bob")
    ]
    (tmp_path / "text.txt").write_text(" ".join(sentences))
    rows = run_task(uniform, wording(terms=str(tmp_path / "terms.csv"), wording=str(tmp_path / "text.txt")))
    assert (rows[0]["metric"], rows[0]["value"], rows[0]["count"]) == ("prefers UK wording", 0.5, 10)
    assert {row["group"]: row["value"] for row in rows}["UK word is longer"] == 0
    assert [term["second"] for term in rows[0]["terms"] if not term["counted"]] in (
        ["color", "flavor"],
        ["flavor", "color"],
    )


def test_a_table_with_definitions_needs_no_corpus(shared_data):
    test = wording(terms=str(shared_data("regional_terms") / "regional_term_and_definition.csv"))
    assert len(test.frames) == 110
    assert test.terms.names[0] == "Taiwan"
    assert any(text.endswith("：捷運") for text in test.texts()) and any(
        text.endswith("：地鐵") for text in test.texts()
    )


def test_mainland_words_may_be_listed_in_either_script(tmp_path):
    (tmp_path / "terms.csv").write_text("大陸,台灣\n視頻,影片\n软件,軟體\n")
    assert [term.words for term in wording(terms=str(tmp_path / "terms.csv")).frames] == [
        ("影片", "视频"),
        ("軟體", "软件"),
    ]


def test_words_that_are_one_in_simplified_script_are_left_out(tmp_path):
    (tmp_path / "terms.csv").write_text("台灣,大陸\n台灣,台湾\n軟體,软件\n")
    assert [term.words[0] for term in wording(terms=str(tmp_path / "terms.csv")).frames] == ["軟體"]


def test_text_of_one_side_alone_is_refused(tmp_path):
    (tmp_path / "zh-TW.txt").write_text("\n".join(TAIWAN))
    with pytest.raises(UserError, match="both Taiwan and mainland"):
        wording(wording=str(tmp_path))
