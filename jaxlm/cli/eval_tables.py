"""An evaluation's results on the terminal."""

from collections.abc import Mapping
from typing import Any

from jaxlm.cli.blocks import show
from jaxlm.cli.output import stdout
from jaxlm.report.blocks import Block, Text


def print_card(card: Mapping[str, Any]) -> None:
    """The verdicts come last, so that they stay on the screen."""
    from jaxlm.report import card_tables as tables  # these import NumPy, which `--help` does not need
    from jaxlm.report.replies import model_headings, reply_examples
    from jaxlm.report.results import Result

    results, names = list(map(Result.of, card["rows"])), [model["name"] for model in card["models"]]
    blocks: list[Block] = [Text(tables.card_title(card))] if len(names) > 1 else []
    blocks += reply_examples(results, model_headings(names), brief=True)
    blocks += [table for section in tables.card_tables(card, results).values() for table in section]
    for wording in (result for result in results if "terms" in result.details):
        blocks += tables.term_tables(wording, names)
    show(stdout, [*blocks, *tables.notes(results, card["models"]), *tables.verdicts(card, results)])
