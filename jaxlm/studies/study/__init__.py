"""Controlled studies: matched models for several tokenizers or ways to adapt, compared by language."""

from jaxlm.studies.study.config import StudyConfig
from jaxlm.studies.study.pipeline import run_study

__all__ = ["StudyConfig", "run_study"]
