"""A study's tables, with their cells as the page and LaTeX show them."""

from statistics import median

from matplotlib.ticker import EngFormatter

from jaxlm.report.blocks import signed
from jaxlm.report.study_results import AVERAGE, Panel, Row, StudyResults, Tested, name_of
from jaxlm.report.study_statistics import Estimate
from jaxlm.report.study_tasks import TaskResults, task_name
from jaxlm.report.tables import Rows

Cells = list[dict[str, str]]
MARKS = {"not shown": "†", "untested": "‡", "unchanged": "="}


def summary_table(results: StudyResults) -> Cells:
    return [
        {
            results.noun.title(): arm,
            "Premium": f"{results.mean_cost(arm, 'premium'):.2f}",
            "Most ÷ fewest tokens": f"{results.token_gap(arm):.2f}",
            "Bits/sentence": f"{results.main.bits_per_sentence(arm):.1f}",
            **_changes(results, arm, AVERAGE),
            "Cache, KiB": f"{results.mean_cost(arm, 'kv_bytes_per_sentence') / 1024:,.1f}",
            "Decode, ms": f"{results.mean_cost(arm, 'decode_seconds_per_sentence') * 1000:,.1f}",
        }
        for arm in results.main.arms
    ]


def language_table(results: StudyResults) -> Cells:
    def cell(row: Row, key: str, style: str, scale: float = 1) -> str:
        if row.get(key) is None:
            return "–"
        deviation = row.get(f"{key}_deviation")
        return f"{row[key] * scale:{style}}" + ("" if deviation is None else f" ± {deviation:{style}}")

    return [
        {
            "Language": row["language_name"],
            results.noun.title(): row["tokenizer"],
            "Premium": cell(row, "premium", ".2f"),
            "Held-out bits/B": cell(row, "held_out_bits_per_byte", ".3f"),
            "Bits/sentence": cell(row, "bits_per_sentence", ".1f"),
            **_changes(results, row["tokenizer"], row["language"]),
            "Cache, KiB": cell(row, "kv_bytes_per_sentence", ",.1f", 1 / 1024),
            "Decode, ms": cell(row, "decode_seconds_per_sentence", ",.1f", 1000),
        }
        for row in results.main.rows()
    ]


def size_table(results: StudyResults) -> Cells:
    return [
        {
            "Language": name_of(language),
            results.noun.title(): arm,
            **{
                f"{panel.parameters:,} ({panel.size})": _marked(panel.changes[arm, language])
                for panel in results.sizes
            },
            "Per doubling": _marked(results.trends[arm, language]),
            "The gap": results.gap_with_size(arm, language),
        }
        for language in [AVERAGE, *results.languages]
        for arm in results.main.compared
        if results.trends
    ]


def power_table(results: StudyResults) -> Cells:
    def row(panel: Panel) -> dict[str, str]:
        margins = [each.estimate.margin() for each in panel.by_language()]
        smallest = [each.detectable for each in panel.by_language()]
        return {
            "Size": panel.size,
            "Equal": panel.budget,
            "Seeds": str(len(panel.seeds)),
            "Comparisons": str(len(panel.changes)),
            "Median margin": f"{median(margins):.2%}",
            "Widest margin": f"{max(margins):.2%}",
            "Detectable, median": f"{median(smallest):.1%}",
            "Detectable, worst": f"{max(smallest):.1%}",
        }

    return [row(panel) for panel in results.panels if len(panel.seeds) > 1]


def task_table(tasks: TaskResults) -> Cells:
    def style(row: Row) -> str:
        return ".1%" if row["metric"].startswith("acc") else ".3g"

    return [
        {
            "Task": task_name(row["task"], row["language"]),
            "Metric": row["metric"],
            tasks.panel.study.noun.title(): row["tokenizer"],
            "Score": f"{row['value']:{style(row)}}",
            "Chance": "–" if row["chance"] is None else f"{row['chance']:{style(row)}}",
            "Difference": _marked(change, style(row)),
        }
        for row, change in zip(tasks.rows, tasks.changes, strict=True)
    ]


def budget_table(results: StudyResults) -> Cells:
    return [
        {
            "Size": panel.size,
            "Equal": panel.budget,
            results.noun.title(): name,
            "Entries": f"{arm['vocab_size']:,}",
            "Parameters": f"{arm['parameters']:,}",
            "Without embedding": f"{arm['parameters'] - arm['embedding_parameters']:,}",
            "Rate": ", ".join(f"{rate:.2g}" for rate in arm["learning_rates"]) or "–",
            "Steps": f"{arm['steps']:,}",
            "Text": _rounded(arm["text_bytes"], "B"),
            "Compute": _rounded(arm["flops"], "FLOP"),
            "Most epochs": f"{arm['most_epochs']:.2f}",
        }
        for panel in results.panels
        for name, arm in panel.arms.items()
    ]


def without_repeats(table: Rows, column: str) -> Rows:
    """Blank each cell of `column` that repeats the one above it."""
    above = [None, *(row[column] for row in table)]
    return [
        {**row, column: ""} if row[column] == last else row for row, last in zip(table, above, strict=False)
    ]


def _changes(results: StudyResults, arm: str, language: str | None) -> dict[str, str]:
    return {
        f"Change, equal {panel.budget}": _marked(panel.changes.get((arm, language)))
        for panel in results.budgets
    }


def _marked(tested: Tested | None, style: str = ".1%") -> str:
    if tested is None:
        return "–"
    return with_margin(tested.estimate, style) + MARKS.get(tested.verdict, "")


def with_margin(estimate: Estimate, style: str = ".1%") -> str:
    return signed(estimate.value, style) + (f" ± {estimate.margin():{style}}" if estimate.is_tested else "")


def _rounded(amount: float, unit: str) -> str:
    return EngFormatter(unit)(float(f"{amount:.3g}"))
