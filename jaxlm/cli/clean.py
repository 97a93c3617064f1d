"""`jaxlm clean`: files → cleaned text, with a page that says what was removed."""

from pathlib import Path
from typing import Annotated

from typer import Option

from jaxlm.cli import text_options as options
from jaxlm.cli.output import JsonFlag, print_json, stdout
from jaxlm.cli.prepare import Filters, Keep, Mask, print_remarks, print_report
from jaxlm.cli.text_options import Unit
from jaxlm.errors import UserError


def command(
    files: options.Files,
    out: Annotated[str, Option(metavar="FILE", help="A .jsonl, .jsonl.gz, .jsonl.zst or .parquet file.")],
    keep: Keep = None,
    mask: Mask = None,
    filters: Filters = None,
    test_text: options.TestText = None,
    clean: options.Clean = True,
    filter: options.Filter = True,
    deduplicate: options.Deduplicate = True,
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
    json: JsonFlag = False,
) -> None:
    """Clean, filter and deduplicate documents into JSON Lines or Parquet. It needs no tokenizer."""
    from jaxlm.prepare import read_test_texts, write_cleaned
    from jaxlm.report.cleaning import cleaning_page
    from jaxlm.report.page import is_page, write_page
    from jaxlm.storage import require_own

    corpus, config = options.text_configs(locals())
    if "://" in out:
        raise UserError(f"Cleaned text is written to a disk. Give --out a file, and then copy that to {out}.")
    path = Path(out).expanduser()
    page = Path(f"{path}.html")
    require_own(path.parent, [path.name, page.name], is_page(page))
    pool, test_texts = options.parse_workers(workers), read_test_texts(test_text or (), corpus)
    report = write_cleaned(corpus, config, path, pool, test_texts=test_texts, cleaned=cleaned)
    write_page(page, f"Cleaned text: {path.name}", list(cleaning_page(report)))
    if json:
        print_json({"out": str(path), "page": str(page), **report})
    else:
        print_report(report)
        stdout.print(f"The text is in {path}. Examples of each step are in {page}", soft_wrap=True)
    print_remarks(report)
