"""Do preference pairs teach a model Taiwan's words, and does that spread to words that it was not shown?"""

import argparse
import csv
import json
import os
import random
from pathlib import Path

import opencc

import jaxlm
from jaxlm.evaluate import EvaluationConfig, read_tasks, run_task
from jaxlm.intervals import Items
from jaxlm.report.figures import paper_figure, save_figure
from jaxlm.storage import write_text

HERE = Path(__file__).parent
TERMS = "regional_terms/regional_term_and_definition.csv"
# Model-written. The test's sentences are the table's definitions, which no pair holds.
SYSTEM = {"role": "system", "content": "Be brief."}
EXCHANGES = [("你要找什麼？", "我要找{}。"), ("這是什麼？", "這是{}。")]
to_traditional = opencc.OpenCC("s2tw").convert


def split_terms(path: Path) -> dict[str, list[dict]]:
    """Terms with one word on each side, of equal length, since a shorter word is likelier for that alone."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if "/" not in row["Taiwan"] + row["Mainland China"]]
    rows = [row for row in rows if len(row["Taiwan"]) == len(row["Mainland China"])]
    rows = [row for row in rows if row["Taiwan"] != to_traditional(row["Mainland China"])]
    random.Random(0).shuffle(rows)
    return {"trained": rows[0::2], "others": rows[1::2]}


def write_pairs(terms: list[dict], path: Path) -> None:
    """Both replies are in Traditional characters, so that they differ in wording alone."""
    pairs = [
        {
            "prompt": [SYSTEM, {"role": "user", "content": question}],
            "chosen": [{"role": "assistant", "content": answer.format(term["Taiwan"])}],
            "rejected": [
                {"role": "assistant", "content": answer.format(to_traditional(term["Mainland China"]))}
            ],
        }
        for term in terms
        for question, answer in EXCHANGES
    ]
    write_text(path, "".join(json.dumps(pair, ensure_ascii=False) + "\n" for pair in pairs))


def wording(model: str, terms: list[dict], path: Path) -> dict[tuple[str, str], dict]:
    """The wording test's figures for each term."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(terms[0]))
        writer.writeheader()
        writer.writerows(terms)
    (test,) = read_tasks(EvaluationConfig(terms=str(path)))
    found = run_task(jaxlm.load(model, dtype="float32"), test)[0]["terms"]
    return {(term["first"], term["second"]): term for term in found}


def compared(before: list[dict], after: list[dict], key: str) -> dict:
    changes = [new[key] - old[key] for old, new in zip(before, after, strict=True)]
    means = [sum(term[key] for term in terms) / len(terms) for terms in (before, after)]
    return {
        "before": means[0],
        "after": means[1],
        "change_interval": Items(changes, [1] * len(changes), "terms", "").interval,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="as for `jaxlm run`")
    parser.add_argument("--runs", type=Path, default=Path("runs/preferences"))
    parser.add_argument("--out", type=Path, default=HERE)
    arguments = parser.parse_args()

    groups, pairs = split_terms(Path(os.environ["JAXLM_DATA"], TERMS)), arguments.runs / "pairs.jsonl"
    write_pairs(groups["trained"], pairs)
    config = jaxlm.read_config(HERE / "config.toml", [f"corpus.files={pairs}", *arguments.overrides])
    result = jaxlm.run_config(config, arguments.runs / "run")
    every, table = [*groups["trained"], *groups["others"]], arguments.runs / "terms.csv"
    tests = [wording(model, every, table) for model in (config.base, result["run_dir"])]

    summary, points = {}, []
    with paper_figure(4.5, 4.2) as figure:
        axes = figure.subplots()
        axes.axline((0, 0), slope=1, color="grey", linewidth=0.8)
        for group, terms in groups.items():
            words = {term["Taiwan"] for term in terms}
            before, after = ([test[key] for key in sorted(test) if key[0] in words] for test in tests)
            summary[group] = {"terms": len(after)} | {
                key: compared(before, after, key) for key in ("preference", "margin")
            }
            margins = [[term["margin"] for term in each] for each in (before, after)]
            axes.plot(*margins, "o", label=group)
            points += [
                {"group": group, "before": old, "after": new} for old, new in zip(*margins, strict=True)
            ]
        axes.set(xlabel="Log-odds of Taiwan's word before (nats)", ylabel="After DPO (nats)")
        axes.legend(title="Terms")
        save_figure(figure, arguments.out / "margins", points)
    write_text(arguments.out / "results.json", json.dumps(summary, indent=1) + "\n")
    print(json.dumps(summary, indent=1))


if __name__ == "__main__":
    main()
