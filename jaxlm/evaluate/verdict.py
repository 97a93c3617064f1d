"""Whether a run did better than its base, language by language, and at what cost in tokens and time."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxlm.generate import generate
from jaxlm.intervals import as_base, compare_rows, is_contaminated, pair_rows
from jaxlm.model import LanguageModel, ModelConfig
from jaxlm.model.params import VOCABULARY_TABLES

Rows = list[dict[str, Any]]
TIMED_TOKENS, TIMED_ROUNDS = 24, 3


def judge(
    model: LanguageModel, base: ModelConfig, before: Mapping[str, Any], after: Mapping[str, Any]
) -> Rows:
    """The `verdict`, with decoding timed only if the two tokenizers cut some text differently."""
    rows = verdict(before, after)
    if all(row["tokens_before"] == row["tokens_after"] for row in rows):
        return rows
    return verdict(before, after, seconds_per_token(model, base))


def verdict(
    before: Mapping[str, Any], after: Mapping[str, Any], seconds: tuple[float, float] | None = None
) -> Rows:
    """A paired comparison for each text that both models were scored on.

    A gain is only `mixed` if the model's own replies got worse by any measure.
    `seconds` is the time to decode one token, for the base and for the model.
    """
    tasks = pair_rows(after.get("tasks", ()), map(as_base, before.get("tasks", ())))
    replies_are_worse = any(
        new["task"] == "replies" and compare_rows(new, old)["verdict"] == "worse" for new, old in tasks
    )
    rows = []
    for new, old in pair_rows(*([*each["scores"], *each.get("replies", ())] for each in (after, before))):
        paired = compare_rows(new, as_base(old))
        if replies_are_worse and paired["verdict"] == "better":
            paired["verdict"] = "mixed"
        is_unknown = new.get("trained_on") is None or after.get("unchecked")
        rows.append(
            {
                "language": new.get("language")
                or ("und" if new["source"] == new["corpus"] else new["source"]),
                "corpus": new["corpus"],
                "source": new["source"],
                "before": paired.pop("against"),
                "after": new["bits_per_byte"],
                **paired,
                "trained_on": is_contaminated(new) or (None if is_unknown else False),
                "left_out": new.get("left_out", 0.0),
                "tokens_before": old["tokens"],
                "tokens_after": new["tokens"],
                "decode_seconds_before": seconds and old["tokens"] * seconds[0],
                "decode_seconds_after": seconds and new["tokens"] * seconds[1],
            }
        )
    return rows


def seconds_per_token(model: LanguageModel, base: ModelConfig) -> tuple[float, float]:
    """`decode_seconds` of the base and of the model.

    Time depends on shapes and not on weights, so the model with the base's vocabulary stands in for the base.
    """
    models = [model]
    if base.vocab_dim < model.config.vocab_dim:
        tables = {
            name: model.params[name][: base.vocab_dim] for name in VOCABULARY_TABLES if name in model.params
        }
        config = model.config.model_copy(update={"vocab_size": base.vocab_dim})
        models.insert(0, replace(model, config=config, params=model.params | tables))
    seconds = list(map(decode_seconds, models))
    return seconds[0], seconds[-1]


def decode_seconds(model: LanguageModel) -> float:
    """The time to decode one token at batch 1: the best of a few rounds, since the first compiles."""

    def once() -> float:
        started = time.perf_counter()
        (completion,) = generate(model, [[0]], max_new_tokens=TIMED_TOKENS, end_ids=()).completions
        return (time.perf_counter() - started) / len(completion.ids)

    return min(once() for _ in range(TIMED_ROUNDS))
