"""Training and decoding on one device, beside PyTorch with transformers. Results are checked, then timed.

python scripts/benchmark.py [PART ...] [--rehearse]

The shapes follow the hardware. `--rehearse` runs the accelerator's parts at a tiny size, on any hardware.
Use an idle machine: PyTorch suffers far more than JAX from sharing its cores.
"""

import argparse
import functools
import json
import os
import sys
import time

import benchmark_torch as peer
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxlm.data import shift
from jaxlm.generate import GenerationConfig, Sampler, decode, first_token, generate, prefill
from jaxlm.kernels import check
from jaxlm.kernels.compiler import compiler_options
from jaxlm.model import (
    KVCache,
    LanguageModel,
    ModelConfig,
    choose_kernel,
    flops_per_token,
    init_params,
)
from jaxlm.model.kernel_choice import attention_shapes, for_decoding
from jaxlm.model.layout import lay_out
from jaxlm.model.sharding import MeshConfig, make_mesh
from jaxlm.tokenizers import load_tokenizer
from jaxlm.train import OptimizerConfig, TrainConfig, Trainer
from jaxlm.train.allocator import reuse_step_memory
from jaxlm.train.throughput import peak_tflops
from jaxlm.train.tuning import tune

GPT = {"positions": "learned", "norm": "layer", "mlp": "gelu"}
SHAKESPEARE = ModelConfig(**GPT, vocab_size=65, context=64, layers=4, width=128, heads=4)
WIDER = ModelConfig(**GPT, vocab_size=65, context=256, layers=6, width=384, heads=6)
GPT2 = ModelConfig(
    **GPT | {"mlp": "gelu_tanh"}, vocab_size=50304, context=1024, layers=12, width=768, heads=12, bias="all"
)
SMALL_LLAMA = ModelConfig(vocab_size=8192, layers=4, width=512, heads=8, kv_heads=2)
LLAMA_1B = ModelConfig(
    vocab_size=128256, context=2048, layers=16, width=2048, heads=32, kv_heads=8, mlp_width=8192
)
TINY = {
    "vocab_size": 272,
    "context": 160,
    "layers": 1,
    "width": 64,
    "heads": 4,
    "mlp_width": 128,
    "dtype": "bfloat16",
}

OPTIMIZER = OptimizerConfig(learning_rate=1e-4, warmup_steps=0, final_fraction=1)
PROMPT_TOKENS, NEW_TOKENS = 8, 120
MEAN_DOCUMENT = 400
LONG_RUN = 100_000
"""Steps, so that the model is computed as a long run would compute it."""


def turn_about(contenders, seconds):
    """Each one's median seconds a call. A contender takes a count, and returns when that many are done."""
    once = min(timed(run, 1) for run in contenders.values())
    count, times = max(1, round(0.25 / once)), {name: [] for name in contenders}
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or min(map(len, times.values())) < 3:
        for name, run in contenders.items():
            time.sleep(0.05)  # the last contender's threads spin on for a moment
            times[name].append(timed(run, count))
    return {name: float(np.median(each)) for name, each in times.items()}


def timed(run, count):
    start = time.perf_counter()
    run(count)
    return (time.perf_counter() - start) / count


def repeated(call):
    """Waits only for the last result, as a training loop would."""

    def run(count):
        for _ in range(count - 1):
            call()
        return [float(each) for each in call()]

    return run


def require_close(what, ours, theirs, tolerance):
    if not np.allclose(ours, theirs, rtol=tolerance, atol=tolerance):
        sys.exit(f"Nothing is timed, as {what} differ: {ours} against {theirs}.")


def tolerance_for(config):
    return 1e-3 if config.compute_dtype == jnp.float32 else 3e-2


def speedup(seconds):
    peers = [value for name, value in seconds.items() if name != "jaxlm"]
    return min(peers) / seconds["jaxlm"] if peers else None


def has_peer():
    return (jax.default_backend(), peer.DEVICE) in {("cpu", "cpu"), ("gpu", "cuda")}


def kernels(configs, seconds):
    """The kernel that a run would take. On a CPU it is the TPU's, interpreted."""
    on_cpu, names, errors = jax.default_backend() == "cpu", {}, {}
    for case, config in configs.items():
        names[case] = "splash" if on_cpu else choose_kernel(config, config.context, per_batch=True)
        errors[case] = check.kernel_error(names[case], *attention_shapes(config), config.context)
    match = all(errors[case] <= check.tolerance(config.compute_dtype) for case, config in configs.items())
    return {"kernel": names, "errors": errors, "match": match}


def training(config, rows, seconds, packed=False):
    """Checked on rows of one document, which is all that PyTorch gets. `packed` times ours on several."""
    random, tokens = np.random.default_rng(0), rows * config.context
    ids = random.integers(config.vocab_dim, size=(rows, config.context + 1))
    batch = shift(ids, np.ones_like(ids))
    documents = 1 + np.cumsum(random.random(ids.shape) < packed / MEAN_DOCUMENT, axis=1)
    mesh = make_mesh(MeshConfig(), jax.devices()[:1])
    trainer = tune(Trainer(config, OPTIMIZER, TrainConfig(steps=LONG_RUN, batch_size=rows), mesh), batch)
    config, params = trainer.model, init_params(config, jax.random.key(0))
    steps = peer.training_steps(config, params, OPTIMIZER, batch) if has_peer() else {}
    state, batch = trainer.init(params), jax.device_put(batch)

    def step():
        nonlocal state
        state, metrics = trainer.step(state, batch)
        return metrics.loss_sum / metrics.targets, metrics.gradient_norm

    contenders = {name: repeated(each) for name, each in {"jaxlm": step, **steps}.items()}
    first = {name: [run(1), run(1)] for name, run in contenders.items()}
    for name, theirs in first.items():
        require_close(
            f"two steps' losses and gradient norms from {name}", first["jaxlm"], theirs, tolerance_for(config)
        )
    batch = jax.device_put(shift(ids, documents))
    times = turn_about(contenders, seconds)
    flops = tokens * flops_per_token(config, config.context) / times["jaxlm"]
    peak = peak_tflops(jax.devices()[0].device_kind)
    return {
        "kernel": config.kernel,
        "layer_loop": config.layer_loop,
        "tokens_per_step": tokens,
        "ms_per_step": {name: 1000 * each for name, each in times.items()},
        "speedup": speedup(times),
        "tokens_per_second": tokens / times["jaxlm"],
        "mfu": peak and flops / (peak * 1e12),
        "share_of_matmul_rate": flops / matmul_rate(config.compute_dtype),
    }


def decoding(config, seconds):
    """Greedy, at batch 1. The time includes one pass over the short prompt, which gives the first token."""
    params = jax.jit(lambda key: optax.tree.cast(init_params(config, key), config.compute_dtype))(
        jax.random.key(0)
    )
    model, config = (
        LanguageModel(config, params, load_tokenizer("bytes")),
        for_decoding(config, on_one_device=True),
    )
    laid_out = lay_out(config, params)
    prompt = np.random.default_rng(0).integers(config.vocab_dim, size=(1, PROMPT_TOKENS))
    sampler = Sampler.create(GenerationConfig(temperature=0), config.vocab_dim)

    @functools.partial(jax.jit, compiler_options=compiler_options("decoding"))
    def greedy(params, sampler, prompt):
        logits, cache = prefill(config, params, KVCache.empty(config, 1, PROMPT_TOKENS + NEW_TOKENS), prompt)
        state, first = first_token(sampler, cache, logits, NEW_TOKENS)
        return jax.tree.map(jnp.append, first, decode(config, params, sampler, state, NEW_TOKENS - 1)[1])

    runs = {"jaxlm": lambda: greedy(laid_out, sampler, prompt).ids.tolist()}
    ours = jax.device_get(greedy(laid_out, sampler, prompt))
    if has_peer():
        theirs, log_probs = peer.decoding_runs(config, params, prompt, NEW_TOKENS)
        runs |= theirs
        tolerance, places = tolerance_for(config), np.arange(NEW_TOKENS)
        require_close(
            "log-probabilities", ours.log_probs, log_probs(ours.ids.tolist())[places, ours.ids], tolerance
        )
        # Random weights make near ties, so each text is checked for being greedy, not for being the same.
        for name, run in runs.items():
            scores = log_probs(ids := run())
            require_close(
                f"the best tokens and those of {name}", scores.max(1), scores[places, ids], tolerance
            )
    times = turn_about({name: repeated(run) for name, run in runs.items()}, seconds)
    through_generate = [
        generate(model, [1] * PROMPT_TOKENS, max_new_tokens=129).tokens_per_second for _ in range(6)
    ]
    weight_bytes, bandwidth = sum(leaf.nbytes for leaf in jax.tree.leaves(params)), memory_bandwidth()
    return {
        "tokens_per_second": {name: NEW_TOKENS / each for name, each in times.items()},
        "speedup": speedup(times),
        "tokens_per_second_through_generate": np.median(through_generate[1:]),
        "weight_bytes": weight_bytes,
        "bandwidth": bandwidth,
        "share_of_bandwidth": weight_bytes * NEW_TOKENS / times["jaxlm"] / bandwidth,
    }


def best_seconds(update, array):
    """Of one call that overwrites its argument, so that nothing is allocated."""
    update = jax.jit(update, donate_argnums=0)

    def run(count):
        nonlocal array
        for _ in range(count):
            array = update(array)
        array.block_until_ready()

    return min(timed(run, 5) for _ in range(4))


@functools.cache
def matmul_rate(dtype):
    size = 1024 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype) * size**-0.5
    return 2 * size**3 / best_seconds(lambda rows: rows @ matrix, matrix.copy())


def memory_bandwidth():
    """Bytes read and written a second, on an array far larger than any cache."""
    array = jnp.zeros(2**26 if jax.default_backend() == "cpu" else 2**29, jnp.float32)
    return 2 * array.nbytes / best_seconds(lambda array: array + 1, array)


def parts_for(rehearse):
    if jax.default_backend() == "cpu" and not rehearse:
        return {
            "train-shakespeare": functools.partial(training, SHAKESPEARE, 12),
            "train-6x384": functools.partial(training, WIDER, 4),
            "decode": functools.partial(decoding, SMALL_LLAMA),
        }
    gpt2, llama = GPT2, LLAMA_1B
    if rehearse:
        gpt2, llama = gpt2.model_copy(update=TINY), llama.model_copy(update=TINY | {"kv_heads": 2})
    windowed = llama.model_copy(update={"window": llama.context // 3, "head_size": 128})
    return {
        "kernels": functools.partial(kernels, {"multi-head": gpt2, "grouped": llama, "windowed": windowed}),
        "train-gpt2": functools.partial(training, gpt2, 2 if rehearse else 16, packed=True),
        "decode": functools.partial(decoding, llama),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help="all if none is named")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--seconds", type=float, default=15, help="of timing for each part")
    arguments = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
    reuse_step_memory()  # as `jaxlm run` does; PyTorch gains from it too

    parts = parts_for(arguments.rehearse)
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no part is called {unknown.pop()}; choose from {', '.join(parts)}")
    results = {
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "torch": peer.torch.__version__,
    }
    for name in arguments.parts or parts:
        print(f"{name}: compiling, checking and timing", file=sys.stderr)
        results[name] = parts[name](arguments.seconds)
        print(json.dumps(results[name], indent=2), file=sys.stderr)
    print(json.dumps(results))
    if "kernels" in results and not results["kernels"]["match"]:
        sys.exit("The fused kernel differs from the plain one.")


if __name__ == "__main__":
    main()
