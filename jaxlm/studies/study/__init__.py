"""The study: matched models for several tokenizers or ways to adapt, and what each gives each language."""

from jaxlm.studies.study.config import StudyConfig
from jaxlm.studies.study.pipeline import run_study

__all__ = ["StudyConfig", "run_study"]
