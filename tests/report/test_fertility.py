import csv
import json
import shutil
import subprocess
import warnings
from dataclasses import replace

import pytest
from matplotlib import font_manager
from matplotlib.figure import Figure

from jaxlm.corpus import ParallelCorpus, load_parallel
from jaxlm.errors import UserError
from jaxlm.fertility import FertilityConfig, examine
from jaxlm.report import fertility_figures
from jaxlm.report.fertility import write_fertility_report
from jaxlm.report.fertility_figures import draw_languages
from jaxlm.report.fertility_tables import highest_premium, notes, summary_table
from jaxlm.report.figures import installed_fonts, paper_figure, plain, save_figure
from jaxlm.tokenizers import TokenizerConfig, build_tokenizer, load_tokenizer
from jaxlm.tokenizers.ranks import RankTokenizer

SCRIPT, FORMULA = "</script><script>document.title='ran'</script>", "=cmd()$\\x$"


@pytest.fixture(scope="module")
def lab():
    sample = load_parallel("sample", ["en", "zh-TW", "zh-CN", "ar", "th"])
    lines = sample.lines | {SCRIPT: [SCRIPT] * 120, FORMULA: ["cafe\u0301"] * 120}
    pieces = [bytes([byte]) for byte in range(256)] + [
        b"e ",
        SCRIPT.encode(),
        "的".encode()[:2],
        "的".encode(),
    ]
    merging = RankTokenizer(r".+", {piece: id for id, piece in enumerate(pieces)}, {})
    corpus = ParallelCorpus(SCRIPT, lines, sample.document_ids)
    return examine(corpus, {"bytes": load_tokenizer("bytes"), FORMULA: merging})


@pytest.fixture(scope="module")
def report(lab, tmp_path_factory):
    return write_fertility_report(lab, tmp_path_factory.mktemp("report")).parent


@pytest.fixture(scope="module")
def page(page, report):
    page.goto((report / "fertility.html").as_uri(), timeout=0)
    page.set_default_timeout(120_000)
    return page


def column(page, index):
    return page.locator(f"#map tbody tr:visible td:nth-child({index})").all_inner_texts()


def test_csv_and_json_hold_the_same_rows_and_no_formula(lab, report):
    record = json.loads((report / "fertility.json").read_bytes())
    with (report / "fertility.csv").open(encoding="utf-8-sig") as file:
        assert [int(row["tokens"]) for row in csv.DictReader(file)] == [
            row["tokens"] for row in record["rows"]
        ]
    assert record["corpus_fingerprint"] == lab.fertility.corpus_fingerprint
    for path in report.glob("*.csv"):
        with path.open(encoding="utf-8-sig") as file:
            assert not [cell for row in csv.reader(file) for cell in row if cell.startswith("=")]


def test_figures_come_with_embedded_fonts_and_their_data(report):
    for name in ("premium", "chinese", "scripts"):
        assert {path.suffix for path in report.glob(f"{name}.*")} == {".png", ".pdf", ".csv"}
        assert b"/FontFile" in (report / f"{name}.pdf").read_bytes()


def test_the_distribution_plots_every_premium(lab):
    with paper_figure() as figure:
        rows = fertility_figures.draw_distribution(figure, lab)
    assert sorted(row["premium"] for row in rows) == sorted(row.premium for row in lab.fertility.rows)


def test_a_tokenizer_that_loses_the_reference_is_neither_plotted_nor_ranked():
    corpus = ParallelCorpus("text", {"eng_Latn": ["a"], "deu_Latn": ["bb"]}, ["one"])
    poor = build_tokenizer(TokenizerConfig(kind="char"), {"deu_Latn": lambda: ["b"]})
    lab = examine(corpus, {"bytes": load_tokenizer("bytes"), "poor": poor})
    with paper_figure() as figure:
        assert {row["tokenizer"] for row in fertility_figures.draw_distribution(figure, lab)} == {"bytes"}
    assert [row["Mean premium"] for row in summary_table(lab.fertility)] == ["1.50", "–"]
    assert "The reference itself is lost by poor" in notes(lab)[1].text


def test_findings_state_the_measured_figures(lab):
    worst = max(lab.fertility.rows, key=lambda row: row.premium)
    (lead,) = highest_premium(lab.fertility)
    assert lead.text.startswith(f"Thai pays most: under {worst.tokenizer}, {worst.premium:.2f} times")
    assert "from 720 tokens to 600" in notes(lab)[0].text


def test_a_report_replaces_only_an_earlier_report_and_only_when_whole(lab, report, tmp_path, monkeypatch):
    (tmp_path / "summary.csv").write_text("mine")
    with pytest.raises(UserError, match=r"summary\.csv"):
        write_fertility_report(lab, tmp_path)

    earlier = shutil.copytree(report, tmp_path / "earlier")
    before = {path.name: path.read_bytes() for path in earlier.iterdir()}
    monkeypatch.setattr("jaxlm.report.fertility._figures", lambda lab: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        write_fertility_report(replace(lab, chinese=[]), earlier)
    assert {path.name: path.read_bytes() for path in earlier.iterdir()} == before


def test_users_text_stays_text_in_the_page(page):
    page.select_option("#language", SCRIPT)
    assert page.inner_text("#sentence") == SCRIPT
    assert page.locator("#cuts .token").last.inner_text() == SCRIPT
    assert page.title().endswith(SCRIPT)
    assert page.locator("script").count() == 2


def test_the_heat_map_sorts_filters_and_switches_metric(page, lab):
    page.select_option("#metric", "tokens")
    page.click("#map th:nth-child(2)")
    page.click("#map th:nth-child(2)")
    tokens = sorted((row.tokens for row in lab.fertility.rows if row.tokenizer == "bytes"), reverse=True)
    assert column(page, 2) == [f"{count:,}" for count in tokens]
    page.fill("#filter", "THAI")
    assert column(page, 1) == ["Thai\ntha_Thai"]
    page.select_option("#metric", "premium")
    row = lab.fertility.row("bytes", "tha_Thai")
    assert column(page, 2) == [f"{row.premium:.2f}\n{row.premium_low:.2f}–{row.premium_high:.2f}"]
    page.fill("#filter", "english")
    page.select_option("#metric", "1")
    fewer, more = (row.tokens for row in lab.fertility.ranking("eng_Latn"))
    assert column(page, 2)[0].startswith(f"{more / fewer:.2f}\n")
    page.fill("#filter", "")


@pytest.mark.parametrize(("language", "direction"), [("zho_Hant", "ltr"), ("arb_Arab", "rtl")])
def test_tokens_run_in_their_languages_direction(page, language, direction):
    page.select_option("#language", language)
    assert page.locator("#cuts .tokens").first.get_attribute("dir") == direction


@pytest.mark.parametrize(("text", "script"), [("貓", "CJK"), ("قطة", "Arabic"), ("แมว", "Thai")])
def test_figures_have_glyphs_for_each_script_whose_font_is_installed(tmp_path, text, script):
    with paper_figure(3, 1) as figure, warnings.catch_warnings():
        if not any(script in font for font in figure.suptitle(plain(f"{text} $5$")).get_fontfamily()):
            pytest.skip(f"needs Noto Sans {script}")
        warnings.filterwarnings("error", "Glyph")
        save_figure(figure, tmp_path / "scripts", [])
    assert (tmp_path / "scripts.pdf").read_bytes().count(b"/FontFile") >= 1 + (
        script != "Arabic"
    )  # DejaVu has Arabic


def test_a_font_is_found_that_was_installed_after_matplotlib_made_its_list(tmp_path, monkeypatch):
    font = shutil.copy(font_manager.findfont("DejaVu Serif"), str(tmp_path / "NotoSans-New.ttf"))
    (damaged := tmp_path / "NotoSans-Damaged.ttf").touch()
    monkeypatch.setattr(font_manager.fontManager, "ttflist", [])
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [font, str(damaged)])
    assert installed_fonts() == {"DejaVu Serif"}


def test_text_that_is_not_parallel_replaces_the_figures_that_need_alignment(report, tmp_path, cli):
    folder = shutil.copytree(report, tmp_path / "report")
    (tmp_path / "th.txt").write_bytes("แมวกินปลา".encode())
    assert cli("fertility", tmp_path / "th.txt", "-t", "bytes", "--out", folder)[0] is None
    assert {path.stem for path in folder.glob("*.png")} == {"tokens_per_word", "scripts"}
    assert "Thai & 9.00" in (folder / "languages.tex").read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_latex_compiles_with_chinese_and_thai_in_it(cli, tmp_path):
    if not (shutil.which("lualatex") and {"Noto Sans Thai", "Noto Serif"} <= installed_fonts()):
        pytest.skip("needs LuaLaTeX and the Noto fonts")
    rows = ["en,台語漢字,คำเมือง,Tâi-lô & [50%]", "Thanks,多謝,ยินดี,To-siā", "A cat,貓仔,แมว,Niau-á"]
    (tmp_path / "a.csv").write_text("\n".join(rows), encoding="utf-8")
    assert cli("fertility", tmp_path / "a.csv", "-t", "位元組_1=bytes", "--out", tmp_path)[0] is None
    command = ["lualatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "tables.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]
    log = (tmp_path / "tables.log").read_text(errors="replace").replace("\n", "")
    assert "Missing character" not in log and "Overfull" not in log
    assert "NotoSerifCJK" in log and "NotoSansThai" in log


def test_a_figure_has_the_languages_order_and_size_that_were_asked_for():
    def drawn(**settings):
        config = FertilityConfig(figure_languages=["th", "en", "zh-TW"], **settings)
        lab = examine(
            load_parallel("sample", ["en", "es", "th", "zh-TW"]), {"b": load_tokenizer("bytes")}, config
        )
        rows = draw_languages(figure := Figure(), lab)
        return [row["language"][:3] for row in rows], tuple(figure.get_size_inches())

    assert drawn(figure_size="3.3x4") == (["tha", "eng", "zho"], (3.3, 4))
    assert drawn(figure_order="name")[0] == ["zho", "eng", "tha"]
    assert drawn(figure_order="cost")[0][-1] == "tha"
