"""The built-in filters, and a user's own. The sample sentences are model-written."""

import importlib
import sys
import time

import pytest

from jaxlm.corpus import CorpusConfig, Document, load_parallel, read_documents
from jaxlm.errors import UserError
from jaxlm.prepare import Dropped, PrepareConfig, clean_corpus, prepare
from jaxlm.prepare.filters.error_pages import drop_error_page
from jaxlm.prepare.filters.markup import strip_markup
from jaxlm.prepare.filters.masking import mask_text
from jaxlm.prepare.filters.mojibake import repair_mojibake
from jaxlm.prepare.filters.quality import judge_quality
from jaxlm.prepare.filters.spam import remove_spam

CHINESE = "市政府今天宣布，明年起將在各區圖書館增設親子閱讀空間，並且延長週末的開放時間，歡迎市民多加利用。"
RUSSIAN = "Городская библиотека будет открыта по выходным до позднего вечера."
FRENCH = "La bibliothèque restera ouverte à Noël, même après dîner."
ALL = ("email", "phone", "id")


def page(text):
    return Document(text, url="https://example.org/a")


def reason(text):
    return getattr(judge_quality(Document(text), PrepareConfig()), "reason", None)


@pytest.mark.parametrize("text", [CHINESE, RUSSIAN, FRENCH])
@pytest.mark.parametrize("encoding", ["latin-1", "cp437"])
def test_misread_utf8_is_repaired_beside_sound_lines(text, encoding):
    assert repair_mojibake(Document(f"{FRENCH}\n{text.encode().decode(encoding)}")) == f"{FRENCH}\n{text}"


@pytest.mark.parametrize(
    ("text", "written", "read"),
    [
        (CHINESE, "utf-8", "gbk"),
        (CHINESE, "utf-8", "big5"),
        ("図書館は来年から週末の開館時間をのばすことにしました。", "utf-8", "shift_jis"),
        (CHINESE, "big5", "latin-1"),
        (CHINESE, "big5", "gbk"),
        (CHINESE, "gbk", "big5"),
        (RUSSIAN, "cp1251", "cp1252"),
    ],
)
def test_other_mojibake_is_repaired_or_dropped(text, written, read):
    repaired = repair_mojibake(Document((text * 2).encode(written).decode(read, "ignore")))
    assert repaired == text * 2 or reason(repaired) in ("mojibake", "garbled")


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ('<div class="a"><p>One <b>bold</b> word.</p><p>Two.</p></div>', "One bold word.\nTwo."),
        ("3×10<sup>8</sup> m/s, H<sub>2</sub>O, 1<sup>st</sup>", "3×10^8 m/s, H2O, 1st"),
        ("一<br>二<BR/>三", "一\n二\n三"),
        ("Tom &amp; Jerry&nbsp;&#8212; caf&eacute; &amp;quot;", 'Tom & Jerry — café "'),
        ("&lt;p&gt;Escaped by mistake.&lt;/p&gt;", "Escaped by mistake."),
        ("<p>Write &lt;b&gt;so&lt;/b&gt;.</p>", "Write <b>so</b>."),
        ("Text.<script>if (a < b) go();</script><!-- ad -->", "Text."),
        ("[b][url=https://example.org]A link[/url][/b]", "A link"),
    ],
)
def test_tags_go_and_their_text_stays(text, clean):
    assert strip_markup(Document(text)) == clean


@pytest.mark.parametrize(
    "text",
    [
        "If a < b and c > d, then List<int> is <think>fine</think>. AT&T; ?a=1&copy=2",
        "The <p> element starts a paragraph.",
        "Write `<b>bold</b>`, or:\n```\n<i>slanted</i>\n```",
        'function show() {\n  const tag = "<b>hi</b>";\n  return tag;\n}',
    ],
)
def test_what_only_looks_like_markup_stays(text):
    assert strip_markup(Document(text)) == text


@pytest.mark.parametrize(
    "text",
    [
        "404 Not Found\nnginx/1.18.0",
        "Oops! That page can’t be found. Try a search?",
        "Just a moment...\nEnable JavaScript and cookies to continue",
        "很抱歉，您要瀏覽的頁面不存在或已被移除。",
        "Ukurasa haupo | 404\nRudi mwanzo",
    ],
)
def test_an_error_page_is_dropped(text):
    assert drop_error_page(page(text)) == Dropped("error_page")


@pytest.mark.parametrize(
    "text",
    [
        "404 people ran in the race.",
        "Flight 503: a crew remembers",
        "官網今早顯示「系統維護中」。訂票到中午才恢復。",
        "The page does not exist in the first edition, which the printer had set in great haste.",
        "Why a server says 404 Not Found. " + FRENCH * 20,
        "503 號公車今天停駛。",
    ],
)
def test_prose_about_errors_stays(text):
    assert drop_error_page(page(text)) == text


@pytest.mark.parametrize(
    "text",
    [
        "最新線上娛樂城，百家樂、老虎機天天開，註冊就送體驗金，加LINE立即加入！",
        "Best online casino! Click here for free spins and a no deposit bonus.",
        "\n".join(f"page {number} https://example.org/{number}/index" for number in range(9)),
        ", ".join(["shoes", "red shoes", "shoe shop", "boots"][n * n % 7 % 4] for n in range(60)),
    ],
)
def test_spam_is_dropped(text):
    assert remove_spam(page(text)) == Dropped("spam")


def test_a_report_that_lists_wares_keeps_the_line():
    text = f"{CHINESE}\n賭場內設有百家樂、輪盤及德州撲克。"
    assert remove_spam(page(text)) == text


def test_tags_that_a_reader_extracted_are_content(tmp_path):
    files = {"a.md": "Write `<b>bold</b>` for it.", "b.html": "<p>Write &lt;i&gt;so&lt;/i&gt; to slant.</p>"}
    for name, text in (files | {"c.txt": "Left <u>over</u> here."}).items():
        (tmp_path / name).write_text(text)
    config = PrepareConfig(validation_fraction=0, skip="language")
    cleaned = clean_corpus(CorpusConfig(files=tmp_path), config, tmp_path / ".cleaned", workers=1)
    texts = "\n".join(cleaned.training_texts()["und"]())
    assert all(kept in texts for kept in ("<b>bold</b>", "<i>so</i>", "Left over here."))


def test_news_about_gambling_stays_and_a_spam_comment_goes():
    news = "警方昨天破獲一處線上賭場，業者架設娛樂城網站，以百家樂、老虎機招攬賭客，"
    news += "半年來經手的賭資超過三億元，全案依法送辦。"
    assert (
        remove_spam(page(f"{news}\n小額借款免聯徵，當日撥款，加LINE快速過件\n{CHINESE}"))
        == f"{news}\n{CHINESE}"
    )


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("請寄到mei.lin+a@example.com.tw。", "請寄到[EMAIL]。"),
        ("電話(02)2345-6789或0912-345-678，06-2991111分機12", "電話[PHONE]或[PHONE]，[PHONE]分機12"),
        ("Call +44 20 7946 0958, (415) 555-0132 or 01 23 45 67 89.", "Call [PHONE], [PHONE] or [PHONE]."),
        ("身分證A123456789，11010519491231002X", "身分證[ID]，[ID]"),
        ("SSN 078-05-1120, TC 10000000146, card 4111 1111 1111 1111.", "SSN [ID], TC [ID], card [ID]."),
    ],
)
def test_personal_data_is_masked(text, masked):
    assert mask_text(text, ALL) == masked


def test_other_numbers_and_other_kinds_are_not_masked():
    text = "2024-01-05 09:30, 1,234.089012345 of 10000000147 in 1998 1999 2000, ISBN 978-0-306-40615-7."
    assert mask_text(text, ALL) == text
    assert mask_text("a@example.org 0912345678", ["email"]) == "[EMAIL] 0912345678"


@pytest.mark.parametrize(
    "unit", ["<script>", "<!--", "<a b=", "[b]", "```a", "&amp;", "a@", "1 ", "+1", "\n "]
)
def test_no_filter_takes_quadratic_time(unit):
    """At this length, quadratic time would be many seconds."""
    document, start = page(unit * 20_000 + "</b>[/i]"), time.process_time()
    strip_markup(document), remove_spam(document), mask_text(document.text, ALL)
    assert time.process_time() - start < 3


def test_the_sample_passes_every_filter_unchanged(tmp_path):
    corpus = CorpusConfig(files="sample", unit="lines")
    report = clean_corpus(corpus, PrepareConfig(), tmp_path, workers=1).report
    assert (report["dropped"], report["edited"]) == ({}, {})
    assert report["documents_kept"] == len(list(read_documents(corpus)))


@pytest.mark.slow
def test_every_language_of_flores_keeps_its_bytes(tmp_path, shared_data, corpus_of):
    """A tenth of each language."""
    flores = load_parallel(str(shared_data("flores200/flores200_dataset.tar.gz")))
    records = [
        {"text": text, "language": code} for code in flores.lines for text in flores.documents(code)[::10]
    ]
    languages = clean_corpus(corpus_of(records), PrepareConfig(), tmp_path, workers=1).report["languages"]
    assert len(languages) == 204
    assert [code for code, each in languages.items() if each["bytes_kept"] < 0.98 * each["bytes_read"]] == []


@pytest.fixture
def own_filter(tmp_path, monkeypatch):
    """Writes a module whose `keep` maps each document through an expression."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(expression, ending=""):
        (tmp_path / "my_filter.py").write_text(
            "from dataclasses import replace\nfrom jaxlm.prepare import Dropped\n"
            f"def keep(documents):\n    return [{expression} for d in documents{ending}]\n"
        )
        sys.modules.pop("my_filter", None)
        importlib.invalidate_caches()
        return PrepareConfig(filters="my_filter:keep", validation_fraction=0, skip="language")

    yield write
    sys.modules.pop("my_filter", None)


def test_a_users_filter_drops_and_edits_by_name_and_is_run_again_when_edited(own_filter, corpus_of, tmp_path):
    corpus = corpus_of(["a cat", "a dog", "a fish", "123"])

    def cleaned(expression):
        result = clean_corpus(corpus, own_filter(expression), tmp_path / "cleaned", workers=1)
        return list(result.training_texts()["und"]()), result.report

    texts, report = cleaned("Dropped('pets') if 'dog' in d.text else replace(d, text=d.text[2:])")
    assert (texts, report["dropped"]) == (["cat", "fish"], {"few_letters": 1, "pets": 1})
    assert report["edited"]["my_filter:keep"]["bytes"] == 4
    assert cleaned("Dropped('pets') if 'cat' in d.text else d")[0] == ["a dog", "a fish"]


def test_a_store_is_not_reused_once_its_filter_is_edited(own_filter, corpus_of, tokenizer, tmp_path):
    prepare(corpus_of(["cat"]), own_filter("d"), tokenizer, tmp_path / "store")
    with pytest.raises(UserError, match="differs in: filter code"):
        prepare(corpus_of(["cat"]), own_filter("replace(d)"), tokenizer, tmp_path / "store")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (["d", " if False"], "as long as the one that it is given"),
        (["True"], "returned bool"),
        (["replace(d, text='a')"], "changed only the text of the dialogue"),
    ],
)
def test_a_filter_that_breaks_the_protocol_is_named(own_filter, corpus_of, tmp_path, code, message):
    with pytest.raises(UserError, match=f"my_filter:keep.*{message}"):
        clean_corpus(corpus_of([{"prompt": "Why?", "response": "So."}]), own_filter(*code), tmp_path / "c")
