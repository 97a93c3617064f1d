"""Is a longer budget on 50 kB of text ever worse than a shorter one? Each call adds to results.json.

python experiments/repetition/run.py BASE $JAXLM_DATA/wikipedia/tur_Latn.jsonl.gz [--epochs 1 4 16 64]

The first 50 kB of the file are trained on. The fresh text is taken from its end.
"""

import argparse
import json
from itertools import accumulate
from pathlib import Path

import jaxlm
from jaxlm.intervals import compare_rows
from jaxlm.train.allocator import reuse_step_memory

RESULTS = Path(__file__).with_name("results.json")


def write_first(documents: list, size: int, path: Path) -> None:
    """The first documents, up to `size` bytes. Long ones are passed over, so that there are many."""
    documents = [each for each in documents if 200 < len(each.text) < 1500]
    sizes = accumulate(len(each.text.encode()) for each in documents)
    kept = [each for each, total in zip(documents, sizes, strict=True) if total <= size]
    records = [{"text": each.text, "language": each.language} for each in kept]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("base")
    parser.add_argument("text", type=Path)
    parser.add_argument("settings", nargs="*", help="further settings, such as train.early_stopping=false")
    parser.add_argument("--epochs", type=int, nargs="+", default=[1, 4, 16, 64])
    parser.add_argument("--fresh-bytes", type=int, default=30_000)
    parser.add_argument("--runs", type=Path, default=Path("runs/repetition"))
    given = parser.parse_args()

    reuse_step_memory()
    name = " ".join([Path(given.base).name, given.text.name.partition(".")[0], *given.settings])
    folder = given.runs / name.replace(" ", ",")
    folder.mkdir(parents=True, exist_ok=True)
    documents = list(jaxlm.read_documents(jaxlm.CorpusConfig(files=str(given.text))))
    write_first(documents, 50_000, folder / "text.jsonl")
    write_first(documents[::-1], given.fresh_bytes, folder / "fresh.jsonl")

    rows, previous = [], None
    for epochs in given.epochs:
        settings = [f"base={given.base}", f"corpus.files={folder}/text.jsonl", f"train.epochs={epochs}"]
        settings += [f"evaluate.files={folder}/fresh.jsonl", *given.settings]
        result = jaxlm.run_config("adapt", folder / str(epochs), settings)
        before, after = (
            next(row for row in each["scores"] if row["corpus"].endswith("fresh.jsonl"))
            for each in (result["before"], result)
        )
        against = compare_rows(after, previous or before)
        steps = {"planned": result["settings"]["train.steps"], "last": result["step"]}
        rows.append(
            {"epochs": epochs, **steps, "shipped": result["shipped_step"], "base": before["bits_per_byte"]}
            | {"bits_per_byte": after["bits_per_byte"], "against_previous": against["difference_interval"]}
        )
        print(name, rows[-1])
        previous = after

    kept = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    RESULTS.write_text(json.dumps(kept | {name: rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
