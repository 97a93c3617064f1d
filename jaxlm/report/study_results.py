"""A study's stored results, as changes from the baseline with their intervals and verdicts."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np

from jaxlm.intervals import MARGIN
from jaxlm.languages import language_name
from jaxlm.report.seeds import Spread
from jaxlm.report.study_statistics import ALPHA, Estimate, Key, Scores, holm

MAIN, CONTROL = "main", "control"
AVERAGE = None
"""In place of a language: all of them together."""

Row = dict[str, Any]
Language = str | None


@dataclass(frozen=True)
class Tested:
    """One comparison of a family, with its adjusted p-value."""

    estimate: Estimate
    adjusted_p: float
    family: int
    higher_is_better: bool = False
    equivalence_margin: float = 0

    @property
    def verdict(self) -> str:
        if not self.estimate.is_tested:
            return "untested"
        if abs(self.estimate.value) + self.estimate.margin() <= self.equivalence_margin:
            return "unchanged"
        if self.adjusted_p >= ALPHA:
            return "not shown"
        return "better" if (self.estimate.value > 0) == self.higher_is_better else "worse"

    @property
    def is_shown(self) -> bool:
        return self.verdict in ("better", "worse")

    @property
    def detectable(self) -> float:
        return self.estimate.detectable(self.family)

    def columns(self, name: str) -> Row:
        known = {
            f"{name}_margin": self.estimate.margin(),
            "holm_p": self.adjusted_p,
            "detectable": self.detectable,
        }
        return {name: self.estimate.value} | (known if self.estimate.is_tested else dict.fromkeys(known))


def tested_together(estimates: Mapping[Key, Estimate], margin: float = 0) -> dict[Key, Tested]:
    adjusted = holm(estimates)
    return {
        key: Tested(estimate, adjusted[key], len(estimates), equivalence_margin=margin)
        for key, estimate in estimates.items()
    }


class Panel:
    """The arms at one size and one budget. Its comparisons are one family."""

    def __init__(self, study: "StudyResults", size: str, budget: str) -> None:
        self.study, self.size, self.budget = study, size, budget

        def here(rows: Sequence[Row]) -> list[Row]:
            return [row for row in rows if (row["size"], row["budget"]) == (size, budget)]

        self.arms = {arm["tokenizer"]: arm for arm in here(study.stored["arms"])}
        self.others = [name for name in self.arms if name != study.baseline]
        self.compared = [name for name in self.others if name != study.control]
        self.tasks, scores = here(study.stored["tasks"]), here(study.stored["scores"])
        self.seeds = list(dict.fromkeys(row["seed"] for row in scores))
        self._scores: dict[tuple[str, str, str], dict[int, Row]] = defaultdict(dict)
        for row in scores:
            self._scores[row["corpus"], row["tokenizer"], row["language"]][row["seed"]] = row

    @property
    def parameters(self) -> int:
        return self.arms[self.study.baseline]["parameters"]

    def bits(self, arm: str, language: Language, seeds: Sequence[int] | None = None) -> Scores:
        """Bits by seed and document. Translations are not independent, so they are averaged first."""
        if language is AVERAGE:
            return np.mean([self.bits(arm, each, seeds) for each in self.study.languages], axis=0)
        return np.array(
            [self._scores["parallel", arm, language][seed]["bits"] for seed in seeds or self.seeds]
        )

    def bits_per_byte(self, corpus: str, arm: str, language: str) -> Spread:
        return Spread([row["bits_per_byte"] for row in self._scores[corpus, arm, language].values()])

    def bits_per_sentence(self, arm: str, language: Language = AVERAGE) -> Spread:
        return Spread(
            (self.bits(arm, language).sum(axis=1) / self.study.stored["parallel"]["sentences"]).tolist()
        )

    def change(
        self, arm: str, language: Language, against: str | None = None, seeds: Sequence[int] | None = None
    ) -> Estimate:
        """The relative change in bits per sentence, from the baseline or from `against`."""
        own, other = (self.bits(name, language, seeds) for name in (arm, against or self.study.baseline))
        return Estimate.ratio(own - other, other)

    @cached_property
    def changes(self) -> dict[tuple[str, Language], Tested]:
        languages = [*self.study.languages, AVERAGE]
        return tested_together(
            {(arm, each): self.change(arm, each) for arm in self.others for each in languages}, MARGIN
        )

    def best_arm(self) -> tuple[str, str, bool]:
        """The arm with the fewest bits on average, its closest rival, and whether it beats every other."""
        baseline = self.study.baseline
        best, *rivals = sorted([baseline, *self.compared], key=lambda arm: self.bits_per_sentence(arm).mean)

        def is_beaten(rival: str) -> bool:
            if baseline in (best, rival):
                return self.changes[rival if best == baseline else best, AVERAGE].is_shown
            # Any two arms might have come first, so the correction counts all pairs.
            comparisons = max(len(self.changes), math.comb(len(rivals) + 1, 2))
            gap = self.change(best, AVERAGE, against=rival)
            return Tested(gap, gap.p_value * comparisons, comparisons, equivalence_margin=MARGIN).is_shown

        rival = min(rivals, key=is_beaten)  # a noisy arm further back may be the one that is not beaten
        return best, rival, is_beaten(rival)

    def by_language(self) -> list[Tested]:
        """The changes that the study is about: not the control's, and not the averages."""
        return [self.changes[arm, language] for arm in self.compared for language in self.study.languages]

    def rows(self) -> list[Row]:
        """A row for each language and arm. Languages that the parallel corpus lacks come last."""
        languages = dict.fromkeys([*self.study.languages, *self.study.held_out])
        return [self._row(arm, language) for language in languages for arm in self.arms]

    def _row(self, arm: str, language: str) -> Row:
        row: Row = {"language": language, "language_name": name_of(language), "tokenizer": arm}
        row |= {"size": self.size, "budget": self.budget, "seeds": len(self.seeds)}
        spreads = {}
        if language in self.study.languages:
            costs, tested = self.study.costs[arm, language], self.changes.get((arm, language))
            row |= (
                costs
                if self.size == MAIN
                else {key: costs[key] for key in ("premium", "tokens_per_sentence")}
            )
            row["against_baseline"] = tested.verdict if tested else "baseline"
            row |= tested.columns("change") if tested else {"change": 0.0, "change_margin": None}
            spreads["bits_per_sentence"] = self.bits_per_sentence(arm, language)
            spreads["parallel_bits_per_byte"] = self.bits_per_byte("parallel", arm, language)
        if language in self.study.held_out:
            spreads["held_out_bits_per_byte"] = self.bits_per_byte("held-out", arm, language)
        for key, spread in spreads.items():
            row |= {key: spread.mean, f"{key}_deviation": spread.deviation}
        return row


class StudyResults:
    def __init__(self, stored: Mapping[str, Any]) -> None:
        self.stored, self.baseline, self.control = stored, stored["baseline"], stored["control"]
        self.noun = "arm" if stored["base"] else "tokenizer"
        self.costs = {(row["tokenizer"], row["language"]): row for row in stored["costs"]}
        self.languages = list(dict.fromkeys(row["language"] for row in stored["costs"]))
        self.held_out = sorted({row["language"] for row in stored["scores"] if row["corpus"] == "held-out"})
        places = dict.fromkeys(
            [(MAIN, stored["budget"]), *((arm["size"], arm["budget"]) for arm in stored["arms"])]
        )
        self.panels = [Panel(self, *place) for place in places]
        self.main = self.panels[0]
        self.other_budget = next((each for each in self.panels[1:] if each.size == MAIN), None)
        self.budgets = [each for each in self.panels if each.size == MAIN]
        self.sizes = sorted(
            (each for each in self.panels if each.budget == self.main.budget),
            key=lambda each: each.parameters,
        )

    def mean_cost(self, arm: str, key: str) -> float:
        return fmean(self.costs[arm, language][key] for language in self.languages)

    def token_gap(self, arm: str) -> float:
        """The costliest language's tokens as a multiple of the cheapest one's."""
        tokens = [self.costs[arm, language]["tokens_per_sentence"] for language in self.languages]
        return max(tokens) / min(tokens)

    def held_out_only(self) -> list[str]:
        return [name_of(language) for language in self.held_out if language not in self.languages]

    def rows(self) -> list[Row]:
        return [row for panel in self.panels for row in panel.rows()]

    @cached_property
    def trends(self) -> dict[tuple[str, Language], Tested]:
        """How a change moves with each doubling of the parameters, from the seeds that all sizes have."""
        doublings = np.log2([panel.parameters for panel in self.sizes])
        doublings -= doublings.mean()
        seeds = [seed for seed in self.main.seeds if all(seed in panel.seeds for panel in self.sizes)]
        if not (seeds and np.ptp(doublings)):
            return {}
        factors = (doublings / np.square(doublings).sum()).tolist()
        return tested_together(
            {
                (arm, language): Estimate.weighted_sum(
                    factors, [panel.change(arm, language, seeds=seeds) for panel in self.sizes]
                )
                for arm in self.main.compared
                for language in [*self.languages, AVERAGE]
            }
        )

    def gap_with_size(self, arm: str, language: Language) -> str:
        """What size does to the gap. A change that is not shown has no sign to grow or reverse."""
        trend = self.trends[arm, language]
        if not trend.is_shown:
            return trend.verdict
        changes = (panel.changes[arm, language] for panel in self.sizes)
        shown = {change.verdict for change in changes if change.is_shown}
        if not shown:
            return "improves" if trend.verdict == "better" else "worsens"
        return "reverses" if len(shown) > 1 else "grows" if trend.verdict in shown else "shrinks"

    def size_rows(self) -> list[Row]:
        return [
            {"language": language or "average", "tokenizer": arm, "gap": self.gap_with_size(arm, language)}
            | trend.columns("change_per_doubling")
            | {
                f"{key}_{panel.size}": panel.changes[arm, language].columns("change")[key]
                for panel in self.sizes
                for key in ("change", "change_margin")
            }
            for (arm, language), trend in self.trends.items()
        ]


def name_of(source: Language) -> str:
    return "Average" if source is None else language_name(source)
