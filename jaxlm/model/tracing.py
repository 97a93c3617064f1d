"""Layers that compute the same are traced once, which saves seconds whenever a process starts to generate."""

import contextlib
import functools
from typing import Any

import jax
from flax import linen as nn

from jaxlm.model.block import Block
from jaxlm.model.config import LayerConfig
from jaxlm.model.parts import LayerIndexNeeded, part_class, unbound_part

_rematerialised = functools.cache(nn.remat)


def apply_block(
    decoder: nn.Module, config: LayerConfig, x: Any, positions: Any, mask: Any, cache: Any
) -> Any:
    """The layer's block, ours or the user's, as the decoder's child `layer_N`."""
    name, (kind, options) = f"layer_{config.index}", part_class(config, "block", Block)
    inputs, remat = (x, positions, mask, cache), config.remat and cache is None
    assert decoder.scope is not None
    # Random keys and what a part records go by the layer's name, so those traces cannot be shared.
    can_share_trace = not (decoder.scope.rngs or decoder.scope.mutable or remat)
    if can_share_trace:
        with contextlib.suppress(LayerIndexNeeded):
            return _apply(config.without_index(), decoder.get_variable("params", name, {}), *inputs)
    return (_rematerialised(kind) if remat else kind)(config, **options, name=name)(*inputs)


@functools.partial(jax.jit, static_argnums=0)
def _apply(config: LayerConfig, params: Any, *inputs: Any) -> Any:
    return unbound_part(config, "block", Block).apply({"params": params}, *inputs)
