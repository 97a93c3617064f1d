"""The tokenizer study: matched models for several tokenizers, and what each costs each language."""

from jaxlm.studies.study.config import StudyConfig
from jaxlm.studies.study.pipeline import run_study

__all__ = ["StudyConfig", "run_study"]
