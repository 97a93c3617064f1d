"""Rollouts for on-policy objectives: prompts from the corpus, and the model's continuations of them."""

from collections.abc import Sequence

import numpy as np

from jaxlm.data import Batch, pad
from jaxlm.generate import GenerationConfig, generate
from jaxlm.generate.completion import Completion
from jaxlm.model import LanguageModel
from jaxlm.train.context import RunContext

TEXT_PROMPT_TOKENS = 16


def prompts_at(run: RunContext, step: int) -> list[list[int]]:
    """A prompt for each sequence of the step's batch: a record up to its reply, or the start of a text."""
    batch, random, prompts = run.batch(step), np.random.default_rng([run.config.train.seed, step]), []
    for inputs, segment_ids, weights in zip(batch.inputs, batch.segment_ids, batch.weights, strict=True):
        # A token chooses the document, so a scrap at the edge of a window is seldom chosen.
        document = segment_ids == random.choice(segment_ids[segment_ids != 0])
        first_scored = int(np.argmax(weights[document] != 0))
        length = first_scored + 1 if first_scored else min(TEXT_PROMPT_TOKENS, (document.sum() + 1) // 2)
        prompts.append(inputs[document][:length].tolist())
    return prompts


def roll_out(
    run: RunContext,
    policy: LanguageModel,
    prompts: Sequence[list[int]],
    step: int,
    max_new_tokens: int,
    temperature: float = 1.0,
) -> tuple[Batch, tuple[Completion, ...]]:
    """Sample a continuation of each prompt. The batch has a sequence for each, and scores the samples.

    The seed follows from the run's and the step, so a resumed run draws the same samples.
    """
    seed = int(np.random.SeedSequence([run.config.train.seed, step]).generate_state(1)[0])
    length = run.config.row_length
    settings = GenerationConfig(temperature=temperature, max_new_tokens=max_new_tokens, seed=seed)
    completions = generate(
        policy, prompts, settings, deterministic=run.config.train.deterministic
    ).completions
    pairs = list(zip(prompts, completions, strict=True))
    documents = [[*prompt, *each.ids][: length + 1] for prompt, each in pairs]
    scored = [([False] * len(prompt) + [True] * len(each.ids))[: length + 1] for prompt, each in pairs]
    return pad(documents, length, scored), completions
