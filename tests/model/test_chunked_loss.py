import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlm.data import shift
from jaxlm.kernels.check import difference
from jaxlm.kernels.loss import summed_loss
from jaxlm.model import ModelConfig, cross_entropy, init_params, token_losses
from scripts.benchmark_loss_memory import plain_cross_entropy, temporary_bytes

CONFIG = ModelConfig(vocab_size=32, context=7, layers=1, width=16, init_std=0.3)
THREE_UNEVEN_CHUNKS = 160
BATCH = shift(np.arange(16).reshape(2, 8), np.array([[1, 1, 1, 2, 2, 2, 2, 2], [1, 1, 1, 1, 1, 0, 0, 0]]))
BATCH = BATCH._replace(weights=BATCH.weights * np.linspace(0.5, 2, 7, dtype=np.float32))


def differentiate(loss, params):
    def of(params, weights):
        return loss(params, BATCH._replace(weights=weights))

    total, (by_params, by_weights) = jax.jit(jax.value_and_grad(of, (0, 1)))(params, BATCH.weights)
    return total, by_params, by_weights[BATCH.weights > 0]


@pytest.fixture(scope="module")
def params():
    return init_params(CONFIG, jax.random.key(0))


@pytest.fixture(scope="module")
def plain(params):
    return differentiate(lambda *arguments: plain_cross_entropy(CONFIG, *arguments)[0], params)


@pytest.mark.parametrize(
    "loss",
    [
        lambda *arguments: cross_entropy(CONFIG, *arguments)[0],
        lambda *arguments: cross_entropy(CONFIG, *arguments, logits_at_once=THREE_UNEVEN_CHUNKS)[0],
        lambda *arguments: token_losses(CONFIG, *arguments, logits_at_once=THREE_UNEVEN_CHUNKS).sum(),
    ],
    ids=["whole", "chunks", "per token"],
)
def test_the_loss_and_its_gradients_equal_the_plain_ones(params, plain, loss):
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
    jax.tree.map(close, differentiate(loss, params), plain)


def test_in_bfloat16_on_an_accelerator_no_product_writes_float32_logits_and_sums_stay_exact(monkeypatch):
    monkeypatch.setattr("jaxlm.kernels.products._is_bfloat16_on_cpu", lambda array: False)
    head, hidden = np.zeros((5000, 16), np.float32), jnp.ones((2, 7, 16), jnp.bfloat16)
    loss = jax.jit(
        jax.value_and_grad(lambda head: summed_loss(2**20, None, head, hidden, BATCH.labels, BATCH.weights))
    )
    products = [line for line in loss.lower(head).as_text().splitlines() if "dot_general" in line]
    assert any(line.endswith("-> tensor<14x5000xbf16>") for line in products)
    assert not any("14x5000xf32" in line for line in products)
    np.testing.assert_allclose(loss(head)[0], BATCH.weights.sum() * np.log(5000), rtol=1e-5)


def test_a_scored_label_past_the_vocabulary_is_never_a_finite_loss(params):
    batch = BATCH._replace(labels=BATCH.labels + 30)
    total, _ = jax.jit(jax.value_and_grad(lambda params: cross_entropy(CONFIG, params, batch)[0]))(params)
    assert jnp.isnan(total)


def test_a_large_vocabulary_takes_at_most_a_quarter_of_the_plain_memory():
    config = ModelConfig(vocab_size=200_000, context=1024, layers=1, width=256)
    assert temporary_bytes(cross_entropy, config, 8) <= temporary_bytes(plain_cross_entropy, config, 8) / 4


@functools.partial(jax.jit, static_argnums=0)
def loss_and_gradients(cap, *arguments):
    return jax.value_and_grad(functools.partial(summed_loss, 200, cap), (0, 1))(*arguments)


def in_float64(cap, head, hidden, labels, weights):
    head, hidden, labels = np.float64(head), np.float64(hidden), labels.reshape(*weights.shape, -1)
    logits = hidden @ head.T if cap is None else cap * np.tanh(hidden @ head.T / cap)
    log_probs = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    targets = np.eye(len(head))[labels].mean(axis=2)
    of_logits = (
        weights[..., None] * (np.exp(log_probs) - targets) * (1 if cap is None else 1 - (logits / cap) ** 2)
    )
    loss = -(weights[..., None] * targets * log_probs).sum()
    return loss, (np.einsum("btv,btd->vd", of_logits, hidden), of_logits @ head)


@pytest.mark.parametrize(("cap", "draws"), [(None, ()), (5.0, ()), (None, (6,)), (5.0, (6,))])
@pytest.mark.parametrize("scale", [1, 100], ids=["usual", "wrong by hundreds of nats"])
def test_the_loss_equals_float64_with_caps_several_labels_and_any_weights(cap, draws, scale):
    random = np.random.default_rng(0)
    head, hidden, weights = (random.normal(size=shape).astype("f") for shape in [(20, 8), (2, 9, 8), (2, 9)])
    arguments = cap, head, scale * hidden, random.integers(20, size=(2, 9, *draws)), weights
    found, expected = loss_and_gradients(*arguments), in_float64(*arguments)
    assert difference(found, expected) < 1e-4


@pytest.mark.parametrize("draws", [(), (4,)])
def test_a_very_sure_token_keeps_its_small_gradient_in_bfloat16(draws):
    head, labels = np.eye(8, dtype="f"), np.full((1, 1, *draws), 3)
    arguments = None, head, jnp.asarray(20 * head[None, [3]], jnp.bfloat16), labels, np.ones((1, 1), "f")
    (_, found), (_, expected) = loss_and_gradients(*arguments), in_float64(*arguments)
    assert np.abs(expected[1]).max() < 1e-7 and difference(found, expected) < 0.01
