"""What can SmolLM2-135M and 360M do in English and in Chinese, and whose Chinese do they prefer?"""

import argparse
import functools
import os
from pathlib import Path

from jaxlm.cli.eval_tables import print_card
from jaxlm.evaluate import EvaluationConfig
from jaxlm.report.card import write_card
from jaxlm.run import load
from jaxlm.run.report_card import report_card
from jaxlm.storage import fingerprint, read_record, write_record

HERE = Path(__file__).parent
LARGER, SMALLER = "HuggingFaceTB/SmolLM2-360M", "HuggingFaceTB/SmolLM2-135M"
DATA = os.environ.get("JAXLM_DATA", "")
# The limits keep this to minutes on one core. A Chinese character is over two of these models' tokens.
PARTS = {
    "text": {"files": "flores200", "languages": ["en", "zh-TW"], "max_bytes": 5000},
    "wording": {
        "wording": [f"{DATA}/libreoffice_help", "ntrex128", f"{DATA}/wikipedia"],
        "limit": 24,
        "sentences_per_term": 1,
    },
    "sib200": {"tasks": "sib200", "languages": ["en"], "limit": 40},
    "xcopa": {"tasks": "xcopa", "languages": ["zh"], "limit": 40},
}
IN_FULL = {
    "sib200": {"tasks": "sib200", "languages": ["en", "zh-TW"], "shots": 7},
    "xcopa": {"tasks": "xcopa", "languages": ["zh", "et"]},
    "next-sentence": {"tasks": "next-sentence", "languages": ["en", "zh-TW"]},
    "translation": {"tasks": ["true-translation", "translate"], "languages": ["zh-TW"]},
}
LIMITS = ("limit", "max_bytes", "sentences_per_term")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="every item, and more languages and tasks")
    parser.add_argument("--work", type=Path, default=Path("runs/report_card"), help="keeps finished parts")
    parser.add_argument("--out", type=Path, default=HERE)
    arguments = parser.parse_args()
    load_once = functools.cache(functools.partial(load, dtype="float32"))

    rows, settings = [], {}
    for name, part in (PARTS | IN_FULL if arguments.full else PARTS).items():
        part = {key: value for key, value in part.items() if not (arguments.full and key in LIMITS)}
        path = arguments.work / f"{name}-{fingerprint(part)}.json"
        if not path.exists():
            card = report_card(LARGER, EvaluationConfig(**part), SMALLER, load_model=load_once)
            write_record(path, "card", 1, card)
        card = read_record(path, "card", 1)
        print_card(card)
        rows += [{key: value for key, value in row.items() if "log_probs" not in key} for row in card["rows"]]
        settings[name] = [f"{key} = {value}".replace(DATA + "/", "") for key, value in part.items()]
        write_card({"models": card["models"], "settings": settings, "rows": rows}, arguments.out)


if __name__ == "__main__":
    main()
