"""The report: what was read, kept and dropped. It is by language, to show a rule that is unfair to one."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxlm.errors import UserError
from jaxlm.languages import UNKNOWN_LANGUAGE, is_kept, require_script
from jaxlm.prepare.config import PrepareConfig
from jaxlm.prepare.filters.protocol import EXAMPLE_CHARACTERS, EXAMPLES_EACH
from jaxlm.prepare.index import Index
from jaxlm.prepare.parts import LAST_KEPT, Indices, Kind, Outcome
from jaxlm.prepare.scan import OTHER_LANGUAGE, WRONG_SCRIPT
from jaxlm.prepare.split import MOST_OF_A_SMALL_CORPUS
from jaxlm.progress import console

# Web text loses its duplicates as a matter of course, so only filters count towards the first limit.
WARN_ABOVE_SHARE_FILTERED = 0.1
WARN_BELOW_SHARE_KEPT = 0.5
WARN_ABOVE_SHARE_UNSURE = 0.02
LARGEST_SHOWN = 10


def make_report(
    index: Index, config: PrepareConfig, tokens: Int[np.ndarray, "documents"] | None = None
) -> dict[str, Any]:
    def describe(documents: Indices) -> dict[str, Any]:
        return _counts(index, documents) | (
            {} if tokens is None else {"tokens": int(tokens[documents].sum())}
        )

    everything = np.arange(len(index.rows))
    languages = index.by_name("language", everything)
    wanted = {name: each for name, each in languages.items() if not config.keep or is_kept(name, config.keep)}
    losses = filter(None, (_warning(name, _counts(index, each)) for name, each in wanted.items()))
    held_out = (
        {} if tokens is None else {"validation_tokens": int(tokens[index.having(Outcome.VALIDATION)].sum())}
    )
    return {
        **describe(everything),
        **held_out,
        "languages": {name: describe(each) for name, each in languages.items()},
        "warnings": [
            *losses,
            *_keep_warnings(index, config.keep),
            *_large_splits(index, config.validation_fraction),
        ],
    }


def require_documents(index: Index) -> None:
    """Refuse a corpus of which nothing is left, and say what took it."""
    if not len(index.rows):
        raise UserError("All the files are empty. Name files that hold text.")
    _require_true_labels(index)
    if Outcome.TRAIN in index.rows["outcome"]:
        return _require_pairs_alone(index)
    everything = np.arange(len(index.rows))
    dropped = _counts(index, everything)["dropped"]
    if "nothing_to_score" in dropped:
        raise UserError(
            f"There is nothing to score ({_spell(dropped)}). "
            "A record needs a response or an assistant's turn."
        )
    if "test_text" in dropped:
        remedy = "Text that will be scored is never trained on: train on other text, or score other text."
    elif OTHER_LANGUAGE in dropped:
        found = ", ".join(list(index.by_name("language", everything))[:20])
        remedy = f"The text is in {found}. Keep one of these, or state its language."
    elif dropped.keys() <= {"empty", "malformed"}:
        remedy = "Check the text field."
    else:
        remedy = "Turn the filter off to keep them."
    raise UserError(f"Every document was dropped ({_spell(dropped)}). {remedy}")


def _require_true_labels(index: Index) -> None:
    """A few pages in another script are dropped. If they are most of a large language, its label is wrong."""
    sizes, wrong = index.rows["bytes"], _by_reason(index, index.having(Outcome.FILTERED)).get(WRONG_SCRIPT)
    for language, documents in index.by_name("language", wrong).items() if wrong is not None else ():
        is_own = index.rows["language"] == index.rows["language"][documents[0]]
        if sizes[documents].sum() > max(sizes[is_own].sum() / 2, sizes.sum() / 10):
            source = index.names[index.rows["source"][documents[0]]]
            require_script(language, next(index.texts(documents[:1])), source)


def _require_pairs_alone(index: Index) -> None:
    rows = index.rows[index.rows["outcome"] <= LAST_KEPT]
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


def _by_reason(index: Index, documents: Indices) -> dict[str, Indices]:
    """Those of the documents that were dropped, by the name of the reason."""
    outcomes, groups = index.rows["outcome"][documents], dict[str, Indices]()
    for outcome in list(Outcome)[LAST_KEPT + 1 :]:
        own = documents[outcomes == outcome]
        named = index.by_name("reason", own) if outcome == Outcome.FILTERED else {outcome.name.lower(): own}
        for name, each in named.items():  # a user's filter may give one of jaxlm's reasons
            groups[name] = np.union1d(groups[name], each) if name in groups else each
    return {name: each for name, each in groups.items() if len(each)}


def _counts(index: Index, documents: Indices) -> dict[str, Any]:
    """Pieces count towards what is stored, and the documents that they came from towards the rest."""
    rows = index.rows[documents]
    read, dropped = rows[~rows["is_piece"]], _by_reason(index, documents[~rows["is_piece"]])
    counts, sound = (
        np.bincount(read["outcome"], minlength=len(Outcome)),
        read[read["outcome"] != Outcome.MALFORMED],
    )
    return {
        "documents_read": len(read),
        "documents_kept": int(counts[: LAST_KEPT + 1].sum()),
        "validation_documents": int(np.count_nonzero(rows["outcome"] == Outcome.VALIDATION)),
        "bytes_read": int(sound["bytes"].sum()) + int(sound["lost_bytes"].sum()),
        "bytes_kept": int(rows["bytes"][rows["outcome"] <= Outcome.VALIDATION].sum()),
        "bytes_edited_out": int(sound["lost_bytes"].sum()),
        "dropped": {name: len(each) for name, each in dropped.items()},
        "dropped_bytes": {name: int(index.rows["bytes"][each].sum()) for name, each in dropped.items()},
        "test_text": {
            "documents": int(counts[Outcome.TEST_TEXT]),
            "trimmed": int(np.count_nonzero(read["test_bytes"][read["outcome"] == Outcome.REPLACED])),
            "bytes": int(rows["test_bytes"].sum()),
        },
    }


def _warning(language: str, counts: dict[str, Any]) -> str | None:
    expected = ("malformed", "empty", "nothing_to_score", "exact_duplicate", "near_duplicate", "test_text")
    filtered = sum(size for reason, size in counts["dropped_bytes"].items() if reason not in expected)
    read, kept, edited_out = counts["bytes_read"], counts["bytes_kept"], counts["bytes_edited_out"]
    if filtered + edited_out > WARN_ABOVE_SHARE_FILTERED * read or kept < WARN_BELOW_SHARE_KEPT * read:
        others = {"trimmed": counts["test_text"]["trimmed"], "bytes edited out": max(0, edited_out)}
        causes = counts["dropped"] | {name: count for name, count in others.items() if count}
        return f"{language} keeps only {kept / read:.0%} of its bytes ({_spell(causes)})."
    if "malformed" in counts["dropped"]:
        return f"{language} had {counts['dropped']['malformed']:,} malformed record(s), which were skipped."
    return None


def _keep_warnings(index: Index, keep: Sequence[str]) -> Iterator[str]:
    """For a language to keep that is absent, and for much text dropped only for being unidentified."""
    languages = index.by_name("language", np.arange(len(index.rows))) if keep else {}
    for name in keep:
        if not any(is_kept(language, [name]) for language in languages):
            yield f"No text is in {name}, which is to be kept."
    none = np.zeros(0, int)
    unsure = _by_reason(index, languages.get(UNKNOWN_LANGUAGE, none)).get(OTHER_LANGUAGE, none)
    if index.rows["bytes"][unsure].sum() > WARN_ABOVE_SHARE_UNSURE * index.rows["bytes"].sum():
        yield f"{len(unsure):,} documents went because their language is unsure. To keep them, also keep und."


def _large_splits(index: Index, fraction: float) -> Iterator[str]:
    """Warnings for languages with so few documents that whole ones make a large validation split."""
    outcomes, sizes = index.rows["outcome"], index.rows["bytes"]
    for name, documents in index.by_name("group", np.flatnonzero(outcomes <= Outcome.VALIDATION)).items():
        share = sizes[documents[outcomes[documents] == Outcome.VALIDATION]].sum() / sizes[documents].sum()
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
        for dropped in _by_reason(index, np.arange(len(index.rows))).values()
        for documents in index.by_name("language", dropped).values()
        for document in documents[:EXAMPLES_EACH]
    )
    return [example(index, *each) for each in zip(chosen, index.texts(np.array(chosen, int)), strict=True)]


def describe_contents(index: Index) -> dict[str, Any]:
    """The largest `sources` of what was kept, and `kept_examples` from across the largest languages."""
    kept, sizes = np.flatnonzero(index.rows["outcome"] <= Outcome.VALIDATION), index.rows["bytes"]

    def largest(column: str) -> dict[str, Indices]:
        groups = sorted(index.by_name(column, kept).items(), key=lambda item: -int(sizes[item[1]].sum()))
        return dict(groups[:LARGEST_SHOWN])

    spread = [
        each[np.linspace(0, len(each) - 1, EXAMPLES_EACH).astype(int)]
        for each in largest("language").values()
    ]
    chosen = np.unique(np.concatenate(spread))
    return {
        "sources": {
            name: {"documents_kept": len(each), "bytes_kept": int(sizes[each].sum())}
            for name, each in largest("source").items()
        },
        "kept_examples": [example(index, *each) for each in zip(chosen, index.texts(chosen), strict=True)],
    }


def example(index: Index, document: int, text: str) -> dict[str, Any]:
    row = index.rows[document]
    return {
        "reason": index.names[row["reason"]] or Outcome(row["outcome"]).name.lower(),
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
        console.print(f"--json lists {len(remarks) - most:,} more.")
