"""The protocol of a training objective. The built-in ones are in `jaxlm.objectives`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from jaxtyping import PRNGKeyArray, PyTree

from jaxlm.config import Config
from jaxlm.data import Batch
from jaxlm.model import LanguageModel, ModelConfig, Params, loss_and_metrics
from jaxlm.train.step import LossResult

if TYPE_CHECKING:
    from jaxlm.train.context import RunContext


class Shard(NamedTuple):
    """One of `parts` equal parts of a batch. A host reads only the parts of its own devices."""

    part: int = 0
    parts: int = 1


class Objective(Config):
    """A way to learn. Its fields are its options, and its defaults are next-token prediction.

    An objective holds no state, so a run that resumes at a step gets that step's batch and loss again.
    """

    on_policy: ClassVar[bool] = False
    """Whether `batch` needs the current model, to sample from."""
    reads_kernels: ClassVar[bool] = True
    """Whether `loss` may read the weights itself, so that LoRA's adapters must be merged into them first."""

    @property
    def method(self) -> str:
        """Its name on a model card."""
        return type(self).__name__

    @property
    def validates_likelihood(self) -> bool:
        """Whether the validation loss is the text's cross-entropy, and so converts to bits per byte."""
        return False

    @property
    def teachers(self) -> tuple[str, ...]:
        """MODELs that it learns from. No score gives credit for what they trained on."""
        return ()

    def check(self, run: "RunContext") -> None:
        """Raise a `UserError` if the run does not suit the objective. Nothing has been stored yet."""

    def setup(self, run: "RunContext") -> PyTree:
        """Frozen inputs of the loss, such as a teacher's weights. They are sharded like the model's."""
        return None

    def batch(self, run: "RunContext", step: int, shard: Shard, policy: LanguageModel | None) -> PyTree:
        """A shard of the step's batch: any tree of arrays, whose first axes are split among devices.

        An `on_policy` objective gets the current model, and always makes the whole batch.
        """
        return run.batch(step, shard)

    def validation(self, run: "RunContext", held_out: Iterable[Batch]) -> Iterable[PyTree]:
        """The batches whose mean loss is `val_loss`."""
        return () if self.on_policy else held_out

    def loss(
        self, config: ModelConfig, params: Params, frozen: Any, batch: Any, key: PRNGKeyArray | None
    ) -> LossResult:
        """A sum, a count to divide it by, and perhaps named sums to log. `key` is None in validation."""
        return loss_and_metrics(config, params, batch, key)

    def __hash__(self) -> int:
        """An objective is a static argument of the step, and its options may be lists."""
        return hash((type(self), repr(self)))
