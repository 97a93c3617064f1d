"""An evaluation's results on the terminal."""

from collections.abc import Mapping
from typing import Any

from jaxlm.cli.blocks import show
from jaxlm.cli.output import stdout
from jaxlm.report.blocks import Block, Text


def print_card(card: Mapping[str, Any]) -> None:
    """The verdicts come last, so that they stay on the screen."""
    from jaxlm.report import card_tables as tables  # these import NumPy, which `--help` does not need
    from jaxlm.report.replies import model_headings, reply_examples, reply_table
    from jaxlm.report.results import Result

    results, names = list(map(Result.of, card["rows"])), [model["name"] for model in card["models"]]
    blocks: list[Block] = [Text(" against ".join(names[:2]))] if len(names) > 1 else []
    blocks.append(tables.ranking_table(card.get("ranking", ())))
    blocks += [tables.text_table(results)] if len(names) <= 2 else []
    blocks.append(tables.task_table(results))
    for wording in (result for result in results if "terms" in result.details):
        blocks += tables.term_tables(wording, names)
    headings = model_headings(names)
    blocks += [*reply_examples(results, headings, brief=True), reply_table(results, headings)]
    show(stdout, [*blocks, *tables.notes(results, card["models"]), *tables.verdicts(results)])
