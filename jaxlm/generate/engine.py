"""Prompts to completions: runs the decode loop in chunks, so that it streams and stops early."""

import numbers
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxlm.errors import UserError
from jaxlm.generate.compiled import Runner
from jaxlm.generate.completion import Completion, Reply
from jaxlm.generate.config import GenerationConfig
from jaxlm.generate.drafter import Drafter, start_drafts
from jaxlm.generate.loop import Sampled
from jaxlm.generate.prefix import Prefix, Prompt, capacity_for, feed, is_chat, prompt_ids
from jaxlm.generate.sampling import Sampler
from jaxlm.generate.speculation import MOST_DRAFTS
from jaxlm.kernels.decoding import decode_forms
from jaxlm.kernels.memory import out_of_memory_says
from jaxlm.model import LanguageModel
from jaxlm.tokenizers.chat import terminator_ids


@dataclass(frozen=True)
class Generation:
    completions: tuple[Completion, ...]
    prefix: Prefix
    """Pass it to the next call to reuse the cache, or let it go to free the memory."""
    seconds_to_first_token: float
    tokens_per_second: float | None
    """Over all completions, after the first token."""


@out_of_memory_says("Give fewer prompts at once or a lower context, or split the model with a mesh.")
def generate(
    model: LanguageModel,
    prompts: Prompt | Sequence[Prompt],
    config: GenerationConfig | None = None,
    *,
    n: int = 1,
    prefix: Prefix | None = None,
    on_text: Callable[[int, str], None] | None = None,
    drafter: Drafter | None = None,
    chunk: int | None = None,
    deterministic: bool = False,
    rewind: int = MOST_DRAFTS,
    **settings: Any,
) -> Generation:
    """Continue each prompt, given as text, ids or a chat's messages. `settings` override fields of `config`.

    Each prompt gets `n` consecutive completions, which share its prefill.
    `on_text(index, text)` receives text that is final, every `chunk` passes of the model.
    Neither the chunk nor a `drafter` changes a token. `deterministic` makes a GPU repeat bit for bit.
    Layers with a window keep `rewind` tokens beyond it, and no fewer than drafts may need. A later prompt
    that leaves the prefix further back than that is computed from its start.
    """
    started = time.perf_counter()
    chunk = decode_forms().steps_at_once if chunk is None else chunk
    if chunk < 1:
        raise UserError(f"A chunk of {chunk} tokens would never finish. Make it 1 or more.")
    if not isinstance(n, numbers.Integral) or n < 1:
        raise UserError(f"n is the number of samples for each prompt. Make it 1 or more, not {n!r}.")
    config = GenerationConfig.parse({**(config.model_dump() if config else {}), **settings})
    prompts, context = _as_batch(prompts), config.context_of(model)
    vocab, tokenizer = model.config.vocab_dim, model.tokenizer
    end_ids = config.end_ids_of(model)
    if config.end_ids is None and any(map(is_chat, prompts)):
        end_ids = (*end_ids, *terminator_ids(tokenizer))
    config = config.model_copy(update={"end_ids": end_ids})
    distinct = [prompt_ids(model, prompt, context) for prompt in prompts]
    ids = [row for row in distinct for _ in range(n)]
    runner = Runner.of(model, len(ids), deterministic)
    compiled = runner.compiled
    unused = [*tokenizer.unassigned_ids, *range(tokenizer.vocab_size, vocab)]
    sampler = Sampler.create(config, vocab, [*unused, *model.sampling.get("suppress_tokens", ())])

    source = start_drafts(drafter, runner, sampler, ids, prefix, rewind)
    # Each capacity is a compilation, so the first has room for the reply, unless that may be very long.
    room = min(config.max_new_tokens - 1, decode_forms().reserved_slots)
    logits, cache, reused = feed(
        Runner.of(model, len(distinct), deterministic), distinct, prefix, context, rewind, room
    )
    if n > 1:
        rows = np.arange(len(ids), dtype=np.int32) // n
        logits, cache = compiled.fork(logits, cache, rows)
        reused = [reused[row] for row in rows]
    replies = [Reply(tokenizer, config, row, context) for row in ids]
    seen = np.zeros((len(ids), vocab), bool)
    for row, prompt in enumerate(ids):
        seen[row, prompt] = True

    def take(sampled: Sampled, passes: int) -> None:
        arrays = (array.reshape(passes, -1, len(ids)) for array in jax.device_get(sampled))
        tokens, log_probs = (np.moveaxis(array, -1, 0).tolist() for array in arrays)
        for row, reply in enumerate(replies):
            text = reply.extend(tokens[row], log_probs[row])
            if text and on_text:
                on_text(row, text)

    budget = np.array([reply.budget for reply in replies], np.int32)
    state, sampled = compiled.first_token(sampler, cache, logits, budget, seen)
    take(sampled, 1)
    first = time.perf_counter()
    while any(reply.budget for reply in replies):
        needed = max(len(reply.fed) + min(chunk, reply.budget) for reply in replies if reply.budget)
        if needed > state.cache.capacity:
            state = state._replace(cache=compiled.resize(state.cache, capacity_for(needed, context)))
        # The host has the last word on budgets: it alone sees stop strings. Drafts wait at a full cache.
        budget = np.array([min(r.budget, state.cache.capacity - len(r.fed)) for r in replies], np.int32)
        texts = [[*reply.prompt, *reply.ids] for reply in replies]
        state, sampled = source.decode(state._replace(budget=budget), texts, chunk)
        take(sampled, chunk)

    decoded = sum(len(reply.ids) - 1 for reply in replies)
    fed = [reply.fed for reply in replies]
    return Generation(
        completions=tuple(reply.finish(count) for reply, count in zip(replies, reused, strict=True)),
        prefix=replace(Prefix.of(model, state.cache, fed), draft=source.prefix(fed)),
        seconds_to_first_token=first - started,
        tokens_per_second=decoded / (time.perf_counter() - first) if decoded else None,
    )


def _as_batch(prompts: Any) -> Sequence[Prompt]:
    if isinstance(prompts, Mapping):
        raise UserError("A chat is a list of messages, each with a role and content. Put this one in a list.")
    if not isinstance(prompts, str) and len(prompts) == 0:
        raise UserError("There is no prompt. Give at least one.")
    is_one = isinstance(prompts, str) or not isinstance(prompts[0], str | Sequence | np.ndarray | jax.Array)
    return [prompts] if is_one or getattr(prompts[0], "ndim", 1) == 0 else prompts
