"""Head rows that copy a new token from its context."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlm
from jaxlm.adapt.copying import LOGIT_SPREAD, MOST_COPIES, discriminants, draw_repeats, with_copying
from jaxlm.adapt.extension import draw_fitting_text

NEW = np.arange(8, 72)


def test_repeats_hold_every_new_token_alike_and_each_span_twice():
    repeats = draw_repeats(NEW, 3, 64, 16, seed=0)
    assert (repeats[:, 0] == 3).all()
    np.testing.assert_array_equal(repeats[:, 1:9], repeats[:, 9:])
    assert np.bincount(repeats[:, 9:].ravel()).tolist() == [0] * 8 + [MOST_COPIES] * len(NEW)


@pytest.mark.parametrize(
    ("entries", "tokens", "context", "repeated"),
    [(64, 60_000, 512, 16), (5000, 6400, 512, 16), (64, 6000, 15, 66), (1, 6400, 512, 0), (64, 600, 3, 0)],
)
def test_the_repeats_come_out_of_the_tokens_for_fitting(entries, tokens, context, repeated):
    pieces = {8 + entry: [1, 2] for entry in range(entries)}
    config = jaxlm.ModelConfig(vocab_size=8 + entries, context=context)
    snippets, repeats = draw_fitting_text(config, pieces, [(np.arange(8), 1.0)], 0, tokens, seed=0)
    assert len(repeats) == repeated
    assert 0.98 * tokens < snippets.size + repeats[:, :-1].size <= tokens


def test_the_commonest_entries_are_repeated_where_there_is_no_room_for_all():
    config, pieces = jaxlm.ModelConfig(vocab_size=72), dict.fromkeys(NEW.tolist(), (1, 2))
    _, repeats = draw_fitting_text(config, pieces, [(np.repeat(NEW, NEW), 1.0)], 0, 400, seed=0)
    assert sorted(repeats[0, 33:]) == np.repeat(NEW[-16:], 2).tolist()


def test_a_discriminant_avoids_where_ordinary_states_vary():
    states = (np.random.default_rng(0).normal(size=(4000, 3)) * [30, 1, 1]).astype(np.float32)
    row, nothing = discriminants(np.array([[1.0, 1, 0], [0, 0, 0]]), states)
    np.testing.assert_allclose(row, [0, 1, 0], atol=0.05)
    assert np.square(states @ row).mean() == pytest.approx(1, abs=1e-3)
    assert not nothing.any()


def copying_head(monkeypatch, signal, **settings):
    """The body is a stand-in for an induction head: a state holds the token that followed last time."""
    config = jaxlm.ModelConfig(vocab_size=72, context=16, layers=1, width=64, heads=2, **settings)
    random = np.random.default_rng(0)
    codes = random.normal(size=(72, 64)).astype(np.float32)

    def hidden_states(config, params, tokens):
        noise = jax.random.normal(jax.random.key((tokens * np.arange(16)).sum()), (1, 16, 64))
        states = 2 + signal * params["codes"][tokens[:, np.arange(16) - 7]] + 0.1 * noise
        return states.astype(config.compute_dtype), None

    monkeypatch.setattr("jaxlm.adapt.copying.hidden_states", hidden_states)
    params = {"head": jnp.zeros((72, 64)), "codes": codes}
    ordinary = (2 + random.normal(size=(100, 16, 64))).astype(np.float32)
    head = with_copying(config, params, draw_repeats(NEW, 0, 64, 16, seed=0), ordinary)["head"]
    return head, 2 + codes[NEW], np.std(config.logit_scale * ordinary @ head[NEW].T)


@pytest.mark.parametrize("settings", [{}, {"logit_scale": 0.125, "dtype": "bfloat16"}])
def test_the_head_comes_to_name_the_token_that_the_states_carry(monkeypatch, settings):
    head, copies, spread = copying_head(monkeypatch, 1, **settings)
    np.testing.assert_array_equal((copies @ head.T).argmax(axis=1), NEW)
    assert spread == pytest.approx(LOGIT_SPREAD, rel=0.1)
    assert not head[:8].any()


def test_a_base_that_cannot_copy_keeps_its_head(monkeypatch):
    assert copying_head(monkeypatch, 0)[2] < 0.02 * LOGIT_SPREAD
