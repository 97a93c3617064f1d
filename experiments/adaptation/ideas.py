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
from jaxlm.adapt.extension import distil, draw_fitting_text, mixture_streams, with_fitted_head
from jaxlm.adapt.mixing import with_added_sources
from jaxlm.adapt.vocabulary import grow_vocabulary
from jaxlm.intervals import compare_rows
from jaxlm.run.folder import RunFolder
from jaxlm.run.job import Job
from jaxlm.run.measure import scoring_window
from jaxlm.run.start import open_job, start_run
from jaxlm.tokenizers import new_token_pieces, start_id
from jaxlm.train.allocator import reuse_step_memory


def stages(run: jaxlm.RunContext, base: jaxlm.LanguageModel) -> Iterator[tuple[str, dict]]:
    """Each adds one idea to the one before."""
    model, adapt, seed = run.config.model, run.config.adapt, run.config.train.seed
    pieces, streams = new_token_pieces(base.tokenizer, run.tokenizer), mixture_streams(run.mixture)
    start = start_id(run.tokenizer)
    snippets, repeats = draw_fitting_text(model, pieces, streams, start, adapt.fit_tokens, seed)

    means = grow_vocabulary(base.params, pieces, model.vocab_dim)
    means |= {"head": means["embedding"]}
    yield "rows are the mean of their pieces", means

    def distilled(frozen: frozenset[str]) -> tuple:
        run.cached.place.remove("stages")  # or the fit would resume from the one before
        return distil(run, model, means, frozen, pieces, snippets)

    params, states = distilled(frozenset(flatten_dict(means, sep="/")))
    yield "input rows are distilled", params
    yield "head rows are fitted", with_fitted_head(model, params, pieces, snippets, states, streams, 0, seed)

    params, states = distilled(frozenset())
    for idea, labels in ("layers are distilled too", 0), ("labels come from n-grams", adapt.label_tokens):
        fitted = with_fitted_head(model, params, pieces, snippets, states, streams, labels, seed)
        yield idea, fitted
    yield "the head can copy", with_copying(model, fitted, repeats, states)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    folder = RunFolder(parser.parse_args().run)

    reuse_step_memory()
    run = start_run(open_job(Job(jaxlm.read_config(folder.path / "config.toml"), folder)))
    plan, context = run.plan, with_added_sources(run.context, run.plan.replay, list)
    before = folder.read_result("before")["scores"][0]
    texts = plan.store.validation_texts(before["source"])

    rows = {}
    for idea, params in stages(context, run.base()):
        model = plan.with_weights(params)
        window = scoring_window(plan, model, texts)
        (score,) = jaxlm.bits_per_byte(model, {"": texts}, window, plan.config.evaluate.max_bytes)
        rows[idea] = {"bits_per_byte": score.bits_per_byte} | compare_rows(asdict(score), before)
        print(f"{idea}: {score.bits_per_byte:.3f} bits per byte, against {before['bits_per_byte']:.3f}")
        Path(__file__).with_name("ideas.json").write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
