"""At equal compute, should SmolLM2 go on to Taiwan Chinese with its own tokenizer or an extended one?"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

import jaxlm
from jaxlm.corpus import ParallelCorpus
from jaxlm.hub import read_model_config
from jaxlm.report.figures import COLORS, MUTED, paper_figure, save_figure
from jaxlm.storage import write_text
from jaxlm.studies.study.timing import seconds_per_sentence
from jaxlm.train.throughput import flops_per_token

HERE = Path(__file__).parent
MEASURES = {
    "premium": "Premium of\nTaiwan Chinese",
    "held_out_chinese": "Chinese Wikipedia,\nbits per byte",
    "ntrex_chinese": "Chinese news,\nbits per byte",
    "ntrex_english": "English news,\nbits per byte",
    "ms_per_character": "Decoding, ms per\nChinese character",
}


def equal_compute(config) -> dict[str, list[str]]:
    """A larger vocabulary costs more for each token, so the plain arm gets more steps."""
    plain = read_model_config(config.base)
    extended = plain.model_copy(update={"vocab_size": config.tokenizer.vocab_size})
    cost, plain_cost = (flops_per_token(model, config.row_length) for model in (extended, plain))
    return {
        "extended": [],
        "plain": ["tokenizer=", f"train.steps={round(config.train.steps * cost / plain_cost)}"],
    }


def row(name: str, measured: dict) -> dict:
    bits = {(score["corpus"], score["source"]): score["bits_per_byte"] for score in measured["scores"]}
    return {
        "model": name,
        "premium": next(each["premium"] for each in measured["premiums"] if each["language"] == "zho_Hant"),
        "held_out_chinese": bits["held-out", "zho_Hant"],
        "ntrex_chinese": bits["ntrex128", "zho_Hant"],
        "ntrex_english": bits["ntrex128", "eng_Latn"],
    }


def milliseconds_per_character(models: dict, sentences: int) -> dict[str, float]:
    ntrex = jaxlm.load_parallel("ntrex128", ["zho_Hant"])
    lines = ntrex.lines["zho_Hant"][:: len(ntrex.document_ids) // sentences][:sentences]
    seconds = seconds_per_sentence(
        models, ParallelCorpus("ntrex128", {"zho_Hant": lines}, ["0"] * len(lines)), sentences
    )
    return {name: 1000 * seconds[name, "zho_Hant"] * len(lines) / len("".join(lines)) for name in models}


def against_transformers(model) -> dict:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    lines = jaxlm.load_parallel("ntrex128", ["zho_Hant", "eng_Latn"]).lines
    texts = [*lines["zho_Hant"], *lines["eng_Latn"]]
    with tempfile.TemporaryDirectory() as folder:
        jaxlm.export(model, Path(folder) / "model")
        ids = AutoTokenizer.from_pretrained(f"{folder}/model")(texts).input_ids
        theirs = AutoModelForCausalLM.from_pretrained(f"{folder}/model", dtype=torch.float32)
        with torch.no_grad():
            logits = theirs(torch.tensor(ids[:1])).logits.numpy()
    ours, _ = jaxlm.forward(model.config, model.params, np.array(ids[:1]))
    same = sum(each == model.encode_prompt(text) for each, text in zip(ids, texts, strict=True))
    return {
        "lines": len(texts),
        "lines_with_same_ids": same,
        "largest_logit_gap": float(np.abs(ours - logits).max()),
    }


def draw(rows: list[dict], out: Path) -> None:
    with paper_figure(9.8, 2.1) as figure:
        for axes, (key, title) in zip(
            figure.subplots(1, len(MEASURES), sharey=True), MEASURES.items(), strict=True
        ):
            values = [each[key] for each in rows]
            bars = axes.barh(
                [each["model"] for each in rows], values, color=(MUTED, *COLORS[:2]), height=0.65
            )
            axes.bar_label(bars, fmt="%.1f" if key == "ms_per_character" else "%.2f", padding=3)
            axes.set(title=title, xlim=(0, 1.35 * max(values)), xticks=[], ylim=(2.6, -0.6))
            axes.spines["bottom"].set_visible(False)
        save_figure(figure, out / "adaptation", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="as for `jaxlm run`")
    parser.add_argument("--config", default="adapt-zh-tw")
    parser.add_argument("--runs", type=Path, default=Path("runs/continue_pretraining"))
    parser.add_argument("--timed-sentences", type=int, default=3)
    parser.add_argument("--out", type=Path, default=HERE)
    arguments = parser.parse_args()

    config = jaxlm.read_config(arguments.config, arguments.overrides)
    results = {
        arm: jaxlm.run_config(config, arguments.runs / arm, own) for arm, own in equal_compute(config).items()
    }
    models = {arm: jaxlm.load(arguments.runs / arm) for arm in results}
    times = milliseconds_per_character(models, arguments.timed_sentences)
    rows = [
        # The base has the plain arm's shape and tokenizer, so it decodes in the same time.
        row("Base", results["plain"]["before"]) | {"ms_per_character": times["plain"]},
        row("Continued", results["plain"]) | {"ms_per_character": times["plain"]},
        row("Extended, continued", results["extended"]) | {"ms_per_character": times["extended"]},
    ]
    draw(rows, arguments.out)
    summary = {
        "rows": rows,
        "training": {
            arm: {
                "steps": result["step"],
                "tokens": result["sources"][0]["tokens_drawn"],
                "epochs": result["sources"][0]["epochs"],
            }
            for arm, result in results.items()
        },
        "export": against_transformers(jaxlm.load(arguments.runs / "extended", dtype="float32")),
    }
    write_text(arguments.out / "results.json", json.dumps(summary, indent=1) + "\n")
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
