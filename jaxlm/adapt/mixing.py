"""What a run with a base trains on beside its corpus: replay and synthetic chats."""

from collections.abc import Callable
from dataclasses import replace

from jaxlm.adapt.replay import replay_sources
from jaxlm.adapt.synthetic import synthetic_sources
from jaxlm.data import TokenizedDocuments
from jaxlm.data.mixture import Mixture
from jaxlm.prepare import TokenStore
from jaxlm.train.context import RunContext


def with_added_sources(
    run: RunContext, replay_files: TokenStore | None, test_texts: Callable[[], list[str]]
) -> RunContext:
    """The run with each at its share. The corpus's sources keep their proportions among themselves."""
    config = run.config
    sources: dict[str, TokenizedDocuments] = {}
    weights: dict[str, float] = {}
    for share, added in (
        (config.replay.share, replay_sources(run, replay_files, test_texts)),
        (config.synthetic.share, synthetic_sources(run, test_texts)),
    ):
        size = sum(len(each.tokens) for each in added.values())
        weights |= {name: share * len(each.tokens) / size for name, each in added.items()}
        sources |= added
    if not sources:
        return run
    weights |= {each.source: each.share * config.corpus_share for each in run.mixture.shares(1)}
    data = config.data.model_copy(update={"weights": weights, "weigh_by": "tokens", "temperature": 1.0})
    sources, train = {**run.store.train, **sources}, config.train
    return replace(run, mixture=Mixture(sources, data, config.row_length, train.batch_size, train.seed))
