import csv
import json
import math
import re
import shutil
from pathlib import Path

import pytest
from scipy import stats

import jaxlm
from jaxlm.report.seeds import Spread
from jaxlm.studies.study.arms import plan_arm
from jaxlm.studies.study.pipeline import read_study

COMMITTED = Path(__file__).parents[2] / "experiments" / "tokenizer_study"
SMALL = [
    *("study.tokenizers.mixture BPE=", "study.tokenizers.parity BPE=", "study.languages=[zh-TW]"),
    *("study.text_bytes=3e4", "study.documents=2", "study.timed_sentences=1", "model.width=16"),
]


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_a_study_resumes_and_reports_what_its_models_measure(tmp_path, cli):
    command = ("run", "study-quick", *SMALL, "--out", tmp_path, "--json")
    (first,) = json.loads(cli(*command, "--cell", 1)[1])["runs"]
    assert not (tmp_path / "index.html").exists()
    error, output = cli(*command)
    runs, study = json.loads(output)["runs"], json.loads((tmp_path / "study.json").read_text())
    assert (error, len(runs), runs[1]) == (None, 4, first)

    by_bytes, by_bpe = study["arms"]
    assert [by_bytes["text_bytes"], by_bpe["text_bytes"]] == pytest.approx([3e4, 3e4], rel=0.02)
    assert by_bytes["steps"] > by_bpe["steps"]
    sample = jaxlm.load_parallel("sample")
    stories = sample.documents("zho_Hant")[::6]
    scores = [jaxlm.bits_per_byte(jaxlm.load(run["run_dir"]), {"zh": stories})[0] for run in runs[::2]]
    bits = [score.loss * score.tokens / math.log(2) / 20 for score in scores]
    row = next(
        row
        for row in read_rows(tmp_path / "study.csv")
        if (row["language"], row["tokenizer"]) == ("zho_Hant", "bytes")
    )
    assert float(row["bits_per_sentence"]) == pytest.approx(sum(bits) / 2, rel=1e-4)
    tokens = len("".join(stories).replace("\n", "").encode()) / 20
    assert float(row["kv_bytes_per_sentence"]) == pytest.approx(tokens * 2 * 16 * 4)
    assert "publish no figure" in (tmp_path / "index.html").read_text()


def test_a_budget_of_compute_is_equal_in_compute_and_not_in_text(tmp_path):
    study, settings = read_study("study-quick", [*SMALL[:2], "model.width=16", "study.flops=2e10"])
    by_bytes, by_bpe = (
        plan_arm(name, each, study, str(tmp_path)).spending() for name, each in settings.items()
    )
    assert [by_bytes["flops"], by_bpe["flops"]] == pytest.approx([2e10, 2e10], rel=0.01)
    assert by_bytes["tokens"] > by_bpe["tokens"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["study.tokenizers.words={kind='word', vocab_size=50}", "study.text_bytes=1e6"], "words loses text"),
        (["study.flops=1e9"], "give one budget"),
        (["train.steps=5"], "sets train.steps itself"),
        (["tokenizer.vocab_size=4096"], "sets tokenizer itself"),
        (["data.weigh_by=tokens"], "sets data.weigh_by itself"),
        (["study.baseline=nothing"], "baseline must be one of"),
    ],
)
def test_a_study_that_would_mislead_is_refused_before_training(tmp_path, cli, overrides, message):
    assert message in cli("run", "study-quick", *SMALL, *overrides, "--out", tmp_path)[0]
    assert not list(tmp_path.glob("*/run.json"))


def test_the_margin_between_seeds_is_welchs():
    first, second = [1.0, 1.2, 1.1], [1.3, 1.9, 1.5, 1.6]
    low, high = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert Spread(first).margin(Spread(second)) == pytest.approx((high - low) / 2)
    assert Spread(first).differs_from(Spread(second))
    assert not Spread([1.0]).differs_from(Spread([9.0]))


def test_the_committed_table_is_rebuilt_from_the_committed_results(tmp_path, cli):
    shutil.copy(COMMITTED / "study.json", tmp_path)
    assert cli("report", tmp_path)[0] is None
    assert read_rows(tmp_path / "study.csv") == read_rows(COMMITTED / "study.csv")
    assert (tmp_path / "study.tex").read_text() == (COMMITTED / "study.tex").read_text()
    assert (tmp_path / "study.png").read_bytes().startswith(b"\x89PNG")


def test_names_stay_text_and_overlapping_seeds_are_called_noise(tmp_path, cli):
    study = json.loads((COMMITTED / "study.json").read_text().replace('"bytes",', '"=<script>$x",'))
    for row in study["scores"]:
        row["bits_per_byte"] = 2 + row["seed"] / 10
    (tmp_path / "study.json").write_text(json.dumps(study))
    output = cli("report", tmp_path)[1]
    assert "That gap is within the noise between seeds" in output
    assert "no tokenizer clearly" in output
    assert "better in" not in output
    assert "=<script>" not in (tmp_path / "index.html").read_text()
    assert read_rows(tmp_path / "study.csv")[0]["tokenizer"] == "'=<script>$x"


def test_one_seed_is_never_called_noise(tmp_path, cli):
    study = json.loads((COMMITTED / "study.json").read_text())
    study["seeds"] = study["seeds"][:1]
    study["scores"] = [row for row in study["scores"] if row["seed"] in study["seeds"]]
    (tmp_path / "study.json").write_text(json.dumps(study))
    texts = [
        cli("report", tmp_path)[1],
        *((tmp_path / name).read_text() for name in ("index.html", "study.csv")),
    ]
    for text in texts:
        assert "untested" in text
        assert not re.search("within (the )?noise|†", text, re.IGNORECASE)


def test_a_report_replaces_no_page_of_the_users(tmp_path, cli):
    shutil.copy(COMMITTED / "study.json", tmp_path)
    (tmp_path / "index.html").write_text("my home page")
    assert "would replace" in cli("report", tmp_path)[0]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["index.html", "study.json"]
