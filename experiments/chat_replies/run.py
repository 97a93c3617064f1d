"""Does an adapted chat model reply in its new language, and still in English? Each run adds to results.json.

python experiments/chat_replies/run.py tur_Latn [SETTING…] [--sft] [--tokens 100000]    # reads $JAXLM_DATA
"""

import argparse
import csv
import json
import os
from pathlib import Path

import jax
import numpy as np

import jaxlm
from jaxlm.adapt.exchanges import Exchange, encoded
from jaxlm.data import pad
from jaxlm.intervals import compare_rows, pair_rows
from jaxlm.model import LanguageModel, hidden_states, logits
from jaxlm.train.allocator import reuse_step_memory

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA, RESULTS = Path(os.environ.get("JAXLM_DATA", "")), Path(__file__).with_name("results.json")
CODES = {"tur_Latn": "tr", "arb_Arab": "ar", "zho_Hans": "zh", "eng_Latn": "en"}
PROMPT_CHARACTERS, ENGLISH_PROMPTS, SFT_CHATS, SCORED_BYTES = 160, 24, 300, 15_000
XCOPA_QUESTIONS = {"cause": "Bunun nedeni ne olabilir?", "effect": "Sonuç olarak ne olmuş olabilir?"}


def write_records(path: Path, records: list[dict]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
    return path


def aya_prompts(language: str, most: int | None = None) -> list[dict]:
    with (DATA / "aya_prompts" / f"{CODES[language]}.csv").open(newline="") as file:
        prompts = [row["prompt"] for row in csv.DictReader(file) if len(row["prompt"]) < PROMPT_CHARACTERS]
    return [{"text": prompt, "language": language} for prompt in prompts[:most]]


def turkish_chats() -> list[dict]:
    """XCOPA's premises, each with a question, and the right choice as the reply."""
    lines = (DATA / "xcopa/data/tr/test.tr.jsonl").read_text().splitlines()[:SFT_CHATS]
    return [
        {
            "prompt": f"{item['premise']} {XCOPA_QUESTIONS[item['question']]}",
            "response": item[f"choice{item['label'] + 1}"],
            "language": "tur_Latn",
        }
        for item in map(json.loads, lines)
    ]


def divergence(base: LanguageModel, model: LanguageModel, outputs: list[dict]) -> float:
    """KL(base ‖ model) over the whole vocabulary, in nats for each token of the base's replies."""

    def log_probs(params, batch):
        hidden, _ = hidden_states(base.config, params, batch.inputs, batch.positions, batch.segment_ids)
        return jax.nn.log_softmax(logits(base.config, params, hidden))

    @jax.jit
    def summed(old, new, batch):
        p, q = log_probs(old, batch), log_probs(new, batch)
        return ((jax.numpy.exp(p) * (p - q)).sum(axis=-1) * batch.weights).sum(), batch.weights.sum()

    chats = [Exchange(each["prompt"], each["reply"], "cut off" not in each["faults"]) for each in outputs]
    sums = [
        summed(base.params, model.params, pad([read + reply], 176, [[0] * len(read) + [1] * len(reply)]))
        for read, reply in encoded(base.tokenizer, chats)
        if len(read + reply) <= 177
    ]
    total, count = np.sum(sums, axis=0)
    return float(total / count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("language", choices=CODES)
    parser.add_argument("settings", nargs="*", help="further settings, such as synthetic.share=0")
    parser.add_argument(
        "--sft", action="store_true", help="one epoch of Turkish chats, in place of Wikipedia"
    )
    parser.add_argument("--tokens", type=int, default=100_000)
    parser.add_argument("--runs", type=Path, default=Path("runs/chat_replies"))
    given = parser.parse_args()

    name = " ".join([given.language, "sft" if given.sft else str(given.tokens), *given.settings])
    inputs, folder = given.runs / "inputs", given.runs / name.replace(" ", ",")
    prompts = aya_prompts("eng_Latn", ENGLISH_PROMPTS) + ([] if given.sft else aya_prompts(given.language))
    settings = [f"base={BASE}", f"evaluate.replies={write_records(inputs / f'{folder.name}.jsonl', prompts)}"]
    settings += [f"prepare.max_validation_bytes={SCORED_BYTES}", "train.validate_every=1000"]
    if given.sft:
        settings += [f"corpus.files={write_records(inputs / 'chats.jsonl', turkish_chats())}"]
    else:
        settings += [
            f"corpus.files={DATA}/wikipedia/{given.language}.jsonl.gz",
            f"train.tokens={given.tokens}",
        ]

    reuse_step_memory()
    result = jaxlm.run_config("adapt", folder, [*settings, *given.settings])
    before, replies = result["before"]["tasks"], {}
    for new, old in pair_rows(result["tasks"], before):
        paired = compare_rows(new, old)
        figures = {"before": old["value"], "after": new["value"], "change": paired["difference_interval"]}
        replies.setdefault(new["language"], {"prompts": new["count"]})[new["metric"]] = figures
    english = next(row for row in before if row["language"] == "eng_Latn" and "outputs" in row)
    models = (jaxlm.load(each, dtype="float32") for each in (BASE, folder))
    found = {key: result[key] for key in ("settings", "verdict")}
    found |= {"replies": replies, "english_kl": divergence(*models, english["outputs"])}
    kept = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    RESULTS.write_text(json.dumps(kept | {name: found}, indent=1) + "\n")
    print(json.dumps(found))


if __name__ == "__main__":
    main()
