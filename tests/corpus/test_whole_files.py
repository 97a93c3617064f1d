"""Web pages, Markdown, PDF, Word, OpenDocument, EPUB and crawls."""

import gzip

import pytest

from jaxlm.corpus import CorpusConfig, read_documents
from jaxlm.errors import UserError
from tests.corpus import documents as make
from tests.corpus.documents import DOCUMENTS, PARAGRAPHS, web_page

PROSE = make.tagged("<p>{}</p>")


def read(path, **settings):
    return list(read_documents(CorpusConfig(files=path, **settings)))


@pytest.fixture
def paragraphs(save):
    def paragraphs(name, content, **settings):
        [document] = read(save({name: content}), **settings)
        return document.text.split("\n\n")

    return paragraphs


@pytest.mark.parametrize("name", DOCUMENTS)
def test_every_format_gives_the_same_paragraphs(paragraphs, name):
    assert paragraphs(name, DOCUMENTS[name]()) == PARAGRAPHS


def test_a_folder_gives_all_its_documents(save):
    folder = save({name: build() for name, build in DOCUMENTS.items()} | {"~$a.docx": b"lock"})
    assert [each.text for each in read(folder)] == ["\n\n".join(PARAGRAPHS)] * len(DOCUMENTS)


def test_a_document_may_be_read_by_paragraphs(save):
    assert [
        each.text for each in read(save({"a.odt": DOCUMENTS["a.odt"]()}), unit="paragraphs")
    ] == PARAGRAPHS


@pytest.mark.parametrize(
    "furniture",
    [
        "<header><h1><a href='/'>The Herald</a></h1>News since 1901</header>",
        "<div id='cookieNotice'>We use cookies to make this site work well. " + "Read on. " * 60 + "</div>",
        "<div class='share-bar'>Share this story</div>",
        "<ul><li><a href='/1'>Another story about boats</a><li><a href='/2'>And one about trains</a></ul>",
        "<div><a href='/'>首頁</a> | <a href='/n'>新聞</a></div>",
        "<aside>Most read</aside><div role='navigation'>Go to</div>",
        "<p hidden>Unseen</p><p style='display: none'>Unseen</p><script>var a = '<p>b</p>'</script>",
    ],
)
def test_what_surrounds_the_main_text_goes(paragraphs, furniture):
    assert paragraphs("a.html", web_page(furniture + PROSE + furniture)) == PARAGRAPHS


@pytest.mark.parametrize(
    "wrapper",
    [
        "<div class='content has-sidebar'>{}</div>",
        "<form><table><tr><td>{}</table></form>",
        "<section id='cookies'>{}</section>",
        "<main>{}</main><div>Contact us at the office</div>",
        "</body></html>{}",
        "<font>" * 500 + "{}",
    ],
    ids=range(6),
)
def test_the_main_text_stays_whatever_holds_it(paragraphs, wrapper):
    assert paragraphs("a.html", web_page(wrapper.format(PROSE))) == PARAGRAPHS


def test_a_page_reads_as_a_browser_shows_it(paragraphs):
    body = (
        "<h1><a href='#a'>Title</a></h1><p>One <b>bo</b>ld\n  line"
        "<sup class='reference'>[1]</sup><br>Next</p>"
        "<p>日本\n  <ruby>語<rt>ご</rt></ruby></p><ul><li>a<li>b</ul>"
        "<table><tr><td>c<td>d</table><pre>e\n  f</pre>"
    )
    assert paragraphs("a.html", web_page(body)) == [
        "Title",
        "One bold line\nNext",
        "日本語",
        "a\nb\nc\td",
        "e\n  f",
    ]


@pytest.mark.parametrize(
    ("stated", "saved_as", "setting"),
    [
        ("big5", "cp950", "utf-8"),
        ("big5", "utf-8", "cp950"),
        ("big5", "utf-16", "utf-8"),
        ("", "cp950", "cp950"),
    ],
)
def test_a_pages_encoding(paragraphs, stated, saved_as, setting):
    content = web_page(PROSE, f"<meta charset='{stated}'>").encode(saved_as)
    assert paragraphs("a.html", content, encoding=setting) == PARAGRAPHS


def test_a_page_gives_its_address_and_is_known_by_its_content(save):
    [document] = read(save({"saved": web_page(PROSE, "<link rel='canonical' href='https://example.org/a'>")}))
    assert (document.url, document.text.split("\n\n")) == ("https://example.org/a", PARAGRAPHS)


def test_markdown_keeps_its_words_and_code(paragraphs):
    source = "# Title\n\n小島\n很遠 ![map](a.png)\n\n"
    source += "- `a<b>`\n- c\n\n```py\nif a:\n    b\n```\n\n|d|e|\n|-|-|\n|f|g|"
    assert paragraphs("a.md", source) == ["Title", "小島很遠", "a<b>\nc", "if a:\n    b", "d\te\nf\tg"]
    assert paragraphs("a.md", "# Title", format="text") == ["# Title"]


@pytest.mark.parametrize(
    "source",
    [
        *(f"A page has a <{tag}> element." for tag in ("title", "script", "style", "textarea", "select")),
        "<script> starts a program.",
        "<title> and its text go in the head.",
        "<style>",
        "<!-- starts a comment.",
        "Put it between <title> and </title>.",
        "Return a List<int> or an Option<T>, and match [^a-z].",
        "[1]: 見連橫《臺灣通史》卷十九。",
        "5 * 3 是 15",
    ],
)
def test_markdown_keeps_what_only_looks_like_markup(paragraphs, source):
    assert paragraphs("a.md", f"{source}\n\nThe *end* is `</script>`.") == [source, "The end is </script>."]


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        (
            "鐵路[^1]始於清朝。[^b]\n\n[^1]: 見《臺灣通史》。\n[^b]: *Ibid.*",
            "鐵路始於清朝。|見《臺灣通史》。|Ibid.",
        ),
        ("這是**「重點」**所在，**注意：**abc，**(가)**를", "這是「重點」所在，注意：abc，(가)를"),
        ("[說明][1]\n\n[1]: 說明.md\n[2]: https://example.org/臺灣", "說明"),
        ("<style>\np {}\n\n</style>\n\n<!-- a\n\nb -->\n\n<kbd>c</kbd><br>d<img src='e'>", "c\nd"),
        ("---\ntitle: " + "a" * 50 + "\n---\n<div>A <title> b</div>\n\n<!-- c\n\nd", "A <title> b|<!-- c|d"),
    ],
)
def test_markdown_loses_its_markup(paragraphs, source, shown):
    assert paragraphs("a.md", source) == shown.split("|")


@pytest.mark.parametrize("name", ["category-cookies", "tag-social", "category-advertising"])
def test_a_posts_topic_does_not_make_it_a_widget(paragraphs, name):
    page = web_page(f"<div class='post {name}'>{PROSE}</div>" * 3)
    assert paragraphs("a.html", page) == PARAGRAPHS * 3


@pytest.mark.parametrize("opening", ["<div class='cookie-recipe'>", "<div id='gdpr'>"])
def test_most_of_a_pages_prose_stays_unless_it_is_a_dialog(paragraphs, opening):
    assert paragraphs("a.html", web_page(f"<h1>Title</h1>{opening}{PROSE}</div>")) == ["Title", *PARAGRAPHS]
    assert paragraphs("a.html", web_page(f"<p>Hello</p><div id='cookie-banner'>{PROSE}</div>")) == ["Hello"]
    assert paragraphs("a.html", f"<nav>{PROSE * 20}") == PARAGRAPHS * 20


def test_big5_has_the_symbols_of_windows_and_the_characters_of_hong_kong(paragraphs):
    windows, hong_kong = "約翰‧史密斯～€20，碁裏／", "嘅①"
    content = b"<meta charset=big5><p>" + windows.encode("cp950") + hong_kong.encode("big5hkscs")
    assert paragraphs("a.html", content) == [windows + hong_kong]


def test_only_an_entrys_own_encoding_overrides_a_pages_tag(save):
    wrong = save({"a.html": web_page(PROSE, "<meta charset='iso-8859-1'>").encode("cp950")})
    right = save({"b.html": "<meta charset='iso-8859-1'><p>Un café".encode("latin-1")})
    entries = [{"path": wrong, "encoding": "cp950"}, {"path": right, "unit": "lines"}]
    assert [each.text for each in read(entries, encoding="cp950")] == ["\n\n".join(PARAGRAPHS), "Un café"]


def test_superscripts_stay_apart_from_their_base(paragraphs):
    source = "3×10<sup>8</sup>, 10<sup>−<b>3</b></sup>, 2<sup>n+1</sup>, H<sub>2</sub>O, 1<sup>st</sup>"
    for name in "a.html", "a.md":
        assert paragraphs(name, source) == ["3×10⁸, 10⁻³, 2^(n+1), H₂O, 1st"]
    raised = "<w:r><w:rPr><w:vertAlign w:val='superscript'/></w:rPr><w:t>8</w:t></w:r>"
    assert paragraphs("a.docx", make.docx(f"<w:p><w:r><w:t>10</w:t></w:r>{raised}</w:p>")) == ["10⁸"]
    style = "<s:style xmlns:s='s' s:name='T1'><s:text-properties s:text-position='super 58%'/></s:style>"
    body = f"{style}<text:p>10<text:span text:style-name='T1'>8</text:span></text:p>"
    assert paragraphs("a.odt", make.odt(body)) == ["10⁸"]


def test_word_gives_the_final_text_once(paragraphs):
    def run(text, properties=""):
        return f"<w:r>{properties}<w:t>{text}</w:t></w:r>"

    box = f"<w:txbxContent><w:p>{run('Box')}</w:p></w:txbxContent>"
    body = (
        f"<w:p><w:pPr><w:pStyle w:val='TOC1'/></w:pPr>{run('Contents')}</w:p>"
        f"<w:p><w:pPr><w:tabs><w:tab/></w:tabs></w:pPr>{run('Fer')}{run('ry ')}<w:del>{run('old')}</w:del>"
        f"<w:r><mc:Choice>{box}</mc:Choice><mc:Fallback>{box}</mc:Fallback>"
        f"<w:instrText>PAGE</w:instrText></w:r>"
        f"<w:ins>{run('new')}</w:ins>{run('secret', '<w:rPr><w:vanish/></w:rPr>')}"
        f"<w:r><w:br/></w:r>{run('a')}</w:p>"
        f"<w:tbl><w:tr><w:tc><w:p>{run('b')}</w:p></w:tc><w:tc><w:p>{run('c')}</w:p></w:tc></w:tr></w:tbl>"
    )
    parts = {name: f"<w:p>{run(name)}</w:p>" for name in ("footnotes", "header1", "comments")}
    assert paragraphs("a.docx", make.docx(body, **parts)) == ["Ferry new\na", "Box", "b\tc", "footnotes"]


def test_opendocument_gives_the_final_text_once(paragraphs):
    body = (
        "<text:tracked-changes><text:p>old</text:p></text:tracked-changes><text:h>Title</text:h>\n"
        "<text:p>a<text:s text:c='2'/><text:span>b</text:span>"
        "<text:note><text:note-citation>1</text:note-citation>"
        "<text:p>Note</text:p></text:note> c"
        "<office:annotation><text:p>Why?</text:p></office:annotation>.</text:p>"
    )
    assert paragraphs("a.odt", make.odt(body)) == ["Title", "a  b c.", "Note"]


def test_a_pdf_loses_its_running_heads_and_joins_paragraphs_across_pages(paragraphs):
    texts = [f"{word} {PARAGRAPHS[0]} {PARAGRAPHS[0].upper()}" for word in ("First", "Then", "Next", "Last")]
    lines = make.typeset(texts)
    pages = [lines[:7], lines[7:13], lines[13:]]
    pages = [[(x, y - own[0][1] + 760, text) for x, y, text in own] for own in pages]
    heads = [[(50, 800, f"Ferries, part {'ABC'[n]} {n + 11}"), (290, 40, "Harbour Office")] for n in range(3)]
    assert (
        paragraphs(
            "a.pdf", make.pdf([[top, *own, foot] for own, (top, foot) in zip(pages, heads, strict=True)])
        )
        == texts
    )


def test_a_pdf_joins_each_script_in_its_own_way(paragraphs):
    thai = "เรอขามฟากออกจากทาเรอเวลาเจดโมงและถงเกาะกอนตลาดจะเปดในตอนเชาของทกวน"
    hyphens = [
        "A well-known captain takes the ferry to the har-",
        "bour, and the harbour master is an equally well-",
        "known sailor.",
    ]
    lines = make.typeset([thai]) + [(50, 600 - 12 * n, line) for n, line in enumerate(hyphens)]
    lines += [
        (50, 500 - 12 * n, item) for n, item in enumerate(["Bread and butter", "Tea with lemon", "Rice"])
    ]
    assert paragraphs("a.pdf", make.pdf([lines])) == [
        thai,
        "A well-known captain takes the ferry to the harbour, "
        "and the harbour master is an equally well-known sailor.",
        "Bread and butter",
        "Tea with lemon",
        "Rice",
    ]


def test_a_pdf_in_two_columns(paragraphs):
    text = " ".join([PARAGRAPHS[0]] * 4)
    lines = make.typeset([text], ems=20)
    columns = lines[:5] + [(x + 250, y + 60, line) for x, y, line in lines[5:]]
    assert paragraphs("a.pdf", make.pdf([columns])) == [text]


def test_a_scanned_pdf_is_named(save, capsys):
    with pytest.raises(UserError, match=r"scan\.pdf: .*OCR"):
        read(save({"scan.pdf": make.pdf([make.PICTURE])}))
    [document] = read(save({"part.pdf": make.pdf([make.typeset(PARAGRAPHS), make.PICTURE])}).parent)
    assert document.text.split("\n\n") == PARAGRAPHS
    notes = " ".join(capsys.readouterr().err.split())
    assert "1 scanned of the 2 pages" in notes and "scan.pdf: a PDF with no text layer" in notes


def test_a_crawl_gives_its_pages_with_their_addresses(save, capsys):
    body = gzip.compress(web_page(PROSE).encode("cp950"))
    headers = "Content-Type: text/html; charset=Big5\r\nContent-Encoding: gzip\r\nTransfer-Encoding: chunked"
    records = [
        make.warc_record("warcinfo", "", b"software: a", "application/warc-fields"),
        make.warc_record("request", "http://example.org/a", b"GET /a HTTP/1.1\r\n\r\n"),
        make.response(
            "<http://example.org/a>", b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body), headers=headers
        ),
        make.response("http://example.org/b", web_page("<p>Not found</p>").encode(), "404 Not Found"),
        make.response("http://example.org/c.png", b"\x89PNG", headers="Content-Type: image/png"),
    ]
    [document] = read(save({"a.warc.gz": b"".join(map(gzip.compress, records))}))
    assert (document.url, document.text.split("\n\n")) == ("http://example.org/a", PARAGRAPHS)
    assert "1 with an error or a redirect, 1 neither" in " ".join(capsys.readouterr().err.split())


LOCKED = {"META-INF/encryption.xml": "<e><CipherReference URI='book/part%201.xhtml'/></e>"}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.html", lambda: "<div>" * 5000 + PROSE, "nested more than"),
        ("a.html", lambda: web_page(PROSE).encode("cp950"), "Set its encoding"),
        ("a.md", lambda: ">" * 500 + " a", "nested more than"),
        ("a.docx", lambda: make.docx("<w:p>" * 300 + "</w:p>" * 300), "past a limit"),
        ("a.docx", lambda: b"\xd0\xcf\x11\xe0" + bytes(100), "password"),
        ("a.docx", lambda: DOCUMENTS["a.docx"]()[:-30], "damaged"),
        ("a.epub", lambda: make.epub([PROSE], LOCKED), "DRM"),
        ("a.pdf", lambda: b"%PDF-1.7 and no more", "Save it again"),
        ("a.warc", lambda: DOCUMENTS["a.warc"]()[:-50], "cut short"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(save, name, content, cause):
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        read(save({name: content()}))


def test_a_package_that_unpacks_to_too_much_is_refused(save, monkeypatch):
    monkeypatch.setattr("jaxlm.corpus.formats.packages.MAX_BYTES", 10_000)
    with pytest.raises(UserError, match="unpacks to more than 10,000 bytes"):
        read(save({"a.docx": make.docx("<w:p/>" * 5000)}))


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "ตอนเช้า ซาร่าไปตลาดกับคุณยาย",
        "सुबह सारा दादी के साथ बाज़ार जाती है।",
        "في عام 2024 زار Omar Ali المدينة (مرتين)، ودفع 3.5 دينار ولا شيء غير ذلك.",
        "הוא קנה 25 ספרים של Agatha Christie בשנת 1999.",
    ],
    ids=["Thai", "Devanagari", "Arabic", "Hebrew"],
)
def test_a_browsers_pdf_in_a_shaped_script(page, paragraphs, line):
    page.set_content(f"<p dir=auto>{line}</p>")
    assert paragraphs("a.pdf", page.pdf()) == [line]
