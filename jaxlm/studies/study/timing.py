"""How long each model takes to decode the same content in each language."""

import time
from collections import defaultdict
from collections.abc import Mapping
from statistics import median

from jaxlm.corpus import ParallelCorpus
from jaxlm.generate import generate
from jaxlm.model import LanguageModel
from jaxlm.progress import track

ROUNDS = 3


def seconds_per_sentence(
    models: Mapping[str, LanguageModel], parallel: ParallelCorpus, sentences: int
) -> dict[tuple[str, str], float]:
    """Decoding time by tokenizer and language. Models take turns, so that none alone meets a busy moment.

    Time depends on the number of tokens and not on which, so a model decodes as many as the text needs.
    """
    step = max(1, len(parallel.document_ids) // sentences)
    texts = {language: lines[::step][:sentences] for language, lines in parallel.lines.items()}
    rounds = defaultdict(list)
    for _ in track(range(1 + ROUNDS), "Timing decoding", 1 + ROUNDS):
        for language, lines in texts.items():
            for name, model in models.items():
                tokens = sum(map(len, model.tokenizer.encode_batch(lines)))
                rounds[name, language].append(_seconds_to_decode(model, tokens) / len(lines))
    return {key: median(seconds[1:]) for key, seconds in rounds.items()}  # the first round compiles


def _seconds_to_decode(model: LanguageModel, tokens: int) -> float:
    """Time decoding at batch 1, starting afresh whenever the context is full."""
    prompt, started = model.encode_prompt(""), time.perf_counter()
    while tokens:
        (completion,) = generate(model, [prompt], max_new_tokens=tokens, end_ids=()).completions
        tokens -= len(completion.ids)
    return time.perf_counter() - started
