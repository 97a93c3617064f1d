import jax
import numpy as np
import pytest

from jaxlm.errors import UserError
from jaxlm.kernels.products import FEW_ROWS, project_to_vocabulary
from jaxlm.model import KVCache, ModelConfig, forward, init_params
from jaxlm.model.linear import dense

LLAMA = ModelConfig(vocab_size=20, context=16, layers=3, width=16, heads=4, kv_heads=2)
GPT = ModelConfig(
    vocab_size=20, context=16, layers=1, width=16, positions="learned", norm="layer", bias="all"
)
WINDOWED = ModelConfig(vocab_size=20, context=16, layers=1, width=16, kv_heads=1, window=3, qk_norm=True)
TOKENS = np.arange(1, 10)[None]

run = jax.jit(forward, static_argnums=0)


def weights(config):
    random, shapes = np.random.default_rng(0), jax.eval_shape(lambda: init_params(config, jax.random.key(0)))
    return jax.tree.map(lambda leaf: jax.device_put(random.normal(0, 0.5, leaf.shape)), shapes)


def feed(cache, tokens, config=LLAMA):
    """Padded with -1 to a bucket of 4."""
    tokens = np.array([[*tokens, *[-1] * (4 - len(tokens))]])
    return run(config, weights(config), tokens, segment_ids=(tokens >= 0).astype(np.int32), cache=cache)


def filled_slots(cache):
    return [int(np.asarray(array).any(axis=(0, 1, 3)).sum()) for array in jax.tree.leaves(cache.layers)]


@pytest.fixture(scope="module")
def six_of_eight():
    return feed(feed(KVCache.empty(LLAMA, 1, 8), [1, 2, 3, 4])[1], [5, 6])[1]


def test_each_layer_holds_a_pair_for_each_token_fed():
    empty = KVCache.empty(LLAMA, 1, 8)
    _, four = feed(empty, [1, 2, 3, 4])
    _, seven = feed(four, [5, 6, 7])
    assert [filled_slots(cache) for cache in (empty, four, seven)] == [[0] * 6, [4] * 6, [7] * 6]
    assert (four.lengths.tolist(), seven.lengths.tolist()) == ([4], [7])
    assert seven.nbytes == 3 * 2 * 2 * 8 * 4 * 4  # layers, keys and values, heads, slots, head size, bytes


@pytest.mark.parametrize("config", [LLAMA, GPT, WINDOWED], ids=["llama", "gpt", "windowed multi-query"])
def test_tokens_fed_whole_in_parts_or_singly_give_the_logits_of_no_cache(config):
    params = weights(config)
    expected, _ = run(config, params, TOKENS)
    for cuts in [], [4], range(1, 9):
        cache, parts = KVCache.empty(config, 1, 9), []
        for tokens in np.split(TOKENS, cuts, axis=1):
            logits, cache = run(config, params, tokens, cache=cache)
            parts.append(logits)
        np.testing.assert_allclose(np.concatenate(parts, axis=1), expected, atol=2e-5)


def test_padding_past_the_end_leaves_live_slots_untouched(six_of_eight):
    logits, full = feed(six_of_eight, [7, 8])
    assert np.isfinite(logits).all()
    assert (full.lengths.tolist(), filled_slots(full)) == ([8], [8] * 6)
    for before, after in zip(*map(jax.tree.leaves, (six_of_eight.layers, full.layers)), strict=True):
        np.testing.assert_array_equal(after[:, :, :6], before[:, :, :6])


def test_overflow_is_an_error_on_the_host(six_of_eight):
    with pytest.raises(UserError, match="9 tokens do not fit 8 slots"):
        forward(LLAMA, weights(LLAMA), TOKENS[:, :3], cache=six_of_eight)


def test_overflow_under_jit_gives_nan_for_good(six_of_eight):
    logits, lost = feed(six_of_eight, [7, 8, 9])
    assert np.isnan(logits).all()
    missing_row, shrunk = six_of_eight.fork(np.array([1])), six_of_eight.resize(4).resize(8)
    for cache in lost, lost.rewind(2), missing_row, shrunk:
        assert np.isnan(feed(cache, [1])[0]).all()


def test_a_rewound_cache_forgets_and_cannot_be_wound_forward(six_of_eight):
    rewound, _ = feed(six_of_eight.rewind(2), [9, 9])
    cold, _ = feed(KVCache.empty(LLAMA, 1, 8), [1, 2, 9, 9])
    np.testing.assert_allclose(rewound[:, :2], cold[:, 2:], atol=1e-5)
    assert six_of_eight.rewind(7).lengths.tolist() == [6]


@pytest.mark.parametrize(("rows", "width"), [(1, 6), (1, 7), (2, 6), (3, 6), (FEW_ROWS + 1, 6)])
def test_every_way_of_writing_a_product_gives_the_product_and_its_gradient(rows, width):
    random = np.random.default_rng(0)
    x, kernel = (random.normal(size=shape).astype(np.float32) for shape in [(rows, 1, width), (width, 5)])

    def products(kernel):
        projected = dense(LLAMA, 5, "layer").apply({"params": {"kernel": kernel}}, x)
        both = jax.numpy.stack([projected, project_to_vocabulary(x, kernel.T)])
        return both.sum(), both

    gradient, both = jax.jit(jax.grad(products, has_aux=True))(kernel)
    np.testing.assert_allclose(both, [x @ kernel] * 2, atol=1e-5)
    np.testing.assert_allclose(gradient, np.tile(2 * x.sum(axis=(0, 1))[:, None], 5), atol=1e-5)


def test_packed_documents_never_read_each_other_through_a_cache():
    arguments = (
        LLAMA,
        weights(LLAMA),
        TOKENS[:, :4],
        None,
        np.array([[1, 1, 2, 0]]),
        KVCache.empty(LLAMA, 1, 8),
    )
    assert np.isnan(run(*arguments)[0]).all()
    with pytest.raises(UserError, match="one document a sequence"):
        forward(*arguments)
