import functools

import jax
import numpy as np
import pytest

from jaxlm.data import shift
from jaxlm.model import Decoder, KVCache, ModelConfig, for_work, forward, loss_and_metrics, parameter_shapes
from jaxlm.model.layer_loop import repeating_patterns
from jaxlm.model.lora import LoraConfig, add_adapters, attach_adapters

pytestmark = pytest.mark.usefixtures("own_parts")

BATCH = shift(np.arange(14).reshape(2, 7), np.array([[1] * 7, [1, 1, 1, 2, 2, 2, 0]]))
SMOL = ModelConfig(layers=30, width=576, heads=9, kv_heads=3, mlp_width=1536)
close = functools.partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-4)


def both(**settings):
    sizes = {"vocab_size": 16, "context": 16, "layers": 4, "width": 8, "heads": 2, "mlp_width": 8}
    return [ModelConfig.parse(sizes | settings | {"layer_loop": loop}) for loop in ("scan", "unrolled")]


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        ("AAAA", [(0, 1, 4)]),
        ("AABAABAA", [(0, 3, 2), (6, 1, 2)]),
        ("DEEE", [(0, 1, 1), (1, 1, 3)]),
        ("ABC", [(0, 1, 1), (1, 1, 1), (2, 1, 1)]),
        ("", []),
    ],
)
def test_layers_are_cut_into_repeating_patterns(kinds, expected):
    assert list(repeating_patterns(kinds)) == expected


@pytest.mark.parametrize("settings", [{}, {"window": 2, "window_layers": "::3"}, {"block": "own_parts:Bare"}])
def test_a_scan_holds_as_many_products_whatever_the_depth(settings):
    def products(layers):
        config = both(layers=layers, **settings)[0]
        text = str(
            jax.jit(forward, static_argnums=0).trace(config, parameter_shapes(config), BATCH.inputs).jaxpr
        )
        return text.count("dot_general"), text.count("name=_apply")

    assert products(6) == products(12)


@pytest.mark.parametrize(
    "settings",
    [
        {"dropout": 0.3, "remat": True},
        pytest.param({"layers": 5, "window": 2, "window_layers": "::2"}, marks=pytest.mark.slow),
        pytest.param({"experts": 2, "expert_layers": "1:"}, marks=pytest.mark.slow),
        pytest.param(
            {"parts": {"mlp": {"code": "own_parts:Penalised", "layers": [0]}}}, marks=pytest.mark.slow
        ),
        pytest.param({"lora_targets": ["layer_[1-3]"]}, marks=pytest.mark.slow),
    ],
    ids=[
        "dropout and remat",
        "a pattern",
        "experts",
        "a part that reads its index",
        "adapters on some layers",
    ],
)
def test_a_scan_gives_the_same_losses_records_and_gradients(settings, random_params):
    settings, key = dict(settings), jax.random.key(0)
    targets = settings.pop("lora_targets", None)
    lora = LoraConfig(lora_rank=2, lora_targets=targets) if targets else LoraConfig()
    configs = both(**settings)
    params = add_adapters(random_params(configs[0]), lora, key)

    def loss(config, params):
        total, _, metrics = loss_and_metrics(config, attach_adapters(params, lora, config), BATCH, key)
        return total, metrics

    measure = jax.jit(jax.value_and_grad(loss, argnums=1, has_aux=True), static_argnums=0)
    jax.tree.map(close, *(measure(config, params) for config in configs))


def test_a_scan_fills_the_same_cache_and_shows_the_same_intermediates(random_params):
    configs = both()

    @functools.partial(jax.jit, static_argnums=0)
    def run(config, params):
        arguments = BATCH.inputs, BATCH.positions, BATCH.segment_ids.clip(0, 1), KVCache.empty(config, 2, 8)
        return Decoder(config).apply({"params": params}, *arguments, mutable="intermediates")

    scanned, unrolled = (run(config, random_params(config)) for config in configs)
    assert len(scanned[1]["intermediates"]["hidden"]) == 5
    jax.tree.map(close, scanned, unrolled)


def test_short_work_is_scanned_and_long_work_is_not(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr("jaxlm.model.work.device_bytes", lambda: 60e9)

    def loop(config, tokens):
        return for_work(config, tokens, calls=tokens // 2048, training=True).layer_loop

    assert [loop(SMOL, 10**6), loop(SMOL, 10**9)] == ["scan", "unrolled"]
    assert loop(SMOL.model_copy(update={"layer_loop": "scan"}), 10**9) == "scan"
    assert loop(ModelConfig(layers=32, width=4096, heads=32), 2048) == "unrolled"  # a copy would not fit
