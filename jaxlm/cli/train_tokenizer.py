"""`jaxlm train-tokenizer`: text → a new tokenizer, or an old one with more entries."""

from pathlib import Path
from typing import Annotated

from typer import Option

from jaxlm.cli import text_options as options
from jaxlm.cli.output import JsonFlag, print_json, stdout
from jaxlm.cli.prepare import print_remarks
from jaxlm.cli.text_options import Unit
from jaxlm.errors import UserError
from jaxlm.progress import console


def command(
    files: options.Files,
    out: Annotated[Path, Option(help="A new or empty folder, which then serves as a TOKENIZER.")],
    kind: Annotated[
        str | None,
        Option(
            help="bpe, superbpe, char-bpe, parity-bpe, parity-superbpe, unigram, wordpiece, word or char."
        ),
    ] = None,
    extend: Annotated[
        str | None, Option(metavar="TOKENIZER", help="Keep this BPE's ids and learn further merges.")
    ] = None,
    vocab_size: Annotated[
        str | None,
        Option(
            metavar="N", help="Entries in all, with the base's and control tokens. Or auto, with --extend."
        ),
    ] = None,
    min_count: Annotated[
        int | None, Option(help="With auto: keep entries that occur this often in the text.")
    ] = None,
    pattern: Annotated[
        str | None,
        Option(help="How text is cut into words: qwen35 (default), deepseek-v3, bloom or joiners."),
    ] = None,
    word_share: Annotated[
        float | None, Option(help="For SuperBPE: the share of entries learnt within words first.")
    ] = None,
    weights: Annotated[
        list[str] | None,
        Option(
            "--weight", metavar="LANGUAGE=N", help="Count a language's text N times, as in th=3 or en=0.1."
        ),
    ] = None,
    languages: Annotated[str, Option(help="Train on only these, as in en,zh-TW. [default: all]")] = "",
    balance_on: Annotated[
        str | None,
        Option(
            metavar="CORPUS", help="The parallel text that parity-bpe evens out. [default: flores200:dev]"
        ),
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
    """Train a tokenizer on your cleaned text, or extend one."""
    from jaxlm.prepare import read_test_texts, train_tokenizer
    from jaxlm.tokenizers import TokenizerConfig

    if (kind is None) == (extend is None):
        raise UserError("Give either --kind, such as bpe, or --extend with the tokenizer to extend.")
    corpus, cleaning = options.text_configs(locals())
    chosen = {"min_count": min_count, "pattern": pattern, "word_share": word_share}
    config = TokenizerConfig.parse(
        {
            "kind": kind,
            "extend": extend,
            "vocab_size": vocab_size,
            "weights": dict(weight.partition("=")[::2] for weight in weights or ()),
            "languages": options.comma_list(languages),
            "balance_on": balance_on,
        }
        | {key: value for key, value in chosen.items() if value is not None}
    )
    out, pool = out.expanduser(), options.parse_workers(workers)
    test_texts = read_test_texts(test_text or (), corpus)
    tokenizer, report = train_tokenizer(
        corpus, cleaning, config, out, pool, test_texts=test_texts, cleaned=cleaned
    )
    print_remarks(report)
    size, written = tokenizer.vocab_size, sorted(path.name for path in out.iterdir())
    if isinstance(config.vocab_size, int) and size < config.vocab_size and kind != "char":
        console.print(
            f"Warning: the text yields only {size:,} of {config.vocab_size:,} entries.", style="yellow"
        )
    if json:
        print_json(
            {"vocab_size": size, "fingerprint": tokenizer.fingerprint, "folder": str(out), "files": written}
            | {"text": report}
        )
    else:
        stdout.print(f"{size:,} entries are in {out}: {', '.join(written)}", soft_wrap=True)
        stdout.print(f"See what each language costs: jaxlm fertility -t {out}", soft_wrap=True)
