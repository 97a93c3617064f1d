"""Train a model with latent attention, and decode from it with its cache and without."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

import jaxlm
from jaxlm.generate import generate
from jaxlm.generate.loop import decode_without_cache

HERE = Path(__file__).parent
NEW_TOKENS = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="as for `jaxlm run`")
    parser.add_argument("--runs", type=Path, default=Path("runs") / HERE.name)
    arguments = parser.parse_args()
    result = jaxlm.run_config(HERE / "config.toml", arguments.runs, arguments.overrides)
    model = jaxlm.load(result["run_dir"], trust_code=True)

    config, prompt = model.config, model.encode_prompt("In the morning,")
    greedy = jaxlm.GenerationConfig(temperature=0, max_new_tokens=NEW_TOKENS, end_ids=())
    cached = list(generate(model, [prompt], greedy).completions[0].ids)
    sampler = jaxlm.Sampler.create(greedy, config.vocab_dim)
    uncached = decode_without_cache(config, model.params, sampler, np.array([prompt]), NEW_TOKENS)[0].tolist()

    usual = jaxlm.ModelConfig(**config.model_dump(exclude={"parts"}))
    sizes = {
        name: jaxlm.KVCache.empty(each, 1, 1).nbytes
        for name, each in {"latent": config, "usual": usual}.items()
    }
    print(
        json.dumps(
            {
                "same_tokens": cached == uncached,
                "cache_bytes_per_token": sizes,
                "val_loss": result["val_loss"],
            }
        )
    )
    if cached != uncached:
        sys.exit("The cache changes the tokens.")


if __name__ == "__main__":
    main()
