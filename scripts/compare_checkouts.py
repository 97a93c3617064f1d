"""The speed of this checkout beside another's, on CPU, as medians of rounds that take turns.

python scripts/compare_checkouts.py OTHER [PART ...] [--rounds N] [--model ID]

Each checkout has a process of its own, which waits while the other is timed. A speedup above 1 favours
this one.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

GPT = {"positions": "learned", "norm": "layer", "mlp": "gelu", "vocab_size": 65}
SMOLLM2 = {"vocab_size": 49152, "width": 576, "heads": 9, "kv_heads": 3, "mlp_width": 1536}
PROMPT = "The history of the printing press begins in"


def seconds(work, count=1):
    start = time.perf_counter()
    for _ in range(count):
        work()
    return (time.perf_counter() - start) / count


def training(rows, steps, model, draws=None, **sizes):
    import jax
    import numpy as np

    import jaxlm
    from jaxlm.train import OptimizerConfig, init_state, make_optimizer, train_step
    from jaxlm.train.allocator import reuse_step_memory

    reuse_step_memory()
    config, optimizer = jaxlm.ModelConfig(**sizes), make_optimizer(OptimizerConfig(), 1000)
    ids = np.random.default_rng(0).integers(config.vocab_size, size=(rows, config.context + 1))
    batch = jaxlm.shift(ids, np.ones_like(ids))
    if draws:  # several labels for each token, as replay has
        batch = batch._replace(labels=(batch.labels[..., None] + np.arange(draws) % 9) % config.vocab_size)
    batch = jax.device_put(batch)
    state = init_state(jaxlm.init_params(config, jax.random.key(0)), optimizer)
    loss = functools.partial(jaxlm.cross_entropy, config)
    compiled = jax.jit(functools.partial(train_step, loss, optimizer), donate_argnums=0)

    def step():
        nonlocal state
        state, _ = jax.block_until_ready(compiled(state, batch))

    return functools.partial(seconds, step, steps)


def decoding(model):
    import jax
    import numpy as np

    import jaxlm

    config = jaxlm.ModelConfig(vocab_size=8192, layers=4, width=512, heads=8, kv_heads=2)
    params = jaxlm.init_params(config, jax.random.key(0))
    sampler = jaxlm.Sampler.create(jaxlm.GenerationConfig(temperature=0), config.vocab_size)

    @jax.jit
    def generate(params, sampler, prompt):
        logits, cache = jaxlm.prefill(config, params, jaxlm.KVCache.empty(config, 1, 128), prompt)
        return jaxlm.decode(config, params, sampler, jaxlm.first_token(sampler, cache, logits, 120)[0], 119)[
            1
        ]

    return functools.partial(seconds, lambda: generate(params, sampler, np.arange(8)[None]).ids.tolist())


def generating(batch, model):
    import jaxlm
    from jaxlm.generate import generate

    loaded = jaxlm.load(model, dtype="float32")
    return lambda: (
        1 / generate(loaded, [PROMPT] * batch, max_new_tokens=33, temperature=0, end_ids=()).tokens_per_second
    )


PARTS = {
    "train-shakespeare": functools.partial(training, 12, 8, **GPT, context=64, layers=4, width=128, heads=4),
    "train-6x384": functools.partial(training, 4, 1, **GPT, context=256, layers=6, width=384, heads=6),
    "train-llama": functools.partial(training, 1, 1, **SMOLLM2, layers=3),
    "train-replay": functools.partial(training, 1, 1, **SMOLLM2, layers=1, draws=64),
    "decode": decoding,
    "generate-1": functools.partial(generating, 1),
    "generate-8": functools.partial(generating, 8),
}


def serve(checkout, part, model):
    """Time the part once for each line that comes in."""
    import jaxlm

    assert Path(jaxlm.__file__).resolve().parents[1] == checkout, f"{checkout} is not a checkout of jaxlm"
    measure = PARTS[part](model)
    for _ in sys.stdin:
        print(measure(), flush=True)


def compare(checkouts, part, model, rounds):
    def ask(name):
        print(file=workers[name].stdin, flush=True)
        return float(workers[name].stdout.readline() or sys.exit(f"{part} failed in {checkouts[name]}."))

    with ExitStack() as stack:
        workers = {}
        for name, checkout in checkouts.items():
            command = [sys.executable, __file__, checkout, part, "--model", model, "--serve"]
            env = os.environ | {"PYTHONPATH": str(checkout), "JAX_PLATFORMS": "cpu"}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            workers[name] = stack.enter_context(subprocess.Popen(command, env=env, text=True, **pipes))
            ask(name), ask(name)  # compiles and warms up
        times = [{name: ask(name) for name in sorted(workers, reverse=n % 2)} for n in range(rounds)]
    medians = {name: statistics.median(each[name] for each in times) for name in checkouts}
    return {"seconds": medians, "speedup": medians["other"] / medians["this"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", type=lambda path: Path(path).expanduser().resolve())
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; all if none is named")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for the generate parts"
    )
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no part is called {unknown.pop()}; choose from {', '.join(PARTS)}")
    if arguments.serve:
        return serve(arguments.other, *arguments.parts, arguments.model)
    checkouts = {"this": Path(__file__).resolve().parents[1], "other": arguments.other}
    for part in arguments.parts or PARTS:
        print(json.dumps({part: compare(checkouts, part, arguments.model, arguments.rounds)}), flush=True)


if __name__ == "__main__":
    main()
