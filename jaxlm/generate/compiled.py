"""The pure functions under `jit`, as the engine calls them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, Sharding, make_single_device_sharding
from jaxtyping import Array, Int

from jaxlm.generate import loop, speculation
from jaxlm.generate.sampling import Sampler
from jaxlm.model import KVCache, LanguageModel, ModelConfig, Params
from jaxlm.model.cache import can_rewind
from jaxlm.model.kernel_choice import for_decoding
from jaxlm.model.parts import own_classes
from jaxlm.model.sharding import cache_shardings, sharding


class Compiled:
    """Every output's place is stated: an argument that turned up elsewhere would be compiled for again.

    `prefill`, `first_token` and `decode` use up the cache that they are given. `empty` and `copy` make one.
    """

    def __init__(self, config: ModelConfig, cache: Any, whole: Sharding) -> None:
        step = loop.DecodeState(cache, whole, whole, whole), whole  # type: ignore[arg-type]
        self.config, self.state_place, self.whole = config, step[0], whole
        empty, prefill, decode = (
            functools.partial(function, config) for function in (KVCache.empty, loop.prefill, loop.decode)
        )
        self.empty = jax.jit(empty, static_argnums=(0, 1), out_shardings=cache)
        self.copy = jax.jit(_copy, static_argnums=3, out_shardings=cache)
        self.resize = jax.jit(KVCache.resize, static_argnums=1, out_shardings=cache)
        self.prefill = jax.jit(prefill, donate_argnums=1, out_shardings=(whole, cache))
        self.first_token = jax.jit(loop.first_token, donate_argnums=1, out_shardings=step)
        self.decode = jax.jit(  # left to choose, XLA would split the host's budget, which it also donates
            decode, static_argnums=3, donate_argnums=2, in_shardings=(None, None, step[0]), out_shardings=step
        )
        self.decode_with_ngrams = jax.jit(
            functools.partial(speculation.decode_with_ngrams, config),
            static_argnums=(4, 5),
            donate_argnums=2,
            in_shardings=(None, None, step[0], whole),
            out_shardings=(step[0], whole, whole),
        )
        self.rewindable = can_rewind(config)


@functools.lru_cache(maxsize=8)
def compiled_with_draft_model(large: Compiled, small: Compiled) -> Callable[..., Any]:
    def decode_with_model(params: Params, sampler: Sampler, state: loop.DecodeState, *rest: Any) -> Any:
        return speculation.decode_with_model(large.config, params, sampler, state, small.config, *rest)

    return jax.jit(
        decode_with_model,
        static_argnums=(5, 6),
        donate_argnums=(2, 4),
        in_shardings=(None, None, large.state_place, None, small.state_place.cache),
        out_shardings=(large.state_place, small.state_place.cache, large.whole),
    )


def compiled_for(model: LanguageModel, batch_size: int) -> Compiled:
    """The cache lives with the weights. On a mesh it is split by row and by head, where those divide."""
    here = make_single_device_sharding(jax.local_devices()[0])
    place = getattr(model.params["embedding"], "sharding", here)
    rows = batch_size if isinstance(place, NamedSharding) else None
    return _compiled(model.config, place, rows, own_classes(model.config))


def _compile(config: ModelConfig, place: Sharding, batch_size: int | None, classes: Any) -> Compiled:
    config = for_decoding(config, on_one_device=place.num_devices == 1)
    if not isinstance(place, NamedSharding):
        return Compiled(config, place, place)
    shapes = jax.eval_shape(functools.partial(KVCache.empty, config, batch_size or 1, 1))
    return Compiled(config, cache_shardings(place.mesh, shapes), sharding(place.mesh))


_compiled = functools.lru_cache(maxsize=8)(_compile)


def _copy(
    cache: KVCache, rows: Int[Array, " batch"], lengths: Int[Array, " batch"], capacity: int
) -> KVCache:
    cache = cache.fork(rows)
    return (cache.rewind(lengths) if cache.rewindable else cache).resize(capacity)
