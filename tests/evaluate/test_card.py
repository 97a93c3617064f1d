import csv
import json

import pytest

from jaxlm.corpus import load_parallel
from jaxlm.hub import export
from jaxlm.intervals import compare_rows

NASTY = "<img src=x onerror=alert(1)>$_&"


@pytest.fixture
def evaluate(model, uniform, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxlm.cli.eval.load_model", lambda name, *_: {"uniform": uniform}.get(name, model))
    (tmp_path / "text.txt").write_text(
        "".join(f"Line number {number} of the text.\n" for number in range(12))
    )
    (tmp_path / "=pairs.csv").write_text(
        "good,bad,group\n" + "".join(f"a{n},ab{n},{NASTY}{n % 2}\n" for n in range(12))
    )
    return lambda *arguments: cli("eval", *arguments)


def test_a_model_against_itself_differs_by_nothing(evaluate, tmp_path):
    _, output = evaluate(
        "a", "text.txt", "--unit", "lines", "--pairs", "=pairs.csv", "--against", "a", "--json"
    )
    text, pairs, *_ = json.loads(output)["rows"]
    assert (text["difference_interval"], text["verdict"]) == ([0, 0], "unchanged")
    assert (pairs["difference_interval"], pairs["verdict"]) == (
        pytest.approx([-0.24, 0.24], abs=0.01),
        "not shown",
    )
    for row in text, pairs:
        assert row["difference"] == 0
        assert (row["dtype"], row["window"], row["resampled"]) == ("float32", 256, 12)
    assert not list((tmp_path / "cache/scores").iterdir())


def test_three_models_are_ranked_and_each_is_shown_on_the_tasks(evaluate, tmp_path):
    others = ["--against", "uniform", "--against", "c"]
    error, output = evaluate(
        "a", "text.txt", "--unit", "lines", "--pairs", "=pairs.csv", *others, "--out", "card"
    )
    assert error is None
    for text in output, (tmp_path / "card/card.html").read_text():
        assert all(
            words in text
            for words in ("1. uniform", "uniform has the fewest", "3. c", "a against uniform", "c against a")
        )


def test_one_short_document_gets_a_difference_but_no_verdict(evaluate):
    (row,) = json.loads(evaluate("uniform", "text.txt", "--against", "a", "--json")[1])["rows"]
    assert row["difference"] == pytest.approx(row["bits_per_byte"] - row["against"])
    assert (row["difference_interval"], row["verdict"]) == (None, "too few")
    assert "too few" in " ".join(evaluate("a", "text.txt")[1].split())


def test_one_flag_takes_several_tasks(evaluate):
    _, output = evaluate(
        "a",
        "--task",
        "next-sentence:sample",
        "true-translation:sample",
        "--languages",
        "es",
        "--limit",
        "2",
        "--json",
    )
    rows = [(row["task"], row["language"], row["chance"]) for row in json.loads(output)["rows"]]
    assert rows == [("next-sentence:sample", "spa_Latn", 0.25), ("true-translation:sample", "spa_Latn", 0.25)]


@pytest.mark.slow
def test_the_page_and_its_tables_keep_users_text_as_text(evaluate, page, tmp_path):
    arguments = [
        "uniform",
        "text.txt",
        "--unit",
        "lines",
        "--pairs",
        "=pairs.csv",
        "--against",
        "a",
        "--out",
        "card",
    ]
    assert evaluate(*arguments)[0] is None
    page.goto((tmp_path / "card/card.html").as_uri())
    assert NASTY in page.inner_text("body") and page.locator("img").count() == 1
    assert "Better: text.txt" in page.inner_text("body")
    rows = list(csv.DictReader((tmp_path / "card/card.csv").open(encoding="utf-8-sig")))
    assert float(rows[0]["difference_high"]) < 0 and (rows[1]["task"], rows[1]["value"]) == (
        "'=pairs.csv",
        "1",
    )
    assert r"\$\_\&" in (tmp_path / "card/card-tasks.tex").read_text()


def test_a_file_of_the_users_is_never_replaced(evaluate, tmp_path):
    (tmp_path / "card.csv").write_text("mine")
    assert "would replace" in evaluate("a", "text.txt", "--out", ".")[0]
    assert "nothing to score" in evaluate("a")[0]


@pytest.mark.slow
def test_a_run_reports_pairs_before_and_after_and_eval_marks_what_it_trained_on(
    model, cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    export(model, tmp_path / "base")
    lines = load_parallel("sample").lines["eng_Latn"]
    (tmp_path / "text.txt").write_text("\n".join(lines))
    with (tmp_path / "pairs.csv").open("w") as file:
        csv.writer(file).writerows([("good", "bad"), *((line, line[::-1]) for line in lines[:12])])
    (tmp_path / "run.toml").write_text(
        'base = "base"\ncorpus = {files = "text.txt", unit = "lines"}\ndata.length = 32\n'
        'train = {steps = 2, batch_size = 2}\nevaluate = {pairs = "pairs.csv", max_bytes = 300}'
    )
    error, output = cli("run", "run.toml", "--out", "run")
    assert error is None and "pairs.csv" in output
    result = json.loads((tmp_path / "run/result.json").read_text())
    ((after,), (before,)) = result["tasks"], result["before"]["tasks"]
    assert (after["count"], after["trained_on"]) == (12, None), "what an export trained on is unknown"
    assert compare_rows(after, before)["difference_interval"] is not None

    text, pairs = json.loads(
        cli("eval", "run", "text.txt", "--pairs", "pairs.csv", "--context", 32, "--json")[1]
    )["rows"]
    assert text["trained_on"] > 0.5 and (pairs["trained_on"], pairs["value"]) == (None, after["value"])
