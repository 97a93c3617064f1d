"""Objectives from outside the package: the worked examples, and what a run offers them."""

import json
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.errors import UserError
from jaxlm.objectives import ReplayKL
from jaxlm.run.folder import RunFolder
from jaxlm.storage.places import place_at
from jaxlm.train.cache import RunCache

EXPERIMENTS = Path(__file__).parents[2] / "experiments"


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])


def logged(key):
    return [line[key] for line in RunFolder("run").read_metrics() if key in line]


@pytest.mark.slow
@pytest.mark.parametrize(
    "adapt", [[], ["adapt.lora_rank=4", "train.micro_batch_size=4"]], ids=["whole", "lora"]
)
def test_grpo_raises_its_reward_and_resumes_to_the_same_weights(project, adapt):
    shutil.copy(EXPERIMENTS / "grpo/grpo.py", project)
    Path("low_ids.py").write_text("def reward(prompt, reply):\n    return -sum(reply.ids) / len(reply.ids)\n")
    settings = ["objective.name=grpo:Grpo", "objective.reward=low_ids:reward", "objective.max_new_tokens=4"]
    settings += ["train.steps=36", "train.batch_size=16", "optimizer.learning_rate=0.05", *adapt]
    result = jaxlm.run_config("run.toml", "run", settings)
    rewards, whole = logged("reward"), jaxlm.load("run")
    assert np.mean(rewards[-4:]) > np.mean(rewards[:4]) + 15
    assert result["val_loss"] is None and logged("kl")[0] == pytest.approx(0, abs=1e-6)
    assert set(RunFolder("run").read_record().code) == {"grpo", "low_ids"}

    shutil.rmtree("run/checkpoints/36")
    jaxlm.run_config("run.toml", "run", settings)
    jax.tree.map(np.testing.assert_array_equal, jaxlm.load("run").params, whole.params)
    assert logged("reward") == rewards
    with pytest.raises(UserError, match="trust"):
        jaxlm.run_config("run/config.toml", "run")


@pytest.mark.slow
def test_simpo_starts_at_its_formula_learns_the_preference_and_is_swept(project):
    shutil.copy(EXPERIMENTS / "simpo/simpo.py", project)
    pairs = [{"prompt": f"{n}?", "chosen": "tyre", "rejected": "tire."} for n in range(10)]
    Path("prompts.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    with open("run.toml", "a") as config:
        config.write('objective.name = "simpo:Simpo"\nsweep.objective.gamma = [0.5, 3.0]\n')
    jaxlm.run_sweep("run.toml", "sweep", ["data.length=96"])
    folders = sorted((RunFolder(path.parent) for path in Path("sweep").glob("*/run.json")), key=str)
    first = [folder.read_metrics()[0] for folder in folders]
    for gamma, line in zip((0.5, 3.0), first, strict=True):
        assert line["val_loss"] == pytest.approx(np.logaddexp(0, gamma - line["val_reward_margin"]), rel=0.02)
    assert folders[0].read_metrics()[-1]["val_reward_margin"] > first[0]["val_reward_margin"] + 1


def test_a_cached_value_is_made_once_and_again_only_if_damaged_or_under_another_key(tmp_path):
    calls = []

    def cached(place=tmp_path, trunk=None, **options):
        def make():
            calls.append(place)
            return {"table": np.arange(6).reshape(2, 3).T, "note": ("a", 1)}

        return RunCache(place_at(place), trunk and place_at(trunk))("value", make, **options)

    for found in cached(), cached(), cached(tmp_path / "branch", tmp_path, inherit=True):
        assert (found["table"].tolist(), found["note"]) == ([[0, 3], [1, 4], [2, 5]], ["a", 1])
    assert len(calls) == 1
    (tmp_path / "value.safetensors").write_bytes(b"cut")
    cached(), cached(key=lambda: {"of": 1}), cached(key=lambda: {"of": 1})
    assert len(calls) == 3
    with pytest.raises(UserError, match="another name"):
        RunCache(place_at(tmp_path))("result", dict)


def test_the_penalty_on_replay_weighs_the_same_beside_a_loss_that_counts_sequences(tiny):
    class PerToken(jaxlm.Objective):
        per: int = 1

        def loss(self, config, params, frozen, batch, key):
            total, count = jaxlm.cross_entropy(config, params, batch)
            return total / self.per, count / self.per, {"one": count / self.per}

    model, text = tiny(0), jaxlm.pad(np.random.default_rng(0).integers(256, size=(4, 9)).tolist(), 8)
    is_replay = np.array([0, 0, 0, 1.0])[:, None]
    own, replayed = (text._replace(weights=text.weights * each) for each in (1 - is_replay, 4 * is_replay))
    batch = own, (replayed, own.weights.sum(axis=1))
    means = []
    for per in (1, 8):
        objective = ReplayKL(objective=PerToken(per=per), weight=4)
        total, count, metrics = jax.jit(objective.loss, static_argnums=0)(
            model.config, model.params, None, batch, None
        )
        assert metrics["one"] == metrics["count"]
        means.append(float(total / count))
    assert means[0] == pytest.approx(means[1], rel=1e-5)
