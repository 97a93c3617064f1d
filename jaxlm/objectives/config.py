"""The sections of a config that choose an objective."""

from typing import Any

from pydantic import ConfigDict, NonNegativeFloat, PositiveFloat

from jaxlm.config import Config


class ObjectiveConfig(Config):
    """How the model learns. Any other key is an option of [that objective](objectives.md)."""

    model_config = ConfigDict(extra="allow")

    name: str = "auto"
    """`next_token`, `dpo`, `distill`, or `module:Class` of your own. `auto` is DPO for preference pairs."""

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class DpoConfig(Config):
    """The options of direct preference optimisation."""

    beta: PositiveFloat = 0.1
    """Scales the log-probability ratios. Higher values keep the model closer to its base."""
    sft_weight: NonNegativeFloat = 0.0
    """Adds this much of the chosen reply's loss per token, which keeps both replies from sinking."""
