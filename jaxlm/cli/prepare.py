"""`jaxlm prepare`: documents → a token store, with an account of what was dropped."""

from typing import Annotated, Any

from typer import Option

from jaxlm.cli import text_options as options
from jaxlm.cli.output import JsonFlag, print_json, stdout
from jaxlm.cli.text_options import Unit
from jaxlm.errors import UserError
from jaxlm.progress import console

LANGUAGES_SHOWN = 40

Keep = Annotated[
    list[str] | None, Option(metavar="LANGUAGE,…", help="Keep only these languages, as in zh-TW,en.")
]
Mask = Annotated[list[str] | None, Option(metavar="KIND,…", help="Mask personal data: email, phone or id.")]
Filters = Annotated[list[str] | None, Option(metavar="MODULE:OBJECT,…", help="Filters of your own.")]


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
    keep: Keep = None,
    mask: Mask = None,
    filters: Filters = None,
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
    identifier: options.Identifier = None,
    teach: options.Teach = None,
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
        print_report(store.report)
        _print_examples(store.report)
        tokens, held_out = store.report["tokens"], store.report["validation_tokens"]
        stdout.print(
            f"{tokens:,} tokens, {held_out:,} of them held out, are in {store.folder}", soft_wrap=True
        )
    print_remarks(store.report)


def print_report(report: dict[str, Any]) -> None:
    from jaxlm.cli.blocks import show
    from jaxlm.report.cleaning import languages_table, steps_table, summary

    show(stdout, [languages_table(report, LANGUAGES_SHOWN), steps_table(report)])
    stdout.print(summary(report))


def print_remarks(report: dict[str, Any]) -> None:
    """What was passed over or removed, and what looks wrong. A store of version 1 has only the last."""
    from jaxlm.prepare.report import print_skipped

    print_skipped(report)
    removed = report.get("test_text", {}).get("bytes")
    if removed:
        console.print(f"Removed {removed:,} bytes of test text, or of held-out text, from the training text.")
    for warning in report["warnings"]:
        console.print(f"Warning: {warning}", style="yellow")


def _share(job: str) -> tuple[int, int]:
    index, _, count = job.partition("/")
    if not (index.isdecimal() and count.isdecimal()):
        raise UserError(f"--job {job} is not of the form I/N. Write 0/8 for the first of eight jobs.")
    return int(index), int(count)


def _print_examples(report: dict[str, Any]) -> None:
    """One for each reason, from the language that lost the most to it."""
    for reason in report["dropped"]:
        examples = [example for example in report["examples"] if example["reason"] == reason]
        losses = {name: counts["dropped"].get(reason, 0) for name, counts in report["languages"].items()}
        for example in sorted(examples, key=lambda each: -losses[each["language"]])[:1]:
            stdout.print(f"{reason}, for example {example['source']}:{example['line']}", soft_wrap=True)
            stdout.print("    " + " ".join(example["text"].split()), no_wrap=True, overflow="ellipsis")
