"""Does a small student learn more from a teacher than from labels, in the same steps? It writes results.json.

python experiments/distillation/run.py $JAXLM_DATA/wikipedia/eng_Latn.jsonl.gz
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from jaxlm.intervals import compare_rows

TEACHER = "HuggingFaceTB/SmolLM2-360M"
CONFIG = Path(__file__).with_name("config.toml")


def run(folder: Path, *settings: str) -> dict:
    """In a process of its own, so that its peak memory is its own."""
    command = [sys.executable, "-m", "jaxlm", "run", CONFIG, *settings, "--out", folder, "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("--runs", type=Path, default=Path("runs/distillation"))
    given = parser.parse_args()

    text = f"corpus.files={given.text}"
    labels = run(given.runs / "labels", text, "optimizer.learning_rate=auto")
    rate = labels["rate_search"]["learning_rate"]  # tuned for the labels, and so not in the teacher's favour
    objective = "objective.name=distill", f"objective.teacher={TEACHER}"
    taught = run(given.runs / "taught", text, f"optimizer.learning_rate={rate}", *objective)

    results = {"parameters": taught["parameters"], "learning_rate": rate}
    for name, result in ("labels", labels), ("taught", taught):
        figures = {key: result[key] for key in ("val_loss", "peak_memory_bytes")}
        results[name] = figures | {"bits_per_byte": result["scores"][0]["bits_per_byte"]}
    results["paired"] = compare_rows(taught["scores"][0], labels["scores"][0])
    CONFIG.with_name("results.json").write_text(json.dumps(results, indent=1) + "\n")
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
