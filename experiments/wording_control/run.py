"""Does the wording test tell a model of Taiwan's wording from the mainland's, and both from a mixture?"""

import argparse
import os
import random
from pathlib import Path

import opencc

import jaxlm
from jaxlm.evaluate import EvaluationConfig, read_tasks, run_task
from jaxlm.report.figures import MUTED, paper_figure, save_figure
from jaxlm.run.config import RunConfig
from jaxlm.storage import write_text

HERE = Path(__file__).parent
DATA = os.environ.get("JAXLM_DATA", "")
CONFIG = {
    "prepare": {"filter": False, "deduplicate": False},
    "tokenizer": {"kind": "bpe", "vocab_size": 1280},
    "model": {"context": 64, "layers": 1, "width": 64},
    "optimizer": {"learning_rate": 6e-3},
    "train": {"steps": 400, "batch_size": 16, "validate_every": 400},
    "evaluate": {"max_bytes": 2000},
}


def in_both_wordings(unseen: list[str]) -> list[tuple[str, str]]:
    """Paragraphs from both sides, in Traditional script, as OpenCC converts them, less the test's."""
    convert = {name: opencc.OpenCC(name).convert for name in ("tw2s", "tw2sp", "s2tw", "s2twp")}
    pairs = []
    for document in jaxlm.read_documents(jaxlm.CorpusConfig(files=f"{DATA}/libreoffice_help/zho_*")):
        held = [sentence for sentence in unseen if sentence in document.text]
        text = "\n".join(line for line in document.text.splitlines() if not any(s in line for s in held))
        mainland = convert["tw2sp"](text) if document.language == "zho_Hant" else text
        pairs += zip(
            convert["s2twp"](mainland).splitlines(), convert["s2tw"](mainland).splitlines(), strict=True
        )
    return [pair for pair in pairs if pair[0] != pair[1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/wording_control"))
    work = parser.parse_args().work

    (test,) = read_tasks(EvaluationConfig(wording=f"{DATA}/libreoffice_help/zho_*", sentences_per_term=3))
    unseen = [f.before + term.words[f.side] + f.after for term, frames in test.frames.items() for f in frames]
    pairs, coin = in_both_wordings(unseen), random.Random(0)
    texts = {
        "Taiwan": [taiwan for taiwan, _ in pairs],
        "both": [coin.choice(pair) for pair in pairs],
        "mainland": [mainland for _, mainland in pairs],
    }
    results = []
    for name, lines in texts.items():
        write_text(work / f"{name}.txt", "\n".join(lines))
        corpus = {"files": str(work / f"{name}.txt"), "unit": "lines", "language": "zh-TW"}
        jaxlm.run_config(RunConfig.parse(CONFIG | {"corpus": corpus}), work / name)
        for row in run_task(jaxlm.load(work / name), test):
            if row["language"] == "zho_Hant":
                low, high = row["interval"] or (None, None)
                figures = {"terms": row["count"], "preference": row["value"], "low": low, "high": high}
                results.append({"trained_on": name, "group": row["group"] or "main", **figures})
                print(results[-1])

    taiwan, both, mainland = main_rows = [row for row in results if row["group"] == "main"]
    with paper_figure(6, 1.8) as figure:
        axes = figure.subplots()
        for place, row in enumerate(main_rows):
            (line,) = axes.plot([row["low"], row["high"]], [place] * 2)
            axes.plot(row["preference"], place, "o", color=line.get_color())
        axes.axvline(0.5, color=MUTED, linewidth=0.8)
        axes.set_yticks(range(3), [f"Trained on {name}" for name in texts])
        axes.set(
            xlim=(0, 1), ylim=(2.5, -0.5), xlabel="Preference for Taiwan's wording, with its 95% interval"
        )
        save_figure(figure, HERE / "control", results)
    apart = mainland["high"] < both["low"] and both["high"] < taiwan["low"]
    print(f"{len(pairs):,} paragraphs. The intervals are {'in order and apart' if apart else 'NOT apart'}.")
    raise SystemExit(not (apart and mainland["high"] < 0.5 < taiwan["low"]))


if __name__ == "__main__":
    main()
