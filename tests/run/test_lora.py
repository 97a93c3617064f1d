"""A LoRA run's checkpoints and their base."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.errors import UserError
from jaxlm.run.base import lasting_address

pytestmark = pytest.mark.slow

LORA = ["tokenizer=", "model=", "adapt.lora_rank=2", "adapt.lora_alpha=6", "evaluate.languages=[en]"]
FIXTURES = Path(__file__).parents[1] / "fixtures"


def same(first, second):
    return jax.tree.all(jax.tree.map(np.array_equal, first.params, second.params))


def stored_names(checkpoint):
    return set(json.loads(Path(checkpoint, "params/_METADATA").read_text())["tree_metadata"])


def test_checkpoints_hold_the_adapters_and_resume_wherever_the_base_is(finished, cli):
    jaxlm.run_config("tiny.toml", "lora", ["base=run", *LORA])
    assert all("lora_" in name for name in stored_names("lora/checkpoints/10"))
    model = jaxlm.load("lora")

    shutil.rmtree("lora/checkpoints/10")
    Path("run").rename("moved")
    with pytest.raises(UserError, match=r"its base \S+/run/checkpoints/10 is gone"):
        jaxlm.load("lora/checkpoints/6")
    assert "is gone" in cli("run", "tiny.toml", "base=run", *LORA, "--out", "lora")[0]
    jaxlm.run_config("tiny.toml", "lora", ["base=moved", *LORA])
    assert all("lora_" in name for name in stored_names("lora/checkpoints/10"))

    Path("elsewhere").mkdir()
    for name in ("lora", "moved"):
        shutil.move(name, "elsewhere")
    assert same(jaxlm.load("elsewhere/lora"), model)
    shutil.rmtree("elsewhere/moved/checkpoints/10")
    Path("elsewhere/moved/checkpoints/6").rename("elsewhere/moved/checkpoints/10")
    with pytest.raises(UserError, match="has changed"):
        jaxlm.load("elsewhere/lora")


def test_a_base_that_may_be_pruned_is_not_relied_on(finished, cli):
    assert lasting_address("run/checkpoints/6") == f"{finished}/checkpoints/6"
    shutil.rmtree("run/checkpoints/10")
    Path("run/result.json").unlink()
    jaxlm.run_config("tiny.toml", "lora", ["base=run", *LORA])
    model = jaxlm.load("lora")
    shutil.rmtree("run")
    assert same(jaxlm.load("lora"), model)
    assert lasting_address("lora") is None


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_peft_loads_a_run_with_new_tokens(project, cli, transformers):
    import torch

    peft = pytest.importorskip("peft", reason="needs the peers extra")
    jaxlm.export(jaxlm.load(FIXTURES / "b4469f6/finished"), "base")
    assert "has no adapter" in cli("export", "base", "adapter", "--adapter")[0]
    extended = ["base=base", *LORA, "tokenizer.extend=base", "tokenizer.vocab_size=290"]
    jaxlm.run_config("tiny.toml", "lora", extended)
    assert cli("export", "lora", "adapter", "--adapter")[0] is None

    ours, texts = (
        jaxlm.load("lora"),
        [json.loads(line)["text"] for line in Path("text.jsonl").read_bytes().splitlines()],
    )
    text = max(texts, key=lambda text: max(ours.tokenizer.encode(text)))
    ids = transformers.AutoTokenizer.from_pretrained("adapter")([text]).input_ids
    assert ids == [ours.encode_prompt(text)]
    assert max(ids[0]) >= jaxlm.load_tokenizer("base").vocab_size
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")(torch.tensor(ids)).logits.detach()
    np.testing.assert_allclose(jaxlm.forward(ours.config, ours.params, np.array(ids))[0], theirs, atol=1e-5)


def test_a_stored_checkpoint_finds_its_base_and_scores_as_it_did():
    probe = json.loads((FIXTURES / "b4469f6/expected.json").read_text(encoding="utf-8"))["probe"]
    expected = json.loads((FIXTURES / "version-3/expected.json").read_text())["bits_per_byte"]
    (row,) = jaxlm.bits_per_byte(jaxlm.load(FIXTURES / "version-3/lora"), {"probe": [probe]})
    assert row.bits_per_byte == pytest.approx(expected, rel=1e-5)


def test_a_run_of_the_first_format_resumes_without_its_base(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "b4469f6", tmp_path / "stored"))
    record, before = json.loads(Path("lora/run.json").read_text()), jaxlm.load("lora")
    record["config"]["train"]["steps"] = 6
    Path("lora/run.json").write_text(json.dumps(record))
    Path("lora/result.json").unlink()
    shutil.rmtree("finished")
    assert jaxlm.run_config("lora.toml", "lora", ["train.steps=6"])["step"] == 6
    after = jaxlm.load("lora")
    assert np.array_equal(after.params["embedding"], before.params["embedding"])
    assert not same(after, before)
