"""The token gap between Taiwan and mainland Chinese, split into script and wording."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np
import opencc

from jaxlm.corpus.parallel import ParallelCorpus
from jaxlm.fertility.config import FertilityConfig
from jaxlm.fertility.statistics import estimate, resampled_totals
from jaxlm.fertility.workers import count_languages
from jaxlm.tokenizers import Tokenizer, well_formed

TAIWAN, MAINLAND = "zho_Hant", "zho_Hans"


@dataclass(frozen=True, kw_only=True)
class ChineseGap:
    """One tokenizer's gap = script + wording, each as a share of the mainland text's tokens."""

    tokenizer: str
    lossy: bool
    taiwan_tokens: int
    mainland_tokens: int
    taiwan_as_simplified_tokens: int
    mainland_as_traditional_tokens: int
    gap: float | None
    gap_low: float | None
    gap_high: float | None
    script: float | None
    script_low: float | None
    script_high: float | None
    wording: float | None
    wording_low: float | None
    wording_high: float | None


def chinese_gaps(
    corpus: ParallelCorpus,
    tokenizers: Mapping[str, Tokenizer],
    config: FertilityConfig | None = None,
    workers: int | None = None,
) -> list[ChineseGap]:
    """A row per tokenizer, or none if the corpus lacks either variety."""
    if not {TAIWAN, MAINLAND} <= corpus.lines.keys():
        return []
    config = config or FertilityConfig()
    texts = {
        "taiwan_tokens": corpus.lines[TAIWAN],
        "mainland_tokens": corpus.lines[MAINLAND],
        "taiwan_as_simplified_tokens": list(map(to_simplified, corpus.lines[TAIWAN])),
        "mainland_as_traditional_tokens": list(map(to_traditional, corpus.lines[MAINLAND])),
    }
    counted = [counts for _, counts in count_languages(texts, list(tokenizers.values()), workers)]
    gaps = []
    for name, counts in zip(tokenizers, zip(*counted, strict=True), strict=True):
        line_tokens = np.stack([each.line_tokens for each in counts], axis=1)
        totals = resampled_totals(line_tokens, corpus.document_ids, config.resamples, config.seed)
        with np.errstate(divide="ignore", invalid="ignore"):
            taiwan, mainland, simplified, traditional = totals.T / totals[:, 1]
        # Either text can be converted, and neither has the better claim, so the two effects are averaged.
        script = ((taiwan - simplified) + (traditional - mainland)) / 2
        gaps.append(
            ChineseGap(
                tokenizer=name,
                lossy=any(each.is_lossy(config.max_loss) for each in counts),
                **dict(zip(texts, line_tokens.sum(0).tolist(), strict=True)),
                **estimate("gap", taiwan - mainland),
                **estimate("script", script),
                **estimate("wording", taiwan - mainland - script),
            )
        )
    return gaps


# The configurations that end in `p` would also swap words, such as 軟體 for 软件.
def to_simplified(text: str) -> str:
    return opencc_converter("tw2s")(well_formed(text))


def to_traditional(text: str) -> str:
    return opencc_converter("s2tw")(well_formed(text))


@cache
def opencc_converter(name: str) -> Callable[[str], str]:
    return opencc.OpenCC(name).convert
