import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from jaxlm.corpus import load_parallel
from jaxlm.fertility import read_lab_config
from jaxlm.fertility.lab import SHIPPED
from jaxlm.tokenizers import load_tokenizer


@pytest.mark.slow
def test_ntrex_counts_under_cl100k(cli, tiktoken_cache, shared_data):
    shared_data("ntrex128")
    _, out = cli("fertility", "ntrex128", "-t", "cl100k_base", "--languages", "zh-TW,zho-CN", "--json")
    rows = {row["language"]: row for row in json.loads(out)["rows"]}
    tokens = {language: row["tokens"] for language, row in rows.items()}
    assert tokens == {"eng_Latn": 52_250, "zho_Hant": 111_978, "zho_Hans": 99_489}
    assert rows["zho_Hant"]["premium"] == 111_978 / 52_250


@pytest.mark.slow
def test_petrovs_way_of_joining_lines_gives_their_totals(shared_data, tiktoken_cache):
    joined = runpy.run_path(str(Path(__file__).parents[2] / "experiments/petrov2023/run.py"))["joined"]
    parts = [load_parallel(f"{shared_data('flores200')}:{part}", ["ace_Arab"]) for part in ("dev", "devtest")]
    counts = [len(load_tokenizer(name).encode(joined(parts, "ace_Arab"))) for name in ("gpt2", "bytes")]
    assert counts == [251_497, 391_515]


def test_the_summary_of_the_sample_fits_a_screen(cli):
    error, out = cli("fertility", "-t", "bytes")
    assert error is None
    assert "Hindi pays most" in out
    assert "Model-written" in out
    assert len(out.splitlines()) <= 32


def test_one_monolingual_file_gets_metrics_but_no_premium(cli, tmp_path):
    (path := tmp_path / "en.txt").write_text("a cat\n")
    [row] = json.loads(cli("fertility", path, "-t", "bytes", "--json")[1])["rows"]
    assert (row["language"], row["tokens_per_word"], row["premium"]) == ("eng_Latn", 2.5, None)
    assert "2.50" in cli("fertility", path, "-t", "bytes")[1]


def test_optional_tokenizers_that_cannot_be_loaded_are_named(cli, tmp_path):
    (path := tmp_path / "lab.toml").write_text('optional_tokenizers = ["bytes", "./gone"]\nprice = 3')
    result = json.loads(cli("fertility", "--config", path, "--context", 10, "--json")[1])
    assert list(result["unreachable"]) == ["./gone"]
    assert (result["config"]["price"], result["config"]["context"]) == (3, 10)


def test_shipped_configs_load():
    assert [read_lab_config(path.stem).corpus for path in SHIPPED.iterdir()] == ["flores200"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "no tokenizer"),
        ("-t ./gone", "./gone"),
        ("nowhere -t bytes", "no corpus at nowhere"),
        ("-t bytes --languages en,de", "no deu_Latn"),
        ("-t bytes --context 0", "context"),
        ("-t a=bytes -t a=gpt2", "both called a"),
        ("-t bytes --figure-size 3", "3.3x4"),
        ("-t bytes --figure-languages de", "no deu_Latn"),
        ("--config unheard", "popular"),
    ],
)
def test_mistakes_give_one_line(cli, arguments, cause):
    error, out = cli("fertility", *arguments.split())
    assert cause in error
    assert not out


def test_the_lab_imports_no_jax():
    code = "import sys, jaxlm.cli, jaxlm.report.fertility; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_tokenizers_are_ranked_by_tokens_for_the_same_content_and_not_by_premium(cli, tiktoken_cache):
    """Bytes are so bad at English that they make Chinese look cheap."""
    arguments = "fertility", "-t", "bytes", "-t", "GPT-2=gpt2", "--languages", "en,zh-TW"
    by_bytes, gpt2 = json.loads(cli(*arguments, "--json")[1])["summaries"]
    lines = [line for own in load_parallel("sample", ["en", "zh-TW"]).lines.values() for line in own]
    assert by_bytes["common_tokens"] == len("".join(lines).encode())
    assert by_bytes["common_mean_premium"] < gpt2["common_mean_premium"]
    assert (gpt2["tokenizer"], gpt2["rank"], by_bytes["rank"]) == ("GPT-2", 1, 2)
    ratio = by_bytes["common_tokens"] / gpt2["common_tokens"]
    assert by_bytes["common_token_ratio_low"] < by_bytes["common_token_ratio"] == ratio
    assert f"Mean premium GPT-2 {gpt2['common_tokens']:,} 1.000" in " ".join(cli(*arguments)[1].split())
