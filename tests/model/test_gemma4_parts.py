"""Shared keys and values, per-layer embeddings and experts beside the MLP."""

import sys

import jax
import numpy as np
import pytest

from jaxlm.errors import UserError
from jaxlm.model import (
    Attention,
    KVCache,
    ModelConfig,
    flops_per_token,
    forward,
    hidden_states,
    init_params,
    parameter_shapes,
)

FIELDS = {"vocab_size": 50, "layers": 4, "width": 16, "heads": 2, "mlp_width": 24, "mlp": "geglu"}
FIELDS |= {"shared_kv_layers": 3, "shared_kv_mlp_width": 40, "per_layer_width": 4, "scale_layers": True}
FIELDS |= {"experts": 3, "experts_beside_mlp": True, "value_norm": True, "keys_as_values": True}
CONFIG = ModelConfig.parse(FIELDS)
TOKENS = np.arange(6)[None]


class Silent(Attention):
    def __call__(self, x, positions, mask, cache):
        return x, cache


class Halved(Attention):
    def attend(self, queries, keys, values, mask):
        return super().attend(queries, keys, values, mask) / 2


def test_the_shapes_are_those_of_the_first_weights():
    assert parameter_shapes(CONFIG) == jax.eval_shape(lambda: init_params(CONFIG, jax.random.key(0)))


def test_layers_that_share_hold_no_cache():
    assert KVCache.empty(CONFIG, 1, 10).nbytes == 2 * 10 * 16 * CONFIG.compute_dtype.itemsize


def test_flops_count_each_weight_that_a_token_meets_in_a_product():
    shapes = jax.tree.leaves_with_path(parameter_shapes(CONFIG))
    kernels = sum(leaf.size for path, leaf in shapes if path[-1].key in ("kernel", "embedding"))
    chosen = sum(leaf.size * 2 // 3 for _, leaf in shapes if leaf.ndim == 3)
    assert flops_per_token(CONFIG, 10) == 6 * (kernels + chosen) + 4 * 12 * 16 * 10


def test_the_stream_stays_in_bfloat16_through_a_scan():
    config = ModelConfig.parse(FIELDS | {"dtype": "bfloat16", "layer_loop": "scan"})
    hidden, _ = jax.eval_shape(lambda params: hidden_states(config, params, TOKENS), parameter_shapes(config))
    assert hidden.dtype == "bfloat16"


def test_an_attention_of_ones_own_must_still_give_its_keys_and_values(monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", sys.modules[__name__])

    def trace(name):
        config = ModelConfig.parse(FIELDS | {"parts": {"attention": {"code": f"mine:{name}", "layers": [0]}}})
        return jax.eval_shape(lambda params: forward(config, params, TOKENS)[0], parameter_shapes(config))

    assert trace("Halved").shape == (1, 6, 50)
    with pytest.raises(UserError, match="Override `attend`"):
        trace("Silent")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"shared_kv_layers": 4}, "earlier layer"),
        ({"window": 2, "window_layers": [3]}, "earlier layer"),
        ({"shared_kv_layers": None}, "needs shared_kv_layers"),
        ({"experts": None}, "number of experts"),
        ({"global_kv_heads": 3}, "multiple"),
        ({"global_head_size": 3}, "even"),
    ],
)
def test_sizes_that_cannot_work_are_refused(fields, named):
    with pytest.raises(UserError, match=named):
        ModelConfig.parse(FIELDS | fields)
