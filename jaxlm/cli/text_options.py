"""The options with which `prepare`, `clean` and `train-tokenizer` read and clean text."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from jaxlm.errors import UserError

if TYPE_CHECKING:
    from jaxlm.corpus import CorpusConfig
    from jaxlm.prepare import PrepareConfig


class Unit(StrEnum):
    document = "document"
    lines = "lines"
    paragraphs = "paragraphs"


Files = Annotated[
    list[str],
    Argument(
        help="Files, folders, globs, URLs or named corpora. One may have its own settings, as in "
        """'{path="old.txt",encoding="cp950"}'."""
    ),
]
TextUnit = Annotated[Unit, Option(help="What one document of a text file is.")]
Encoding = Annotated[str, Option(help="The files' encoding, such as cp950 for Big5.")]
Format = Annotated[str | None, Option(help="The files' format, where their ending does not say it.")]
Language = Annotated[str | None, Option(help="The language of every document. [default: identified]")]
Identifier = Annotated[
    str | None, Option(help="A fastText model, such as GlotLID, to identify languages.", metavar="FILE")
]
Teach = Annotated[
    list[str] | None,
    Option(help="Teach the identifier a language from a sample. May be repeated.", metavar="LANGUAGE=FILE"),
]
TextField = Annotated[str, Option(help="The field that holds a record's text.")]
PromptField = Annotated[str, Option(help="The field that holds a prompt; a+b joins two.")]
ResponseField = Annotated[str, Option(help="The field that holds its response.")]
GroupBy = Annotated[str, Option(help="language, file, folder or a record's field.")]
SkipMalformed = Annotated[bool, Option(help="Count malformed records, and go on.")]

TestText = Annotated[
    list[str] | None,
    Option(help="Text that you will score, to keep out of training. May be repeated.", metavar="FILE"),
]
Clean = Annotated[bool, Option(help="Repair mojibake, strip tags and normalise Unicode.")]
Filter = Annotated[bool, Option(help="Remove boilerplate, error pages, spam and low-quality text.")]
Deduplicate = Annotated[bool, Option(help="Drop exact and near copies.")]
ValidationFraction = Annotated[float, Option(help="The share of each language to hold out.")]
Seed = Annotated[int, Option(help="Chooses the held-out documents.")]
Settings = Annotated[
    list[str] | None, Option("--set", help="Any other setting, as in similarity=0.9.", metavar="KEY=VALUE")
]
Cleaned = Annotated[
    str | None, Option(help="Where cleaned text is kept. [default: .cleaned beside --out]", metavar="FOLDER")
]
Workers = Annotated[
    str | None,
    Option(
        metavar="N", help="How many processes, or a Dask scheduler's tcp:// address. [default: every core]"
    ),
]


def text_configs(options: dict[str, Any]) -> tuple["CorpusConfig", "PrepareConfig"]:
    """From a command's arguments by name, and its `--set` settings."""
    from jaxlm.corpus import CorpusConfig
    from jaxlm.prepare import PrepareConfig

    keys = CorpusConfig.model_fields.keys() | PrepareConfig.model_fields.keys()
    values = {key: value for key, value in options.items() if key in keys and value is not None}
    values |= {"unit": options["unit"].value}
    if samples := options.get("teach"):
        values["language_samples"] = dict(map(_sample, samples))
    values |= dict(setting.partition("=")[::2] for setting in options["settings"] or ())
    corpus = CorpusConfig.parse({key: values.pop(key) for key in CorpusConfig.model_fields if key in values})
    return corpus, PrepareConfig.parse(values)


def _sample(option: str) -> tuple[str, str]:
    language, _, path = option.partition("=")
    if not language or not path:
        raise UserError(f"--teach {option} needs a language and a file, as in --teach ami=amis.txt.")
    return language, path


def parse_workers(workers: str | None) -> int | str | None:
    if workers is None or "://" in workers:
        return workers
    if not workers.isdecimal() or not int(workers):
        raise UserError(
            f"--workers {workers} is neither a number from 1 nor an address like tcp://HOST:8786."
        )
    return int(workers)


def comma_list(text: str) -> list[str]:
    return [each.strip() for each in text.split(",") if each.strip()]
