"""Sampling, the decode loop, speculation, prefix reuse and chat."""

from jaxlm.generate.chat import Chat, Turn
from jaxlm.generate.completion import Completion
from jaxlm.generate.config import GenerationConfig
from jaxlm.generate.drafter import Drafter
from jaxlm.generate.engine import Generation, generate
from jaxlm.generate.loop import DecodeState, decode, decode_without_cache, first_token, prefill
from jaxlm.generate.prefix import Prefix, remember
from jaxlm.generate.sampling import Sampler

__all__ = [
    "Chat",
    "Completion",
    "DecodeState",
    "Drafter",
    "Generation",
    "GenerationConfig",
    "Prefix",
    "Sampler",
    "Turn",
    "decode",
    "decode_without_cache",
    "first_token",
    "generate",
    "prefill",
    "remember",
]
