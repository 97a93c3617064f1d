import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxlm.data import DataConfig, pack, shift
from jaxlm.data.documents import TokenizedDocuments
from jaxlm.data.sources import single_pass
from jaxlm.model import ModelConfig, cross_entropy, init_params
from jaxlm.train import OptimizerConfig, gradients, init_state, make_optimizer, make_schedule, train_step

MODEL = ModelConfig(vocab_size=16, context=8, layers=1, width=16, init_std=0.3)
LOSS = functools.partial(cross_entropy, MODEL)
OPTIMIZER = make_optimizer(OptimizerConfig(warmup_steps=0), steps=10)
BATCH = shift(np.arange(16).reshape(2, 8), np.array([[1, 1, 0, 0, 0, 0, 0, 0], [1] * 8]))
step = jax.jit(functools.partial(train_step, LOSS, OPTIMIZER))


@pytest.fixture(scope="module")
def params():
    return init_params(MODEL, jax.random.key(0))


def assert_same(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


def test_unequal_micro_batches_give_the_joint_gradient(params):
    assert BATCH.weights.sum(axis=1).tolist() == [1, 7]
    joint = jax.jit(jax.grad(lambda params: LOSS(params, BATCH)[0] / 8))(params)
    found, _, count, _ = jax.jit(lambda params: gradients(LOSS, params, BATCH, jax.random.key(0), 2))(params)
    assert count == 8
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), found, joint)


def test_a_step_without_targets_changes_nothing(params):
    state, _ = step(init_state(params, OPTIMIZER), BATCH)
    after, metrics = step(state, BATCH._replace(weights=0 * BATCH.weights))
    assert_same((after.params, after.optimizer), (state.params, state.optimizer))
    assert not after.diverged
    assert np.isfinite(metrics[:3]).all()


def test_a_non_finite_step_keeps_the_state_and_raises_the_flag_for_good(params):
    state = init_state(params, OPTIMIZER)
    after, _ = step(state, BATCH._replace(weights=np.where(BATCH.weights, np.float32("inf"), 0)))
    after, _ = step(after, BATCH)
    assert_same(after.params, state.params)
    assert after.diverged


@pytest.mark.parametrize("batch_size", [1, 3, 8])
def test_evaluation_does_not_depend_on_the_batch_size(params, batch_size):
    documents = [np.random.default_rng(size).integers(16, size=size).tolist() for size in range(2, 9)]
    loss = jax.jit(LOSS)
    alone = np.sum([loss(params, pack([ids], 8)) for ids in documents], axis=0)
    batches = single_pass(
        {"a": TokenizedDocuments.from_lists(documents)}, DataConfig(layout="packed"), 8, batch_size
    )
    np.testing.assert_allclose(np.sum([loss(params, batch) for batch in batches], axis=0), alone, rtol=1e-5)
    assert alone[1] == 28


def test_small_updates_move_a_weight_that_came_in_bfloat16():
    optimizer = optax.sgd(1e-4)
    state = init_state({"weight": jnp.ones((), jnp.bfloat16)}, optimizer)
    descend = jax.jit(functools.partial(train_step, lambda p, *_: (p["weight"], jnp.ones(())), optimizer))
    for _ in range(100):
        state, _ = descend(state, BATCH)
    assert state.params["weight"] == pytest.approx(0.99, abs=1e-5)


def test_the_cosine_schedule_follows_its_formula():
    schedule = make_schedule(OptimizerConfig(learning_rate=1e-3, warmup_steps=100), steps=2000)
    for at in (0, 50, 99, 100, 1000, 2000):
        cosine = 1e-4 + 9e-4 * (1 + np.cos(np.pi * (at - 100) / 1900)) / 2
        assert schedule(at) == pytest.approx(1e-3 * (at + 1) / 101 if at < 100 else cosine, rel=1e-4)


def test_the_stable_schedule_holds_its_peak_and_then_falls_in_a_line():
    config = OptimizerConfig(learning_rate=1, schedule="wsd", warmup_steps=10, final_fraction=0)
    schedule = make_schedule(config, steps=100)
    assert [float(schedule(at)) for at in (10, 80, 90, 100)] == pytest.approx([1, 1, 0.5, 0])


def test_adamw_with_clipping_and_decay_on_matrices_matches_pytorch():
    torch = pytest.importorskip("torch", reason="needs the peers extra")
    random = np.random.default_rng(0)
    params = {"matrix": random.normal(size=(3, 3)).astype("f4"), "scale": random.normal(size=3).astype("f4")}
    theirs = {name: torch.tensor(value, requires_grad=True) for name, value in params.items()}
    groups = [
        {"params": [theirs["matrix"]], "weight_decay": 0.1},
        {"params": [theirs["scale"]], "weight_decay": 0},
    ]
    peer = torch.optim.AdamW(groups, lr=0.1, betas=(0.9, 0.95))
    optimizer = make_optimizer(OptimizerConfig(learning_rate=0.1, warmup_steps=0, final_fraction=1), steps=5)
    state = init_state(params, optimizer)

    def cubes(params, *_):
        return sum((value**3).sum() for value in params.values()), jnp.ones(())

    for _ in range(5):
        state, _ = train_step(cubes, optimizer, state, BATCH)
        peer.zero_grad()
        cubes(theirs)[0].backward()
        torch.nn.utils.clip_grad_norm_(theirs.values(), 1.0)
        peer.step()
    for name, value in theirs.items():
        np.testing.assert_allclose(state.params[name], value.detach(), atol=1e-5)
