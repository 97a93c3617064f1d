"""Whole LoRA runs beside quantised weights."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from safetensors.numpy import load_file

import jaxlm
from jaxlm.errors import UserError
from jaxlm.model.offload import is_offloaded
from jaxlm.run import measure, training
from jaxlm.run.forecast import forecast

FIXTURES = Path(__file__).parents[1] / "fixtures"
QLORA = ["base=base", "tokenizer=", "model=", "adapt.lora_rank=2", "adapt.frozen_bits=4"]
QLORA += ["evaluate.languages=[en]", "evaluate.max_bytes=200"]
EXPERTS = {"layers": 2, "width": 16, "heads": 2, "mlp_width": 40, "experts": 3, "experts_per_token": 2}


@pytest.fixture
def base(project):
    """A tiny mixture of experts with a tied head, as the folder `base`."""
    tokenizer = jaxlm.load_tokenizer("bytes")
    config = jaxlm.ModelConfig(
        **EXPERTS, vocab_size=tokenizer.vocab_size, context=32, init_std=0.2, qk_norm=True
    )
    jaxlm.export(jaxlm.LanguageModel(config, jaxlm.init_params(config, jax.random.key(0)), tokenizer), "base")


def flat(model):
    return {name: np.asarray(leaf) for name, leaf in flatten_dict(model.params, sep="/").items()}


def experts_on_the_device():
    """Arrays of an expert matrix's shape and full precision, which only the host may hold."""
    floats = [each for each in jax.live_arrays() if each.dtype == np.float32 and not is_offloaded(each)]
    return [each for each in floats if each.shape[-3:] in ((3, 16, 40), (3, 40, 16))]


@pytest.mark.slow
def test_the_verdict_is_about_the_adapter_on_the_unquantised_base(base, cli, monkeypatch):
    scored, earlier, score = [], len(experts_on_the_device()), measure.Measurer.measure

    def watched(self, model):
        assert len(experts_on_the_device()) <= earlier
        scored.append(flat(model))
        return score(self, model)

    monkeypatch.setattr(measure.Measurer, "measure", watched)
    settings = [*QLORA, "train.early_stopping=true", "evaluate.prompts=[A]", "generate.max_new_tokens=2"]
    result = jaxlm.run_config("tiny.toml", "lora", settings)
    original, shipped = flat(jaxlm.load("base")), flat(jaxlm.load("lora"))
    assert jax.tree.all(jax.tree.map(np.array_equal, scored, [original, shipped]))
    assert not any(map(is_offloaded, jax.tree.leaves(jaxlm.load("lora").params)))
    change = shipped["layer_1/attention/output/kernel"] - original["layer_1/attention/output/kernel"]
    assert np.linalg.matrix_rank(change, tol=1e-5) == 2
    assert np.array_equal(shipped["layer_0/mlp/expert_up"], original["layer_0/mlp/expert_up"])
    stored = json.loads(Path("lora/checkpoints/10/params/_METADATA").read_text())["tree_metadata"]
    assert all("lora_" in name for name in stored)

    plain = [each for each in settings if "bits" not in each]
    monkeypatch.setattr(measure.Measurer, "measure", score)
    monkeypatch.setattr(training, "train", lambda *given, **named: pytest.fail("stop"))
    with pytest.raises(pytest.fail.Exception):
        jaxlm.run_config("tiny.toml", "plain", [*plain, "replay.share=0"])
    before = json.loads(Path("plain/before.json").read_text())["scores"]
    for ours, theirs in zip(result["before"]["scores"], before, strict=True):
        assert ours["bits_per_byte"] == pytest.approx(theirs["bits_per_byte"], rel=1e-6)

    for out, flags in {"whole": [], "adapter": ["--adapter"]}.items():
        assert cli("export", "lora", out, *flags)[0] is None
        jax.tree.map(
            lambda *pair: np.testing.assert_allclose(*pair, atol=1e-6), flat(jaxlm.load(out)), shipped
        )
    assert "4-bit" in Path("whole/README.md").read_text()
    assert not any("expert" in name for name in load_file("adapter/adapter_model.safetensors"))


@pytest.mark.slow
def test_a_run_on_a_run_resumes_to_the_same_weights(finished):
    settings = [*QLORA, "base=run", "adapt.frozen_bits=8", "replay.share=0"]
    jaxlm.run_config("tiny.toml", "lora", settings)
    whole = flat(jaxlm.load("lora"))
    shutil.rmtree("lora/checkpoints/10")
    jaxlm.run_config("tiny.toml", "lora", settings)
    assert jax.tree.all(jax.tree.map(np.array_equal, flat(jaxlm.load("lora")), whole))
    with pytest.raises(UserError, match=r"frozen_bits \(8 there, 4 here\)"):
        jaxlm.run_config("tiny.toml", "lora", [*settings, "adapt.frozen_bits=4"])
    with pytest.raises(UserError, match=r"is a LoRA run.*Export it"):
        jaxlm.run_config("tiny.toml", "second", [*settings, "base=lora"])


@pytest.mark.slow
def test_preferences_start_at_a_margin_of_zero(base):
    pairs = [{"prompt": f"Q{n}?", "chosen": f"Yes {n}.", "rejected": f"No {n}."} for n in range(8)]
    Path("text.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    jaxlm.run_config("tiny.toml", "lora", [*QLORA, "train.steps=2"])
    first = json.loads(Path("lora/metrics.jsonl").read_text().splitlines()[0])
    assert first["step"] == 0 and first["val_loss"] == pytest.approx(np.log(2), abs=1e-5)


@pytest.mark.slow
def test_an_on_policy_objective_samples_from_the_quantised_model(base):
    distil = ["objective.name=distill", "objective.teacher=base", "objective.kl=reverse"]
    settings = [*QLORA, *distil, "objective.max_new_tokens=4", "train.steps=2", "replay.share=0"]
    jaxlm.run_config("tiny.toml", "lora", settings)
    lines = [json.loads(line) for line in Path("lora/metrics.jsonl").read_text().splitlines()]
    assert all(0 < line["kl"] < 1 for line in lines if "kl" in line) and any("kl" in line for line in lines)


@pytest.mark.slow
def test_new_tokens_are_fitted_and_learn_beside_quantised_layers(project):
    jaxlm.export(jaxlm.load(FIXTURES / "b4469f6/finished"), "base")
    jaxlm.run_config("tiny.toml", "lora", [*QLORA, "tokenizer.extend=base", "tokenizer.vocab_size=290"])
    original, shipped = flat(jaxlm.load("base")), flat(jaxlm.load("lora"))
    assert len(shipped["head"]) == len(shipped["embedding"]) > len(original["embedding"])
    change = shipped["layer_0/mlp/up/kernel"] - original["layer_0/mlp/up/kernel"]
    assert np.linalg.matrix_rank(change, tol=1e-5) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["adapt.frozen_bits=4"], "give a lora_rank"),
        (["adapt.lora_rank=2", "adapt.frozen_bits=5"], "4 or 8"),
        (["adapt.lora_rank=2", "adapt.frozen_bits=4"], "quantises a base"),
    ],
)
def test_settings_that_cannot_work_are_refused(project, settings, message):
    with pytest.raises(UserError, match=message):
        jaxlm.read_config("tiny.toml", settings)


@pytest.mark.slow
def test_a_loss_that_may_read_the_kernels_is_refused_before_anything_is_stored(base):
    with pytest.raises(UserError, match="reads_kernels = False"):
        jaxlm.run_config("tiny.toml", "lora", [*QLORA, "train.loss=jaxlm:cross_entropy"], trust_code=True)
    assert not Path("lora/run.json").exists()


@pytest.mark.slow
def test_a_dry_run_counts_the_unquantised_base_only_where_it_shares_the_memory(project):
    sizes = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "head_dim": 128}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 151936}
    sizes |= {"max_position_embeddings": 40960, "rms_norm_eps": 1e-6, "rope_theta": 1e6}
    jaxlm.export(jaxlm.load(FIXTURES / "b4469f6/finished"), "base")
    Path("base/config.json").write_text(
        json.dumps(sizes | {"model_type": "qwen3", "tie_word_embeddings": True})
    )
    config = jaxlm.read_config("tiny.toml", [*QLORA, "data.length=2048", "train.micro_batch_size=1"])
    on_card, here = (forecast(config, accelerator=name)["bytes_per_device"] for name in ("L4", None))
    matrices = 36 * 2560 * (2 * 4096 + 2 * 1024 + 3 * 9728)
    assert on_card["weights"] == pytest.approx(matrices * 4.5 / 8 + 2 * 151936 * 2560, rel=0.01)
    assert on_card["total"] < 10e9 and here["total"] > 4 * matrices
