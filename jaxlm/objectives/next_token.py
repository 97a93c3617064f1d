"""Next-token prediction: pretraining on raw text, and supervised fine-tuning (SFT) on replies."""

from typing import Any

from jaxtyping import PRNGKeyArray

from jaxlm.config import import_object
from jaxlm.data import Batch
from jaxlm.errors import UserError
from jaxlm.model import ModelConfig, Params, loss_and_metrics
from jaxlm.train.context import RunContext
from jaxlm.train.objective import Objective
from jaxlm.train.step import LossResult


class NextToken(Objective):
    """Cross-entropy on the scored labels."""

    function: str | None = None
    """`module:object` of a loss to use instead, with the signature of `jaxlm.cross_entropy`."""

    @property
    def reads_kernels(self) -> bool:  # type: ignore[override]
        return self.function is not None

    @property
    def method(self) -> str:
        return f"training with {self.function}" if self.function else "next-token prediction"

    @property
    def validates_likelihood(self) -> bool:
        return self.function is None

    def check(self, run: RunContext) -> None:
        if run.has_pairs:
            raise UserError(
                "Preference pairs would teach their rejected replies too. Set objective.name=dpo."
            )
        if self.function:
            import_object(self.function)

    def loss(
        self, config: ModelConfig, params: Params, frozen: Any, batch: Batch, key: PRNGKeyArray | None
    ) -> LossResult:
        function = import_object(self.function) if self.function else loss_and_metrics
        return function(config, params, batch, key)
