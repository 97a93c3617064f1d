"""Runs with a base that 9020e3b stored resume to the losses that it logged."""

import json
import shutil
from pathlib import Path

import pytest

import jaxlm
from jaxlm.run.folder import RunFolder

FIXTURES = Path(__file__).parents[1] / "fixtures"
EXPECTED = json.loads((FIXTURES / "9020e3b/expected.json").read_text())


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.copytree(
        FIXTURES / "b4469f6", tmp_path / "b4469f6", ignore=shutil.ignore_patterns("study", "sweep")
    )
    monkeypatch.chdir(shutil.copytree(FIXTURES / "9020e3b", tmp_path / "9020e3b"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adapted", "extended", "dpo"])
def test_an_unfinished_run_resumes_to_its_losses_without_its_base(name):
    shutil.rmtree("../b4469f6/finished/checkpoints")  # so the stored samples, labels and scores must serve
    record = Path(name, "run.json").read_bytes()
    result = jaxlm.run_config(f"{name}.toml", name)
    losses = [line["loss"] for line in RunFolder(name).read_metrics() if "loss" in line]
    assert losses == pytest.approx(EXPECTED[name]["losses"], rel=1e-5)
    assert result["val_loss"] == pytest.approx(EXPECTED[name]["val_loss"], rel=1e-5)
    assert Path(name, "run.json").read_bytes() == record


def test_a_finished_adaptation_scores_as_it_did():
    (row,) = jaxlm.bits_per_byte(jaxlm.load("finished"), {"probe": ["The cat, 小貓。"]})
    assert row.bits_per_byte == pytest.approx(EXPECTED["finished"]["bits_per_byte"], rel=1e-5)
