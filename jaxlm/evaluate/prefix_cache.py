"""Log-probabilities of sequences with a common prefix, which goes through the KV cache only once.

Once sorted, a sequence shares most with the one before it. So each lane of the cache takes a run of them,
rewinds to what the next one shares, and feeds only the rest. The stem that all share (the shots) is fed
once and forked. Few-shot tasks are several times faster this way than packed.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, zip_longest
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxlm.evaluate.log_probs import Score, score_labels
from jaxlm.generate.prefix import shared_length
from jaxlm.kernels.compiler import compiler_options
from jaxlm.model import KVCache, LanguageModel, ModelConfig, Params, hidden_states
from jaxlm.model.cache import cache_bytes

TOKENS_PER_STEP = 256
MOST_LANES = 16
CACHE_BYTES = 2**31
SHORTEST_STEM = 32
LABELS_PER_CHUNK = 64
"""Most of what a task feeds is context."""


class Request(NamedTuple):
    ids: tuple[int, ...]
    given: int
    """How many of them are read and not scored."""


class Chunk(NamedTuple):
    """What one lane feeds in one step."""

    start: int
    tokens: Sequence[int]
    labels: list[tuple[int, int, Request]]
    """Each as the offset of the token that predicts it, its id, and whose it is."""


class Schedule(NamedTuple):
    stem: Sequence[int]
    lanes: list[list[Chunk]]
    capacity: int
    rewind: int
    """No lane goes back into the stem, so layers with a window need not keep it."""

    @property
    def tokens_computed(self) -> int:
        return len(self.stem) + TOKENS_PER_STEP * max(map(len, self.lanes))


def families(requests: Sequence[Request]) -> Iterator[list[Request]]:
    """The sorted requests, with a group for each stem that many share, such as one subject's shots."""
    others: list[Request] = []
    for _, group in groupby(sorted(requests), lambda request: request.ids[:SHORTEST_STEM]):
        family = list(group)
        if len(family) >= 2 * MOST_LANES:
            yield family
        else:
            others += family
    if others:
        yield others


def schedule(config: ModelConfig, family: Sequence[Request]) -> Schedule:
    stem = min(shared_length(family[0].ids, family[-1].ids), min(each.given for each in family) - 1)
    stem = stem if stem >= SHORTEST_STEM else 0
    longest = max(len(each.ids) - 1 for each in family)
    capacity = min(config.context, math.ceil(longest / TOKENS_PER_STEP) * TOKENS_PER_STEP)
    rewind = math.ceil((longest - stem) / TOKENS_PER_STEP) * TOKENS_PER_STEP
    fitting = CACHE_BYTES // max(1, cache_bytes(config, capacity, rewind))
    count = min(MOST_LANES, 2 ** (max(1, fitting).bit_length() - 1))

    contexts = [list(group) for _, group in groupby(family, lambda each: each.ids[: each.given])]
    work = np.cumsum([each[0].given - stem + sum(len(r.ids) - r.given for r in each) for each in contexts])
    runs: list[list[Request]] = [[] for _ in range(count)]
    for requests, done in zip(contexts, work, strict=True):
        runs[(done - 1) * count // work[-1]] += requests
    lanes = [_chunks(run, family[0].ids[:stem], TOKENS_PER_STEP // count) for run in runs]
    return Schedule(family[0].ids[:stem], lanes, capacity, rewind)


def _chunks(requests: Sequence[Request], stem: Sequence[int], size: int) -> list[Chunk]:
    """A request whose inputs are in the cache already, such as a one-token choice, feeds nothing."""
    chunks: list[Chunk] = []
    cached = stem
    fed_in: dict[int, Chunk] = {}
    for request in requests:
        inputs = request.ids[:-1]
        for start in range(shared_length(cached, inputs), len(inputs), size):
            chunks.append(Chunk(start, inputs[start : start + size], []))
            fed_in |= dict.fromkeys(range(start, start + size), chunks[-1])
            cached = inputs
        for place in range(request.given - 1, len(inputs)):
            fed_in[place].labels.append((place - fed_in[place].start, request.ids[place + 1], request))
    return chunks


def score_shared(model: LanguageModel, plan: Schedule) -> Iterator[dict[Request, Score]]:
    """Run a schedule, and yield the scores of the requests that each step finishes."""
    cache = KVCache.empty(model.config, 1, plan.capacity, plan.rewind)
    for start in range(0, len(plan.stem), TOKENS_PER_STEP):
        _, cache = _feed_step(model, cache, [Chunk(start, plan.stem[start : start + TOKENS_PER_STEP], [])])
    cache = cache.fork(jax.numpy.zeros(len(plan.lanes), int))

    # By identity, since hashing a request reads its whole context.
    scores: dict[int, Score] = defaultdict(lambda: Score(0.0, True))
    waiting = Counter(id(request) for lane in plan.lanes for chunk in lane for *_, request in chunk.labels)
    for step in zip_longest(*plan.lanes, fillvalue=Chunk(0, (), [])):
        hidden, cache = _feed_step(model, cache, step)
        wanted = [(lane, *label) for lane, chunk in enumerate(step) for label in chunk.labels]
        places = np.array(
            [lane * (TOKENS_PER_STEP // len(step)) + offset for lane, offset, _, _ in wanted], int
        )
        labels = np.array([label for _, _, label, _ in wanted], int)
        found = score_labels(model, hidden, places, labels, LABELS_PER_CHUNK)
        finished = {}
        for (*_, request), log_prob, is_greedy in zip(wanted, *(a.tolist() for a in found), strict=True):
            key = id(request)
            so_far = scores[key]
            scores[key] = Score(so_far.log_prob + log_prob, so_far.is_greedy and is_greedy)
            waiting[key] -= 1
            if not waiting[key]:
                finished[request] = scores.pop(key)
        yield finished


def _feed_step(
    model: LanguageModel, cache: KVCache, step: Sequence[Chunk]
) -> tuple[Float[Array, "place width"], KVCache]:
    tokens, real = np.zeros((2, len(step), TOKENS_PER_STEP // len(step)), np.int32)
    for lane, chunk in enumerate(step):
        tokens[lane, : len(chunk.tokens)], real[lane, : len(chunk.tokens)] = chunk.tokens, 1
    starts = np.array([chunk.start for chunk in step], np.int32)
    return _feed(model.config, model.params, cache, starts, tokens, real)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2, compiler_options=compiler_options())
def _feed(
    config: ModelConfig,
    params: Params,
    cache: KVCache,
    starts: Int[Array, " batch"],
    tokens: Int[Array, "batch time"],
    real: Int[Array, "batch time"],
) -> tuple[Float[Array, "place width"], KVCache | None]:
    hidden, filled = hidden_states(config, params, tokens, None, real, cache.rewind(starts))
    return hidden.reshape(tokens.size, -1), filled
