"""`jaxlm prepare`: documents → a token store, with an account of what was dropped."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from jaxlm.cli import text_options as options
from jaxlm.cli.output import JsonFlag, print_json, stdout, table
from jaxlm.cli.text_options import Unit
from jaxlm.errors import UserError
from jaxlm.progress import console

EXAMPLES_SHOWN, LANGUAGES_SHOWN = 12, 40


def command(
    files: options.Files,
    tokenizer: Annotated[str, Option("--tokenizer", "-t", help="bytes, an encoding, a hub id or a path.")],
    out: Annotated[str, Option(help="The store's folder. Run the command again to resume.")],
    template: Annotated[
        str | None, Option(help="Borrow the chat template of this model, or of a .jinja file.")
    ] = None,
    variable: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="A template variable, as in enable_thinking=false."),
    ] = None,
    chat_date: Annotated[
        str | None, Option(metavar="YYYY-MM-DD", help="The day that chat templates print.")
    ] = None,
    test_text: options.TestText = None,
    clean: options.Clean = True,
    filter: options.Filter = True,
    deduplicate: options.Deduplicate = True,
    validation_fraction: options.ValidationFraction = 0.05,
    seed: options.Seed = 0,
    settings: options.Settings = None,
    cleaned: options.Cleaned = None,
    unit: options.TextUnit = Unit.document,
    encoding: options.Encoding = "utf-8",
    format: options.Format = None,
    language: options.Language = None,
    text_field: options.TextField = "text",
    prompt_field: options.PromptField = "prompt",
    response_field: options.ResponseField = "response",
    group_by: options.GroupBy = "language",
    skip_malformed: options.SkipMalformed = False,
    workers: options.Workers = None,
    job: Annotated[
        str | None, Option(metavar="I/N", help="Do share I of N, from 0. A run without --job joins them.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Clean, deduplicate, split and tokenize documents into a token store."""
    from jaxlm.prepare import prepare, prepare_share, read_test_texts
    from jaxlm.tokenizers import load_tokenizer
    from jaxlm.tokenizers.chat_setup import ChatConfig, with_chat

    corpus, config = options.text_configs(locals())
    if "://" in out:
        raise UserError(f"A store is made on a disk. Give --out a folder, and then copy that to {out}.")
    loaded = with_chat(load_tokenizer(tokenizer), ChatConfig.from_options(template, variable))
    pool, test_texts = options.parse_workers(workers), read_test_texts(test_text or (), corpus)
    if job is not None:
        done = prepare_share(
            corpus, config, loaded, out, *_share(job), pool, test_texts=test_texts, cleaned=cleaned
        )
        if json:
            print_json({"files": done})
        else:
            stdout.print(f"Scanned {len(done):,} file(s). When all jobs are done, run this without --job.")
        return
    store = prepare(corpus, config, loaded, out, pool, test_texts=test_texts, cleaned=cleaned)
    if json:
        print_json({"store": str(store.folder), **store.report})
    else:
        _print_report(store.report, store.folder)
    print_remarks(store.report)


def print_remarks(report: dict[str, Any]) -> None:
    """What was passed over or removed, and what looks wrong. A store of version 1 has only the last."""
    from jaxlm.prepare.report import print_skipped

    print_skipped(report)
    if (removed := report.get("test_text")) and removed["bytes"]:
        console.print(
            f"Test text: left out {removed['documents']:,} document(s), and lines of "
            f"{removed['trimmed']:,} long one(s): {removed['bytes']:,} bytes."
        )
    for warning in report["warnings"]:
        console.print(f"Warning: {warning}", style="yellow")


def _share(job: str) -> tuple[int, int]:
    index, _, count = job.partition("/")
    if not (index.isdecimal() and count.isdecimal()):
        raise UserError(f"--job {job} is not of the form I/N. Write 0/8 for the first of eight jobs.")
    return int(index), int(count)


def _print_report(report: dict[str, Any], folder: Path) -> None:
    def share_kept(counts: dict[str, Any]) -> float:
        return counts["bytes_kept"] / max(counts["bytes_read"], 1)

    def row(name: str, counts: dict[str, Any]) -> list[Any]:
        dropped = "\n".join(f"{reason} {count:,}" for reason, count in counts["dropped"].items())
        read, kept = counts["documents_read"], counts["documents_kept"]
        return [name, read, kept, f"{share_kept(counts):.1%}", counts["tokens"], dropped]

    worst_first = sorted(report["languages"].items(), key=lambda item: share_kept(item[1]))
    rows = [row(*item) for item in worst_first[:LANGUAGES_SHOWN]]
    if hidden := len(worst_first) - len(rows):
        rows.append([f"{hidden} more", *[""] * 5])
    columns = ["language", "read", "kept", "bytes kept", "tokens", "dropped"]
    stdout.print(table(columns, [*rows, row("all", report)]))

    examples: dict[tuple[str, str], dict[str, Any]] = {}
    for language, _ in worst_first:
        for example in report["examples"]:
            if example["language"] == language:
                examples.setdefault((example["reason"], language), example)
    if examples:
        stdout.print("\nDropped, for example:", style="bold")
    for (reason, language), example in list(examples.items())[:EXAMPLES_SHOWN]:
        stdout.print(f"{reason}, {language}: {example['source']}:{example['line']}", soft_wrap=True)
        stdout.print("    " + " ".join(example["text"].split()), no_wrap=True, overflow="ellipsis")
    held_out = report["validation_tokens"]
    stdout.print(
        f"\n{report['tokens']:,} tokens, {held_out:,} of them held out, are in {folder}", soft_wrap=True
    )
