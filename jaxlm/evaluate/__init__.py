"""How well a model predicts text, and what it prefers. `harness` needs the extra of that name."""

from jaxlm.evaluate.bits import TextScore, bits_per_byte
from jaxlm.evaluate.config import EvaluationConfig
from jaxlm.evaluate.log_probs import Score
from jaxlm.evaluate.scoring import score
from jaxlm.evaluate.sources import read_sources
from jaxlm.evaluate.tasks import read_tasks, run_task

__all__ = [
    "EvaluationConfig",
    "Score",
    "TextScore",
    "bits_per_byte",
    "read_sources",
    "read_tasks",
    "run_task",
    "score",
]
