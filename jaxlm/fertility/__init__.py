"""Tokenizer fertility and token premiums: what each tokenizer costs each language."""

from jaxlm.fertility.chinese import ChineseGap, chinese_gaps
from jaxlm.fertility.config import FertilityConfig, LabConfig
from jaxlm.fertility.lab import Lab, examine, read_lab_config, run_lab
from jaxlm.fertility.measure import measure_fertility
from jaxlm.fertility.results import Difference, Fertility, Row, Summary
from jaxlm.fertility.statistics import gini, renyi_efficiency
from jaxlm.fertility.vocabulary import VocabularyAudit, audit_vocabulary

__all__ = [
    "ChineseGap",
    "Difference",
    "Fertility",
    "FertilityConfig",
    "Lab",
    "LabConfig",
    "Row",
    "Summary",
    "VocabularyAudit",
    "audit_vocabulary",
    "chinese_gaps",
    "examine",
    "gini",
    "measure_fertility",
    "read_lab_config",
    "renyi_efficiency",
    "run_lab",
]
