"""A fertility result's tables and notes, for the terminal, the page and LaTeX."""

from statistics import fmean

from jaxlm.corpus import NAMED_CORPORA
from jaxlm.corpus.columns import Selection, listed
from jaxlm.fertility import Fertility, Lab, Row
from jaxlm.languages import language_name
from jaxlm.report.blocks import Block, Table, Text, signed
from jaxlm.report.tables import Rows

SCREEN_LANGUAGES, SCREEN_TOKENIZERS = 14, 6
# Widely spoken, and between them the major scripts.
FAMILIAR = (
    *("zho_Hant", "zho_Hans", "spa_Latn", "hin_Deva", "arb_Arab", "tha_Thai", "amh_Ethi", "jpn_Jpan"),
    *("rus_Cyrl", "swh_Latn", "ben_Beng", "tur_Latn", "kor_Hang", "vie_Latn", "tam_Taml", "mya_Mymr"),
    *("deu_Latn", "yor_Latn", "ind_Latn", "khm_Khmr", "ell_Grek", "bod_Tibt"),
)


def headline(result: Fertility) -> tuple[str, str]:
    """The main metric: its field of `Row`, and its title."""
    if result.reference is None:
        return "tokens_per_word", "Tokens per word"
    return "premium", f"Premium: tokens for the same text, relative to {language_name(result.reference)}"


def representative_languages(result: Fertility, most: int) -> list[str]:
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
    """The languages that the main figure shows, in the config's order."""
    config, measured = result.config, list(dict.fromkeys(row.language for row in result.rows))
    chosen = representative_languages(result, most)
    if config.figure_languages:
        chosen = measured = Selection.of(config.figure_languages).among(measured, result.corpus)
    match config.figure_order or ("given" if config.figure_languages else "cost"):
        case "name":
            return sorted(chosen, key=language_name)
        case "given":
            return sorted(chosen, key=measured.index)
    return sorted(chosen, key=representative_languages(result, len(result.rows)).index)


def screen_blocks(lab: Lab) -> list[Block]:
    """The summary that `jaxlm fertility` prints."""
    result = lab.fertility
    metric, title = headline(result)
    languages = representative_languages(result, SCREEN_LANGUAGES)
    names = [summary.tokenizer for summary in result.summaries]

    def cells(language: str) -> dict[str, object]:
        rows = [result.row(name, language) for name in names[:SCREEN_TOKENIZERS]]
        first, figures = rows[0], {row.tokenizer: _figure(row, metric, len(names) == 1) for row in rows}
        sizes = {"Tokens": first.tokens, "Words": first.words, "Per word": first.tokens_per_word}
        return {"Language": first.language_name, **figures, **(sizes if len(names) == 1 else {})}

    if (total := len(result.rows) // len(names)) > len(languages):
        title += f", in {len(languages)} of {total} languages"
    if len(names) > SCREEN_TOKENIZERS:
        title += f", for {SCREEN_TOKENIZERS} of {len(names)} tokenizers"
    ranking = [
        {
            "Tokenizer": each.tokenizer,
            "Tokens for the same text": each.common_tokens,
            "Against the fewest": each.common_token_ratio,
            "Mean premium": each.common_mean_premium,
        }
        for each in result.ranked_summaries
    ]
    tables = [Table(list(map(cells, languages))), Table(ranking if len(names) > 1 else [])]
    return [Text(title, "lead"), *tables, chinese_table(lab), *highest_premium(result), *notes(lab)]


def highest_premium(result: Fertility) -> list[Text]:
    """The one finding that leads a report, if some language costs more than the reference."""
    ranked = [each for each in result.summaries if (each.max_premium or 0) > 1]
    if not ranked:
        return []
    worst = max(ranked, key=lambda each: each.max_premium or 0)
    row = result.row(worst.tokenizer, str(worst.costliest_language))
    reference = language_name(str(result.reference))
    text = f"{row.language_name} pays most: under {row.tokenizer}, {row.premium:.2f} times the tokens of "
    return [Text(f"{text}{reference}.", "lead")]


def notes(lab: Lab) -> list[Text]:
    """What a reader must know before using the figures."""
    result, found = lab.fertility, []
    lossy = [each for each in result.summaries if each.lossy_languages]
    if lossy:
        losses = "; ".join(
            f"{each.tokenizer} in {listed(list(map(language_name, each.lossy_languages)), most=3)}"
            for each in lossy
        )
        treatment = "are" if result.config.include_lossy else "are not"
        found.append(f"† Text is lost by {losses}. Such counts can look cheap, and {treatment} ranked.")
    broken = [each.tokenizer for each in lossy if result.reference in each.lossy_languages]
    if broken:
        found.append(f"The reference itself is lost by {listed(broken)}, so trust none of those premiums.")
    rows = [row for row in result.rows if row.non_nfc_lines and row.tokens]
    if rows:
        row = max(rows, key=lambda row: abs(row.nfc_tokens / row.tokens - 1))
        lines = sum({each.language: each.non_nfc_lines for each in rows}.values())
        found.append(
            f"Text is counted as given, and {lines:,} of its lines are not NFC. NFC would change most for "
            f"{row.language_name} under {row.tokenizer}: from {row.tokens:,} tokens to {row.nfc_tokens:,}."
        )
    found += result.notes
    if lab.unreachable:
        found.append(f"Left out, because they could not be loaded: {', '.join(lab.unreachable)}.")
    corpus = NAMED_CORPORA.get(result.corpus.partition(":")[0])
    if corpus:
        found.append(f"Text: {corpus.credit}")
    return [Text(text, "note") for text in found]


def chinese_table(lab: Lab, intervals: bool = False) -> Table:
    def cell(gap: object, part: str) -> str | None:
        value, low, high = (getattr(gap, part + end) for end in ("", "_low", "_high"))
        if value is None:
            return None
        return signed(value) + (
            f" ({signed(low)} to {signed(high)})" if intervals and low is not None else ""
        )

    rows = [
        {"Tokenizer": gap.tokenizer + " †" * gap.lossy}
        | {"Taiwan tokens": gap.taiwan_tokens, "Mainland tokens": gap.mainland_tokens}
        | {part.title(): cell(gap, part) for part in ("gap", "script", "wording")}
        for gap in lab.chinese
    ]
    return Table(rows, title="Taiwan Chinese against mainland Chinese")


def language_table(result: Fertility) -> Rows:
    metric, _ = headline(result)
    table: dict[str, dict[str, str]] = {}
    for row in result.rows:
        table.setdefault(row.language, {"Language": row.language_name})[row.tokenizer] = _figure(row, metric)
    return list(table.values())


def summary_table(result: Fertility) -> Rows:
    """Tokenizers, from the fewest tokens. The first columns count only the languages that all keep."""
    table, common = [], len(result.common_languages)
    for each in result.ranked_summaries:
        ratio = each.common_token_ratio, each.common_token_ratio_low, each.common_token_ratio_high
        row = {
            "Tokenizer": each.tokenizer,
            f"Tokens in the common {common}": each.common_tokens or "–",
            "Against the fewest": _with_interval(*ratio),
        }
        if result.reference:
            row[f"Premium in the common {common}"] = _with_interval(each.common_mean_premium)
        row |= {"Languages": each.languages, "Lossy": len(each.lossy_languages)}
        if result.reference:
            row |= {
                "Mean premium": _with_interval(
                    each.mean_premium, each.mean_premium_low, each.mean_premium_high
                ),
                "Highest": _with_interval(each.max_premium),
                "Gini": _with_interval(each.gini, each.gini_low, each.gini_high, digits=3),
            }
        table.append(row | {"Vocabulary": each.vocab_size, "In use": each.vocabulary_used})
    return table


def _figure(row: Row, metric: str, interval: bool = True) -> str:
    ends = (row.premium_low, row.premium_high) if interval else ()
    return _with_interval(getattr(row, metric), *ends) + "†" * row.lossy


def _with_interval(
    value: float | None, low: float | None = None, high: float | None = None, digits: int = 2
) -> str:
    if value is None:
        return "–"
    return f"{value:.{digits}f}" + ("" if low == high else f" ({low:.{digits}f}–{high:.{digits}f})")
