"""From counts to metrics, premiums and their intervals."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaxlm.corpus.columns import Selection, listed
from jaxlm.corpus.parallel import ParallelCorpus, UnalignedCorpus
from jaxlm.errors import UserError
from jaxlm.fertility.config import ENGLISH, FertilityConfig
from jaxlm.fertility.counting import Counts
from jaxlm.fertility.results import Difference, Fertility, Row, Summary
from jaxlm.fertility.statistics import estimate, gini_of_rows, renyi_efficiency, resampled_totals
from jaxlm.fertility.workers import count_languages
from jaxlm.languages import find_among, language_label, language_name
from jaxlm.tokenizers import Tokenizer

FEW_DOCUMENTS = 20

Totals = Float[np.ndarray, "language tokenizer 1+resample"]


def measure_fertility(
    corpus: ParallelCorpus | UnalignedCorpus,
    tokenizers: Mapping[str, Tokenizer],
    config: FertilityConfig | None = None,
    workers: int | None = None,
) -> Fertility:
    """Measure every tokenizer on every language, on `workers` processes if the corpus is large."""
    config = config or FertilityConfig()
    if not tokenizers:
        raise UserError("There is no tokenizer to measure. Name one, as in -t o200k_base.")
    reference = _reference(corpus, config)
    Selection.of(config.figure_languages).among(corpus.lines, corpus.name)  # a mistake shows before the work
    languages, names = list(corpus.lines), list(tokenizers)
    used = np.zeros((len(names), max(each.vocab_size for each in tokenizers.values())), bool)
    metrics, line_tokens = [], []
    for _, counted in count_languages(corpus.lines, list(tokenizers.values()), workers):
        metrics.append([_metrics(*pair, config) for pair in zip(counted, tokenizers.values(), strict=True)])
        line_tokens.append(np.stack([counts.line_tokens for counts in counted], axis=1))
        for index, counts in enumerate(counted):
            used[index, list(counts.frequencies)] = True

    totals = _totals(corpus, line_tokens, config)
    lossy = np.array([[each["lossy"] for each in row] for row in metrics])
    kept = ~lossy | config.include_lossy
    base = None if reference is None else languages.index(reference)
    with np.errstate(divide="ignore", invalid="ignore"):
        premiums = totals / (np.nan if base is None else totals[base])
        if base is not None:
            kept &= kept[base]  # a premium over mangled reference text means nothing
        # One that keeps only the reference, or nothing, would leave the others nothing to be compared on.
        compared = kept.sum(0) >= min(2, len(languages))
        common = kept[:, compared].all(1) & compared.any()
        rows = [
            Row(
                tokenizer=name,
                language=language,
                language_name=language_name(language),
                **metrics[i][j],
                **estimate("premium", premiums[i, j]),
                **_costs(metrics[i][j]["tokens"], metrics[i if base is None else base][j]["words"], config),
            )
            for j, name in enumerate(names)
            for i, language in enumerate(languages)
        ]
        aligned = isinstance(corpus, ParallelCorpus)
        standings = _ranks(totals[common].sum(0), compared & common.any())
        summaries = [
            Summary(
                tokenizer=name,
                fingerprint=tokenizers[name].fingerprint,
                vocab_size=tokenizers[name].vocab_size,
                vocabulary_used=int(used[j].sum()),
                lossy_languages=tuple(np.array(languages)[lossy[:, j]].tolist()),
                **standings[j],
                **_over_languages(
                    languages, totals[:, j], premiums[:, j], kept[:, j], common & compared[j], aligned
                ),
            )
            for j, name in enumerate(names)
        ]
        differences = _differences(languages, names, totals, premiums, lossy)
    documents = len(set(corpus.document_ids)) if isinstance(corpus, ParallelCorpus) else None
    return Fertility(
        corpus=corpus.name,
        corpus_fingerprint=corpus.fingerprint,
        documents=documents,
        reference=reference,
        common_languages=tuple(np.array(languages)[common].tolist()),
        config=config,
        rows=rows,
        summaries=summaries,
        differences=differences,
        notes=[*corpus.notes, *_notes(documents, len(line_tokens[0]), reference)],
    )


def _reference(corpus: ParallelCorpus | UnalignedCorpus, config: FertilityConfig) -> str | None:
    if not isinstance(corpus, ParallelCorpus):
        return None
    found = find_among(config.reference, corpus.lines)
    if found is None and language_label(config.reference) != ENGLISH:
        raise UserError(
            f"{corpus.name} has no {config.reference} as a reference. Choose from {listed(corpus.lines)}."
        )
    return found


def _metrics(counts: Counts, tokenizer: Tokenizer, config: FertilityConfig) -> dict[str, Any]:
    """The metrics that need no other language."""
    tokens, frequencies = int(counts.line_tokens.sum()), sorted(counts.frequencies.values())
    return {
        "tokens": tokens,
        "bytes": counts.bytes,
        "lines": len(counts.line_tokens),
        "characters": counts.characters,
        "words": counts.words,
        "tokens_per_word": _ratio(tokens, counts.words),
        "tokens_per_character": _ratio(tokens, counts.characters),
        "tokens_per_byte": _ratio(tokens, counts.bytes),
        "whole_words": _ratio(counts.whole_words, counts.words),
        "split_tokens": _ratio(counts.splitting_tokens, tokens),
        "unk_rate": _ratio(counts.unknown_tokens, tokens),
        "round_trip_loss": _ratio(counts.lost_characters, counts.visible_characters),
        "exact_lines": _ratio(counts.exact_lines, len(counts.line_tokens)),
        "lossy": counts.is_lossy(config.max_loss),
        "vocabulary_used": len(frequencies),
        "vocabulary_share": len(frequencies) / tokenizer.vocab_size,
        "renyi_efficiency": renyi_efficiency(frequencies, config.renyi_alpha),
        "renyi_efficiency_of_vocabulary": renyi_efficiency(
            frequencies, config.renyi_alpha, tokenizer.vocab_size
        ),
        "non_nfc_lines": counts.non_nfc_lines,
        "nfc_tokens": counts.nfc_tokens,
    }


def _costs(tokens: int, words: int, config: FertilityConfig) -> dict[str, Any]:
    """Context, cache and price for the reference's `words`, so that all languages say the same."""
    return {
        "words_in_context": _ratio(config.context * words, tokens),
        "kv_bytes_per_1k_words": _ratio(1000 * tokens * config.kv_bytes_per_token, words),
        "cost_per_1m_words": _ratio(tokens * config.price, words),
    }


def _totals(
    corpus: ParallelCorpus | UnalignedCorpus, line_tokens: list[np.ndarray], config: FertilityConfig
) -> Totals:
    draws = config.resamples, config.seed
    if isinstance(corpus, ParallelCorpus):
        totals = resampled_totals(np.hstack(line_tokens), corpus.document_ids, *draws)
    else:
        documents = (corpus.document_ids[language] for language in corpus.lines)
        pairs = zip(line_tokens, documents, strict=True)
        totals = np.hstack([resampled_totals(counts, ids, *draws) for counts, ids in pairs])
    return totals.T.reshape(len(line_tokens), -1, 1 + config.resamples)


def _over_languages(
    languages: list[str],
    totals: Float[np.ndarray, "language 1+resample"],
    premiums: Float[np.ndarray, "language 1+resample"],
    kept: Bool[np.ndarray, " language"],
    common: Bool[np.ndarray, " language"],
    aligned: bool,
) -> dict[str, Any]:
    own = premiums[kept]
    priced = bool(kept.any() and np.isfinite(own[:, 0]).all())
    return {
        "languages": int(kept.sum()),
        "tokens": int(totals[kept, 0].sum()),
        **estimate("mean_premium", own.mean(0) if priced else None),
        "median_premium": float(np.median(own[:, 0])) if priced else None,
        "max_premium": float(own[:, 0].max()) if priced else None,
        "costliest_language": str(np.array(languages)[kept][own[:, 0].argmax()]) if priced else None,
        **estimate("gini", gini_of_rows(totals[kept].T) if aligned and kept.sum() > 1 else None),
        "common_mean_premium": float(premiums[common, 0].mean()) if priced and common.any() else None,
    }


def _ranks(
    totals: Float[np.ndarray, "tokenizer 1+resample"], ranked: Bool[np.ndarray, " tokenizer"]
) -> list[dict[str, Any]]:
    """Rank the tokenizers by their tokens in the languages that none of them loses."""
    tokens = np.where(ranked, totals[:, 0], np.inf)
    return [
        {
            "common_tokens": int(own[0]) if is_ranked else None,
            **estimate("common_token_ratio", own / totals[tokens.argmin()] if is_ranked else None),
            "rank": 1 + int((tokens < own[0]).sum()) if is_ranked else None,
        }
        for own, is_ranked in zip(totals, ranked, strict=True)
    ]


def _differences(
    languages: list[str],
    names: list[str],
    totals: Totals,
    premiums: Totals,
    lossy: Bool[np.ndarray, "language tokenizer"],
) -> list[Difference]:
    return [
        Difference(
            language=language,
            tokenizer=names[b],
            baseline=names[a],
            lossy=bool(lossy[i, a] or lossy[i, b]),
            **estimate("token_ratio", totals[i, b] / totals[i, a]),
            **estimate("premium_difference", premiums[i, b] - premiums[i, a]),
        )
        for a, b in combinations(range(len(names)), 2)
        for i, language in enumerate(languages)
    ]


def _notes(documents: int | None, lines: int, reference: str | None) -> list[str]:
    if documents is None:
        return ["The text is not parallel, so there are no premiums, and costs are for its own words."]
    notes = [] if reference else ["There is no English, so there are no premiums. Name a --reference."]
    if documents == 1:
        notes.append("There is one document, so there are no intervals.")
    elif documents < FEW_DOCUMENTS:
        notes.append(f"Intervals from only {documents} documents tend to be too narrow.")
    elif documents == lines:
        notes.append("Intervals take each line for a document. Give document ids if lines belong together.")
    return notes


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
