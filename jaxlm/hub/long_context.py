"""YaRN and LongRoPE in config.json. The readers take their keys out of the RoPE table."""

import math
from typing import Any

from jaxlm.hub.layer_settings import Settings, unsupported
from jaxlm.model import ModelConfig
from jaxlm.model.part_configs import LongRope, Yarn

CONTEXT, ORIGINAL = "max_position_embeddings", "original_max_position_embeddings"


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    """The attention factor that YaRN's paper advises."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def read_yarn(rope: Settings, settings: Settings) -> dict[str, Any]:
    rope.pop(CONTEXT, None)
    if rope.pop("truncate", True) is not True:
        raise unsupported("truncate", False)
    original = settings.get(ORIGINAL, _number(rope, ORIGINAL) or settings[CONTEXT])
    factor, weight, all_weight = (_number(rope, key) for key in ("factor", "mscale", "mscale_all_dim"))
    yarn = Yarn.parse({"factor": factor, "original_context": original})
    magnitude = yarn_magnitude(yarn.factor)
    if weight and all_weight:
        magnitude = yarn_magnitude(yarn.factor, weight) / yarn_magnitude(yarn.factor, all_weight)
    stated = {
        "beta_fast": _number(rope, "beta_fast"),
        "beta_slow": _number(rope, "beta_slow"),
        "attention_factor": _number(rope, "attention_factor") or magnitude,
        "query_scaling": _number(rope, "llama_4_scaling_beta"),
    }
    return {"yarn": yarn.model_dump() | {field: value for field, value in stated.items() if value}}


def write_yarn(yarn: Yarn, theta: float) -> Settings:
    table = {
        "rope_type": "yarn",
        "rope_theta": theta,
        "factor": yarn.factor,
        ORIGINAL: yarn.original_context,
        "beta_fast": yarn.beta_fast,
        "beta_slow": yarn.beta_slow,
        "llama_4_scaling_beta": yarn.query_scaling,
    }
    if yarn.attention_factor == 1:  # as Ministral 3 spells it
        return {"rope_parameters": table | {"mscale": 1.0, "mscale_all_dim": 1.0}}
    return {"rope_parameters": table | {"attention_factor": yarn.attention_factor}}


def read_long_rope(rope: Settings, settings: Settings) -> dict[str, Any]:
    rope.pop(ORIGINAL, None)  # transformers takes the one outside the table
    long_rope = LongRope.parse(
        {
            "short_factors": rope.pop("short_factor", None),
            "long_factors": rope.pop("long_factor", None),
            "original_context": settings[ORIGINAL],
            "extended_context": settings[CONTEXT],
        }
    )
    advised = _long_rope_magnitude(long_rope, _number(rope, "factor"))
    stated = long_rope.model_dump() | {"attention_factor": _number(rope, "attention_factor") or advised}
    return {"long_rope": stated, "context": long_rope.default_context}


def write_long_rope(rope: LongRope) -> Settings:
    # Transformers 4 refuses a table with any other key.
    table: Settings = {
        "type": "longrope",
        "short_factor": list(rope.short_factors),
        "long_factor": list(rope.long_factors),
    }
    if rope.attention_factor != _long_rope_magnitude(rope):
        table["attention_factor"] = rope.attention_factor
    return {"rope_scaling": table, ORIGINAL: rope.original_context, CONTEXT: rope.extended_context}


def as_published(config: ModelConfig) -> ModelConfig:
    """A model with a long context uses the long factors on short text too, so its export must."""
    rope = config.long_rope
    if not rope:
        return config
    if config.context > rope.original_context:
        extended = max(config.context, rope.extended_context)
        rope = rope.model_copy(update={"short_factors": rope.long_factors, "extended_context": extended})
    return config.model_copy(update={"long_rope": rope, "context": rope.default_context})


def _long_rope_magnitude(rope: LongRope, factor: float | None = None) -> float:
    factor = factor or rope.extended_context / rope.original_context
    return math.sqrt(1 + math.log(max(factor, 1)) / math.log(rope.original_context))


def _number(rope: Settings, key: str) -> float | None:
    value = rope.pop(key, None)
    if value is not None and (not isinstance(value, int | float) or value < 0):
        raise unsupported(key, value, "Give a positive number")
    return value
