"""Make a published model better at your language, with a small, exact, fast decoder library for JAX.

Names are imported on first use, so that the text tools never load JAX.
"""

import importlib
from typing import Any

_NAMES = {
    "errors": ["UserError"],
    "corpus": ["CorpusConfig", "load_parallel", "read_documents", "read_rows"],
    "tokenizers": ["TokenizerConfig", "build_tokenizer", "chat_rows", "encode_chat", "load_tokenizer"],
    "tokenizers.chat": ["chat_prompt"],
    "fertility": ["FertilityConfig", "measure_fertility"],
    "data": ["Batch", "loss_mask", "pack", "pad", "shift", "windows"],
    "model": [
        *("KVCache", "LanguageModel", "ModelConfig", "causal_mask", "cross_entropy", "document_mask"),
        *("forward", "hidden_states", "init_params"),
    ],
    "hub": ["export"],
    "hub.gguf": ["export_gguf"],
    "generate": [
        "GenerationConfig",
        "Sampler",
        "decode",
        "first_token",
        "prefill",
        "remember",
        "Chat",
        "Drafter",
    ],
    "evaluate": ["EvaluationConfig", "bits_per_byte", "score"],
    "train.objective": ["Objective"],
    "train.context": ["RunContext"],
    "train.heads": ["Classifier", "embed_texts", "train_classifier"],
    "adapt.merging": ["add_difference", "average_models"],
    "run": ["load"],
    "studies.compare": ["compare_runs"],
    "studies.study": ["run_study"],
    "studies.sweep": ["run_sweep"],
    "run.config_files": ["read_config"],
    "run.trackers": ["Tracker"],
    "run.report_card": ["report_card"],
    "run.pipeline": ["run_config"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}
_PACKAGES = (
    *("adapt", "corpus", "data", "doctor", "evaluate", "fertility", "generate", "hub", "inspect", "model"),
    *("objectives", "prepare", "report", "run", "studies", "tokenizers", "train"),
)

__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"jaxlm.{_MODULES[name]}"), name)
    if name in _PACKAGES:
        return importlib.import_module(f"jaxlm.{name}")
    raise AttributeError(f"module 'jaxlm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
