"""Does `jaxlm run adapt` beat its base? Each run adds its rows to verdicts.json, and resumes if stopped.

python experiments/adaptation/run.py $JAXLM_DATA/wikipedia zho_Hant --tokens 100000 [--extend auto]
"""

import argparse
import json
import shutil
from pathlib import Path

import jaxlm
from jaxlm.report.verdict import findings
from jaxlm.train.allocator import reuse_step_memory

BASE = "HuggingFaceTB/SmolLM2-135M"
RESULTS = Path(__file__).with_name("verdicts.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("wikipedia", type=Path, help="a folder of LANGUAGE.jsonl.gz")
    parser.add_argument("language")
    parser.add_argument("settings", nargs="*", help="further settings, such as replay.share=0")
    parser.add_argument("--tokens", type=int, default=100_000)
    parser.add_argument("--extend", metavar="VOCAB_SIZE", help="a number, or auto")
    parser.add_argument("--dtype", default="auto", help="of training; bfloat16 is faster on a recent CPU")
    parser.add_argument("--scored-bytes", type=int, default=40_000, help="of each text")
    parser.add_argument("--runs", type=Path, default=Path("runs/adaptation"))
    given = parser.parse_args()

    name = "-".join(filter(None, [given.language, str(given.tokens), given.extend, *given.settings]))
    settings = [
        f"base={BASE}",
        f"corpus.files={given.wikipedia / given.language}.jsonl.gz",
        f"model.dtype={given.dtype}",
        f"train.tokens={given.tokens}",
        "train.validate_every=1000",
        f"prepare.max_validation_bytes={given.scored_bytes}",
        "evaluate.files=ntrex128",
        f"evaluate.languages=[eng_Latn, {given.language}]",
        f"evaluate.max_bytes={given.scored_bytes}",
    ]
    if given.extend:
        settings += [f"tokenizer.extend={BASE}", f"tokenizer.vocab_size={given.extend}"]

    def share_base_scores(plan: dict) -> None:
        """They take minutes, and are the same for every run on a language. A run checks that they fit it."""
        mine = given.runs / name / "before.json"
        if not mine.exists() and (found := sorted(given.runs.glob(f"{given.language}-*/before.json"))):
            shutil.copy(found[0], mine)

    reuse_step_memory()
    settings += given.settings
    result = jaxlm.run_config("adapt", given.runs / name, settings, on_plan=share_base_scores)

    kept = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    kept[name] = {key: result[key] for key in ("vocab_size", "settings", "computed_on", "verdict")}
    RESULTS.write_text(json.dumps(kept, indent=1) + "\n")
    print("\n".join(findings(result)))


if __name__ == "__main__":
    main()
