"""Plain and parity-aware BPE, trained on the same text: how evenly does each treat its languages?"""

import argparse
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from jaxlm.corpus import CorpusConfig, load_parallel, read_documents
from jaxlm.fertility import Fertility, measure_fertility
from jaxlm.report.figures import MUTED, paper_figure, save_figure
from jaxlm.storage import write_text
from jaxlm.tokenizers import TokenizerConfig, build_tokenizer, load_tokenizer

HERE = Path(__file__).parent
VOCAB_SIZE = 16_384
KINDS = {"bpe": "Plain BPE", "parity-bpe": "Parity-aware BPE"}
CORPORA = {"flores200:devtest": "FLORES-200 devtest", "ntrex128": "NTREX"}
NOT_IN_NTREX = {"arz_Arab"}


def read_texts(file: Path) -> Iterator[str]:
    return (document.text for document in read_documents(CorpusConfig(files=file)))


def summarise(result: Fertility) -> dict:
    plain, parity = result.summaries
    return {
        "languages": plain.languages,
        "gini": {each.tokenizer: [each.gini, each.gini_low, each.gini_high] for each in (plain, parity)},
        "tokens": {each.tokenizer: each.tokens for each in (plain, parity)},
        "gini_fall": 1 - parity.gini / plain.gini,
        "token_change": parity.tokens / plain.tokens - 1,
    }


def draw(results: dict[str, Fertility], out: Path) -> None:
    with paper_figure(8, 3.3) as figure:
        panels = figure.subplots(1, len(results), sharey=True, sharex=True)
        first = next(iter(results.values()))
        order = sorted((row for row in first.rows if row.tokenizer == "bpe"), key=lambda row: row.premium)
        place = {row.language: index for index, row in enumerate(order)}
        for axes, (corpus, result) in zip(panels, results.items(), strict=True):
            axes.axvline(1, color=MUTED, linewidth=0.6)
            for summary, shift in zip(result.summaries, (0.12, -0.12), strict=True):
                rows = [row for row in result.rows if row.tokenizer == summary.tokenizer]
                axes.errorbar(
                    [row.premium for row in rows],
                    [place[row.language] + shift for row in rows],
                    xerr=[
                        [row.premium - row.premium_low for row in rows],
                        [row.premium_high - row.premium for row in rows],
                    ],
                    fmt="o",
                    markersize=4,
                    label=KINDS[summary.tokenizer],
                )
            plain, parity = result.summaries
            axes.set_title(f"{CORPORA[corpus]}: Gini {plain.gini:.3f} to {parity.gini:.3f}")
            axes.set_xlabel("Tokens ÷ English tokens, with 95% interval")
            axes.grid(axis="y")
        panels[0].set_yticks(range(len(order)), [row.language_name for row in order])
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
        fields = ("tokenizer", "language", "tokens", "premium", "premium_low", "premium_high")
        table = [
            {"corpus": corpus, **{field: getattr(row, field) for field in fields}}
            for corpus, result in results.items()
            for row in result.rows
        ]
        save_figure(figure, out / "premium", table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a folder with a LANGUAGE.jsonl.gz for each language")
    parser.add_argument(
        "--work", type=Path, default=Path("runs/parity_bpe"), help="tokenizers here are reused"
    )
    parser.add_argument("--out", type=Path, default=HERE)
    arguments = parser.parse_args()

    files = sorted(arguments.text.glob("*.jsonl.gz"))
    if not files:
        parser.error(f"{arguments.text} holds no .jsonl.gz file")
    streams = {file.name.partition(".")[0]: partial(read_texts, file) for file in files}
    for kind in KINDS:
        if not (arguments.work / kind).exists():
            config = TokenizerConfig(kind=kind, vocab_size=VOCAB_SIZE, pattern="joiners")
            build_tokenizer(config, streams).save(arguments.work / kind)
    tokenizers = {kind: load_tokenizer(arguments.work / kind) for kind in KINDS}

    languages = set(streams)
    parallel = {
        corpus: load_parallel(corpus, sorted(languages - NOT_IN_NTREX if corpus == "ntrex128" else languages))
        for corpus in CORPORA
    }
    results = {corpus: measure_fertility(parallel[corpus], tokenizers) for corpus in CORPORA}
    draw(results, arguments.out)
    summary = {corpus: summarise(result) for corpus, result in results.items()}
    summary["tokenizers"] = {
        kind: {"vocab_size": each.vocab_size, "fingerprint": each.fingerprint}
        for kind, each in tokenizers.items()
    }
    write_text(arguments.out / "results.json", json.dumps(summary, indent=1) + "\n")
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
