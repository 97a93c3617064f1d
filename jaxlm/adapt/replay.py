"""Replay against catastrophic forgetting: the user's other text, or else what the base itself writes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jaxlm.adapt.exchanges import Exchange, around_prompt, encoded, reply_to, whole_text
from jaxlm.data import TokenizedDocuments
from jaxlm.evaluate.chat_form import reply_end_ids
from jaxlm.generate import GenerationConfig, generate
from jaxlm.model import LanguageModel, for_work
from jaxlm.objectives.replay_kl import REPLAY
from jaxlm.prepare import TokenStore, holds_test_text
from jaxlm.prepare.framing import boundaries
from jaxlm.progress import progress_bar, stage
from jaxlm.train.context import RunContext

SAMPLE_TOKENS, MOST_SAMPLED_TOKENS = 256, 2_000_000
FEWEST_AT_ONCE, MOST_AT_ONCE = 8, 128
PROMPT_SHARE, REPLY_SHARE = 1 / 4, 1 / 2
"""The most that a chat's two turns take of a sample. The template takes some of the rest."""

Sample = tuple[str, bool] | Exchange
"""A text or a chat, and whether the base ended it."""


def replay_sources(
    run: RunContext, files: TokenStore | None, test_texts: Callable[[], list[str]]
) -> dict[str, TokenizedDocuments]:
    """The store of `replay.files`, or samples of the base.

    Samples stay in the run, since other hardware may draw others. A branch takes its trunk's, since its own
    base has begun to forget.
    """
    config, train = run.config, run.config.train
    if not config.replay.share:
        return {}
    if files:
        return {f"{REPLAY} {name}": each for name, each in files.train.items()}

    def sample() -> dict[str, list[Sample]]:
        tokens = config.replay.share * config.drawn_tokens
        tokens = min(MOST_SAMPLED_TOKENS, max(1, round(tokens)))
        samples = sample_base(run.base(), tokens, train.seed, train.deterministic, config.replay.chats)
        is_test_text = holds_test_text(test_texts())
        return {"samples": [each for each in samples if not is_test_text("\n".join(each[:-1]))]}

    def kind() -> dict[str, Any]:
        return {"chats": config.replay.chats or None}

    samples = run.cached.get(REPLAY, sample, kind, inherit=True)["samples"]
    if config.replay.chats:
        chats = [read + written for read, written in encoded(run.tokenizer, samples)]
        # Flags make the layout pack whole chats, so that no reply loses its prompt.
        documents = TokenizedDocuments.from_lists(chats, [[True] * len(ids) for ids in chats])
    else:
        start, end = boundaries(run.tokenizer)
        texts = [start + run.tokenizer.encode(text) + end * is_whole for text, is_whole in samples]
        documents = TokenizedDocuments.from_lists(texts)
    size = sum(len(text.encode()) for each in samples for text in each[:-1])
    return {REPLAY: replace(documents, text_bytes=size)}


@stage("Sampling the replay")
def sample_base(
    base: LanguageModel, tokens: int, seed: int, deterministic: bool = False, chats: bool = False
) -> list[Sample]:
    """Sample at temperature 1, so that the loss on the samples is lowest at the base's own weights."""
    length = min(SAMPLE_TOKENS, base.config.context - 1)
    at_once = min(MOST_AT_ONCE, max(FEWEST_AT_ONCE, tokens // length // (1 if chats else 2)))
    config = for_work(base.config, tokens, calls=tokens // at_once, cached_tokens=at_once * length)
    base, samples = replace(base, config=config), []
    with progress_bar("Sampling", tokens) as advance:
        while tokens > 0:
            seed = (seed + 1) % 2**32
            settings = GenerationConfig(temperature=1, max_new_tokens=length, seed=seed)
            drawn, size = (_chats if chats else _texts)(base, at_once, settings, deterministic)
            samples += drawn
            tokens -= size
            advance(size)
    return samples


def _texts(
    base: LanguageModel, count: int, settings: GenerationConfig, deterministic: bool
) -> tuple[list[Sample], int]:
    """Documents from the start token, and how many tokens they have."""
    done = generate(base, [base.encode_prompt("")] * count, settings, deterministic=deterministic)
    return list(map(whole_text, done.completions)), sum(len(each.ids) + 1 for each in done.completions)


def _chats(
    base: LanguageModel, count: int, settings: GenerationConfig, deterministic: bool
) -> tuple[list[Sample], int]:
    """The base writes the user's turn too, as in Magpie (Xu et al. 2024)."""
    opening, closing = around_prompt(base.tokenizer)
    template = len(opening) + len(closing)
    room = min(settings.max_new_tokens, base.config.context - template)

    def taking(share: float) -> GenerationConfig:
        return settings.model_copy(update={"max_new_tokens": max(1, int(share * room))})

    opening, ends = opening or base.encode_prompt(""), (*reply_end_ids(base), *closing[:1])
    asked = generate(
        base, [opening], taking(PROMPT_SHARE), n=count, end_ids=ends, deterministic=deterministic
    )
    prompts = [whole_text(each)[0].strip() for each in asked.completions]
    chats = reply_to(base, prompts, taking(REPLY_SHARE), deterministic)
    return [*chats], sum(template + len(base.tokenizer.encode(each.prompt + each.reply)) for each in chats)
