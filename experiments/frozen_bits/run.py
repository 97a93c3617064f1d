"""What do frozen weights of 8 and 4 bits cost the model that LoRA adapts? It writes results.json.

python experiments/frozen_bits/run.py TRAINING_TEXT SENTENCES...

Every 20th line of each file of SENTENCES is scored.
"""

import argparse
import json
from dataclasses import asdict, replace
from pathlib import Path

from flax.traverse_util import flatten_dict

import jaxlm
from jaxlm.intervals import compare_rows
from jaxlm.model.lora import attach_adapters
from jaxlm.run.folder import RunFolder
from jaxlm.run.loading import load_run
from jaxlm.train.freezing import quantize_frozen

CONFIG = Path(__file__).with_name("config.toml")


def in_four_bits(model):
    frozen = frozenset(flatten_dict(model.params, sep="/"))
    return replace(model, params=quantize_frozen(model.params, frozen, 4))


def models(text: str, runs: Path):
    base = jaxlm.read_config(CONFIG).base
    for name, bits in {
        "lora": [],
        "lora_8": ["adapt.frozen_bits=8"],
        "lora_4": ["adapt.frozen_bits=4"],
    }.items():
        jaxlm.run_config(CONFIG, runs / name, [f"corpus.files={text}", *bits], prepared=runs / "prepared")
        yield name, jaxlm.load(runs / name)
    yield "base", jaxlm.load(base)
    yield "base_4", in_four_bits(jaxlm.load(base))

    folder = RunFolder(runs / "lora_4")
    trained = in_four_bits(load_run(folder, None)[0])
    params = attach_adapters(trained.params, folder.read_record().config.adapt, trained.config)
    yield "lora_4_on_base_4", replace(trained, params=params)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("sentences", type=Path, nargs="+")
    parser.add_argument("--runs", type=Path, default=Path("runs/frozen_bits"))
    given = parser.parse_args()

    sources = {path.name: path.read_text(encoding="utf-8").splitlines()[::20] for path in given.sentences}
    rows, results = {}, {}
    for name, model in models(given.text, given.runs):
        rows[name] = [asdict(score) for score in jaxlm.bits_per_byte(model, sources, context=256)]
        results[name] = {
            row["source"]: {"bytes": row["bytes"], "bits_per_byte": row["bits_per_byte"]}
            | compare_rows(row, plain)
            for row, plain in zip(rows[name], rows["lora"], strict=True)
        }
        CONFIG.with_name("results.json").write_text(json.dumps(results, indent=1) + "\n")
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
