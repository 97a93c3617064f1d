"""What is asked of a run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jaxlm.config import Trust
from jaxlm.run.config import RunConfig
from jaxlm.run.folder import RunFolder
from jaxlm.run.plan import Plan
from jaxlm.run.rate import RateSearch
from jaxlm.run.trackers import Tracker


@dataclass(frozen=True)
class Job:
    """A config and its folder. The fields after `trackers` let the runs of a study share their work."""

    config: RunConfig
    folder: RunFolder
    trust_code: Trust = False
    prepared: str | Path | None = None
    """Where cleaned text, tokenizers and token stores are kept, if not in the run."""
    trackers: Sequence[Tracker] = ()
    like: Plan | None = None
    """A plan whose tokenizer and tokens to take, so that no text is read."""
    also_scored: Sequence[str] = ()
    """Test text that the config does not name."""
    trunk: RunFolder | None = None
    """A longer run of the same settings, whose replay and learning rate to take."""
    fork: int | None = None
    """A step of the trunk to go on from, where it has kept that step."""
    search: RateSearch = field(default_factory=RateSearch)
