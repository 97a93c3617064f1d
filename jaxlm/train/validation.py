"""The validation loss, and early stopping."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from jaxtyping import PyTree

from jaxlm.train.meter import Diverged
from jaxlm.train.optimizer import interpolated
from jaxlm.train.step import TrainState
from jaxlm.train.trainer import Trainer

PATIENCE, TOLERANCE = 3, 0.01
"""Training stops after this many validations in a row lie this share above the best."""

Batches = Callable[[], Iterable[PyTree]]


@dataclass(frozen=True)
class Validation:
    """A run's held-out batches, and with early stopping the part of them that chooses the best step."""

    held_out: Batches
    selection: Batches | None = None
    earlier: Sequence[float] = ()
    """The selection losses that were logged before the run resumed."""

    def figures(self, trainer: Trainer, state: TrainState, frozen: PyTree) -> dict[str, float | None]:
        """`val_loss`, `val_NAME` for each metric, and `selection_loss`.

        With early stopping they are of the weights that would be shipped if this step were the best.
        """
        params = shippable(trainer, state) if self.selection else state.params
        means = trainer.validate(params, self.held_out(), frozen)
        figures = {"val_loss": None} | {f"val_{name}": mean for name, mean in means.items()}
        if self.selection:
            figures["selection_loss"] = trainer.mean_loss(params, self.selection(), frozen)
        if not math.isfinite(means.get("loss", 0)):
            raise Diverged("The validation loss", int(state.step))
        return figures


def shippable(trainer: Trainer, state: TrainState) -> PyTree:
    """The state's weights with the interpolation that the optimiser applies at its last step."""
    share = trainer.optimizer_config.interpolation
    if share == 1 or int(state.step) in (0, trainer.config.steps):
        return state.params
    return interpolated(state.params, state.optimizer, share)


def has_overfit(losses: Sequence[float]) -> bool:
    """Whether the latest losses are all well above the best, and not on their way back."""
    recent, best = losses[-PATIENCE:], min(losses[:-PATIENCE], default=math.inf)
    return bool(recent) and min(recent) > best + TOLERANCE * abs(best) and recent[-1] > recent[0]
