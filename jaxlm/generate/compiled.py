"""The pure functions under `jit`, as the engine calls them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding, Sharding, make_single_device_sharding
from jaxtyping import Array, Int

from jaxlm.generate import loop, speculation
from jaxlm.generate.sampling import Sampler
from jaxlm.kernels.compiler import compiler_options
from jaxlm.model import KVCache, LanguageModel, ModelConfig, Params, for_work
from jaxlm.model.cache import can_rewind
from jaxlm.model.kernel_choice import for_decoding
from jaxlm.model.layout import lay_out
from jaxlm.model.parts import own_classes
from jaxlm.model.sharding import cache_shardings, sharding

PREFILLS = 100
"""How often a compiled prefill is taken to run, in choosing between a scan and unrolled layers."""


class Compiled:
    """A model's generation programs. Output shardings are fixed, since another would cause a recompilation.

    `prefill`, `first_token` and `decode` donate the cache that they are given. `empty` and `copy` make one.
    """

    def __init__(self, config: ModelConfig, cache: Any, whole: Sharding, deterministic: bool) -> None:
        step = loop.DecodeState(cache, whole, whole, whole), whole  # type: ignore[arg-type]
        self.config, self.state_place, self.whole = config, step[0], whole
        self.deterministic, self.rewindable = deterministic, can_rewind(config)
        self.loop_options = compiler_options(
            "short" if config.layer_loop == "scan" else "decoding", deterministic=deterministic
        )
        jit = functools.partial(jax.jit, compiler_options=compiler_options(deterministic=deterministic))
        jit_loop = functools.partial(jax.jit, compiler_options=self.loop_options, donate_argnums=2)

        self.empty = jit(
            functools.partial(KVCache.empty, config), static_argnums=(0, 1, 2), out_shardings=cache
        )
        self.copy = jit(_copy, static_argnums=(3, 4), out_shardings=cache)
        self.fork = jit(_fork, out_shardings=(whole, cache))
        self.resize = jit(KVCache.resize, static_argnums=1, out_shardings=cache)
        self.prefill = jit(functools.partial(prefill, config), donate_argnums=1, out_shardings=(whole, cache))
        self.first_token = jit(loop.first_token, donate_argnums=1, out_shardings=step)
        self.decode = jit_loop(  # left to choose, XLA would split the host's budget, which it also donates
            functools.partial(loop.decode, config),
            static_argnums=3,
            in_shardings=(None, None, step[0]),
            out_shardings=step,
        )
        self.decode_with_ngrams = jit_loop(
            functools.partial(speculation.decode_with_ngrams, config),
            static_argnums=(4, 5),
            in_shardings=(None, None, step[0], whole),
            out_shardings=(step[0], whole, whole),
        )


class Runner(NamedTuple):
    """A model with its compiled functions, and the weights that they take."""

    model: LanguageModel
    compiled: Compiled
    params: Params

    @classmethod
    def of(cls, model: LanguageModel, batch_size: int, deterministic: bool = False) -> "Runner":
        compiled = compiled_for(model, batch_size, deterministic)
        return cls(model, compiled, lay_out(compiled.config, model.params))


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
        compiler_options=large.loop_options,
    )


def compiled_for(model: LanguageModel, batch_size: int, deterministic: bool = False) -> Compiled:
    """The model's programs. The cache lives with the weights, and on a mesh is split with them."""
    here = make_single_device_sharding(jax.local_devices()[0])
    place = getattr(model.params["embedding"], "sharding", here)
    rows = batch_size if isinstance(place, NamedSharding) else None
    return _compiled(model.config, place, rows, deterministic, own_classes(model.config))


def _compile(
    config: ModelConfig, place: Sharding, batch_size: int | None, deterministic: bool, classes: Any
) -> Compiled:
    config = for_decoding(config, on_one_device=place.num_devices == 1)
    if not isinstance(place, NamedSharding):
        return Compiled(config, place, place, deterministic)
    shapes = jax.eval_shape(functools.partial(KVCache.empty, config, batch_size or 1, 1))
    whole = sharding(place.mesh)
    return Compiled(config, cache_shardings(place.mesh, shapes).replace(ring=whole), whole, deterministic)


_compiled = functools.lru_cache(maxsize=8)(_compile)


def prefill(config: ModelConfig, params: Params, cache: KVCache, tokens: Array, real: Array) -> Any:
    slots = len(tokens) * min(cache.capacity, config.context)
    config = for_work(config, PREFILLS * tokens.size, calls=PREFILLS, cached_tokens=slots)
    return loop.prefill(config, params, cache, tokens, real)


def _fork(logits: Array, cache: KVCache, rows: Int[Array, " batch"]) -> tuple[Array, KVCache]:
    return logits[rows], cache.fork(rows)


def _copy(
    cache: KVCache, rows: Int[Array, " batch"], lengths: Int[Array, " batch"], capacity: int, rewind: int
) -> KVCache:
    cache = cache.fork(rows)
    return (cache.rewind(lengths) if cache.rewindable else cache).resize(capacity, rewind)
