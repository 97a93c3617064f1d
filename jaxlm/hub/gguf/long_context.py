"""YaRN and LongRoPE in a GGUF file. The readers take their keys out of `stated`."""

from collections.abc import Mapping
from typing import Any

from gguf import GGUFWriter, RopeScalingType

from jaxlm.hub.long_context import as_published, yarn_magnitude
from jaxlm.model import ModelConfig
from jaxlm.model.part_configs import LongRope

SHORT_FACTORS, LONG_FACTORS = "rope_factors_short.weight", "rope_factors_long.weight"
_ORIGINAL, _MAGNITUDE = "rope.scaling.original_context_length", "rope.scaling.attn_factor"


def write_settings(writer: GGUFWriter, config: ModelConfig) -> None:
    if scaling := config.yarn or config.long_rope:
        writer.add_rope_scaling_orig_ctx_len(scaling.original_context)
        writer.add_rope_scaling_attn_factors(scaling.attention_factor)
    if yarn := config.yarn:
        writer.add_rope_scaling_type(RopeScalingType.YARN)
        writer.add_rope_scaling_factor(yarn.factor)
        writer.add_rope_scaling_yarn_beta_fast(yarn.beta_fast)
        writer.add_rope_scaling_yarn_beta_slow(yarn.beta_slow)
        writer.add_rope_scaling_yarn_log_mul(1.0)  # cancels llama.cpp's own attention factor
        writer.add_attn_temperature_scale(yarn.query_scaling)


def factor_tensors(config: ModelConfig) -> dict[str, tuple[float, ...]]:
    rope = as_published(config).long_rope
    return {SHORT_FACTORS: rope.short_factors, LONG_FACTORS: rope.long_factors} if rope else {}


def read_yarn(stated: dict[str, Any], config: ModelConfig) -> dict[str, Any]:
    """`config` has the file's factor as a linear one."""
    if stated.get("rope.scaling.type") != "yarn":
        return {}
    del stated["rope.scaling.type"]
    factor, weight = config.rope_factor, stated.pop("rope.scaling.yarn_log_multiplier", 0)
    magnitude = yarn_magnitude(factor) / yarn_magnitude(factor, weight)
    yarn = {
        "factor": factor,
        "original_context": stated.pop(_ORIGINAL, config.context),
        "beta_fast": stated.pop("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": stated.pop("rope.scaling.yarn_beta_slow", 1),
        "attention_factor": stated.pop(_MAGNITUDE, 1) * magnitude,
        "query_scaling": stated.pop("attention.temperature_scale", 0),
    }
    return {"yarn": yarn, "rope_factor": 1}


def read_phi3(stated: dict[str, Any], config: ModelConfig, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Partial rotation, and LongRoPE if the file has its factors."""
    stated.pop("attention.sliding_window", None)  # llama.cpp ignores it
    original = stated.pop(_ORIGINAL, config.context)
    fields = {"rope_share": stated.pop("rope.dimension_count", config.head_dim) / config.head_dim}
    if not {SHORT_FACTORS, LONG_FACTORS} <= tensors.keys():
        return fields
    rope = LongRope.parse(
        {
            "short_factors": tensors[SHORT_FACTORS].read().tolist(),
            "long_factors": tensors[LONG_FACTORS].read().tolist(),
            "original_context": original,
            "extended_context": config.context,
            "attention_factor": stated.pop(_MAGNITUDE, 1),
        }
    )
    return fields | {"long_rope": rope.model_dump(), "context": rope.default_context}
