"""The step and the decode loop lower for accelerators. That shows no more than that: nothing runs."""

import functools
import re
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxlm.data import shift
from jaxlm.generate import GenerationConfig, Sampler, decode, first_token, prefill
from jaxlm.model import KVCache, ModelConfig, cross_entropy, parameter_shapes
from jaxlm.model.sharding import MeshConfig, make_mesh
from jaxlm.train import OptimizerConfig, TrainConfig, Trainer, init_state, make_optimizer, train_step

CONFIG = ModelConfig(vocab_size=512, layers=1, width=256, heads=4, kv_heads=2, dtype="bfloat16")


def lowered(function, platform, *arguments):
    return jax.export.export(jax.jit(function), platforms=[platform])(*arguments).mlir_module()


@pytest.fixture(scope="module")
def params():
    return parameter_shapes(CONFIG)


@pytest.mark.parametrize(
    ("platform", "changes", "optimizer"),
    [
        ("tpu", {"kernel": "splash"}, "adamw"),
        ("tpu", {"kernel": "splash", "window": 100, "remat": True}, "muon"),
        ("cuda", {"kernel": "plain"}, "adamw"),
    ],
)
def test_the_training_step_lowers(params, platform, changes, optimizer):
    loss = functools.partial(cross_entropy, CONFIG.model_copy(update=changes), logits_at_once=2**16)
    optimizer, ones = make_optimizer(OptimizerConfig(name=optimizer), 10), np.ones((2, 257), np.int32)
    state = jax.eval_shape(lambda params: init_state(params, optimizer), params)
    module = lowered(functools.partial(train_step, loss, optimizer), platform, state, shift(ones, ones))
    assert ("tpu_custom_call" in module) == (changes["kernel"] == "splash")


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_the_decode_loop_lowers(params, platform):
    def generate(params, sampler, prompt):
        logits, cache = prefill(CONFIG, params, KVCache.empty(CONFIG, 2, 32), prompt)
        return decode(CONFIG, params, sampler, first_token(sampler, cache, logits, 9)[0], 8)[1]

    sampler = Sampler.create(GenerationConfig(), CONFIG.vocab_dim)
    assert "stablehlo.while" in lowered(generate, platform, params, sampler, np.ones((2, 4), np.int32))


def precisions(module):
    """For each product, whether it asks for the highest precision."""
    return ["[HIGHEST, HIGHEST]" in line for line in re.findall(r"stablehlo.dot_general.*", module)]


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize("program", ["gradient", "step", "decoding"])
def test_float32_asks_for_the_highest_precision_in_every_product(platform, program, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent / "model")
    own = {"mlp": {"code": "own_parts:Penalised", "layers": [0]}}
    config = ModelConfig(vocab_size=32, layers=2, width=16, experts=2, dtype="float32", remat=True, parts=own)
    params, ones = parameter_shapes(config), np.ones((2, 9), np.int32)

    def generate(params, sampler):
        logits, cache = prefill(config, params, KVCache.empty(config, 2, 32), ones)
        return decode(config, params, sampler, first_token(sampler, cache, logits, 9)[0], 8)[1]

    if program == "gradient":
        module = lowered(
            jax.grad(lambda params: cross_entropy(config, params, shift(ones, ones))[0]), platform, params
        )
    elif program == "step":
        mesh = make_mesh(MeshConfig(), jax.devices()[:1])
        trainer = Trainer(config, OptimizerConfig(name="muon"), TrainConfig(batch_size=2), mesh)
        module = trainer.lower(shift(ones, ones), platform=platform).as_text()
    else:
        module = lowered(generate, platform, params, Sampler.create(GenerationConfig(), 32))
    assert len(precisions(module)) > 10 and all(precisions(module))
    assert jax.config.jax_default_matmul_precision is None


def test_bfloat16_leaves_the_precision_to_the_device(params):
    module = lowered(
        functools.partial(cross_entropy, CONFIG), "cuda", params, shift(*np.ones((2, 2, 9), np.int32))
    )
    assert precisions(module) and not any(precisions(module))
