"""How a model's replies behave, and the replies of two models side by side."""

from collections.abc import Iterator, Sequence

from jaxlm.report.blocks import Block, Details, Table
from jaxlm.report.results import Result, Row, shown_language

MEASURES = {
    "good": "without a fault",
    "right_language": "in the right language",
    "ends": "that end",
    "loops": "that loop",
    "echoes": "that echo the prompt",
    "belongs": "that fit their prompt",
    "mainland_wording": "with mainland wording",
}
PAIRED_SENTENCES = (
    "The run trained on paired sentences, against the very faults that the measures of replies count. "
    "So good measures do not mean good replies: read some."
)
OPEN_EXAMPLES, SCREEN_CHARACTERS = 3, 160


def model_headings(names: Sequence[str]) -> list[str]:
    """Models' names as headings, which must differ even if a model is set against itself."""
    return [name + " (again)" * (name in names[:index]) for index, name in enumerate(names)]


def measure_name(result: Result) -> str:
    return MEASURES.get(result.metric, result.metric)


def reply_table(results: Sequence[Result], models: Sequence[str]) -> Table:
    """A row for each language and measure. The model that the first is set against stands on the left."""
    rows = []
    for result in (result for result in results if result.kind == "replies"):
        row = {"Language": shown_language(result.language), "Replies": measure_name(result)}
        figures = zip(models, result.scores, strict=False)
        row |= {model: result.number(score.value) for model, score in reversed(list(figures))}
        difference = result.difference
        if difference:
            row |= {
                "Change, 95% interval": result.span(difference.interval, "+"),
                "Verdict": difference.verdict,
            }
        else:
            row["95% interval"] = result.span(result.scores[0].interval)
        rows.append(row)
    return Table(rows, labels=2)


def reply_examples(results: Sequence[Result], models: Sequence[str], brief: bool = False) -> Iterator[Block]:
    """Each language's prompts with the replies and their faults. `brief` gives one, shortened."""
    length, count = (SCREEN_CHARACTERS, 1) if brief else (None, OPEN_EXAMPLES)

    def shortened(text: str) -> str:
        return text if length is None or len(text) <= length else text[:length] + "…"

    def cell(output: Row) -> str:
        return shortened(output["reply"]) + "".join(f"\n[{fault}]" for fault in output["faults"])

    for result in results:
        if result.kind != "replies" or not result.details.get("outputs"):
            continue
        sides = [result.details[key] for key in ("outputs", "against_outputs") if key in result.details]
        rows = [
            {"Prompt": shortened(outputs[0]["prompt"])}
            | {model: cell(output) for model, output in reversed(list(zip(models, outputs, strict=False)))}
            for outputs in zip(*sides, strict=False)
        ]
        yield Table(rows[:count], 3, shown_language(result.language), prose=True)
        rest = rows[count:]
        if rest:
            yield Details(f"{len(rest):,} more", [Table(rest, 3, prose=True)])
