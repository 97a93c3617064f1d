"""How often does the 95% interval of a few documents hold the whole corpus's bits per byte?"""

import argparse
import json
import os
import random
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

import jaxlm
from jaxlm.intervals import Items, paired_difference
from jaxlm.report.tables import write_csv
from jaxlm.run.config import RunConfig
from jaxlm.storage import write_text

DATA = os.environ.get("JAXLM_DATA", "")
DRAWS, SIZES, POPULATION = 2000, (20, 50, 200), 500
DEVELOPMENT = {
    "LibreOffice, English": "libreoffice_help/eng_Latn.jsonl.gz",
    "LibreOffice, Oromo": "libreoffice_help/gaz_Latn.jsonl.gz",
    "LibreOffice, Turkish": "libreoffice_help/tur_Latn.jsonl.gz",
    "LibreOffice, Chinese": "libreoffice_help/zho_Hant.jsonl.gz",
    "Tainan's news": "taiwan/local_news.zh-TW.jsonl.gz",
    "Taiwan's press releases": "taiwan/press_releases.zh-TW.jsonl.gz",
    "LAMBADA": "lambada_openai/lambada_test.jsonl",
    "GSM8K's questions": "gsm8k/test.jsonl",
}
"""The rule for degrees of freedom was chosen on these."""
TEST = {
    "LibreOffice, Khmer": "libreoffice_help/khm_Khmr.jsonl.gz",
    "LibreOffice, Simplified Chinese": "libreoffice_help/zho_Hans.jsonl.gz",
    "Taiwan's transcripts, by turn": "taiwan/transcripts.zh-TW.jsonl.gz",
    "Shakespeare, by speech": "tinyshakespeare/input.txt",
}
CUTS = {"transcripts": "\n### ", "shakespeare": "\n\n"}
COMMON = {"prepare": {"filter": False, "deduplicate": False}, "evaluate": {"max_bytes": 1000}}
BASE = {
    "tokenizer": {"kind": "bpe", "vocab_size": 1536},
    "model": {"context": 128, "layers": 2, "width": 64},
    "optimizer": {"learning_rate": 6e-3},
    "train": {"steps": 500, "batch_size": 16, "validate_every": 500},
}
ADAPTED = {"replay": {"share": 0}, "optimizer": {"learning_rate": 2e-3}, "train": {"steps": 100}}


def shuffled(file: str) -> list[str]:
    corpus = jaxlm.CorpusConfig(files=f"{DATA}/{file}", text_field="question" if "gsm8k" in file else "text")
    texts = [document.text for document in jaxlm.read_documents(corpus)]
    for cut in (cut for name, cut in CUTS.items() if name in file):
        texts = [part for text in texts for part in text.split(cut) if part.strip()]
    texts = sorted(set(texts))
    return random.Random(0).sample(texts, len(texts))


def train(folder: Path, texts: list[str], settings: dict) -> None:
    file = folder.with_suffix(".jsonl")
    write_text(file, "".join(json.dumps({"text": text}) + "\n" for text in texts))
    jaxlm.run_config(RunConfig.parse(COMMON | settings | {"corpus": {"files": str(file)}}), folder)


def models(work: Path) -> list[jaxlm.LanguageModel]:
    """A transformer that was adapted to documents that are not scored, and its base, trained on Wikipedia."""
    if not (work / "adapted/result.json").exists():
        languages = ("eng_Latn", "som_Latn", "zho_Hant", "tur_Latn")
        wikipedia = [text for each in languages for text in shuffled(f"wikipedia/{each}.jsonl.gz")[:250]]
        train(work / "base", wikipedia, BASE)
        others = [text for file in DEVELOPMENT.values() for text in shuffled(file)[POPULATION:][:50]]
        train(work / "adapted", others, ADAPTED | {"base": str(work / "base")})
    return [jaxlm.load(work / name) for name in ("adapted", "base")]


def coverage(after: Items, before: Items, count: int) -> dict[str, float]:
    truths, intervals = np.array([after.value, after.value - before.value]), []
    for drawn in np.random.default_rng(0).integers(len(after), size=(DRAWS, count)):
        new, old = (
            replace(each, totals=np.take(each.totals, drawn), weights=np.take(each.weights, drawn))
            for each in (after, before)
        )
        intervals.append([new.interval, paired_difference(new, old).interval])
    low, high = np.moveaxis(np.array(intervals), -1, 0)
    return dict(zip(("value", "difference"), ((low <= truths) & (truths <= high)).mean(axis=0), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/interval_coverage"))
    work = parser.parse_args().work
    stored, both, rows = work / "scores.json", models(work), []
    scores = json.loads(stored.read_text()) if stored.exists() else {}
    for name, file in (DEVELOPMENT | TEST).items():
        if name not in scores:
            source = {name: shuffled(file)[:POPULATION]}
            scores[name] = [asdict(jaxlm.bits_per_byte(model, source)[0].items) for model in both]
            write_text(stored, json.dumps(scores))
        after, before = (Items(**each) for each in scores[name])
        about = {"corpus": name, "split": "test" if name in TEST else "development", "documents": len(after)}
        for count in SIZES:
            rows.append(about | {"drawn": count} | coverage(after, before, count))
            print(*rows[-1].values())
    write_csv(Path(__file__).with_name("coverage.csv"), rows)


if __name__ == "__main__":
    main()
