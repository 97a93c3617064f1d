"""Log-probabilities of given tokens, for every evaluation. Short texts are packed; long ones slide.

Two programs serve all text and any weights of one shape: one for the final hidden states, one for the head.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxlm.data import Batch, bucket
from jaxlm.data.documents import TokenizedDocuments
from jaxlm.data.layouts import best_fit, document_spans, in_batches
from jaxlm.errors import UserError
from jaxlm.kernels.compiler import compiler_options
from jaxlm.kernels.memory import out_of_memory_says
from jaxlm.model import LanguageModel, ModelConfig, Params, for_work, hidden_states, logits

TOKENS_PER_BATCH = 1024
LABELS_PER_CHUNK = 256
BYTES_PER_TOKEN = 2
"""Roughly, and counting what a sliding window reads twice."""
LESS_MEMORY = "Score with a smaller context, or split the model over devices with a mesh."

Marked = tuple[Sequence[int], Sequence[bool]]
"""A sequence's ids, and whether each is scored."""


class Reach(NamedTuple):
    window: int
    """The most tokens that are read at once."""
    length: int
    """What a full window is padded to, so that different windows can share a program."""


class Score(NamedTuple):
    log_prob: float
    """Summed over the scored tokens, in nats."""
    is_greedy: bool
    """Whether each of them was the model's first choice."""


class TokenScores(NamedTuple):
    log_probs: Float[np.ndarray, " token"]
    is_greedy: Bool[np.ndarray, " token"]

    def total(self) -> Score:
        return Score(float(self.log_probs.sum()), bool(self.is_greedy.all()))


class Window(NamedTuple):
    sequence: int
    ids: Sequence[int]
    scored: Sequence[bool]


@out_of_memory_says(LESS_MEMORY)
def score_tokens(
    model: LanguageModel,
    sequences: Sequence[Marked],
    reach: Reach,
    advance: Callable[[int], None] = lambda tokens: None,
) -> list[TokenScores]:
    """Score the marked tokens of each sequence, each once. No sequence reads another."""
    windows = [window for index, each in enumerate(sequences) for window in slide(index, *each, reach.window)]
    offsets = np.cumsum([0, *(sum(window.scored) for window in windows)])
    log_probs, is_greedy = np.zeros(offsets[-1]), np.zeros(offsets[-1], bool)
    for batch, destinations in _batches(windows, offsets, reach.length):
        places = np.flatnonzero(batch.weights)
        hidden, to = _hidden(model.config, model.params, batch), destinations.flat[places]
        log_probs[to], is_greedy[to] = score_labels(model, hidden, places, np.ravel(batch.labels)[places])
        advance(len(places))
    cuts = offsets[np.searchsorted([window.sequence for window in windows], range(len(sequences) + 1))]
    return [TokenScores(log_probs[start:stop], is_greedy[start:stop]) for start, stop in pairwise(cuts)]


def for_scoring(model: LanguageModel, text_bytes: int | None = None) -> LanguageModel:
    """In float32 unless a dtype was chosen, so that scores do not depend on the hardware.

    The amount of text decides whether layers are scanned. Training's settings are reset, so that a base
    and the model that was trained from it compile once.
    """
    dtype = "float32" if model.config.dtype == "auto" else model.config.dtype
    config = model.config.model_copy(update={"dtype": dtype, "dropout": 0.0, "remat": False})
    if text_bytes is not None:
        tokens = text_bytes // BYTES_PER_TOKEN
        config = for_work(config, tokens, calls=1 + tokens // TOKENS_PER_BATCH)
    return replace(model, config=config)


def size_of(texts: Iterable[str]) -> int:
    return sum(len(text.encode(errors="replace")) for text in texts)


def in_float32(model: LanguageModel, text_bytes: int) -> LanguageModel:
    """`for_scoring`, however the model was trained."""
    config = model.config.for_inference().model_copy(update={"dtype": "float32"})
    return for_scoring(replace(model, config=config), text_bytes)


def compile_scoring(model: LanguageModel, length: int, text_bytes: int = 100_000) -> None:
    """Compile ahead of time what a run needs to score about this much text, in windows of `length`."""
    model, length = in_float32(model, text_bytes), min(length, model.config.context)
    ((batch, _),) = _batches(
        [Window(0, [0] * (length + 1), [False] + [True] * length)], np.zeros(2, int), length
    )
    compiled = _hidden.lower(model.config, model.params, batch).compile()
    hidden = jax.ShapeDtypeStruct(
        compiled.out_info.shape, compiled.out_info.dtype, sharding=compiled.output_shardings
    )
    places = np.zeros(LABELS_PER_CHUNK, np.int32)
    _label_log_probs.lower(model.config, model.params, hidden, places, places).compile()


def window_of(model: LanguageModel, context: int | None) -> int:
    if context and context > model.config.context:
        raise UserError(f"The model reads at most {model.config.context:,} tokens. Use a smaller context.")
    return context or model.config.context


def score_labels(
    model: LanguageModel,
    hidden: Float[Array, "place width"],
    places: Int[np.ndarray, " label"],
    labels: Int[np.ndarray, " label"],
    size: int = LABELS_PER_CHUNK,
) -> TokenScores:
    """Score labels at these places, a chunk at a time: a large vocabulary's logits fill the memory."""
    if labels.max(initial=0) >= model.config.vocab_dim:
        raise UserError("An id is outside the model's vocabulary. Use the model's own tokenizer.")
    log_probs, is_greedy = np.zeros(len(places)), np.zeros(len(places), bool)
    for first in range(0, len(places), size):
        chunk = np.arange(first, min(first + size, len(places)))
        padded = np.resize(chunk, size)
        found = _label_log_probs(model.config, model.params, hidden, places[padded], labels[padded])
        log_probs[chunk], is_greedy[chunk] = (array[: len(chunk)] for array in jax.device_get(found))
    if not np.isfinite(log_probs).all():
        raise UserError("The model's output is not finite. Check its weights, and that the ids are its own.")
    return TokenScores(log_probs, is_greedy)


def slide(sequence: int, ids: Sequence[int], scored: Sequence[bool], context: int) -> Iterator[Window]:
    """Windows of `context` inputs, half a context apart. Each scores only what no earlier one reached."""
    start, reached = 0, 1
    while reached < len(ids):
        stop = min(start + context + 1, len(ids))
        if any(scored[reached:stop]):
            yield Window(sequence, ids[start:stop], [False] * (reached - start) + [*scored[reached:stop]])
        start, reached = start + max(1, context // 2), stop


def _batches(
    windows: Sequence[Window], offsets: Int[np.ndarray, " window+1"], longest: int
) -> Iterator[tuple[Batch, Int[np.ndarray, "batch time"]]]:
    """Each batch, with each label's place among all scored tokens. Only a long window adds a shape."""
    by_length = defaultdict(list)
    for window, offset in zip(windows, offsets, strict=False):
        by_length[min(longest, bucket(len(window.ids) - 1, TOKENS_PER_BATCH))].append((window, offset))
    for length, group in by_length.items():
        stream = TokenizedDocuments.from_lists([w.ids for w, _ in group], [w.scored for w, _ in group])
        places = np.concatenate([offset - 1 + np.cumsum(w.scored) for w, offset in group])
        plan, size = best_fit(document_spans(stream.offsets), length), max(1, TOKENS_PER_BATCH // length)
        batches, destinations = (
            in_batches([(source, plan[number]) for number in range(len(plan))], size, length)
            for source in (stream, TokenizedDocuments(places, stream.offsets))
        )
        yield from zip(batches, (np.asarray(each.labels) for each in destinations), strict=True)


@functools.partial(jax.jit, static_argnums=0, compiler_options=compiler_options())
def _hidden(config: ModelConfig, params: Params, batch: Batch) -> Float[Array, "place width"]:
    inputs, _, positions, segment_ids, _ = map(jnp.asarray, batch)
    return hidden_states(config, params, inputs, positions, segment_ids)[0].reshape(inputs.size, -1)


@functools.partial(jax.jit, static_argnums=0, compiler_options=compiler_options())
def _label_log_probs(
    config: ModelConfig,
    params: Params,
    hidden: Float[Array, "place width"],
    places: Int[Array, " chunk"],
    labels: Int[Array, " chunk"],
) -> tuple[Float[Array, " chunk"], Bool[Array, " chunk"]]:
    scores = logits(config, params, hidden[places])
    chosen = scores[jnp.arange(len(places)), labels]
    return chosen - jax.nn.logsumexp(scores, axis=-1), chosen >= scores.max(axis=-1)
