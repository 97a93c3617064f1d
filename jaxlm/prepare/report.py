"""What was read, kept and dropped, by language, so that a rule that eats one of them shows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxlm.errors import UserError
from jaxlm.prepare.config import PrepareConfig
from jaxlm.prepare.index import Index
from jaxlm.prepare.parts import LAST_KEPT, Fate, Indices, Kind, Rows
from jaxlm.prepare.split import MOST_OF_A_SMALL_CORPUS
from jaxlm.progress import console

EXAMPLES_EACH, EXAMPLE_CHARACTERS = 3, 200
# Web text loses its copies as a matter of course; only the other rules are suspect.
WARN_ABOVE_SHARE_FILTERED = 0.1
WARN_BELOW_SHARE_KEPT = 0.5


def make_report(
    index: Index, config: PrepareConfig, tokens: Int[np.ndarray, "documents"] | None = None
) -> dict[str, Any]:
    def describe(documents: Indices) -> dict[str, Any]:
        return _counts(index.rows[documents]) | (
            {} if tokens is None else {"tokens": int(tokens[documents].sum())}
        )

    everything = np.arange(len(index.rows))
    languages = index.by_name("language", everything)
    losses = [warning for name, each in languages.items() if (warning := _warning(name, index.rows[each]))]
    held_out = (
        {} if tokens is None else {"validation_tokens": int(tokens[index.having(Fate.VALIDATION)].sum())}
    )
    return {
        **describe(everything),
        **held_out,
        "languages": {name: describe(each) for name, each in languages.items()},
        "warnings": [*losses, *_large_splits(index, config.validation_fraction)],
    }


def require_documents(index: Index) -> None:
    """Refuse a corpus of which nothing is left, and say what took it."""
    if not len(index.rows):
        raise UserError("All the files are empty. Name files that hold text.")
    fates = index.rows["fate"]
    if Fate.TRAIN in fates:
        return _require_pairs_alone(index)
    dropped = _spell(_counts(index.rows)["dropped"])
    if Fate.NOTHING_TO_SCORE in fates:
        raise UserError(
            f"There is nothing to score ({dropped}). A record needs a response or an assistant's turn."
        )
    if Fate.TEST_TEXT in fates:
        remedy = "Text that will be scored is never trained on: train on other text, or score other text."
    elif fates.max() >= Fate.TOO_SHORT:
        remedy = "Turn the filter off to keep them."
    else:
        remedy = "Check the text field."
    raise UserError(f"Every document was dropped ({dropped}). {remedy}")


def _require_pairs_alone(index: Index) -> None:
    rows = index.rows[index.rows["fate"] <= LAST_KEPT]
    is_pair = rows["kind"] == Kind.PREFERENCE
    if is_pair.any() and not is_pair.all():
        pair, other = (
            f"{index.names[row['source']]}, line {row['line']}"
            for row in (rows[is_pair][0], rows[~is_pair][0])
        )
        raise UserError(
            f"{pair} has a chosen and a rejected reply, and {other} has not. "
            "Prepare preferences apart from other text."
        )


def _counts(rows: Rows) -> dict[str, Any]:
    """Pieces count towards what is stored, and the documents that they came from towards the rest."""
    read = rows[~rows["is_piece"]]
    counts = np.bincount(read["fate"], minlength=len(Fate))
    return {
        "documents_read": len(read),
        "documents_kept": int(counts[: LAST_KEPT + 1].sum()),
        "validation_documents": int(np.count_nonzero(rows["fate"] == Fate.VALIDATION)),
        "bytes_read": int(read["bytes"][read["fate"] != Fate.MALFORMED].sum()),
        "bytes_kept": int(rows["bytes"][rows["fate"] <= Fate.VALIDATION].sum()),
        "dropped": {
            fate.name.lower(): int(counts[fate]) for fate in Fate if fate > LAST_KEPT and counts[fate]
        },
        "test_text": {
            "documents": int(counts[Fate.TEST_TEXT]),
            "trimmed": int(np.count_nonzero(read["test_bytes"][read["fate"] == Fate.REPLACED])),
            "bytes": int(read["test_bytes"].sum()),
        },
    }


def _warning(language: str, rows: Rows) -> str | None:
    counts, fates = _counts(rows), rows["fate"]
    filtered = rows["bytes"][(fates >= Fate.TOO_SHORT) & (fates < Fate.EXACT_DUPLICATE)].sum()
    read, kept = counts["bytes_read"], counts["bytes_kept"]
    if filtered > WARN_ABOVE_SHARE_FILTERED * read or kept < WARN_BELOW_SHARE_KEPT * read:
        causes = counts["dropped"] | ({"trimmed": n} if (n := counts["test_text"]["trimmed"]) else {})
        return f"{language} keeps only {kept / read:.0%} of its bytes ({_spell(causes)})."
    if Fate.MALFORMED in fates:
        return f"{language} had {counts['dropped']['malformed']:,} malformed record(s), which were skipped."
    return None


def _large_splits(index: Index, fraction: float) -> Iterator[str]:
    """Whole documents are held out, so of two short ones one is."""
    fates, sizes = index.rows["fate"], index.rows["bytes"]
    for name, documents in index.by_name("group", np.flatnonzero(fates <= Fate.VALIDATION)).items():
        share = sizes[documents[fates[documents] == Fate.VALIDATION]].sum() / sizes[documents].sum()
        if share > fraction + 1.25 * MOST_OF_A_SMALL_CORPUS:
            yield (
                f"{name} holds out {share:.0%} of its bytes, since it has only {len(documents):,} documents. "
                "To train on more, read text files by lines or paragraphs (unit)."
            )


def _spell(dropped: dict[str, int]) -> str:
    return ", ".join(f"{reason}: {count:,}" for reason, count in dropped.items())


def find_examples(index: Index) -> list[dict[str, Any]]:
    """The first few documents that each rule took from each language."""
    chosen = sorted(
        document
        for fate in Fate
        if fate > LAST_KEPT
        for documents in index.by_name("language", index.having(fate)).values()
        for document in documents[:EXAMPLES_EACH]
    )
    return [example(index, *each) for each in zip(chosen, index.texts(np.array(chosen, int)), strict=True)]


def example(index: Index, document: int, text: str) -> dict[str, Any]:
    row = index.rows[document]
    return {
        "reason": Fate(row["fate"]).name.lower(),
        "language": index.names[row["language"]],
        "source": index.names[row["source"]],
        "line": int(row["line"]),
        "text": text[:EXAMPLE_CHARACTERS],
    }


def print_skipped(report: dict[str, Any], most: int = 10) -> None:
    """The files that were left out, and what was passed over in the others."""
    skipped = [f"Skipped {name}: {reason}" for name, reason in report.get("skipped", {}).items()]
    remarks = [*skipped, *report.get("notes", ())]
    for remark in remarks[:most]:
        console.print(remark)
    if len(remarks) > most:
        console.print(f"`jaxlm prepare --json` lists {len(remarks) - most:,} more.")
