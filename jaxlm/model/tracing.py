"""How layers are traced. Those that compute the same share a trace, which saves seconds in generating."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
from flax import linen as nn
from flax.core import lift

from jaxlm.errors import UserError
from jaxlm.kernels.remat import keep_products, rematerialised
from jaxlm.model.block import Block
from jaxlm.model.config import LayerConfig, ModelConfig
from jaxlm.model.layers import Positions
from jaxlm.model.linear import has_adapters
from jaxlm.model.parts import LayerIndexNeeded, own_classes, part_class, unbound_part


def apply_block(
    decoder: nn.Module, config: LayerConfig, x: Any, positions: Any, mask: Any, cache: Any
) -> Any:
    """The layer's block, ours or the user's, as the decoder's child `layer_N`."""
    name, (kind, options) = f"layer_{config.index}", part_class(config, "block", Block)
    inputs = x, positions, mask, cache
    remat = config.remat and cache is None and not decoder.is_initializing()
    assert decoder.scope is not None
    params: Any = decoder.get_variable("params", name, {})
    is_training = decoder.has_rng("dropout") and cache is None
    if is_training and has_adapters(params) and not (decoder.scope.mutable or config.user_code):
        key = decoder.make_rng("dropout")
        return _train_adapters(config.without_index(), params, x, positions, mask, key), None
    # Random keys and what a part records go by the layer's name, so those traces cannot be shared.
    can_share_trace = not (decoder.scope.rngs or decoder.scope.mutable or remat)
    if can_share_trace:
        own_classes(config)
        with contextlib.suppress(LayerIndexNeeded):
            return _apply(config.without_index(), params, *inputs)
    return (_with_remat(kind) if remat else kind)(config, **options, name=name)(*inputs)


@functools.cache
def _with_remat(kind: Any) -> Any:
    """`nn.remat`, by way of `rematerialised`, so that it saves memory on a CPU too."""

    def transform(method: Any) -> Any:
        def lifted(make_scope: Any, repack: Any, variables: Any, rngs: Any, x: Any, *rest: Any) -> Any:
            def block(floats: Any, others: Any) -> Any:
                (variables, x), (rngs, rest) = floats, others
                scope = make_scope(variables, rngs)
                return method(scope, x, *rest), repack(scope)

            return rematerialised(block, None, (variables, x), (rngs, rest))

        return lift.pack(lifted, (True,), (True,), (True,), name="remat")

    return nn.transforms.lift_transform(transform, kind)


@functools.partial(jax.jit, static_argnums=0)
def _apply(config: LayerConfig, params: Any, *inputs: Any) -> Any:
    return unbound_part(config, "block", Block).apply({"params": params}, *inputs)


@functools.partial(jax.jit, static_argnums=0)
def _train_adapters(config: LayerConfig, params: Any, x: Any, *others: Any) -> Any:
    """With LoRA, activations would take most of a step's memory, so those that are cheap are not kept."""

    def block(floats: Any, others: Any) -> Any:
        (params, x), (positions, mask, key) = floats, others
        part = unbound_part(config, "block", Block)
        return part.apply({"params": params}, x, positions, mask, None, rngs={"dropout": key})[0]

    return rematerialised(block, None if config.remat else keep_products, (params, x), others)


@contextlib.contextmanager
def requiring_own_parts(config: ModelConfig) -> Iterator[None]:
    """The trace in here must call each of the user's parts. Their block or attention may pass one over."""
    calls: set[tuple[type, str]] = set()

    def record(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        calls.add((type(context.module), context.method_name))
        return method(*args, **kwargs)

    with nn.intercept_methods(record) if config.user_code else contextlib.nullcontext():
        yield
    for (role, part), kind in zip(config.own_parts.items(), own_classes(config), strict=True):
        # Calls are not seen of a function, nor of a class that a transform such as `nn.remat` made.
        is_seen = isinstance(kind, type) and not kind.__module__.startswith("flax.")
        if role == "block" or not (is_seen and getattr(config.parts, role)):
            continue
        called = {name for module, name in calls if issubclass(module, kind)}
        if role == "positions" and getattr(kind, "embed", None) is Positions.embed:
            called -= {"embed", "setup"}  # the decoder calls it, whatever the layers do
        if not called:
            raise UserError(
                f"Nothing calls {part.code}, so it would have no effect. "
                f'In your block or attention, build it with make_part(self.config, "{role}", OUR_CLASS).'
            )
