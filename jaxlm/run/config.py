"""The whole of a run's settings, composed of each package's own."""

from typing import Any, Self

from pydantic import model_validator

from jaxlm.config import Config
from jaxlm.corpus import CorpusConfig
from jaxlm.data import DataConfig
from jaxlm.evaluate import EvaluationConfig
from jaxlm.generate import GenerationConfig
from jaxlm.model import ModelConfig
from jaxlm.model.sharding import MeshConfig
from jaxlm.objectives.config import DpoConfig, ObjectiveConfig
from jaxlm.prepare import PrepareConfig
from jaxlm.tokenizers import ChatConfig, TokenizerConfig
from jaxlm.train import AdaptConfig, OptimizerConfig, TrainConfig
from jaxlm.train.config import ReplayConfig, SyntheticConfig


class RunConfig(Config):
    """Keys at the top of a config, and its sections."""

    base: str | None = None
    """A MODEL, or `RUN/checkpoints/STEP`, to go on from. It gives the architecture and the tokenizer."""
    store: str | None = None
    """A token store that `jaxlm prepare` made, in place of `[corpus]` and `[prepare]`."""
    note: str | None = None
    """Printed when the run ends. A config that extends this one does not inherit it."""
    corpus: CorpusConfig | None = None
    prepare: PrepareConfig = PrepareConfig()
    tokenizer: TokenizerConfig | None = None
    chat: ChatConfig = ChatConfig()
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    adapt: AdaptConfig = AdaptConfig()
    replay: ReplayConfig = ReplayConfig()
    synthetic: SyntheticConfig = SyntheticConfig()
    dpo: DpoConfig = DpoConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    mesh: MeshConfig = MeshConfig()
    evaluate: EvaluationConfig = EvaluationConfig()
    generate: GenerationConfig = GenerationConfig()

    @model_validator(mode="after")
    def _has_text_and_tokenizer(self) -> Self:
        if (self.corpus is None) == (self.store is None):
            raise ValueError("give either corpus.files or a store")
        if self.tokenizer is None and self.base is None:
            raise ValueError(
                "give a base, a tokenizer.name to load, or a tokenizer.kind and vocab_size to train"
            )
        if self.optimizer.from_base and self.base is None:
            raise ValueError("optimizer.from_base needs a base, such as RUN/checkpoints/STEP")
        if self.optimizer.from_base and self.optimizer.learning_rate == "auto":
            raise ValueError("a branch with optimizer.from_base needs a number for its learning_rate")
        if self.base is None and self.adapt.frozen_bits:
            raise ValueError("adapt.frozen_bits quantises a base, so name one")
        is_added_to = self.replay != ReplayConfig() or self.synthetic != SyntheticConfig()
        if self.base is None and (is_added_to or self.adapt.fit_tokens):
            raise ValueError("[replay], [synthetic] and adapt.fit_tokens need a base")
        if (self.replay.divergence or self.replay.chats) and self.replay.files:
            raise ValueError(
                "replay.divergence and replay.chats work with the base's samples, not with replay.files"
            )
        if self.corpus_share <= 0:
            raise ValueError("replay.share and synthetic.share leave nothing for the corpus")
        if self.store and self.tokenizer and self.tokenizer.name is None:
            raise ValueError("a store is tokenized already, so give the tokenizer.name that made it")
        return self

    @property
    def reading(self) -> dict[str, Any]:
        """How other files are read: as the corpus is, but without what it says of its own content."""
        return self.corpus.model_dump(exclude={"files", "language", "group_by"}) if self.corpus else {}

    @property
    def drawn_tokens(self) -> int:
        """What all the steps draw, with padding, replay and synthetic chats."""
        return self.train.steps * self.train.batch_size * self.row_length

    @property
    def corpus_share(self) -> float:
        """Of the tokens that a step draws."""
        return 1 - self.replay.share - self.synthetic.share

    @property
    def row_length(self) -> int:
        return self.data.length or self.model.context
