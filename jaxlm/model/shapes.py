"""A model's parameters as shapes, and a base's weights in a model that has new ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import PRNGKeyArray

from jaxlm.kernels.masks import Mask
from jaxlm.model.block import Block
from jaxlm.model.config import LayerConfig, ModelConfig
from jaxlm.model.decoder import Decoder, Params, init_params
from jaxlm.model.parts import unbound_part


def parameter_shapes(config: ModelConfig) -> Params:
    """The shapes that `init_params` would give. One built-in layer of each kind is traced."""
    if config.user_code:
        return _traced_shapes(config)
    one_layer = {"layers": 1, "experts": None, "experts_beside_mlp": False, "shared_kv_layers": None}
    outside = _traced_shapes(config.model_copy(update=one_layer))
    if config.per_layer_width:  # these tables grow with the layers
        ones = np.ones((1, 1), np.int32)
        outside |= jax.eval_shape(
            lambda: Decoder(config, 0).init(jax.random.key(0), ones, ones, ones)["params"]
        )
    return outside | {
        f"layer_{layer.index}": _layer_shapes(layer.without_index()) for layer in config.layer_configs
    }


def _traced_shapes(config: ModelConfig) -> Params:
    return jax.eval_shape(lambda: init_params(config, jax.random.key(0)))


@functools.lru_cache(maxsize=16)
def _layer_shapes(config: LayerConfig) -> Params:
    def init() -> Params:
        x, ones = jnp.zeros((1, 1, config.width), config.compute_dtype), jnp.ones((1, 1), jnp.int32)
        return unbound_part(config, "block", Block).init(jax.random.key(0), x, ones, Mask(ones), None)[
            "params"
        ]

    return jax.eval_shape(init)


def new_parameters(config: ModelConfig, base: Params) -> list[str]:
    """The paths for which the base has no weights of the right shape. Its shapes suffice."""
    held = {path: leaf.shape for path, leaf in flatten_dict(base, sep="/").items()}
    return [
        path
        for path, leaf in flatten_dict(parameter_shapes(config), sep="/").items()
        if held.get(path) != leaf.shape
    ]


def inherit_params(config: ModelConfig, base: Params, key: PRNGKeyArray) -> Params:
    """The base's weights where path and shape agree, and new ones elsewhere. Its others are dropped."""
    held, new = flatten_dict(base, sep="/"), set(new_parameters(config, base))
    fresh = flatten_dict(init_params(config, key), sep="/")
    return unflatten_dict(
        {path: leaf if path in new else held[path] for path, leaf in fresh.items()}, sep="/"
    )
