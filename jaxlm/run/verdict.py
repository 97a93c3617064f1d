"""`evaluate.verdict` for a plan."""

from jaxlm.evaluate import verdict as plain
from jaxlm.evaluate.verdict import seconds_per_token, verdict
from jaxlm.model import LanguageModel
from jaxlm.run.plan import Plan

__all__ = ["reply_scores", "seconds_per_token", "verdict"]


def reply_scores(model: LanguageModel, plan: Plan) -> plain.Rows:
    store, length = plan.store, plan.config.row_length
    return plain.reply_scores(model, store.validation, plan.tokenizer, length, plan.record.store)
