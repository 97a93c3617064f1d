"""Checkpoints with vision or audio towers, which exports and adapters must still fit."""

import json
import shutil

import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors.numpy import load_file, save_file

import jaxlm
from jaxlm.errors import UserError
from jaxlm.hub import export, load_pretrained
from jaxlm.hub.peft import export_adapter
from tests.hub.family_cases import (
    CASES,
    IDS,
    MULTIMODAL,
    TOLERANCE,
    gap,
    run,
    their_logits,
)

pytestmark = pytest.mark.slow

RUN = """
corpus.files = "text.jsonl"
prepare = {filter = false, validation_fraction = 0.25}
data.length = 32
adapt.lora_rank = 2
replay.share = 0
evaluate.max_bytes = 200
optimizer = {learning_rate = 0.01, warmup_steps = 1}
train = {steps = 3, batch_size = 2}
"""


@pytest.mark.parametrize("case", MULTIMODAL)
def test_a_tower_is_exported_untouched(case, saved, tmp_path):
    def tower(folder):
        tensors = {
            key: each for file in folder.glob("*.safetensors") for key, each in load_file(file).items()
        }
        return {
            key: each.tobytes()
            for key, each in tensors.items()
            if "language_model" not in key and "lm_head" not in key
        }

    ours, _, folder = saved(case)
    export(ours, tmp_path, "bfloat16", shard_bytes=20_000)
    assert tower(tmp_path) == tower(folder) and len(tower(folder)) > 5
    assert (tmp_path / "preprocessor_config.json").read_text() == '{"size": 8}'
    assert not any(str(folder) in (tmp_path / file).read_text() for file in ("README.md", "config.json"))


def test_keys_and_values_that_no_layer_reads_are_carried_along_with_the_settings_for_images(saved, tmp_path):
    folder = shutil.copytree(saved("gemma4")[2], tmp_path / "base")
    unused = {"model.language_model.layers.5.self_attn.k_norm.weight": np.arange(16, dtype="f")}
    save_file(load_file(folder / "model.safetensors") | unused, folder / "model.safetensors")
    settings = export(load_pretrained(folder), tmp_path / "out")
    assert settings["text_config"]["use_bidirectional_attention"] == "vision"
    assert (
        load_file(tmp_path / "out/model.safetensors").keys() == load_file(folder / "model.safetensors").keys()
    )


@pytest.mark.parametrize("case", ["gemma4", "qwen3_5"])
def test_a_run_exports_in_the_form_of_its_base(case, saved, reopen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    records = (json.dumps({"text": f"Line {n} has the number {n**9}."}) for n in range(1, 13))
    (tmp_path / "text.jsonl").write_text("\n".join(records))
    (tmp_path / "run.toml").write_text(RUN)
    jaxlm.run_config("run.toml", "run", [f"base={saved(case)[2]}"])
    trained = jaxlm.load("run", dtype="float32")
    assert export(trained, "out")["model_type"] == CASES[case]["model_type"]
    found = their_logits(reopen("out"))
    assert (
        gap(run(trained.config, trained.params, IDS)[0], found)
        < TOLERANCE
        < gap(their_logits(saved(case)[1]), found)
    )


def test_without_its_base_a_model_exports_as_text_only(saved, reopen, tmp_path, capsys):
    _, theirs, folder = saved("gemma3")
    ours = load_pretrained(shutil.copytree(folder, tmp_path / "base"))
    shutil.rmtree(tmp_path / "base")
    assert export(ours, tmp_path / "out")["model_type"] == "gemma3_text"
    assert "text only" in "".join(capsys.readouterr())
    assert gap(their_logits(reopen(tmp_path / "out")), their_logits(theirs)) < TOLERANCE


def test_the_processor_of_an_export_has_the_chat_templates(saved, transformers, tmp_path):
    folder = shutil.copytree(saved("gemma3")[2], tmp_path / "base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = templates = {"default": "{{ messages[0].content }}:", "tool_use": "T"}
    tokenizer.save_pretrained(folder)
    export(load_pretrained(folder), tmp_path / "out")
    assert transformers.ProcessorMixin.get_processor_dict(tmp_path / "out")[0]["chat_template"] == templates
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == templates


def test_an_adapter_that_peft_put_on_the_tower_too_loads_unless_the_tower_learnt(saved, reopen, tmp_path):
    peft, torch = pytest.importorskip("peft", reason="needs PEFT"), pytest.importorskip("torch")
    theirs = peft.get_peft_model(reopen(saved("gemma3")[2]), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    theirs(input_ids=torch.tensor(IDS), labels=torch.tensor(IDS)).loss.backward()
    torch.optim.AdamW(theirs.parameters(), 0.1).step()
    theirs.save_pretrained(tmp_path)
    ours, expected = load_pretrained(tmp_path), their_logits(theirs)
    assert gap(run(ours.config, ours.params, IDS)[0], expected) < TOLERANCE
    assert gap(their_logits(saved("gemma3")[1]), expected) > 10 * TOLERANCE

    for name, parameter in theirs.named_parameters():
        parameter.data += "vision_tower" in name and "lora_B" in name
    theirs.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="vision_tower"):
        load_pretrained(tmp_path)


@pytest.mark.parametrize("case", ["phi3", "gemma3"])
def test_an_adapter_fits_a_fused_or_multimodal_base(case, saved, reopen, tmp_path):
    peft = pytest.importorskip("peft", reason="needs PEFT")
    (ours, _, folder), random = saved(case), np.random.default_rng(0)
    flat, factors = flatten_dict(ours.params, sep="/"), {}
    for path in (f"layer_0/{name}/kernel" for name in ("attention/query", "attention/value", "mlp/up")):
        inputs, outputs = flat[path].shape
        factors[path] = random.normal(0, 0.3, (inputs, 2)), random.normal(0, 0.3, (2, outputs))
        flat[path] += np.matmul(*factors[path])
    merged = ours.with_params(unflatten_dict(flat, sep="/"))
    export_adapter(merged, factors, 1.0, [], str(folder), tmp_path, "float32")
    expected = run(ours.config, merged.params, IDS)[0]
    assert gap(their_logits(peft.PeftModel.from_pretrained(reopen(folder), tmp_path)), expected) < TOLERANCE
    assert gap(run(ours.config, load_pretrained(tmp_path).params, IDS)[0], expected) < TOLERANCE
