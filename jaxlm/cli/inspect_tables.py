"""What `jaxlm inspect` prints."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.table import Table
from rich.text import Text

from jaxlm.cli.output import stdout, table
from jaxlm.errors import UserError

if TYPE_CHECKING:
    from jaxlm.inspect import BatchView, Checkup, Trace
    from jaxlm.inspect.prompt import Candidate

STATUS_STYLES = {"passed": "green", "failed": "bold red", "chosen": "yellow", "untested": "dim"}
SHADES, SHADE_FROM = "·░▒▓█", (0.02, 0.1, 0.25, 0.5)
MOST_TOKENS = 40


def show_batch(view: "BatchView", number: int, start: int | None, length: int) -> None:
    rows, time = view.shape
    row = next(row for row in view.rows if row.row == number)
    if start is None:
        start = max(0, min((row.first_event() or 0) + 1 - length // 2, time - length))
    if start >= time:
        raise UserError(f"A row has {time:,} positions. Give a --start below that.")
    shown = range(start, min(start + length, time))
    stdout.print(
        f"{rows:,} rows of {time:,} tokens hold {view.documents:,} documents or parts of them: "
        f"{view.real_share:.1%} real tokens, {view.scored_share:.1%} scored."
    )
    lines = [
        (
            str(at),
            f"{_visible(row.input_pieces[at])} ({row.inputs[at]})",
            f"{_visible(row.label_pieces[at])} ({row.labels[at]})",
            row.positions[at],
            row.segment_ids[at] or "padding",
            f"{row.weights[at]:g}",
        )
        for at in shown
    ]
    _section(f"Row {row.row}: each input is asked for the token that follows it")
    stdout.print(table(["At", "Input", "Label", "Position", "Segment", "Weight"], lines, labels=3))

    def cells(stretches: Sequence[tuple[int, int]]) -> str:
        return "".join("█" if any(first <= key < stop for first, stop in stretches) else "·" for key in shown)

    grids = []
    for at in shown:
        causal, document = cells(row.causal_mask[at]), cells(row.document_mask[at])
        both = "".join(map(min, causal, document))
        grids.append((str(at), causal, document, both, "█" if row.weights[at] else "·"))
    _section(f"Masks: a line is a query, and the columns are keys {shown[0]} to {shown[-1]}")
    stdout.print(table(["At", "Causal", "Document, padding", "Both: who is read", "Loss"], grids, labels=5))


def show_checkup(checkup: "Checkup") -> None:
    grid = Table.grid(padding=(0, 2))
    for finding in checkup.findings:
        remedy = f"\nRemedy: {finding.remedy}" if finding.remedy else ""
        text = Text.assemble((finding.title, "bold"), "\n", finding.evidence, remedy)
        grid.add_row(Text(finding.status, STATUS_STYLES[finding.status]), text)
    stdout.print(grid)
    failed = [finding.title.lower() for finding in checkup.findings if finding.status == "failed"]
    untested = sum(finding.status == "untested" for finding in checkup.findings)
    verdict = f"Found: {'; '.join(failed)}." if failed else "No mistake found."
    caveat = f" This batch left {untested} of the five untested." if untested else ""
    stdout.print(f"\n{verdict}{caveat}", soft_wrap=True)


def show_trace(trace: "Trace", layer: int | None, head: int | None) -> None:
    import numpy as np

    layers = len(trace.hidden) - 1
    heads = 1 if trace.attention is None else trace.attention.shape[1]
    for name, index, count in ("layer", layer, layers), ("head", head, heads):
        if index is not None and index >= count:
            raise UserError(f"The model has no {name} {index}. Choose from 0 to {count - 1}.")
    shown = range(len(trace.ids))[-MOST_TOKENS:]
    pieces = list(map(_visible, trace.pieces))

    cut = f" (the last {len(shown)}; --html shows all)" if shown[0] else ""
    _section(f"{len(trace.ids):,} tokens{cut}, and their nearest neighbours in the embedding")
    lines = [(str(at), pieces[at], str(trace.ids[at]), _listed(trace.neighbours[at], ".2f")) for at in shown]
    stdout.print(table(["At", "Piece", "Id", "Neighbours, by cosine"], lines, labels=4))

    layer = layers - 1 if layer is None else layer
    if trace.attention is None or not trace.attention[layer].any():
        _section(f"The attention of layer {layer} sows no weights, so there are none to show")
    else:
        weights = trace.attention[layer].mean(axis=0) if head is None else trace.attention[layer, head]
        _section(f"Attention in layer {layer}, {'mean of all heads' if head is None else f'head {head}'}")
        shades, most = np.array(list(SHADES))[np.digitize(weights, SHADE_FROM)], weights.argmax(axis=1)
        shades[weights == 0] = " "
        lines = [
            (str(at), pieces[at], "".join(shades[at, shown]), f"{most[at]} ({weights[at, most[at]]:.0%})")
            for at in shown
        ]
        stdout.print(table(["At", "Query", f"Keys from {shown[0]}", "Reads most"], lines, labels=4))
        legend = "  ".join(
            f"{shade} from {least:.0%}" for shade, least in zip(SHADES[1:], SHADE_FROM, strict=True)
        )
        stdout.print(f"{legend}; blank is exactly 0. Choose with --layer and --head.", style="dim")

    _section("The last token's hidden state, and what the head would make of it")
    states = [
        (name, _listed(guesses[-1:], ".1%"), float(np.linalg.norm(state[-1])), *map(float, state[-1, :3]))
        for name, state, guesses in zip(trace.state_names, trace.hidden, trace.lens, strict=True)
    ]
    stdout.print(table(["After", "Next token", "Norm", "[0]", "[1]", "[2]"], states, labels=2))

    _section("The next token")
    nexts = [(_visible(each.piece), str(each.id), f"{each.score:.2%}") for each in trace.predictions[-1]]
    stdout.print(table(["Piece", "Id", "Probability"], nexts))

    if trace.steps:
        _section(f"Greedy decoding, and the cache in each of the {layers} layers")
        steps = [
            (
                _listed([step.chosen], ".1%"),
                len(step.fed),
                _span(step.cache_lengths),
                _span(step.cache_bytes),
                sum(step.cache_bytes),
            )
            for step in trace.steps
        ]
        stdout.print(table(["Chosen", "Tokens fed", "Cache length", "Bytes a layer", "Bytes in all"], steps))
        stdout.print(f"\nContinuation: {trace.continuation}")


def _section(title: str) -> None:
    stdout.print(f"\n{title}", style="bold")


def _visible(piece: str) -> str:
    return piece.translate({ord(" "): "·", ord("\n"): "↵", ord("\t"): "⇥"})


def _listed(candidates: Sequence["Candidate"], style: str) -> str:
    return "  ".join(f"{_visible(each.piece)} {each.score:{style}}" for each in candidates)


def _span(values: Sequence[int]) -> str:
    return "–".join(f"{value:,}" for value in sorted({min(values), max(values)}))
