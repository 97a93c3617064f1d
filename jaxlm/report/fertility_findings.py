"""A fertility result in a few plain sentences."""

from statistics import fmean

from jaxlm.corpus import NAMED_CORPORA, language_name
from jaxlm.corpus.columns import Selection, listed
from jaxlm.fertility import Fertility, Lab, Row

# Widely spoken, and between them the major scripts.
FAMILIAR = (
    *("zho_Hant", "zho_Hans", "spa_Latn", "hin_Deva", "arb_Arab", "tha_Thai", "amh_Ethi", "jpn_Jpan"),
    *("rus_Cyrl", "swh_Latn", "ben_Beng", "tur_Latn", "kor_Hang", "vie_Latn", "tam_Taml", "mya_Mymr"),
    *("deu_Latn", "yor_Latn", "ind_Latn", "khm_Khmr", "ell_Grek", "bod_Tibt"),
)


def headline(result: Fertility) -> tuple[str, str]:
    """The field of a row to lead with, and its title."""
    if result.reference is None:
        return "tokens_per_word", "Tokens per word"
    return "premium", f"Premium: tokens for the same text, relative to {language_name(result.reference)}"


def spread_of_languages(result: Fertility, most: int) -> list[str]:
    """The reference, the costliest language and familiar ones, from cheap to costly."""
    metric, _ = headline(result)
    by_language: dict[str, list[Row]] = {}
    for row in result.rows:
        by_language.setdefault(row.language, []).append(row)

    def cost(language: str) -> float:
        values = [getattr(row, metric) or 0 for row in by_language[language] if not row.lossy]
        return fmean(values) if values else float("inf")

    costly_first = sorted(by_language, key=cost, reverse=True)
    wanted = dict.fromkeys([result.reference, costly_first[0], *FAMILIAR, *costly_first])
    return sorted([language for language in wanted if language in by_language][:most], key=cost)


def figure_languages(result: Fertility, most: int) -> list[str]:
    """Those that the config chooses, or else a spread of them, in its order."""
    config, measured = result.config, list(dict.fromkeys(row.language for row in result.rows))
    chosen = spread_of_languages(result, most)
    if config.figure_languages:
        chosen = measured = Selection.of(config.figure_languages).among(measured, result.corpus)
    match config.figure_order or ("given" if config.figure_languages else "cost"):
        case "name":
            return sorted(chosen, key=language_name)
        case "given":
            return sorted(chosen, key=measured.index)
    return sorted(chosen, key=spread_of_languages(result, len(result.rows)).index)


def findings(lab: Lab) -> list[str]:
    result = lab.fertility
    about_cost = _premiums(result) if result.reference else _tokens_per_word(result)
    return [*about_cost, *_standings(result), *_chinese(lab), *_losses(result)]


def caveats(lab: Lab) -> list[str]:
    result = lab.fertility
    notes = [*_normal_form(result), *result.notes]
    if lab.unreachable:
        notes.append(f"Left out, because they could not be loaded: {', '.join(lab.unreachable)}.")
    if corpus := NAMED_CORPORA.get(result.corpus.partition(":")[0]):
        notes.append(f"Text: {corpus.credit}")
    return notes


def _premiums(result: Fertility) -> list[str]:
    summaries = [each for each in result.summaries if each.max_premium and each.languages > 1]
    if not summaries:
        return []
    worst = max(summaries, key=lambda each: each.max_premium or 0)
    row, base = (
        result.row(worst.tokenizer, str(each)) for each in (worst.costliest_language, result.reference)
    )
    sentences = [f"No language takes more tokens than {base.language_name}."]
    if row != base:
        interval = (
            f" (95% interval {row.premium_low:.2f} to {row.premium_high:.2f})" if row.premium_low else ""
        )
        sentences = [
            f"{row.language_name} pays most: under {row.tokenizer}, {row.premium:.2f} times the tokens of "
            f"{base.language_name}{interval}."
        ]
        if base.words_in_context:
            sentences.append(
                f"A context of {result.config.context:,} tokens holds {base.words_in_context:,.0f} words of "
                f"{base.language_name}, or the {row.language_name} translation of "
                f"{row.words_in_context:,.0f} of them."
            )
    if len(summaries) == 1:
        under = f" under {worst.tokenizer}" if len(result.summaries) > 1 else ""
        sentences.append(
            f"Over {worst.languages} languages the mean premium{under} is {worst.mean_premium:.2f}, "
            f"and the Gini coefficient {worst.gini:.3f}."
        )
    return sentences


def _standings(result: Fertility) -> list[str]:
    ranked = [each for each in result.ranked_summaries if each.rank]
    if len(ranked) < 2:
        return []
    best, last, count = ranked[0], ranked[-1], len(result.common_languages)
    keepers = (
        "every tokenizer keeps"
        if len(ranked) == len(result.summaries)
        else f"{len(ranked)} of the tokenizers all keep"
    )
    opening = f"Over the {f'{count} languages' if count > 1 else 'one language'} that {keepers}"
    if last.rank == 1:
        return [f"{opening}, they take equally many tokens."]
    sentences = [
        f"{opening}, {best.tokenizer} takes the fewest tokens, and {last.tokenizer} "
        f"{last.common_token_ratio:.2f} times as many."
    ]
    lowest = min(ranked, key=lambda each: each.common_mean_premium or 0)
    if (lowest.common_mean_premium or 0) < (best.common_mean_premium or 0) and lowest.rank != 1:
        sentences.append(
            f"{lowest.tokenizer} has the lowest mean premium, but only because it spends more on "
            f"{language_name(str(result.reference))}: in all it takes {lowest.common_token_ratio:.2f} times "
            f"the tokens of {best.tokenizer}."
        )
    return sentences


def _tokens_per_word(result: Fertility) -> list[str]:
    kept = [
        row for row in result.rows if row.tokens_per_word and (result.config.include_lossy or not row.lossy)
    ]
    if len(kept) < 2:
        return [
            f"{row.tokenizer} cuts a word into {row.tokens_per_word:.2f} tokens on average." for row in kept
        ]
    kept.sort(key=lambda row: row.tokens_per_word or 0)
    low, high = (
        f"{row.tokens_per_word:.2f} ({row.language_name}, {row.tokenizer})" for row in (kept[0], kept[-1])
    )
    return [f"Tokens per word run from {low} to {high}."]


def _chinese(lab: Lab) -> list[str]:
    gaps = [
        gap
        for gap in lab.chinese
        if gap.gap is not None and (lab.fertility.config.include_lossy or not gap.lossy)
    ]
    if not gaps:
        return []
    gap = max(gaps, key=lambda gap: abs(gap.gap or 0))
    direction = "more" if gap.taiwan_tokens >= gap.mainland_tokens else "fewer"
    return [
        f"Under {gap.tokenizer}, Taiwan Chinese takes {abs(gap.gap or 0):.1%} {direction} tokens than "
        "mainland Chinese: "
        f"{gap.script:+.1%} from the script and {gap.wording:+.1%} from the wording."
    ]


def _losses(result: Fertility) -> list[str]:
    losses = [
        f"{each.tokenizer} in {listed([language_name(code) for code in each.lossy_languages], most=3)}"
        for each in result.summaries
        if each.lossy_languages
    ]
    if not losses:
        return []
    fate = (
        "are ranked and averaged all the same"
        if result.config.include_lossy
        else "are not ranked or averaged"
    )
    sentences = [f"† Text is lost by {'; '.join(losses)}. Such counts can look cheap, and {fate}."]
    if broken := [each.tokenizer for each in result.summaries if result.reference in each.lossy_languages]:
        sentences.append(
            f"The reference itself is lost by {listed(broken)}, so trust none of those premiums."
        )
    return sentences


def _normal_form(result: Fertility) -> list[str]:
    if not (rows := [row for row in result.rows if row.non_nfc_lines and row.tokens]):
        return []
    row = max(rows, key=lambda row: abs(row.nfc_tokens / row.tokens - 1))
    lines = sum({each.language: each.non_nfc_lines for each in rows}.values())
    return [
        f"Text is counted as given, and {lines:,} of its lines are not NFC. NFC would change most for "
        f"{row.language_name} under {row.tokenizer}: from {row.tokens:,} tokens to {row.nfc_tokens:,}."
    ]
