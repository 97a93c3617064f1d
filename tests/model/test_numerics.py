"""Soft caps in the kernels, adapters beside frozen weights, and training in bfloat16."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxlm.data import shift
from jaxlm.errors import UserError
from jaxlm.kernels.products import project, sum_over_rows
from jaxlm.model import ModelConfig, choose_kernel, cross_entropy, forward, init_params, token_losses
from jaxlm.train import init_state, train_step

CONFIG = ModelConfig(vocab_size=16, context=8, layers=1, width=16)
CAPPED = CONFIG.model_copy(update={"attention_soft_cap": 1.0, "logit_soft_cap": 1.5, "logit_scale": 0.7})
BATCH = shift(np.arange(18).reshape(2, 9) % 16, np.array([[1] * 9, [1] * 4 + [2] * 4 + [0]]))
assert_close = functools.partial(
    jax.tree.map, functools.partial(np.testing.assert_allclose, rtol=2e-4, atol=1e-4)
)


def from_logits(config, params):
    logits, _ = forward(config, params, BATCH.inputs, BATCH.positions, BATCH.segment_ids)
    return (BATCH.weights * optax.softmax_cross_entropy_with_integer_labels(logits, BATCH.labels)).sum()


@pytest.mark.slow
def test_the_chunked_loss_and_splash_keep_the_caps_and_the_scale(random_params):
    fused = CAPPED.model_copy(update={"kernel": "splash"})
    losses = (
        functools.partial(from_logits, CAPPED),
        lambda params: cross_entropy(fused, params, BATCH, logits_at_once=100)[0],
        lambda params: token_losses(CAPPED, params, BATCH).sum(),
    )
    expected, *found = (jax.jit(jax.value_and_grad(loss))(random_params(CAPPED)) for loss in losses)
    assert_close(found, [expected] * 2)


def test_a_kernel_that_cannot_cap_is_refused():
    with pytest.raises(UserError, match="cannot soft-cap"):
        choose_kernel(CAPPED.model_copy(update={"kernel": "cudnn"}), 8)


def test_adapters_beside_a_bfloat16_kernel_give_the_merged_model(random_params):
    adapted, merged, random = random_params(CONFIG), random_params(CONFIG), np.random.default_rng(1)
    for part, name in ("attention", "key"), ("mlp", "down"):
        kernel = adapted["layer_0"][part][name]["kernel"].astype(jnp.bfloat16)
        a, b = (random.normal(size=shape).astype("f") for shape in [(len(kernel), 2), (2, kernel.shape[1])])
        adapted["layer_0"][part][name] = {"kernel": kernel, "lora_a": a, "lora_b": b, "lora_scale": 0.25}
        merged["layer_0"][part][name] = {"kernel": kernel.astype("f") + 0.25 * a @ b}
    logits = jax.jit(lambda params: forward(CONFIG, params, BATCH.inputs)[0])
    assert_close(logits(adapted), logits(merged))


def test_a_bfloat16_product_and_its_gradients_are_the_exact_ones_rounded():
    random = np.random.default_rng(0)
    x, kernel, g = (
        jnp.array(random.integers(-3, 4, size), jnp.bfloat16) for size in ((256, 64), (64, 96), (256, 96))
    )

    @jax.jit
    def products(x, kernel, g):
        y, backward = jax.vjp(project, x, kernel)
        return y, *backward(g), sum_over_rows(x, g).T

    a, w, b = (np.asarray(each, np.float32) for each in (x, kernel, g))
    for found, exact in zip(products(x, kernel, g), (a @ w, b @ w.T, a.T @ b, b.T @ a), strict=True):
        np.testing.assert_array_equal(found, exact.astype(found.dtype))


@pytest.mark.slow
def test_training_in_bfloat16_follows_float32():
    sparse = CAPPED.model_copy(
        update={"layers": 2, "experts": 3, "expert_layers": (1,), "logit_soft_cap": 20.0}
    )
    params, optimizer = init_params(sparse, jax.random.key(0)), optax.adam(0.02)

    def train(dtype):
        loss = functools.partial(cross_entropy, sparse.model_copy(update={"dtype": dtype}))
        step, state, losses = (
            jax.jit(functools.partial(train_step, loss, optimizer)),
            init_state(params, optimizer),
            [],
        )
        for _ in range(40):
            state, metrics = step(state, BATCH)
            losses.append(float(metrics.loss_sum / metrics.targets))
        assert {leaf.dtype.name for leaf in jax.tree.leaves(state.params)} == {"float32"}
        return losses

    narrow, wide = train("bfloat16"), train("float32")
    assert narrow != wide and narrow[-1] < narrow[0] / 10
    np.testing.assert_allclose(narrow, wide, atol=0.1)
