"""Six tokenizers on the 204 languages of FLORES-200. The full report goes to runs/flores200."""

import shutil
from dataclasses import asdict
from pathlib import Path

from jaxlm.corpus import load_parallel
from jaxlm.fertility import Lab, examine
from jaxlm.report.fertility import write_fertility_report
from jaxlm.report.tables import write_csv
from jaxlm.tokenizers import load_tokenizer

HERE, REPORT = Path(__file__).parent, Path("runs/flores200")
TOKENIZERS = {
    "GPT-2": "gpt2",
    "cl100k_base": "cl100k_base",
    "o200k_base": "o200k_base",
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M",
    "multilingual BERT": "google-bert/bert-base-multilingual-cased",
    "XLM-R": "FacebookAI/xlm-roberta-base",
}
KEPT_FILES = (
    *("premium.png", "premium.csv", "distribution.png", "chinese.png", "chinese.csv"),
    "scripts.png",
)
KEPT_COLUMNS = (
    "tokenizer",
    "language",
    "tokens",
    "premium",
    "premium_low",
    "premium_high",
    "unk_rate",
    "lossy",
)


def measure() -> Lab:
    tokenizers = {name: load_tokenizer(spec) for name, spec in TOKENIZERS.items()}
    return examine(load_parallel("flores200"), tokenizers)


def save(lab: Lab) -> None:
    print(write_fertility_report(lab, REPORT))
    for name in KEPT_FILES:
        shutil.copy(REPORT / name, HERE)
    rows = [{key: getattr(row, key) for key in KEPT_COLUMNS} for row in lab.fertility.rows]
    write_csv(HERE / "languages.csv", rows)
    summaries = [
        asdict(each) | {"lossy_languages": " ".join(each.lossy_languages)}
        for each in lab.fertility.ranked_summaries
    ]
    write_csv(
        HERE / "summary.csv", [{key: row[key] for key in row if "ratio" not in key} for row in summaries]
    )
    counts = ("tokenizer", "tokens", "han", "traditional_only", "simplified_only")
    write_csv(HERE / "han.csv", [{key: getattr(audit, key) for key in counts} for audit in lab.vocabularies])


if __name__ == "__main__":
    save(measure())
