"""Fixed padding, length buckets and packing: how much of a training step goes to real tokens?"""

import argparse
import json
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import numpy as np

from jaxlm.corpus import CorpusConfig
from jaxlm.data import Batch, DataConfig
from jaxlm.data.layouts import gather
from jaxlm.data.mixture import POOL_STEPS, Mixture
from jaxlm.model import ModelConfig, choose_kernel
from jaxlm.model.sharding import MeshConfig, make_mesh
from jaxlm.prepare import PrepareConfig, TokenStore, prepare, training_texts
from jaxlm.progress import track
from jaxlm.report.figures import COLORS, INK, paper_figure, save_figure
from jaxlm.storage import write_text
from jaxlm.tokenizers import TokenizerConfig, build_tokenizer, load_tokenizer
from jaxlm.train import OptimizerConfig, TrainConfig, Trainer
from jaxlm.train.allocator import reuse_step_memory

STEPS = 8 * POOL_STEPS
VOCAB_SIZE = 4096
LONGEST_ROW = 1024

Layouts = dict[str, list[Batch]]


def lay_out(store: TokenStore, length: int, batch_size: int) -> Layouts:
    """The first steps of a run under each layout. Fixed padding takes the same rows as the buckets."""
    buckets, packed = (
        Mixture(store.train, DataConfig(layout=layout, drop_long_chats=True), length, batch_size)
        for layout in ("buckets", "packed")
    )
    return {
        "Fixed padding": [gather(buckets.rows(step), length) for step in range(STEPS)],
        "Length buckets": [buckets[step] for step in range(STEPS)],
        "Packing": [packed[step] for step in range(STEPS)],
    }


def time_steps(trainer: Trainer, layouts: Layouts, rounds: int) -> dict[tuple[str, int], np.ndarray]:
    """Seconds of a step, by layout and row length. They take turns, so that a slow spell hits all alike."""
    examples = {(name, batch.inputs.shape[1]): batch for name in layouts for batch in layouts[name]}
    state, seconds = trainer.init(), {key: [] for key in examples}
    for _ in track(range(1 + rounds), "Timing", 1 + rounds):
        for key, batch in examples.items():
            started = time.perf_counter()
            state, _ = jax.block_until_ready(trainer.step(state, batch))
            seconds[key].append(time.perf_counter() - started)
    return {key: np.array(times[1:]) for key, times in seconds.items()}  # the first round compiles


def summarise(name: str, batches: list[Batch], seconds: dict[tuple[str, int], np.ndarray]) -> dict:
    real = sum(int((batch.segment_ids != 0).sum()) for batch in batches)
    lengths = Counter(batch.inputs.shape[1] for batch in batches)
    speeds = real / sum(count * seconds[name, length] for length, count in lengths.items())
    return {
        "layout": name,
        "real_token_share": real / sum(batch.inputs.size for batch in batches),
        "useful_tokens_per_second": float(np.median(speeds)),
        "slowest_round": float(speeds.min()),
        "fastest_round": float(speeds.max()),
        "shapes": len(lengths),
    }


def draw(rows: list[dict], out: Path) -> None:
    names, shares, speeds, lows, highs, _ = zip(*(row.values() for row in rows), strict=True)
    with paper_figure(7.5, 2.3) as figure:
        left, right = figure.subplots(1, 2, sharey=True)
        bars = left.barh(names, 100 * np.array(shares), 0.6, color=COLORS[:3])
        left.bar_label(bars, fmt="%.1f%%", padding=4)
        left.set(title="Real tokens", xlabel="Share of the batch, %", xlim=(0, 118), xticks=range(0, 101, 25))
        left.invert_yaxis()
        spread = [np.subtract(speeds, lows), np.subtract(highs, speeds)]
        bars = right.barh(names, speeds, 0.6, color=COLORS[:3], xerr=spread, ecolor=INK)
        right.bar_label(bars, [f"{speed:,.0f} ({speed / speeds[0]:.1f}×)" for speed in speeds], padding=4)
        right.set(title="Useful speed of a training step", xlim=(0, 1.4 * max(highs)))
        right.set_xlabel("Real tokens per second: median and range")
        save_figure(figure, out / "batching", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help="documents, chats, or prompts with responses")
    parser.add_argument("--prompt-field", default="prompt")
    parser.add_argument("--response-field", default="response")
    parser.add_argument("-t", "--tokenizer", help=f"default: a BPE of {VOCAB_SIZE:,}, trained on the files")
    parser.add_argument("--length", type=int, help=f"default: the longest document, up to {LONGEST_ROW:,}")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    given = parser.parse_args()

    reuse_step_memory()
    corpus = CorpusConfig(
        files=given.files, prompt_field=given.prompt_field, response_field=given.response_field
    )
    as_given = PrepareConfig(filter=False, deduplicate=False, validation_fraction=0)
    if given.tokenizer:
        tokenizer = load_tokenizer(given.tokenizer)
    else:
        recipe = TokenizerConfig(kind="bpe", vocab_size=VOCAB_SIZE, pattern="joiners")
        tokenizer = build_tokenizer(recipe, training_texts(corpus, as_given))
    with TemporaryDirectory() as folder:
        store = prepare(corpus, as_given, tokenizer, folder)
        sizes = np.concatenate([documents.lengths for documents in store.train.values()])
        length = given.length or min(LONGEST_ROW, -(-int(sizes.max()) // 64) * 64)
        layouts = lay_out(store, length, given.batch_size)

    model = ModelConfig(
        vocab_size=tokenizer.vocab_size, context=length, layers=given.layers, width=given.width
    )
    model = model.model_copy(update={"kernel": choose_kernel(model, length)})
    trainer = Trainer(
        model, OptimizerConfig(), TrainConfig(batch_size=given.batch_size), make_mesh(MeshConfig())
    )
    seconds = time_steps(trainer, layouts, given.rounds)
    result = {
        "documents": len(sizes),
        "mean_tokens": float(sizes.mean()),
        "most_tokens": int(sizes.max()),
        "longer_than_a_row": int((sizes > length + 1).sum()),
        "batch": [given.batch_size, length],
        "parameters": trainer.parameters,
        "device": jax.devices()[0].device_kind,
        "rows": [summarise(name, batches, seconds) for name, batches in layouts.items()],
    }
    draw(result["rows"], given.out)
    write_text(given.out / "results.json", json.dumps(result, indent=1) + "\n")
    print(json.dumps(result))


if __name__ == "__main__":
    main()
