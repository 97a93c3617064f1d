"""Replay, which guards against forgetting: the user's other text, or else what the base itself writes."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from jaxlm.data.documents import TokenizedDocuments
from jaxlm.data.mixture import Mixture
from jaxlm.generate import generate
from jaxlm.model import LanguageModel
from jaxlm.prepare import holds_test_text
from jaxlm.prepare.framing import boundaries
from jaxlm.progress import progress_bar
from jaxlm.run.config import RunConfig
from jaxlm.run.folder import RunFolder
from jaxlm.run.plan import Plan, find_trunk
from jaxlm.train.hosts import from_first_host

REPLAY = "replay"
SAMPLE_TOKENS, MOST_SAMPLED_TOKENS = 256, 2_000_000
FEWEST_AT_ONCE, MOST_AT_ONCE = 8, 128

Samples = list[tuple[str, bool]]
"""Each text, and whether the base ended it."""


def with_replay(
    plan: Plan, folder: RunFolder, base: Callable[[], LanguageModel], test_texts: Callable[[], list[str]]
) -> Plan:
    """The plan with replay in its batches. Samples stay in the run, since other hardware may draw others."""
    if not plan.config.replay.share:
        return plan
    if plan.replay:
        return _mixed_in(plan, {f"{REPLAY} {name}": each for name, each in plan.replay.train.items()})
    if stored := from_first_host(lambda: folder.read_result(REPLAY)):
        samples = stored["samples"]
    else:
        is_test_text = holds_test_text(test_texts())
        samples = [sample for sample in _new_samples(plan.config, base) if not is_test_text(sample[0])]
        from_first_host(lambda: folder.write_result({"samples": samples}, REPLAY))
    start, end = boundaries(plan.tokenizer)
    documents = [start + plan.tokenizer.encode(text) + end * is_whole for text, is_whole in samples]
    size = sum(len(text.encode()) for text, _ in samples)
    return _mixed_in(plan, {REPLAY: replace(TokenizedDocuments.from_lists(documents), text_bytes=size)})


def _new_samples(config: RunConfig, base: Callable[[], LanguageModel]) -> Samples:
    """A branch takes its trunk's, since its own base is half trained and has begun to forget."""
    trunk = find_trunk(config)
    if stored := from_first_host(lambda: trunk.read_result(REPLAY) if trunk else None):
        return stored["samples"]
    tokens = config.replay.share * config.train.steps * config.train.batch_size * config.row_length
    return sample_base(base(), min(MOST_SAMPLED_TOKENS, max(1, round(tokens))), config.train.seed)


def sample_base(base: LanguageModel, tokens: int, seed: int) -> Samples:
    """From its whole distribution, so that the loss on them is lowest where the base stands."""
    length = min(SAMPLE_TOKENS, base.config.context - 1)
    prompts = [base.encode_prompt("")] * min(MOST_AT_ONCE, max(FEWEST_AT_ONCE, tokens // length // 2))
    samples: Samples = []
    with progress_bar("Sampling the base for replay", tokens) as advance:
        while tokens > 0:
            seed = (seed + 1) % 2**32
            for each in generate(base, prompts, temperature=1, max_new_tokens=length, seed=seed).completions:
                text = each.text.partition("\ufffd")[0]  # broken bytes would be replayed as that character
                samples.append((text, each.finish_reason == "end" and text == each.text))
                tokens -= len(each.ids) + 1
                advance(len(each.ids) + 1)
    return samples


def _mixed_in(plan: Plan, replay: Mapping[str, TokenizedDocuments]) -> Plan:
    """The corpus's sources keep their proportions among themselves."""
    config, size = plan.config, sum(len(each.tokens) for each in replay.values())
    weights = {each.source: each.share * (1 - config.replay.share) for each in plan.mixture.shares(1)}
    weights |= {name: config.replay.share * len(each.tokens) / size for name, each in replay.items()}
    data = config.data.model_copy(update={"weights": weights, "weigh_by": "tokens", "temperature": 1.0})
    sources = {**plan.store.train, **replay}
    return replace(
        plan, mixture=Mixture(sources, data, config.row_length, config.train.batch_size, config.train.seed)
    )
