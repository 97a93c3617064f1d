"""What each idea in the fitting of an extension gives on held-out text, before any training.

python experiments/adaptation/ideas.py runs/adaptation/zho_Hant-100000-50252

It takes the tokenizer, the snippets and the base's scores from a finished run, and writes ideas.json.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from flax.traverse_util import flatten_dict

import jaxlm
from jaxlm.adapt.copying import with_copying
from jaxlm.adapt.extension import distil, draw_fitting_text, with_fitted_head
from jaxlm.adapt.vocabulary import grow_vocabulary
from jaxlm.intervals import compare_rows
from jaxlm.run.base import mixture_streams
from jaxlm.run.folder import RunFolder
from jaxlm.run.measure import scoring_window
from jaxlm.run.pipeline import Run
from jaxlm.run.plan import Plan
from jaxlm.run.replay import with_replay
from jaxlm.tokenizers import new_token_pieces, start_id
from jaxlm.train.allocator import reuse_step_memory


def stages(plan: Plan, base: jaxlm.LanguageModel) -> Iterator[tuple[str, dict]]:
    """Each adds one idea to the one before."""
    model, adapt, seed = plan.config.model, plan.config.adapt, plan.config.train.seed
    pieces, streams = new_token_pieces(base.tokenizer, plan.tokenizer), mixture_streams(plan)
    start = start_id(plan.tokenizer)
    snippets, repeats = draw_fitting_text(model, pieces, streams, start, adapt.fit_tokens, seed)

    means = grow_vocabulary(base.params, pieces, model.vocab_dim)
    means |= {"head": means["embedding"]}
    yield "rows are the mean of their pieces", means

    params, states = distil(model, means, frozenset(flatten_dict(means, sep="/")), pieces, snippets)
    yield "input rows are distilled", params
    yield "head rows are fitted", with_fitted_head(model, params, pieces, snippets, states, streams, 0, seed)

    params, states = distil(model, means, frozenset(), pieces, snippets)
    for idea, labels in ("layers are distilled too", 0), ("labels come from n-grams", adapt.label_tokens):
        fitted = with_fitted_head(model, params, pieces, snippets, states, streams, labels, seed)
        yield idea, fitted
    yield "the head can copy", with_copying(model, fitted, repeats, states)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    folder = RunFolder(parser.parse_args().run)

    reuse_step_memory()
    run = Run(jaxlm.read_config(folder.path / "config.toml"), folder)
    run.start()
    plan = with_replay(run.plan, folder, run.base, list)
    before = folder.read_result("before")["scores"][0]
    texts = plan.store.validation_texts(before["source"])

    rows = {}
    for idea, params in stages(plan, run.base()):
        model = plan.with_weights(params)
        window = scoring_window(plan, model, texts)
        (score,) = jaxlm.bits_per_byte(model, {"": texts}, window, plan.config.evaluate.max_bytes)
        rows[idea] = {"bits_per_byte": score.bits_per_byte} | compare_rows(asdict(score), before)
        print(f"{idea}: {score.bits_per_byte:.3f} bits per byte, against {before['bits_per_byte']:.3f}")
        Path(__file__).with_name("ideas.json").write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
