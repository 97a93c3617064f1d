"""How many tokens do merges across spaces save, in English and in languages written without spaces?"""

import argparse
import json
from pathlib import Path

import transformers

from jaxlm.corpus import CorpusConfig, load_parallel, read_documents
from jaxlm.fertility import measure_fertility
from jaxlm.progress import track
from jaxlm.report.figures import MUTED, paper_figure, save_figure
from jaxlm.storage import write_text
from jaxlm.tokenizers import (
    TokenizerConfig,
    build_tokenizer,
    load_tokenizer,
)

HERE = Path(__file__).parent
VOCAB_SIZE = 16_384
BYTES_PER_LANGUAGE = 1_000_000
FROM_WIKIPEDIA, FROM_NTREX = ("eng_Latn", "zho_Hant"), ("jpn_Jpan", "tha_Thai", "khm_Khmr")
LABELS = {
    "bpe": "BPE",
    "superbpe": "SuperBPE",
    "parity-bpe": "Parity-aware BPE",
    "parity-superbpe": "Parity-aware SuperBPE",
    "char-bpe": "Character-aware BPE",
}
BASELINES = {"superbpe": "bpe", "parity-superbpe": "parity-bpe", "char-bpe": "bpe"}


def first_documents(path: Path) -> list[str]:
    texts, room = [], BYTES_PER_LANGUAGE
    for document in read_documents(CorpusConfig(files=path)):
        if (room := room - len(document.text.encode())) < 0:
            break
        texts.append(document.text)
    return texts


def check(folder: Path, lines: list[str]) -> dict[str, int]:
    counts = {"lines": len(lines), "round_trip": 0, "same_ids_in_transformers": 0}
    tokenizer, theirs = load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for first in track(range(0, len(lines), 2000), "Checking", -(-len(lines) // 2000)):
        batch = lines[first : first + 2000]
        rows = theirs(batch, add_special_tokens=False, return_attention_mask=False)["input_ids"]
        for line, ids, their_ids in zip(batch, tokenizer.encode_batch(batch), rows, strict=True):
            counts["round_trip"] += tokenizer.decode(ids) == line
            counts["same_ids_in_transformers"] += ids == their_ids
    return counts


def draw(rows: list[dict], out: Path) -> None:
    with paper_figure(6, 3.3) as figure:
        axes = figure.subplots()
        axes.axvline(0, color=MUTED, linewidth=0.6)
        for shift, (kind, baseline) in zip((-0.25, 0, 0.25), BASELINES.items(), strict=True):
            own = [row for row in rows if row["kind"] == kind]
            places, savings = (
                [index + shift for index in range(len(own))],
                [100 * row["saving"] for row in own],
            )
            axes.barh(places, savings, 0.23, label=f"{LABELS[kind]}, against {LABELS[baseline]}")
        axes.set_yticks(range(len(own)), [row["language_name"] for row in own])
        axes.invert_yaxis()
        axes.set(xlabel="Tokens saved on FLORES-200 devtest (%)")
        axes.grid(axis="x")
        figure.legend(loc="outside lower center")
        save_figure(figure, out / "saving", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a folder with eng_Latn.jsonl.gz and zho_Hant.jsonl.gz")
    parser.add_argument("--work", type=Path, default=Path("runs/superbpe"), help="tokenizers here are reused")
    parser.add_argument("--out", type=Path, default=HERE)
    arguments = parser.parse_args()

    texts = {
        language: first_documents(arguments.text / f"{language}.jsonl.gz") for language in FROM_WIKIPEDIA
    }
    ntrex = load_parallel("ntrex128", FROM_NTREX)
    texts |= {language: list(ntrex.documents(language)) for language in FROM_NTREX}
    streams = {language: documents.copy for language, documents in texts.items()}
    for kind in track(LABELS, "Training", len(LABELS)):
        if not (arguments.work / kind).exists():
            build_tokenizer(TokenizerConfig(kind=kind, vocab_size=VOCAB_SIZE), streams).save(
                arguments.work / kind
            )
    tokenizers = {kind: load_tokenizer(arguments.work / kind) for kind in LABELS}

    result = measure_fertility(load_parallel("flores200:devtest", list(texts)), tokenizers)
    rows = [
        {
            "kind": kind,
            "language": language,
            "language_name": (row := result.row(kind, language)).language_name,
            "tokens": row.tokens,
            "split_tokens": row.split_tokens,
            "saving": 1 - row.tokens / result.row(BASELINES.get(kind, kind), language).tokens,
        }
        for kind in LABELS
        for language in texts
    ]
    draw(rows, arguments.out)

    splits = (load_parallel(f"flores200:{split}").lines for split in ("dev", "devtest"))
    flores = [line for split in splits for lines in split.values() for line in lines]
    summary = {
        "training_bytes": {
            language: len("".join(documents).encode()) for language, documents in texts.items()
        },
        "entries": {kind: tokenizer.vocab_size for kind, tokenizer in tokenizers.items()},
        "flores": {
            kind: check(arguments.work / kind, flores[:: 1 if kind == "superbpe" else 50])
            for kind in BASELINES
        },
    }
    write_text(arguments.out / "results.json", json.dumps(summary, indent=1) + "\n")
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
