"""Training with any objective: the optimiser, the pure step, the one loop, checkpoints and hosts."""

from jaxlm.train.config import AdaptConfig, OptimizerConfig, TrainConfig
from jaxlm.train.optimizer import make_optimizer, make_schedule
from jaxlm.train.step import TrainState, gradients, init_state, train_step
from jaxlm.train.trainer import Trainer

__all__ = [
    "AdaptConfig",
    "OptimizerConfig",
    "TrainConfig",
    "TrainState",
    "Trainer",
    "gradients",
    "init_state",
    "make_optimizer",
    "make_schedule",
    "train_step",
]
