"""A study's stored results, as means over seeds, table rows and plain sentences."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

from matplotlib.ticker import EngFormatter

from jaxlm.corpus import language_name
from jaxlm.corpus.languages import find_language
from jaxlm.report.seeds import Spread

MOST_EPOCHS = 4
_VERDICTS = {
    "better": "better in",
    "worse": "worse in",
    "within noise": "within the noise between seeds in",
    "untested": "untested, with one seed, in",
}


class StudyResults:
    def __init__(self, stored: Mapping[str, Any]) -> None:
        self.stored, self.baseline = stored, stored["baseline"]
        self.arms = {arm["tokenizer"]: arm for arm in stored["arms"]}
        self.costs = {(row["tokenizer"], row["language"]): row for row in stored["costs"]}
        self.languages = list(dict.fromkeys(row["language"] for row in stored["costs"]))
        self.held_out = sorted({row["language"] for row in stored["scores"] if row["corpus"] == "held-out"})
        self._scores = defaultdict(list)
        for row in stored["scores"]:
            self._scores[row["corpus"], row["tokenizer"], row["language"]].append(row)

    def bits_per_byte(self, corpus: str, tokenizer: str, language: str) -> Spread:
        return Spread([row["bits_per_byte"] for row in self._scores[corpus, tokenizer, language]])

    def bits_per_sentence(self, tokenizer: str, language: str | None = None) -> Spread:
        """With no language, each seed's mean over all of them."""
        if language is None:
            by_language = [self.bits_per_sentence(tokenizer, each).values for each in self.languages]
            return Spread([fmean(seed) for seed in zip(*by_language, strict=True)])
        rows, sentences = self._scores["parallel", tokenizer, language], self.stored["parallel"]["sentences"]
        return Spread([row["bits_per_byte"] * row["bytes"] / sentences for row in rows])

    def mean_cost(self, tokenizer: str, key: str) -> float:
        return fmean(self.costs[tokenizer, language][key] for language in self.languages)

    def change(self, tokenizer: str, language: str | None) -> tuple[float, float]:
        """Bits per sentence against the baseline's, as a share of those, and its 95% margin."""
        own, base = (self.bits_per_sentence(name, language) for name in (tokenizer, self.baseline))
        return own.mean / base.mean - 1, own.margin(base) / base.mean

    def verdict(self, tokenizer: str, language: str | None) -> str:
        if tokenizer == self.baseline:
            return "baseline"
        change, margin = self.change(tokenizer, language)
        if math.isinf(margin):  # one seed says nothing of the noise
            return "untested"
        return "within noise" if abs(change) <= margin else "better" if change < 0 else "worse"

    def token_gap(self, tokenizer: str) -> float:
        """The costliest language's tokens as a multiple of the cheapest one's."""
        tokens = [self.costs[tokenizer, language]["tokens_per_sentence"] for language in self.languages]
        return max(tokens) / min(tokens)

    def held_out_only(self) -> list[str]:
        return [name_of(language) for language in self.held_out if language not in self.languages]

    def rows(self) -> list[dict[str, Any]]:
        """One for each language and tokenizer. Languages that the parallel corpus lacks come last."""
        languages = dict.fromkeys([*self.languages, *self.held_out])
        return [self._row(tokenizer, language) for language in languages for tokenizer in self.arms]

    def findings(self) -> list[str]:
        others = [name for name in self.arms if name != self.baseline]
        found = [self._winner(), self._fairness(), *map(self._against_baseline, others), self._other_budget()]
        if (removed := self.stored["parallel"].get("removed")) and any(removed.values()):
            found.append(
                f"The test text was kept out of training: {removed['documents']:,} document(s) that held "
                f"some were left out, and {removed['trimmed']:,} trimmed."
            )
        return found

    def cautions(self) -> list[str]:
        cautions, parallel = [], self.stored["parallel"]
        if parallel["also_trained_on"]:
            cautions.append(
                f"The models or a tokenizer learnt from {parallel['name']}, on which they are also compared. "
                "This shows how a study works; publish no figure from it."
            )
        elif parallel["name"] == "sample":
            cautions.append(
                "The sample is model-written. This shows how a study works; publish no figure from it."
            )
        if (epochs := max(arm["most_epochs"] for arm in self.arms.values())) > MOST_EPOCHS:
            cautions.append(
                f"The models read some text {epochs:.1f} times, and may have learnt it by heart. "
                "Give more text, or lower the budget or data.temperature."
            )
        return cautions

    def _row(self, tokenizer: str, language: str) -> dict[str, Any]:
        row: dict[str, Any] = {
            "language": language,
            "language_name": name_of(language),
            "tokenizer": tokenizer,
        }
        row["seeds"], spreads = len(self.stored["seeds"]), {}
        if language in self.languages:
            row |= self.costs[tokenizer, language] | {"against_baseline": self.verdict(tokenizer, language)}
            change, margin = self.change(tokenizer, language)
            has_margin = tokenizer != self.baseline and math.isfinite(margin)
            row |= {"change": change, "change_margin": margin if has_margin else None}
            spreads["bits_per_sentence"] = self.bits_per_sentence(tokenizer, language)
            spreads["parallel_bits_per_byte"] = self.bits_per_byte("parallel", tokenizer, language)
        if language in self.held_out:
            spreads["held_out_bits_per_byte"] = self.bits_per_byte("held-out", tokenizer, language)
        for key, spread in spreads.items():
            row |= {key: spread.mean, f"{key}_deviation": spread.deviation}
        return row

    def _winner(self) -> str:
        best, second, *_ = sorted(self.arms, key=lambda name: self.bits_per_sentence(name).mean)
        first, next_best = self.bits_per_sentence(best), self.bits_per_sentence(second)
        budget, is_clear = self.stored["budget"], first.differs_from(next_best)
        noise = f"That gap is {'beyond' if is_clear else 'within'} the noise between seeds."
        if first.deviation is None:
            noise = "One seed does not show how large the noise between seeds is: run more."
        verdict = f"{best} gives the best model" if is_clear else "no tokenizer clearly gives the best model"
        if first.deviation is None:
            verdict = f"{best} leads, untested"
        return (
            f"At equal {budget} ({_SPELLERS[budget](self.arms[best])}), {verdict}. On average over "
            f"{len(self.languages)} languages, a sentence takes {first:.1f} bits with {best}, "
            f"and {next_best:.1f} with the next, {second}. {noise}"
        )

    def _fairness(self) -> str:
        fairest, *others = sorted(self.arms, key=self.token_gap)
        gaps = _listed(f"{self.token_gap(name):.2f}× with {name}" for name in others)
        return (
            f"The fairest tokenizer is {fairest}: its costliest language needs "
            f"{self.token_gap(fairest):.2f}× the tokens of its cheapest, against {gaps}."
        )

    def _against_baseline(self, tokenizer: str) -> str:
        parts = []
        for verdict, words in _VERDICTS.items():
            if names := [
                name_of(each) for each in self.languages if self.verdict(tokenizer, each) == verdict
            ]:
                parts.append(
                    f"{words} {'every language' if len(names) == len(self.languages) else _listed(names)}"
                )
        cache, time = (
            self.mean_cost(tokenizer, key) / self.mean_cost(self.baseline, key)
            for key in ("kv_bytes_per_sentence", "decode_seconds_per_sentence")
        )
        return (
            f"Against {self.baseline}, the model with {tokenizer} is {'; '.join(parts)}. "
            f"The same content takes {cache:.2f}× the cache and {time:.2f}× the decode time."
        )

    def _other_budget(self) -> str:
        other = "compute" if self.stored["budget"] == "text" else "text"
        spent = _listed(f"{_SPELLERS[other](arm)} for {name}" for name, arm in self.arms.items())
        return f"Equal {self.stored['budget']} is not equal {other}: {spent}."


def name_of(source: str) -> str:
    """A source that is no language keeps its own name."""
    return language_name(source) if find_language(source) else source


def spell_text(arm: Mapping[str, Any]) -> str:
    return EngFormatter("B")(float(f"{arm['text_bytes']:.3g}"))


def spell_flops(arm: Mapping[str, Any]) -> str:
    return EngFormatter("FLOP")(float(f"{arm['flops']:.3g}"))


_SPELLERS = {"text": spell_text, "compute": spell_flops}


def _listed(items: Iterable[str]) -> str:
    *first, last = items
    return f"{', '.join(first)} and {last}" if first else last
