"""The loop over the decoder's layers, unrolled or as a `scan`. Both give the same results.

Unrolled layers run fastest. A scan compiles one layer for all that are alike, but stacks a copy of their
weights at every call. `for_work` chooses. Either way, layers that are alike are traced once.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.core import Scope
from flax.core.scope import subtract_filters, union_filters
from jaxtyping import Array, PRNGKeyArray

from jaxlm.kernels.masks import Mask
from jaxlm.kernels.remat import keep_products, rematerialised
from jaxlm.model.block import DROPOUT_KEYS, Block
from jaxlm.model.config import LayerConfig
from jaxlm.model.layers import Hidden, Ids
from jaxlm.model.linear import has_adapters
from jaxlm.model.offload import is_offloaded
from jaxlm.model.params import Params
from jaxlm.model.parts import GIVEN, LayerIndexNeeded, make_part, own_classes, unbound_part
from jaxlm.model.randomness import keys_for
from jaxlm.model.sharding import constrain
from jaxlm.model.shared_kv import LENT
from jaxlm.model.stowing import split_stowed, with_stowed


class LayerInputs(NamedTuple):
    params: Params
    cache: Any
    keys: dict[str, PRNGKeyArray]
    """For dropout, in training."""
    given: dict[str, Any]
    """Its own embeddings, and keys and values that it shares, by the part that reads them."""


class LayerOutputs(NamedTuple):
    cache: Any
    records: dict[str, Any]
    """What its parts recorded, by Flax collection."""
    stream: Hidden
    """The residual stream that it read."""
    lent: dict[str, Any]
    """Its keys and values, if later layers read them."""


def run_layers(
    decoder: nn.Module,
    layers: Sequence[LayerConfig],
    x: Hidden,
    positions: Ids,
    mask: Mask,
    caches: Sequence,
    given: Sequence[dict[str, Any]],
) -> tuple[Hidden, tuple[Any, ...]]:
    """`x, cache = block(x, positions, mask, cache)` for each layer, whose weights are `layer_N`."""
    if decoder.is_initializing():
        for layer in layers:
            block = make_part(layer, "block", Block, f"layer_{layer.index}")
            x, _ = block(x, positions, _mask_of(layer, mask), None)
        return x, tuple(caches)

    assert decoder.scope is not None
    mutable = decoder.scope.mutable
    apply = functools.partial(_apply, tuple(mutable) if isinstance(mutable, list | set) else mutable)
    params: list[Any] = [decoder.get_variable("params", f"layer_{layer.index}", {}) for layer in layers]
    inputs = list(map(LayerInputs, params, caches, _dropout_keys(decoder.scope, params), given))

    # Layers that share keys and values run last, once the others have made them.
    sources = decoder.config.kv_sources
    first = min(sources, default=len(layers))
    x, outputs = _run(apply, layers[:first], inputs[:first], x, positions, mask)
    borrowing = [
        each._replace(given=each.given | outputs[sources[index]].lent)
        for index, each in enumerate(inputs[first:], first)
    ]
    x, last = _run(apply, layers[first:], borrowing, x, positions, mask)
    outputs += last

    for layer, output in zip(layers, outputs, strict=True):
        decoder.sow("intermediates", "hidden", output.stream)
        for collection, records in output.records.items():
            decoder.put_variable(collection, f"layer_{layer.index}", records)
    return x, tuple(output.cache for output in outputs)


def _run(
    apply: Any, layers: Sequence[LayerConfig], inputs: Sequence[LayerInputs], x: Hidden, *rest: Any
) -> tuple[Hidden, list[LayerOutputs]]:
    configs = [_shared(apply, *each, x, *rest) for each in zip(layers, inputs, strict=True)]
    outputs: list[LayerOutputs] = []
    for start, period, repeats in repeating_patterns(list(map(_kind, configs, inputs))):
        if repeats == 1:
            x, output = apply(configs[start], inputs[start], x, *rest)
            outputs.append(output)
        else:
            pattern, run = configs[start : start + period], inputs[start : start + period * repeats]
            x, scanned = _scan(apply, pattern, run, x, *rest)
            outputs += scanned
    return x, outputs


def repeating_patterns(kinds: Sequence[Any]) -> Iterator[tuple[int, int, int]]:
    """Cut a sequence into repeats of patterns, each as (start, period, repeats): AABAABC is (AAB)², C."""
    numbers = {kind: number for number, kind in enumerate(kinds)}
    rest = [numbers[kind] for kind in kinds]

    def repeats(period: int) -> int:
        return 1 + sum(itertools.takewhile(bool, map(int.__eq__, rest, rest[period:]))) // period

    while rest:
        period = max(range(1, len(rest) // 2 + 1), key=lambda each: each * (repeats(each) - 1), default=1)
        yield len(kinds) - len(rest), period, repeats(period)
        rest = rest[period * repeats(period) :]


def _dropout_keys(scope: Scope, params: Sequence[Params]) -> list[dict[str, PRNGKeyArray]]:
    """Each layer's own stream, and the keys of its block's two masks.

    A stored run resumes to the same losses only while these stay as they are.
    """
    if "dropout" not in scope.rngs or not params:
        return [{} for _ in params]
    root, layers = scope.rngs["dropout"], range(len(params))

    def keys(requests: list[Any]) -> Sequence[PRNGKeyArray]:
        return list(
            keys_for(root.rng, [((*map(str, root.suffix), *path), count) for path, count in requests])
        )

    streams = keys([((), index + 1) for index in layers])
    attention, mlp = (
        keys([((f"layer_{index}", "Dropout_0"), count) for index in layers]) for count in (1, 2)
    )
    return [
        {"stream": streams[n]}
        | ({} if has_adapters(params[n]) else {"attention": attention[n], "mlp": mlp[n]})
        for n in layers
    ]


def _kind(config: LayerConfig, inputs: LayerInputs) -> Any:
    """Layers of one kind can be stacked. Some may have adapters, say, and others none."""
    leaves, structure = jax.tree.flatten(inputs)
    if config.layer_loop != "scan" or any(map(is_offloaded, leaves)):
        return object()
    return config, structure, tuple((jnp.shape(leaf), jax.typeof(leaf).dtype) for leaf in leaves)


def _shared(apply: Any, layer: LayerConfig, inputs: LayerInputs, x: Hidden, *rest: Any) -> LayerConfig:
    """The layer's config without its index, unless a user's part reads that or changes the stream's dtype."""
    shared = layer.without_index()
    if not own_classes(layer):
        return shared
    try:
        after, _ = _apply.eval_shape(*apply.args, shared, inputs, x, *rest)
    except LayerIndexNeeded:
        return layer
    return shared if (after.shape, after.dtype) == (x.shape, x.dtype) else layer


def _scan(
    apply: Any, pattern: Sequence[LayerConfig], inputs: Sequence[LayerInputs], x: Hidden, *rest: Any
) -> tuple[Hidden, list[LayerOutputs]]:
    def step(x: Hidden, turn: list[LayerInputs]) -> tuple[Hidden, list[LayerOutputs]]:
        outputs = []
        for config, each in zip(pattern, turn, strict=True):
            x, output = apply(config, each, x, *rest, in_scan=True)
            outputs.append(output)
        return x, outputs

    period = len(pattern)
    stacked = [_stack(config, inputs[place::period]) for place, config in enumerate(pattern)]
    x, outputs = jax.lax.scan(step, x, stacked, length=len(inputs) // period)
    leaves, structure = jax.tree.flatten(outputs)
    turns = zip(*map(jnp.unstack, leaves), strict=True)
    return x, [output for turn in turns for output in jax.tree.unflatten(structure, turn)]


def _stack(config: LayerConfig, inputs: Sequence[LayerInputs]) -> LayerInputs:
    """Kernels are cast first, as their layers would cast them, which halves the copy in bfloat16."""

    def stack(path: jax.tree_util.KeyPath, *leaves: Array) -> Array:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        is_cast = name.endswith("/kernel") and "/router/" not in name and not config.user_code
        return jnp.stack([leaf.astype(config.compute_dtype) if is_cast else leaf for leaf in leaves])

    return jax.tree.map_with_path(stack, *inputs)


@functools.partial(jax.jit, static_argnames=("mutable", "config", "in_scan"))
def _apply(
    mutable: Any,
    config: LayerConfig,
    inputs: LayerInputs,
    x: Hidden,
    positions: Ids,
    mask: Mask,
    in_scan: bool = False,
) -> tuple[Hidden, LayerOutputs]:
    def block(floats: Any, others: Any) -> Any:
        (params, x, given), (stowed, positions, mask, keys) = floats, others
        params, x = with_stowed(params, stowed, x, config.compute_dtype)
        variables = {"params": params, DROPOUT_KEYS: keys, GIVEN: given}
        rngs = {"dropout": keys["stream"]} if keys else {}
        written = (union_filters if config.lends_kv else subtract_filters)(mutable or (), LENT)
        part = unbound_part(config, "block", Block)
        (x, cache), records = part.apply(
            variables, x, positions, mask, inputs.cache, rngs=rngs, mutable=written
        )
        return x, cache, {name: each for name, each in records.items() if name not in variables}

    x = constrain(x, "batch")
    params, stowed = split_stowed(inputs.params)
    arguments = (params, x, inputs.given), (stowed, positions, _mask_of(config, mask), inputs.keys)
    # With LoRA, activations would take most of a step's memory, so those that are cheap are not kept.
    # Nor are stowed weights, once unpacked.
    trains_adapters = inputs.keys and has_adapters(inputs.params)
    if inputs.cache is None and (config.remat or trains_adapters or stowed):
        policy = None if config.remat else keep_products
        after, cache, records = rematerialised(block, policy, *arguments, in_scan=in_scan)
    else:
        after, cache, records = block(*arguments)
    lent = records.pop(LENT, {})
    return after, LayerOutputs(cache, records, x, lent)


def _mask_of(layer: LayerConfig, mask: Mask) -> Mask:
    return mask.for_layer(layer.window, layer.attention_soft_cap)
