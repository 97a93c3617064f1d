"""py3langid's naive Bayes model over byte n-grams, applied to many texts at once and taught new languages.

The library walks its automaton in Python, at about 1 MB/s. This walks the same tables in NumPy.
"""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int

from jaxlm.languages import UNKNOWN_LANGUAGE, language_code, scripts_of
from jaxlm.unicode import CJK, HAN, code_points, count_scripts, main_scripts, script_table

LONGEST_FEATURE = 6
NOT_A_LANGUAGE = "zxx"
MISSPELT_BY_CLDR = {"hbo": "hbo-Hebr", "uzs": "uzs-Arab"}
SMOOTHING_FEATURES = 5000
"""A taught language is smoothed with the nearest known one, which weighs as much as this many features."""
FEWEST_FEATURES = 8
IMPOSSIBLE = -20
MOST_SHORTFALL = 0.8
"""A long text whose features are less likely than is typical of a language, by this many nats each, is in
another language that only resembles it."""
ATYPICAL = {"plt_Latn": 0.7}
"""The shortfall of ordinary text in a language that the model learnt from formulaic articles."""
HANDICAPS = {"wuu_Hans": 0.25, "yue_Hant": 0.12}
"""In nats a feature. Much of what these were learnt from is Mandarin, whose short texts they would claim."""

Guess = tuple[str, float]
"""A language, and the confidence in it from 0 to 1."""


@dataclass(frozen=True, eq=False)
class NaiveBayes:
    transitions: Int[np.ndarray, "rows*256"]
    rows: Int[np.ndarray, "states"]
    features: Int[np.ndarray, "states"]
    """These three are an Aho-Corasick automaton, which finds the longest feature that ends at each byte."""
    log_probs: Float[np.ndarray, "features languages"]
    typical: Float[np.ndarray, "languages"]
    """The mean log-probability of a feature in text of each language."""
    labels: tuple[str, ...]
    scripts: tuple[frozenset[str], ...]

    def __call__(self, texts: Sequence[str], scripts: Sequence[str]) -> list[Guess]:
        """The likeliest language of each text, among those that are written in its script."""
        chances, fits = self.posterior(texts, scripts)
        best = chances.argmax(axis=1)
        ids = np.unique(self.labels, return_inverse=True)[1]  # a language may have a column for each script
        confidences = fits * (chances * (ids == ids[best, None])).sum(axis=1)
        return [(self.labels[index], each) for index, each in zip(best, confidences.tolist(), strict=True)]

    def posterior(
        self, texts: Sequence[str], scripts: Sequence[str]
    ) -> tuple[Float[np.ndarray, "texts languages"], Float[np.ndarray, "texts"]]:
        """Each language's probability, and from 0 to 1 how well the likeliest one fits the text at all."""
        counts = self._count_features(texts, scripts)
        totals = np.maximum(np.diff(counts.indptr), 1).astype(np.float32)
        is_possible = {script: np.array([script in own for own in self.scripts]) for script in set(scripts)}
        handicaps = np.array([HANDICAPS.get(label, 0) for label in self.labels], np.float32)
        means = counts @ self.log_probs / totals[:, None] - handicaps
        means[~np.stack([is_possible[script] for script in scripts])] = IMPOSSIBLE
        best, highest = means.argmax(axis=1), means.max(axis=1)

        # Features overlap, so n of them are worth about √n independent ones.
        odds = np.exp(np.maximum((means - highest[:, None]) * np.sqrt(totals)[:, None], -30))
        excess = self.typical[best] - highest - MOST_SHORTFALL - 2 / np.sqrt(totals)
        return odds / odds.sum(axis=1, keepdims=True), (totals >= FEWEST_FEATURES) / (1 + np.exp(8 * excess))

    def taught(self, label: str, sample: str) -> Self:
        """The model with one more language, learnt from a sample of it."""
        [script] = main_scripts(count_scripts([sample]))
        counts = self._count_features([sample], [script]).toarray()[0]
        nearest = self.log_probs[:, (counts @ self.log_probs).argmax()]
        smoothed = counts + SMOOTHING_FEATURES * (0.9 * np.exp(nearest) + 0.1 / len(counts))
        # Each feature is scored as if it had been left out, as it will be in new text.
        seen = counts > 0
        typical = counts[seen] @ np.log((smoothed[seen] - 1) / smoothed.sum()) / max(counts.sum(), 1)
        return replace(
            self,
            log_probs=np.column_stack([self.log_probs, np.log(smoothed / smoothed.sum()).astype(np.float32)]),
            typical=np.append(self.typical, typical if seen.any() else 0),
            labels=(*self.labels, label),
            scripts=(*self.scripts, frozenset(HAN if script in HAN else [script])),
        )

    def _count_features(self, texts: Sequence[str], scripts: Sequence[str]) -> Any:
        """A sparse matrix of texts by features. Only letters of a text's own script count."""
        from scipy.sparse import csr_array

        texts = [
            f" {unicodedata.normalize('NFC', text.lower() if text.isupper() else text)} " for text in texts
        ]
        lengths, joined = list(map(len, texts)), "".join(texts)
        names, table = script_table()
        family = np.array([names.index("Hani" if name in CJK else name) for name in names], np.uint8)
        own = np.repeat(family[[names.index(script) for script in scripts]], lengths)
        is_letter = family.take(table.take(code_points(joined))) == own
        is_counted = is_letter | np.roll(is_letter, 1)  # the ends of words say much

        # The automaton's state depends on the last few bytes alone, so every position is walked at once.
        utf8 = np.frombuffer(bytes(LONGEST_FEATURE) + joined.encode(), np.uint8)
        character = np.cumsum(utf8[LONGEST_FEATURE:] & 0xC0 != 0x80) - 1
        states = np.zeros(len(character), np.uint32)
        for offset in range(1, LONGEST_FEATURE + 1):
            states = self.transitions.take(self.rows.take(states) + utf8[offset : offset + len(states)])
        features = self.features.take(states)
        is_kept = is_counted.take(character) & (features >= 0)
        starts = np.searchsorted(character[is_kept], np.cumsum([0, *lengths]))
        ones = np.ones(starts[-1], np.float32)
        return csr_array((ones, features[is_kept], starts), (len(texts), len(self.log_probs)))


@cache
def load_naive_bayes() -> NaiveBayes:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    model = LanguageIdentifier.from_model_file(MODEL_FILE)
    log_probs = model.nb_ptc.astype(np.float32)
    labels = tuple(
        UNKNOWN_LANGUAGE if name == NOT_A_LANGUAGE else language_code(MISSPELT_BY_CLDR.get(name, name))
        for name in model.nb_classes
    )
    entropies = np.array([-np.exp(column) @ column for column in log_probs.T])
    return NaiveBayes(
        np.asarray(model.tk_nextmove),
        np.asarray(model.tk_row).astype(np.int32) << 8,
        np.asarray(model.tk_output, np.int32),
        log_probs,
        -entropies - [ATYPICAL.get(label, 0) for label in labels],
        labels,
        tuple(map(_scripts, labels)),
    )


def _scripts(label: str) -> frozenset[str]:
    scripts = {"Latn"} if label == UNKNOWN_LANGUAGE else {label[4:8], *scripts_of(label)}
    return frozenset(scripts.union(HAN) if scripts.intersection(HAN) else scripts)
