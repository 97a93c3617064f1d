"""Word, character and subword tokenizers by size, and a language's premium by its share of the text."""

import argparse
from pathlib import Path

from jaxlm.corpus import CorpusConfig, ParallelCorpus, language_name, load_parallel, read_documents
from jaxlm.fertility import measure_fertility
from jaxlm.progress import track
from jaxlm.report.figures import MUTED, paper_figure, save_figure
from jaxlm.tokenizers import Tokenizer, TokenizerConfig, build_tokenizer

HERE = Path(__file__).parent
ENGLISH, OTHERS = "eng_Latn", ("tur_Latn", "arb_Arab", "zho_Hant")
KINDS = {"word": "Word", "char": "Character", "wordpiece": "WordPiece", "bpe": "BPE"}
SIZES = (1024, 4096, 16_384)
BYTES_PER_LANGUAGE = 400_000
SHARES = (0, 0.01, 0.03, 0.1, 0.3, 0.5)
MIXTURE_BYTES, MIXTURE_VOCAB_SIZE = 2 * BYTES_PER_LANGUAGE, 8192


def read_start(path: Path, size: int) -> bytes:
    text = bytearray()
    for document in read_documents(CorpusConfig(files=path)):
        text += document.text.encode() + b"\n"
        if len(text) >= size:
            return bytes(text[:size])
    raise SystemExit(f"{path} holds fewer than {size:,} bytes of text.")


def train(texts: dict[str, bytes], kind: str, vocab_size: int) -> Tokenizer:
    # A cut by bytes may end inside a character, which is dropped.
    streams = {language: [text.decode(errors="ignore")].copy for language, text in texts.items()}
    pattern = {"pattern": "joiners"} if kind == "bpe" else {}
    return build_tokenizer(TokenizerConfig.parse({"kind": kind, "vocab_size": vocab_size} | pattern), streams)


def compare_kinds(texts: dict[str, bytes], parallel: ParallelCorpus) -> list[dict]:
    equal_parts = {language: text[:BYTES_PER_LANGUAGE] for language, text in texts.items()}
    settings = [(kind, size) for kind in KINDS for size in SIZES]
    rows = []
    for kind, size in track(settings, "Kinds", len(settings)):
        tokenizer = train(equal_parts, kind, size)
        rows += [
            {
                "kind": kind,
                "vocab_size": tokenizer.vocab_size,
                "language": row.language,
                "tokens_per_sentence": row.tokens / row.lines,
                "unk_rate": row.unk_rate,
            }
            for row in measure_fertility(parallel, {kind: tokenizer}).rows
        ]
    return rows


def vary_shares(texts: dict[str, bytes], parallel: ParallelCorpus) -> list[dict]:
    settings = [(language, share) for language in OTHERS for share in SHARES]
    rows = []
    for language, share in track(settings, "Shares", len(settings)):
        own = round(share * MIXTURE_BYTES)
        mixture = {ENGLISH: texts[ENGLISH][: MIXTURE_BYTES - own], language: texts[language][:own]}
        pair = ParallelCorpus(
            parallel.name, {each: parallel.lines[each] for each in mixture}, parallel.document_ids
        )
        result = measure_fertility(pair, {"bpe": train(mixture, "bpe", MIXTURE_VOCAB_SIZE)})
        row = result.row("bpe", language)
        rows.append(
            {"language": language, "share": share, "english_tokens": result.row("bpe", ENGLISH).tokens}
            | {field: getattr(row, field) for field in ("tokens", "premium", "premium_low", "premium_high")}
        )
    return rows


def columns(rows: list[dict], *names: str, **where: str) -> list[list]:
    return [[row[name] for row in rows if where.items() <= row.items()] for name in names]


def draw_kinds(rows: list[dict], out: Path) -> None:
    with paper_figure(8.5, 4.8) as figure:
        panels = figure.subplots(2, 1 + len(OTHERS), sharex=True, sharey="row")
        for (top, bottom), language in zip(panels.T, (ENGLISH, *OTHERS), strict=True):
            for (kind, label), marker in zip(KINDS.items(), "s^Do", strict=True):
                sizes, lengths, unknown = columns(
                    rows, "vocab_size", "tokens_per_sentence", "unk_rate", kind=kind, language=language
                )
                top.plot(sizes, lengths, marker=marker, markersize=4, label=label)
                bottom.plot(sizes, unknown, marker=marker, markersize=4)
            top.set_title(language_name(language))
            bottom.set_xscale("log", base=2)
            bottom.set_xticks(SIZES, [f"{size // 1024}k" for size in SIZES])
            bottom.set_xlabel("Vocabulary size")
            top.grid(axis="y")
            bottom.grid(axis="y")
        panels[0, 0].set(ylabel="Tokens per sentence", ylim=(0, None))
        panels[1, 0].set_ylabel("Unknown tokens")
        panels[1, 0].yaxis.set_major_formatter("{x:.0%}")
        figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=len(KINDS))
        save_figure(figure, out / "kinds", rows)


def draw_shares(rows: list[dict], out: Path) -> None:
    with paper_figure(5.5, 3.3) as figure:
        axes = figure.subplots()
        axes.axhline(1, color=MUTED, linewidth=0.6)
        for language in OTHERS:
            shares, premium, low, high = columns(
                rows, "share", "premium", "premium_low", "premium_high", language=language
            )
            axes.plot(shares, premium, "o-", markersize=4, label=language_name(language))
            axes.fill_between(shares, low, high, alpha=0.2, linewidth=0)
        axes.set_xscale("symlog", linthresh=SHARES[1], linscale=0.5)
        axes.set_xticks(SHARES, [f"{share:.0%}" for share in SHARES])
        axes.set(xlabel="Share of the training bytes; the rest is English", ylabel="Tokens ÷ English tokens")
        axes.set(title="Premium against share of the training text", ylim=(0, None), xlim=(-0.001, 0.6))
        axes.grid(axis="y")
        axes.legend()
        save_figure(figure, out / "shares", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a folder with a LANGUAGE.jsonl.gz for each language")
    parser.add_argument("--out", type=Path, default=HERE)
    arguments = parser.parse_args()

    sizes = {ENGLISH: MIXTURE_BYTES} | dict.fromkeys(OTHERS, BYTES_PER_LANGUAGE)
    texts = {name: read_start(arguments.text / f"{name}.jsonl.gz", size) for name, size in sizes.items()}
    parallel = load_parallel("flores200:devtest", texts)
    draw_kinds(compare_kinds(texts, parallel), arguments.out)
    draw_shares(vary_shares(texts, parallel), arguments.out)
    print(f"Wrote kinds and shares, as PNG, PDF and CSV, to {arguments.out}")


if __name__ == "__main__":
    main()
