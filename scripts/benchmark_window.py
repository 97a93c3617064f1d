"""What it saves that layers with a window keep only their last tokens, beside a cache that keeps all.

python scripts/benchmark_window.py [MODEL ...] [--tokens N] [--rounds N]

Each MODEL's cache is sized as shapes. Times are for a small random model with Gemma 3's pattern of layers.
"""

import argparse
import json
import statistics

import jax
import numpy as np

from jaxlm.generate import generate
from jaxlm.generate.speculation import MOST_DRAFTS
from jaxlm.hub import read_model_config
from jaxlm.model import LanguageModel, ModelConfig, init_params
from jaxlm.model.cache import cache_bytes
from jaxlm.tokenizers import load_tokenizer

NEW_TOKENS = 128


def megabytes(name: str) -> dict[int, dict[str, float]]:
    config = read_model_config(name).model_copy(update={"dtype": "bfloat16"})
    rewinds = {"all": None, "window": MOST_DRAFTS}
    return {
        tokens: {kept: cache_bytes(config, tokens, rewind) / 1e6 for kept, rewind in rewinds.items()}
        for tokens in (4096, 32768)
    }


def speeds(tokens: int, rounds: int) -> dict[str, dict[str, float]]:
    sizes = {"vocab_size": 272, "context": tokens, "layers": 6, "width": 256, "heads": 4, "kv_heads": 2}
    config = ModelConfig.parse(sizes | {"window": 512, "window_layers": ":5"})
    model = LanguageModel(config, init_params(config, jax.random.key(0)), load_tokenizer("bytes"))
    prompt = np.random.default_rng(0).integers(256, size=tokens - NEW_TOKENS).tolist()
    runs: dict[str, list[dict[str, float]]] = {"all": [], "window": []}
    for _ in range(1 + rounds):  # the first compiles
        for name, rewind in ("all", tokens), ("window", MOST_DRAFTS):
            done = generate(model, prompt, max_new_tokens=NEW_TOKENS, rewind=rewind)
            assert done.tokens_per_second
            runs[name].append(
                {
                    "ms_per_token": 1000 / done.tokens_per_second,
                    "seconds_to_first_token": done.seconds_to_first_token,
                    "megabytes": done.prefix.cache.nbytes / 1e6,
                }
            )
    return {
        name: {key: statistics.median(run[key] for run in found[1:]) for key in found[0]}
        for name, found in runs.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    sizes = {name: megabytes(name) for name in arguments.models}
    print(json.dumps({"megabytes": sizes, "speed": speeds(arguments.tokens, arguments.rounds)}))
