"""A study's settings, and from them the settings of each arm at each size."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from flax.traverse_util import flatten_dict
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from jaxlm.config import Config, Names
from jaxlm.errors import UserError
from jaxlm.report.study_results import CONTROL, MAIN
from jaxlm.run.config import RunConfig
from jaxlm.run.config_files import Settings, merge, read_settings
from jaxlm.tokenizers import TokenizerConfig

Budget = Literal["text", "compute"]

SET_BY_STUDY = {
    **dict.fromkeys(("train.steps", "train.tokens", "train.epochs"), "from its budget"),
    "train.seed": "from study.seeds",
    "data.weigh_by": "to bytes",
}
FREE_BY_SIZE = ("seeds", "text_bytes", "flops", "both_budgets", "first_rate", "order_pairs")


class StudyConfig(Config):
    """Trains the config's model once for each arm, size and seed. The budget decides `train.steps`."""

    tokenizers: dict[str, TokenizerConfig] = Field(default_factory=dict)
    """Arms by their names in the report: `[study.tokenizers.NAME]`, with the keys of `[tokenizer]`."""
    arms: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Arms that change any settings, such as ways to adapt a `base`: `[study.arms.NAME]`."""
    baseline: str | None = None
    """The arm that the others are compared with. The first if unset."""
    control: bool = False
    """Add an arm that is the baseline with other seeds. A sound study does not call it different."""
    seeds: tuple[NonNegativeInt, ...] = Field(default=(0, 1, 2), min_length=1)
    """With fewer than two, nothing can be told from noise."""
    sizes: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Sizes beside the config's own: `[study.sizes.NAME]`, with the keys that differ, `study.seeds` too."""
    text_bytes: PositiveFloat | None = None
    """A budget of equal text: each model trains on this many UTF-8 bytes."""
    flops: PositiveFloat | None = None
    """Or a budget of equal compute: each model trains for this many operations."""
    both_budgets: bool = False
    """Also compare at the other budget, as much of it as the baseline spends."""
    first_rate: PositiveFloat | None = None
    """With `optimizer.learning_rate = "auto"`, where each search begins. Where a run's does if unset."""
    trial_share: float = Field(default=0.2, gt=0, le=1)
    """The length of a trial of that search, as a share of the run's, up to 300 steps."""
    parallel: str = "ntrex128"
    """The parallel corpus on which languages are compared. No model may have trained on it."""
    languages: Names = ()
    """Which of its languages. If empty, those that the models train on."""
    reference: str = "eng_Latn"
    """The language whose premium is 1."""
    documents: PositiveInt | None = None
    """Use only this many of its documents, evenly spread. All if unset."""
    order_pairs: NonNegativeInt = 0
    """Make this many minimal pairs a language from its sentences, by swapping two neighbouring words."""
    timed_sentences: PositiveInt = 20
    """Decoding is timed on this many of its sentences."""

    @model_validator(mode="after")
    def _is_a_comparison(self) -> Self:
        if (self.text_bytes is None) == (self.flops is None):
            raise ValueError("give one budget: text_bytes for equal text, or flops for equal compute")
        if len(self.names) < 2:
            raise ValueError("give at least two tokenizers or arms to compare")
        if self.baseline is not None and self.baseline not in self.names:
            raise ValueError(f"baseline must be one of {', '.join(self.names)}")
        if self.control and CONTROL in self.names:
            raise ValueError(f"the control is called {CONTROL}, so give your arm another name")
        if MAIN in self.sizes:
            raise ValueError(f"the config's own size is called {MAIN}, so give yours another name")
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("list each seed once")
        return self

    @property
    def names(self) -> list[str]:
        """The arms' names, without the control. An arm may have both a tokenizer and other settings."""
        return list({**self.tokenizers, **self.arms})

    @property
    def baseline_name(self) -> str:
        return self.baseline or self.names[0]

    @property
    def budget(self) -> Budget:
        return "compute" if self.flops else "text"


class _Section(Config):
    study: StudyConfig


@dataclass(frozen=True)
class Size:
    name: str
    study: StudyConfig
    """The study, with this size's seeds and budget."""
    arms: dict[str, Settings]


def read_study(config: str | Path, overrides: Sequence[str] = (), trust_code: bool = False) -> list[Size]:
    """Read a study's sizes, the config's own first, and check every arm's settings."""
    settings = read_settings(config, overrides, trust_code=trust_code)
    main = _size(MAIN, settings)
    sizes = [main]
    for name, changes in main.study.sizes.items():
        given = changes.get("study", {})
        if not isinstance(given, dict) or set(given) - set(FREE_BY_SIZE):
            raise UserError(f"Of [study], the size {name} may set only {', '.join(FREE_BY_SIZE)}.")
        sizes.append(_size(name, merge(merge(settings, changes), {"study": {"control": False}})))
        if sizes[-1].study.budget != main.study.budget:
            raise UserError(f"The size {name} has another kind of budget. Give all text_bytes, or all flops.")
    return sizes


def _size(name: str, settings: Settings) -> Size:
    study = _Section.parse({"study": settings.get("study", {})}).study
    shared = {key: value for key, value in settings.items() if key != "study"}
    if "tokenizer" in shared and study.tokenizers:
        raise UserError(
            "A study sets tokenizer itself, from study.tokenizers. Remove it, or unset it with `tokenizer=`."
        )
    arms = {arm: _arm_settings(shared, study, arm) for arm in study.names}
    for arm, each in arms.items():
        try:
            RunConfig.parse(each)
        except UserError as error:
            raise UserError(f"In the study's arm {arm}, at the size {name}: {error}") from None
    return Size(name, study, arms)


def _arm_settings(shared: Settings, study: StudyConfig, name: str) -> Settings:
    settings = merge(shared, study.arms.get(name, {}))
    if "sweep" in settings:
        raise UserError("A study is a sweep over arms and seeds already. Remove [sweep].")
    own = flatten_dict(study.arms.get(name, {}), sep=".")
    if key := next((key for key in own if key.startswith("evaluate.") and key != "evaluate.context"), None):
        raise UserError(f"All arms are measured alike, so move {key} from the arm {name} to [evaluate].")
    given = flatten_dict(settings, sep=".")
    if key := next((key for key in SET_BY_STUDY if key in given), None):
        raise UserError(
            f"A study sets {key} itself, {SET_BY_STUDY[key]}. Remove it, or unset it with `{key}=`."
        )
    if "store" in settings or given.get("optimizer.from_base"):
        raise UserError("A study counts text and steps itself. Give [corpus], and no store or from_base.")
    if name in study.tokenizers:
        settings = merge(settings, {"tokenizer": study.tokenizers[name].model_dump(exclude_unset=True)})
    return merge(settings, {"data": {"weigh_by": "bytes"}})  # so that every arm gets the same mixture of text
