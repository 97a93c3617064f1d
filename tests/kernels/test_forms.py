"""The forms for accelerators, run on a CPU, against the CPU's own."""

import functools
import gc
from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxlm.data import pack
from jaxlm.generate import generate
from jaxlm.kernels.slots import write_slots
from jaxlm.model import LanguageModel, ModelConfig, cross_entropy, layout, parameter_shapes
from jaxlm.tokenizers import load_tokenizer

SIZES = {
    "vocab_size": 272,
    "context": 16,
    "layers": 3,
    "width": 16,
    "heads": 2,
    "dtype": "float32",
    "kernel": "plain",
}
LLAMA = ModelConfig(**SIZES, kv_heads=1, bias="qkv", experts=2, expert_layers=[0], attention_soft_cap=2)
GPT = ModelConfig(**SIZES, positions="learned", norm="layer", mlp="gelu", bias="all")


def weights(config):
    random = np.random.default_rng(0)
    return jax.device_put(
        jax.tree.map(lambda leaf: random.normal(0, 0.5, leaf.shape).astype("f"), parameter_shapes(config))
    )


@pytest.mark.parametrize("slot", [0, 3, 4])
def test_one_token_goes_to_its_slot_or_past_a_full_cache_nowhere(slot, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    stored = np.arange(16, dtype="f").reshape(1, 2, 4, 2)
    found = write_slots(stored, np.full((1, 2, 1, 2), -1, "f"), np.array([[slot]]))
    stored = stored.copy()
    stored[:, :, slot : slot + 1] = -1
    np.testing.assert_array_equal(found, stored)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "prompts", "layer_loop"),
    [(LLAMA, [[1, 2, 3]], "auto"), (GPT, [[1], [5] * 9], "unrolled"), (LLAMA, [[1, 2, 3]], "scan")],
    ids=["one sequence", "ragged", "scanned"],
)
def test_every_form_gives_the_same_greedy_tokens_until_the_cache_is_full(
    config, prompts, layer_loop, become_a_gpu, monkeypatch
):
    monkeypatch.setattr(layout, "_copies", {})  # an earlier test's weights may not be collected yet
    model = LanguageModel(
        config.model_copy(update={"layer_loop": "unrolled"}), weights(config), load_tokenizer("bytes")
    )
    expected = generate(model, prompts).completions
    become_a_gpu()
    found = generate(replace(model, config=config.model_copy(update={"layer_loop": layer_loop})), prompts)
    assert bool(layout._copies) == (layer_loop != "scan")
    for ours, theirs in zip(found.completions, expected, strict=True):
        assert (ours.ids, ours.finish_reason) == (theirs.ids, "context")
        np.testing.assert_allclose(ours.log_probs, theirs.log_probs, atol=1e-4)


def test_weights_are_laid_out_once_and_the_copy_goes_with_them():
    config = GPT.model_copy(update={"products": "fused"})
    params, kept = weights(config), len(layout._copies)
    first, second = (layout.lay_out(config, params)["layer_1"]["attention"]["query"] for _ in range(2))
    assert first["laid_out"] is second["laid_out"] and first["laid_out"].shape == (48, 16)
    assert jax.tree.structure(params) == jax.tree.structure(parameter_shapes(config))
    assert len(layout._copies) == kept + 1
    del params
    gc.collect()
    assert len(layout._copies) <= kept


@pytest.mark.slow
@pytest.mark.parametrize("config", [LLAMA, GPT], ids=["llama", "gpt"])
def test_lean_norms_and_activations_give_the_same_gradients(config, become_a_gpu):
    config = config.model_copy(update={"layers": 1, "experts": None})
    batch, params = pack([np.arange(12), np.arange(20)], 20), weights(config)

    def gradients():
        return jax.jit(
            jax.grad(
                lambda params: cross_entropy(config, params, batch._replace(positions=batch.positions % 16))[
                    0
                ]
            )
        )(params)

    expected = gradients()
    become_a_gpu()
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-4), gradients(), expected)
