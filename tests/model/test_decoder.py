import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlm.data import pack, shift
from jaxlm.model import Decoder, ModelConfig, causal_mask, cross_entropy, forward, hidden_states, init_params
from jaxlm.model.layers import apply_rope

SMALL = {"vocab_size": 16, "context": 8, "layers": 2, "width": 16, "init_std": 0.3}
VARIANTS = {
    "llama": {"kv_heads": 2},
    "gpt": {"positions": "learned", "norm": "layer", "mlp": "gelu", "bias": "all"},
    "multi-query": {"kv_heads": 1, "tied_head": False, "qk_norm": True, "window": 3},
}
run = jax.jit(forward, static_argnums=0)


@pytest.fixture(scope="module", params=VARIANTS)
def model(request):
    config = ModelConfig(**SMALL, **VARIANTS[request.param])
    return config, init_params(config, jax.random.key(0))


def logits(model, rows, segments=None):
    return np.asarray(run(*model, np.array(rows), None, None if segments is None else np.array(segments))[0])


def test_the_first_row_of_the_causal_mask_sees_only_itself():
    np.testing.assert_array_equal(causal_mask(jnp.arange(4), jnp.arange(4)), np.tri(4))


def test_a_changed_token_reaches_no_earlier_logit_and_no_other_row(model):
    before, after = logits(model, [[1, 2, 3, 4], [5, 6, 7, 8]]), logits(model, [[1, 2, 9, 4], [5, 6, 7, 8]])
    changed = (before != after).any(axis=-1)
    assert changed.tolist() == [[False, False, True, True], [False] * 4]


def test_padded_rows_equal_their_solo_runs_whatever_the_padding_holds(model):
    rows, segments = [[1, 2, 3, 4], [1, 4, 99, -1]], [[1, 1, 1, 1], [1, 1, 0, 0]]
    together = logits(model, rows, segments)
    np.testing.assert_allclose(together[0], logits(model, [rows[0]])[0], atol=1e-5)
    np.testing.assert_allclose(together[1, :2], logits(model, [[1, 4]])[0], atol=1e-5)
    assert np.isfinite(together).all()


def test_a_packed_document_equals_its_solo_run(model):
    batch = pack([[5, 6, 7], [8, 9]], 5)
    packed = run(*model, batch.inputs, batch.positions, batch.segment_ids)[0]
    np.testing.assert_allclose(packed[0, 3:], logits(model, [[8, 9]])[0], atol=1e-5)


def test_the_loss_is_the_sum_and_count_of_real_labels(model):
    batch = shift(np.array([[1, 2, 3, 4, 0], [1, 4, 0, 0, 0]]), np.array([[1, 1, 1, 1, 0], [1, 1, 0, 0, 0]]))
    log_probs = jax.nn.log_softmax(logits(model, batch.inputs, batch.segment_ids))
    expected = -(log_probs[0, 0, 2] + log_probs[0, 1, 3] + log_probs[0, 2, 4] + log_probs[1, 0, 4])
    np.testing.assert_allclose(
        jax.jit(cross_entropy, static_argnums=0)(*model, batch), (expected, 4), rtol=1e-5
    )


def test_an_id_past_the_vocabulary_never_passes_for_another(model):
    assert np.isnan(logits(model, [[1, 16]])[0, 1]).all()


def test_dropout_acts_only_with_a_key():
    config = ModelConfig(**SMALL, dropout=0.5)
    params, tokens = init_params(config, jax.random.key(0)), np.array([[1, 2, 3]])
    hidden = jax.jit(
        lambda config, key: hidden_states(config, params, tokens, dropout_key=key)[0], static_argnums=0
    )
    np.testing.assert_array_equal(hidden(config, None), hidden(ModelConfig(**SMALL), None))
    assert not np.allclose(hidden(config, jax.random.key(1)), hidden(config, jax.random.key(2)))


def test_layers_that_write_to_the_residual_stream_start_smaller():
    params = init_params(ModelConfig(vocab_size=64, layers=2), jax.random.key(0))["layer_0"]
    assert params["mlp"]["up"]["kernel"].std() == pytest.approx(0.02, rel=0.03)
    assert params["mlp"]["down"]["kernel"].std() == pytest.approx(0.02 / 2, rel=0.03)
    assert params["attention"]["output"]["kernel"].std() == pytest.approx(0.02 / 2, rel=0.03)


@pytest.mark.parametrize("position", [256, 2048])
def test_far_neighbours_rotate_differently_in_bfloat16(position):
    config = ModelConfig(**SMALL, dtype="bfloat16")
    rotated = apply_rope(config, jnp.ones((1, 1, 2, 4), jnp.bfloat16), jnp.array([[position, position + 1]]))
    angles = np.array([position, position + 1])
    np.testing.assert_allclose(rotated[0, 0, :, 0].astype(float), np.cos(angles) - np.sin(angles), atol=0.01)


def test_weights_drawn_together_are_those_that_flax_draws_one_by_one():
    config = ModelConfig(
        **SMALL, positions="learned", tied_head=False, bias="all", experts=2, expert_layers=[1]
    )
    key, ones = jax.random.key(5), np.ones((1, 1), np.int32)
    expected = jax.jit(Decoder(config).init)(key, ones, ones - 1, ones)["params"]
    jax.tree.map(np.testing.assert_array_equal, init_params(config, key), expected)
