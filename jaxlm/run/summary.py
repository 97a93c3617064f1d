"""The parts of `result.json` that come from the plan and from the logs."""

import dataclasses
import math
from typing import Any

from jaxlm.adapt.defaults import SHOWN_SETTINGS, values_of
from jaxlm.data.mixture import Mixture
from jaxlm.data.sources import single_pass
from jaxlm.hub import export_obstacles
from jaxlm.progress import console
from jaxlm.run.costs import stage_seconds
from jaxlm.run.logs import Logs
from jaxlm.run.plan import Plan
from jaxlm.run.resolve import fresh_parameters
from jaxlm.storage import Damaged, as_damage
from jaxlm.train import Trainer
from jaxlm.train.meter import Log


def summarise_plan(plan: Plan, trainer: Trainer, mixture: Mixture) -> dict[str, Any]:
    """The part of the result that is known before training. The `mixture` includes replay."""
    report, base = plan.store.report, plan.record.base
    return {
        "parameters": trainer.parameters,
        "learning_parameters": trainer.learning_parameters,
        "fresh_parameters": fresh_parameters(plan.config.model, base) if base else [],
        "vocab_size": plan.tokenizer.vocab_size,
        "preparation": {
            key: report[key] for key in ("documents_read", "documents_kept", "dropped", "warnings")
        }
        | {"test_text": report.get("test_text")},
        "sources": [dataclasses.asdict(share) for share in mixture.shares(plan.config.train.steps)],
        "settings": values_of(plan.config, SHOWN_SETTINGS) | {"data.length": plan.config.row_length}
        if base
        else None,
        "real_token_share": mixture.real_token_share(),
    }


def expected_seconds(plan: Plan, trainer: Trainer, latest: int | None) -> dict[str, float]:
    """A forecast of each stage that is left after the checkpoint `latest`."""
    held_out = sum(len(each.tokens) for each in plan.store.validation.values())
    return stage_seconds(
        plan.config, held_out, devices=trainer.mesh.size, done=latest or plan.record.first_step
    )


def warn_if_not_exportable(plan: Plan) -> None:
    """Say before training what the model cannot be exported to. A model trained from scratch seldom is."""
    if plan.config.base:
        for target, reason in export_obstacles(plan.config.model, plan.tokenizer).items():
            console.print(f"Warning: the model cannot be exported for {target}. {reason}")


def with_bits_per_byte(log: Log, plan: Plan) -> Log:
    """A log that adds bits per byte to each validation of raw text, to compare across tokenizers."""
    size = sum(each.text_bytes for each in plan.store.validation.values())
    if plan.record.records != "text" or not (plan.objective.validates_likelihood and size):
        return log
    config = plan.config
    batches = single_pass(plan.store.validation, config.data, config.row_length, config.train.batch_size)
    labels = sum(float(batch.weights.sum()) for batch in batches)

    def write(line: dict[str, Any]) -> None:
        loss = line.get("val_loss")
        log(line if loss is None else line | {"val_bits_per_byte": loss * labels / size / math.log(2)})

    return write


def require_whole_logs(logs: Logs, step: int, result: dict[str, Any] | None) -> None:
    """Refuse the logs of a run trained to `step`, if they do not reach it or add up to its result."""
    lines = logs.read()
    with as_damage(logs):
        ends = {key for line in lines if line["step"] == step for key in line} >= {"val_loss", "seconds"}
        seconds = sum(line.get("seconds", 0) for line in lines)
        if not ends or (result and not math.isclose(seconds, result["training_seconds"])):
            raise Damaged(
                f"{logs} has lost lines, so the run's result cannot be checked. Restore it, or run again "
                "in a new folder. The weights still load."
            )


def summarise_training(logs: Logs, first_step: int, shipped_step: int) -> dict[str, Any]:
    """The totals of the logs."""
    lines = logs.read()
    validations, steps, starts = (
        [line for line in lines if key in line] for key in ("val_loss", "seconds", "computed_on")
    )
    losses = {line["step"]: line["val_loss"] for line in validations}
    ranked: dict[int, Any] = {
        line["step"]: line.get("selection_loss", line["val_loss"]) for line in validations
    }
    measured = [step for step, loss in ranked.items() if step != first_step and loss is not None]
    best = min(measured, key=ranked.__getitem__, default=None)

    def total(key: str) -> float:
        return sum(line[key] for line in steps)

    def per_second(key: str) -> float | None:
        known = all(line[key] is not None for line in steps)
        return sum(line[key] * line["seconds"] for line in steps) / total("seconds") if known else None

    with as_damage(logs):
        return {
            "step": validations[-1]["step"],
            "shipped_step": shipped_step,
            "val_loss": losses[shipped_step],
            "first_val_loss": losses.get(first_step),
            "best_step": best,
            "best_val_loss": losses.get(best),
            "training_seconds": total("seconds"),
            "compile_seconds": total("compile_seconds"),
            "tokens_per_second": per_second("tokens_per_second"),
            "mfu": per_second("mfu"),
            "peak_memory_bytes": max(line["peak_memory_bytes"] for line in steps),
            "computed_on": starts[-1]["computed_on"],
        }
