"""Replay against catastrophic forgetting: the user's other text, or else what the base itself writes."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from jaxlm.data import TokenizedDocuments
from jaxlm.data.mixture import Mixture
from jaxlm.generate import GenerationConfig, generate
from jaxlm.model import LanguageModel, for_work
from jaxlm.objectives.replay_kl import REPLAY
from jaxlm.prepare import TokenStore, holds_test_text
from jaxlm.prepare.framing import boundaries
from jaxlm.progress import progress_bar, stage
from jaxlm.train.context import RunContext

SAMPLE_TOKENS, MOST_SAMPLED_TOKENS = 256, 2_000_000
FEWEST_AT_ONCE, MOST_AT_ONCE = 8, 128

Samples = list[tuple[str, bool]]
"""Each text, and whether the base ended it."""


def with_replay(run: RunContext, files: TokenStore | None, test_texts: Callable[[], list[str]]) -> RunContext:
    """The run with replay in its mixture: the store of `replay.files`, or samples of the base.

    Samples stay in the run, since other hardware may draw others. A branch takes its trunk's, since its own
    base has begun to forget.
    """
    config = run.config
    if not config.replay.share:
        return run
    if files:
        return _mixed_in(run, {f"{REPLAY} {name}": each for name, each in files.train.items()})

    def sample() -> dict[str, Samples]:
        tokens = config.replay.share * config.train.steps * config.train.batch_size * config.row_length
        tokens = min(MOST_SAMPLED_TOKENS, max(1, round(tokens)))
        samples = sample_base(run.base(), tokens, config.train.seed, config.train.deterministic)
        is_test_text = holds_test_text(test_texts())
        return {"samples": [each for each in samples if not is_test_text(each[0])]}

    samples = run.cached.get(REPLAY, sample, inherit=True)["samples"]
    start, end = boundaries(run.tokenizer)
    documents = [start + run.tokenizer.encode(text) + end * is_whole for text, is_whole in samples]
    size = sum(len(text.encode()) for text, _ in samples)
    return _mixed_in(run, {REPLAY: replace(TokenizedDocuments.from_lists(documents), text_bytes=size)})


@stage("Sampling the replay")
def sample_base(base: LanguageModel, tokens: int, seed: int, deterministic: bool = False) -> Samples:
    """Sample at temperature 1, so that the loss on the samples is lowest at the base's own weights."""
    length = min(SAMPLE_TOKENS, base.config.context - 1)
    at_once = min(MOST_AT_ONCE, max(FEWEST_AT_ONCE, tokens // length // 2))
    config = for_work(base.config, tokens, calls=tokens // at_once, cached_tokens=at_once * length)
    base, prompts = replace(base, config=config), [base.encode_prompt("")] * at_once
    settings = GenerationConfig(temperature=1, max_new_tokens=length)
    samples: Samples = []
    with progress_bar("Sampling", tokens) as advance:
        while tokens > 0:
            seed = (seed + 1) % 2**32
            for each in generate(base, prompts, settings, seed=seed, deterministic=deterministic).completions:
                text = each.text.partition("\ufffd")[0]  # broken bytes would be replayed as that character
                samples.append((text, each.finish_reason == "end" and text == each.text))
                tokens -= len(each.ids) + 1
                advance(len(each.ids) + 1)
    return samples


def _mixed_in(run: RunContext, replay: Mapping[str, TokenizedDocuments]) -> RunContext:
    """Add these sources at `replay.share`. The corpus's sources keep their proportions among themselves."""
    config, size = run.config, sum(len(each.tokens) for each in replay.values())
    weights = {each.source: each.share * (1 - config.replay.share) for each in run.mixture.shares(1)}
    weights |= {name: config.replay.share * len(each.tokens) / size for name, each in replay.items()}
    data = config.data.model_copy(update={"weights": weights, "weigh_by": "tokens", "temperature": 1.0})
    sources, train = {**run.store.train, **replay}, config.train
    return replace(run, mixture=Mixture(sources, data, config.row_length, train.batch_size, train.seed))
