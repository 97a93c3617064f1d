"""The report of a cleaning: what is in the corpus, what each step removed, and examples of each."""

from collections.abc import Iterator
from typing import Any

from jaxlm.languages import UNKNOWN_LANGUAGE, language_name
from jaxlm.report.blocks import Block, Details, Heading, Table, Text

Report = dict[str, Any]
EXAMPLES_SHOWN = 8

EDITS = {
    "mojibake": "Text in the wrong encoding, repaired",
    "markup": "Tags and character references",
    "mask": "Personal data, masked",
    "boilerplate": "Lines that recur across pages",
}
DROPS = {
    "malformed": "Records that could not be read",
    "boilerplate": "Nothing but lines that recur across pages",
    "empty": "Nothing but spaces",
    "nothing_to_score": "Chats and prompts without a reply",
    "other_language": "Not in a language to keep",
    "too_short": "Shorter than min_bytes",
    "garbled": "Replacement and private-use characters",
    "mojibake": "Text in the wrong encoding, beyond repair",
    "few_letters": "Mostly digits and signs",
    "repetitive": "The same text over and over",
    "error_page": "Error messages and bot checks",
    "spam": "Advertisements, stuffed keywords and lists of links",
    "wrong_script": "In a script that their label contradicts",
    "exact_duplicate": "Equal to an earlier document",
    "near_duplicate": "Nearly equal to a document that was kept",
    "test_text": "Test text, or held-out text",
}


def cleaning_page(report: Report) -> Iterator[Block]:
    yield Text(summary(report), "lead")
    yield from (Text(warning, "caution") for warning in report["warnings"])
    yield Heading("What is in the corpus")
    yield languages_table(report)
    sources = [
        {
            "Largest sources": name,
            "Documents kept": counts["documents_kept"],
            "Size": _size(counts["bytes_kept"]),
        }
        for name, counts in report["sources"].items()
    ]
    yield Table(sources if len(sources) > 1 else [])
    yield Details("Documents that were kept", [_examples(report["kept_examples"], text="Text")])

    yield Heading("What each step removed")
    yield steps_table(report, explained=True)
    for name, edits in report["edited"].items():
        is_removal = not any(example["after"] for example in edits["examples"])
        columns = {"before": "Removed"} if is_removal else {"before": "Before", "after": "After"}
        yield Details(
            f"Edited: {name}",
            [_examples(edits["examples"], **({"after": "Masked"} if name == "mask" else columns))],
        )
    for reason in report["dropped"]:
        examples = [example for example in report["examples"] if example["reason"] == reason]
        yield Details(f"Dropped: {reason}", [_examples(examples[:EXAMPLES_SHOWN], text="Text")])

    if report["skipped"] or report["notes"]:
        yield Heading("What was not read")
        yield Table([{"File": name, "Why": why} for name, why in report["skipped"].items()], labels=2)
        yield from map(Text, report["notes"])


def summary(report: Report) -> str:
    return (
        f"Kept {report['documents_kept']:,} of {report['documents_read']:,} documents, and "
        f"{_size(report['bytes_kept'])} of {_size(report['bytes_read'])} ({_share_kept(report):.1%})."
    )


def languages_table(report: Report, most: int | None = None) -> Table:
    """The largest languages first. A store's report has tokens too."""

    def row(code: str, counts: Report) -> dict[str, Any]:
        return {
            "Language": "Not identified" if code == UNKNOWN_LANGUAGE else language_name(code),
            "Code": code,
            "Read": counts["documents_read"],
            "Kept": counts["documents_kept"],
            "Size kept": _size(counts["bytes_kept"]),
            "Of its bytes": f"{_share_kept(counts):.1%}",
        } | ({"Tokens": counts["tokens"]} if "tokens" in counts else {})

    languages = sorted(report["languages"].items(), key=lambda item: -item[1]["bytes_read"])
    title = f"The {most} largest of {len(languages)} languages" if most and len(languages) > most else None
    return Table([row(*language) for language in languages[:most]], labels=2, title=title)


def steps_table(report: Report, explained: bool = False) -> Table:
    """A store of an earlier release has counted only the documents that it dropped."""

    def row(name: str, action: str, meaning: str, documents: int, size: int | None) -> dict[str, Any]:
        return {
            "Step": name,
            "Action": action,
            **({"What": meaning} if explained else {}),
            "Documents": documents,
            "Bytes removed": size,
            "Of all bytes": size and f"{size / max(report['bytes_read'], 1):.2%}",
        }

    meanings = EDITS | {"spam": "Lines of spam"}
    edited = [
        row(name, "edited", meanings.get(name, "Your filter"), edits["documents"], edits["bytes"])
        for name, edits in report.get("edited", {}).items()
    ]
    dropped = [
        row(name, "dropped", DROPS.get(name, "Your filter"), count, report.get("dropped_bytes", {}).get(name))
        for name, count in report["dropped"].items()
    ]
    return Table(edited + dropped, labels=2 + explained)


def _examples(examples: list[dict[str, Any]], **columns: str) -> Table:
    rows = [
        {"Where": f"{example['source'].rpartition('/')[2]}:{example['line']}"}
        | ({"Language": example["language"]} if "language" in example else {})
        | {heading: example[key] for key, heading in columns.items()}
        for example in examples
    ]
    return Table(rows, labels=3, prose=True)


def _share_kept(counts: Report) -> float:
    return counts["bytes_kept"] / max(counts["bytes_read"], 1)


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"
