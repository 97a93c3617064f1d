"""`jaxlm fertility`: what each tokenizer costs each language."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jaxlm.cli.blocks import show
from jaxlm.cli.output import JsonFlag, print_json, stdout
from jaxlm.cli.text_options import comma_list


def command(
    corpus: Annotated[
        str | None,
        Argument(help="flores200, ntrex128, a folder, an archive or a file. [default: sample]"),
    ] = None,
    tokenizers: Annotated[
        list[str] | None,
        Option("--tokenizer", "-t", help="bytes, an encoding, a hub id or a path; NAME=… names it. Repeats."),
    ] = None,
    languages: Annotated[str | None, Option(help="Only these, as in en,zh-TW,tha_Thai.")] = None,
    out: Annotated[Path | None, Option(help="A folder for the page, figures, CSV, JSON and LaTeX.")] = None,
    reference: Annotated[str | None, Option(help="The language whose premium is 1. [default: en]")] = None,
    parallel: Annotated[
        bool | None, Option(help="Whether the languages are line-aligned translations. [default: by layout]")
    ] = None,
    encoding: Annotated[str | None, Option(help="Such as cp950 for Big5. [default: utf-8]")] = None,
    text_field: Annotated[str | None, Option(help="The field or column of text. [default: text]")] = None,
    language: Annotated[str | None, Option(help="The language of all the text, or your name for it.")] = None,
    format: Annotated[str | None, Option(help="Read every file as text, json, csv, tmx and so on.")] = None,
    figure_languages: Annotated[str | None, Option(help="The main figure's, as in th,zh-TW,en.")] = None,
    figure_order: Annotated[str | None, Option(help="Their order: cost, name or given.")] = None,
    figure_size: Annotated[str | None, Option(help="Its width and height in inches, as in 3.3x4.")] = None,
    include_lossy: Annotated[
        bool | None, Option("--include-lossy", help="Rank and average even where text is lost.")
    ] = None,
    context: Annotated[int | None, Option(help="The context to fill, in tokens. [default: 8192]")] = None,
    price: Annotated[float | None, Option(help="The price of a million tokens. [default: 1]")] = None,
    layers: Annotated[int | None, Option(help="For the KV cache's size. [default: 32]")] = None,
    kv_heads: Annotated[int | None, Option(help="Likewise. [default: 8]")] = None,
    head_size: Annotated[int | None, Option(help="Likewise. [default: 128]")] = None,
    cache_bits: Annotated[int | None, Option(help="Likewise. [default: 16]")] = None,
    max_loss: Annotated[
        float | None, Option(help="More lost text than this is lossy. [default: 0.02]")
    ] = None,
    resamples: Annotated[int | None, Option(help="For the intervals. [default: 1000]")] = None,
    seed: Annotated[int | None, Option(help="Chooses the resamples. [default: 0]")] = None,
    config: Annotated[str | None, Option(help="A TOML file of these settings, or `popular`.")] = None,
    workers: Annotated[int | None, Option(min=1, help="The most processes. [default: every core]")] = None,
    json: JsonFlag = False,
) -> None:
    """Measure what tokenizers cost each language."""
    from jaxlm.fertility import read_lab_config, run_lab
    from jaxlm.report.fertility_tables import screen_blocks

    settings = read_lab_config(
        config,
        corpus=corpus,
        tokenizers=tokenizers or None,
        languages=_names(languages),
        text_field=text_field,
        language=language,
        format=format,
        figure_languages=_names(figure_languages),
        figure_order=figure_order,
        figure_size=figure_size,
        reference=reference,
        parallel=parallel,
        encoding=encoding,
        include_lossy=include_lossy,
        context=context,
        price=price,
        layers=layers,
        kv_heads=kv_heads,
        head_size=head_size,
        cache_bits=cache_bits,
        max_loss=max_loss,
        resamples=resamples,
        seed=seed,
    )
    if out is not None:
        from jaxlm.report.fertility import check_report_folder, write_fertility_report

        check_report_folder(out)
    lab = run_lab(settings, workers)
    if out is not None:
        page = write_fertility_report(lab, out)
    if json:
        print_json(lab.to_json())
        return
    show(stdout, screen_blocks(lab))
    stdout.print(
        "\nAdd --out DIR for the full report." if out is None else f"\nOpen {page}",
        soft_wrap=True,
    )


def _names(text: str | None) -> list[str] | None:
    return None if text is None else comma_list(text)
