"""Layers with a window keep only their last tokens, and give the logits of a pass with no cache."""

from pathlib import Path

import jax
import numpy as np
import pytest

from jaxlm.errors import UserError
from jaxlm.model import Attention, KVCache, ModelConfig, forward, parameter_shapes
from jaxlm.model.cache import cache_bytes

WINDOW, CONTEXT = 4, 64
LOCAL = ModelConfig(vocab_size=20, context=CONTEXT, layers=1, width=16, heads=4, kv_heads=2, window=WINDOW)
MIXED = ModelConfig.parse(LOCAL.model_dump() | {"layers": 2, "window_layers": [0]})
TOKENS = np.random.default_rng(0).integers(20, size=(1, 12))

run = jax.jit(forward, static_argnums=0)
rewind, fork = jax.jit(KVCache.rewind), jax.jit(KVCache.fork)
resize = jax.jit(KVCache.resize, static_argnums=(1, 2))


class ReadsEverything(Attention):
    def attend(self, queries, keys, values, mask):
        return super().attend(queries, keys, values, mask.replace(window=None))


def weights(config):
    random = np.random.default_rng(0)
    return jax.tree.map(
        lambda leaf: jax.device_put(random.normal(0, 0.5, leaf.shape)), parameter_shapes(config)
    )


def slots(cache):
    return [layer.keys.shape[2] for layer in cache.layers if layer]


@pytest.fixture(scope="module")
def twelve():
    """Twelve tokens, in rings of six slots."""
    return run(MIXED, weights(MIXED), TOKENS, cache=KVCache.empty(MIXED, 1, 16, rewind=2))[1]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        pytest.param(
            {"layers": 6, "window_layers": "::2", "layer_loop": "scan", "shared_kv_layers": 2},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            {"window_layers": None, "parts": {"positions": {"code": "own_parts:Alibi"}}},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["mixed", "scanned and shared", "all with a window and a bias"],
)
def test_any_run_of_ragged_passes_rewinds_forks_and_resizes_gives_the_logits_of_no_cache(
    changes, monkeypatch
):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    config = ModelConfig.parse(MIXED.model_dump() | changes)
    params, random = weights(config), np.random.default_rng(0)
    for _ in range(12):
        cache, spare = KVCache.empty(config, 3, 5, rewind=2), 2
        texts, shortest = [[], [], []], np.zeros(3, int)
        while max(map(len, texts)) <= CONTEXT - 9:
            spare = random.choice([spare, 0, 2], p=[0.8, 0.1, 0.1])
            cache = resize(cache, CONTEXT, int(spare))
            lengths = np.array(list(map(len, texts)))
            shortest = np.maximum(shortest, (lengths > WINDOW + spare) * (lengths - spare))

            real = random.random((3, random.choice([3, 9]))) < random.random((3, 1)) + 0.3
            tokens = random.integers(20, size=real.shape)
            found, cache = run(config, params, tokens, None, real.astype(np.int32), cache)
            texts = [[*text, *new[kept]] for text, new, kept in zip(texts, tokens, real, strict=True)]
            whole = np.array([text + [0] * (CONTEXT - len(text)) for text in texts])
            expected, found = np.asarray(run(config, params, whole)[0]), np.asarray(found)
            for row, text in enumerate(texts):
                np.testing.assert_allclose(
                    found[row, real[row]], expected[row, lengths[row] : len(text)], atol=1e-4
                )

            lengths = np.array(list(map(len, texts)))
            shortest = np.maximum(shortest, (lengths > WINDOW + spare) * (lengths - spare))
            kept = np.maximum(shortest, lengths - random.integers(4, size=3)) * (random.random(3) > 0.05)
            assert cache.shortest.tolist() == shortest.tolist() and slots(cache)[0] == WINDOW + spare
            rows = random.integers(3, size=3) if random.random() < 0.2 else np.arange(3)
            cache = fork(rewind(cache, kept), rows)
            texts, shortest = [texts[row][: kept[row]] for row in rows], np.minimum(shortest, kept)[rows]


def test_only_a_cache_made_with_a_rewind_drops_tokens():
    assert slots(KVCache.empty(MIXED, 1, 16)) == [16, 16]
    assert slots(KVCache.empty(MIXED, 1, 16, rewind=2)) == [6, 16]
    assert slots(KVCache.empty(MIXED, 1, 5, rewind=2)) == [5, 5]
    assert cache_bytes(MIXED, 16, rewind=2) == (6 + 16) * 2 * 2 * 4 * 4  # keys and values, heads, size, bytes
    with pytest.raises(UserError, match="0 or more"):
        KVCache.empty(MIXED, 1, 16, rewind=-1)


def test_a_rewind_past_what_is_kept_is_an_error_or_under_jit_an_overflow_for_good(twelve):
    assert twelve.rewind(10).lengths.tolist() == [10]
    for cache in twelve, twelve.rewind(10), twelve.resize(32, rewind=8), twelve.fork(np.array([0, 0])):
        with pytest.raises(UserError, match="Layers with a window"):
            cache.rewind(9)
    lost = rewind(twelve, 9)
    for cache in lost, rewind(lost, 0), resize(resize(lost, 32, None), 16, None):
        assert np.isnan(run(MIXED, weights(MIXED), TOKENS[:, :1], cache=cache)[0]).all()


def test_the_capacity_holds_where_every_layer_has_a_window():
    cache = KVCache.empty(LOCAL, 1, 11, rewind=0)
    assert (slots(cache), cache.capacity) == ([WINDOW], 11)
    assert np.isnan(run(LOCAL, weights(LOCAL), TOKENS, cache=cache)[0]).all()


def test_a_users_attention_keeps_every_token_since_it_may_read_them():
    config = LOCAL.model_copy(update={"attention": f"{__name__}:ReadsEverything"})
    params = weights(config)
    _, cache = run(config, params, TOKENS[:, :11], cache=KVCache.empty(config, 1, 16, rewind=0))
    found, _ = run(config, params, TOKENS[:, 11:], cache=cache)
    np.testing.assert_allclose(found, run(config, params, TOKENS)[0][:, 11:], atol=1e-4)
