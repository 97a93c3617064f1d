"""XCOPA beside lm-evaluation-harness's `hf` model: the same log-likelihoods, and how much sooner.

python scripts/benchmark_tasks.py    # needs the harness and peers extras, and $JAXLM_DATA/xcopa
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks.xcopa import utils as their_prompts

from jaxlm.evaluate import EvaluationConfig, read_tasks, run_task
from jaxlm.run import load

LANGUAGES, TOLERANCE, TARGET = ("zh", "et"), 1e-3, 3


def their_requests(language: str, shots: int, limit: int) -> list[Instance]:
    """Worded by the harness's own functions, with the first of the validation items as shots."""
    folder = Path(os.environ["JAXLM_DATA"]) / "xcopa/data" / language
    shown, asked = (
        list(map(json.loads, (folder / f"{split}.{language}.jsonl").read_text("utf-8").splitlines()[:count]))
        for split, count in (("val", shots), ("test", limit))
    )
    text, choices = getattr(their_prompts, f"doc_to_text_{language}"), their_prompts.doc_to_choice
    start = "".join(f"{text(item)} {choices(item)[item['label']]}\n\n" for item in shown)
    pairs = [(start + text(item), f" {choice}") for item in asked for choice in choices(item)]
    return [Instance("loglikelihood", {}, pair, 0) for pair in pairs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--limit", type=int, default=32, help="questions in each language, up to 500")
    parser.add_argument("--shots", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    model = load(arguments.model, dtype="float32")
    peer = HFLM(arguments.model, device="cpu", dtype="float32", batch_size=8)
    tasks = read_tasks(
        EvaluationConfig(tasks="xcopa", languages=LANGUAGES, shots=arguments.shots, limit=arguments.limit)
    )
    requests = [each for code in LANGUAGES for each in their_requests(code, arguments.shots, arguments.limit)]
    ways = {
        "jaxlm": lambda: np.ravel([run_task(model, task)[0]["log_probs"] for task in tasks]),
        "hf": lambda: np.array([value for value, _ in peer.loglikelihood(requests, disable_tqdm=True)]),
    }
    found, seconds = {}, {name: [] for name in ways}
    started = time.perf_counter()
    ways["jaxlm"]()
    with_compilation = time.perf_counter() - started
    for _ in range(arguments.rounds):
        for name, way in ways.items():
            started = np.array([time.perf_counter(), time.process_time()])
            found[name] = way()
            seconds[name].append([time.perf_counter(), time.process_time()] - started)
    ours, theirs = (np.median(each, axis=0) for each in seconds.values())
    result = {
        "requests": len(requests),
        "largest_difference": float(abs(found["jaxlm"] - found["hf"]).max()),
        "seconds": {
            "jaxlm": round(ours[0], 1),
            "hf": round(theirs[0], 1),
            "jaxlm_with_compilation": round(with_compilation, 1),
        },
        "times_as_fast": round(theirs[0] / ours[0], 2),
        "times_as_fast_in_cpu_time": round(theirs[1] / ours[1], 2),
    }
    print(json.dumps(result))
    sys.exit(
        bool(
            result["largest_difference"] > TOLERANCE or (arguments.shots and result["times_as_fast"] < TARGET)
        )
    )


if __name__ == "__main__":
    main()
