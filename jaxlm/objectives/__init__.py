"""Training objectives, one file for each way to learn, and the choice among them that a config makes."""

from typing import TYPE_CHECKING

from jaxlm.config import import_object, is_user_code
from jaxlm.errors import UserError
from jaxlm.objectives.config import DpoConfig, ObjectiveConfig
from jaxlm.objectives.distill import Distill
from jaxlm.objectives.dpo import Dpo
from jaxlm.objectives.next_token import NextToken
from jaxlm.objectives.replay_kl import ReplayKL
from jaxlm.objectives.unlikelihood import Unlikelihood
from jaxlm.train.objective import Objective, Shard

if TYPE_CHECKING:
    from jaxlm.run.config import RunConfig

__all__ = ["Distill", "Dpo", "NextToken", "Objective", "ObjectiveConfig", "Shard", "make_objective"]

BUILT_IN: dict[str, type[Objective]] = {"next_token": NextToken, "dpo": Dpo, "distill": Distill}


def make_objective(config: "RunConfig", has_pairs: bool) -> Objective:
    """The objective that `[objective]` names, with the shorthands `train.loss`, `[dpo]` and `[replay]`."""
    name, options = config.objective.name, config.objective.options
    if name == "auto":
        name = "dpo" if has_pairs else "next_token"
    if config.train.loss:
        if name != "next_token":
            raise UserError(
                f"train.loss replaces the next-token loss, and the objective is {name}. Leave it out."
            )
        options = {"function": config.train.loss} | options
    if config.dpo != DpoConfig():
        if name != "dpo":
            raise UserError(
                f"[dpo] is set, but the objective is {name}. Give preference pairs, or leave it out."
            )
        options = config.dpo.non_defaults() | options
    objective = objective_class(name).parse(options, section="objective")
    if config.synthetic.share:
        if objective != NextToken():
            raise UserError(
                f"[synthetic] is for next-token prediction, not {objective.method}. Set synthetic.share=0."
            )
        objective = Unlikelihood()
    if config.replay.share and config.replay.divergence:
        return ReplayKL(objective=objective, weight=config.replay.divergence)
    return objective


def objective_class(name: str) -> type[Objective]:
    """A built-in objective, or the user's `module:Class`."""
    if name not in BUILT_IN and not is_user_code(name):
        raise UserError(f"There is no objective {name}. Choose from {', '.join(BUILT_IN)}, or module:Class.")
    found = BUILT_IN.get(name) or import_object(name)
    if not (isinstance(found, type) and issubclass(found, Objective)):
        raise UserError(f"{name} is no objective. Make it a subclass of jaxlm.Objective.")
    return found
