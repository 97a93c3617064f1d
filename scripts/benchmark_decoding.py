"""Generation from a real checkpoint on CPU in float32, beside transformers and llama.cpp.

python scripts/benchmark_decoding.py [speed] [drafts] [reuse] [command] [--model ID] [--rounds N]

speed    tokens a second after the first, at batch 1 and 8, and the share of memory bandwidth
drafts   speculative decoding from n-grams against none, on replies that repeat the prompt and on free text
reuse    the first token with the cache kept and cold; a short reply under a small and a large context limit
command  a whole `jaxlm generate` process, the first time and the second, and the same job in transformers
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import llama_cpp
import loky
import numpy as np

from jaxlm.generate import Drafter, generate, remember
from jaxlm.hub.gguf import export_gguf
from jaxlm.run import load

PROMPT = "The history of the printing press begins in"
BATCHES, NEW_TOKENS = (1, 8), 32
HISTORY_TOKENS, TURN_TOKENS = 1000, 24
COMMAND_TOKENS = 64
THREADS = loky.cpu_count()

NOTICE = (
    "The town library will close for repairs on the first Monday of March. Readers may return their books at "
    "the post office on Mill Street, and no fines will be charged until the building opens again. The "
    "reading group for children moves to the school hall, where it meets every Thursday at four."
)
LETTER = (
    "Dear Ms Okafor, thank you for your order. Our address is Unit 14, Riverside Business Park, 220 Harbour "
    "Road, Port Elizabeth 6001, South Africa, and our office is open on weekdays. Your reference number is "
    "ZA-2291-0457-KX. Please quote it in every letter."
)
DRAFTED = {
    "editing": (f"Draft: {NOTICE.replace('books', 'boks')}\n\nWith the spelling corrected: The town", {}),
    "extraction": (
        f"{LETTER}\n\nThe full address, copied from the letter above: Unit",
        {"max_new_tokens": 28},
    ),
    "free_greedy": (PROMPT, {}),
    "free_sampled": ("Once upon a time, in a village by the sea,", {"temperature": 0.8, "top_p": 0.95}),
}

TRANSFORMERS_JOB = """
import sys, transformers
name, prompt, count = sys.argv[1], sys.argv[2], int(sys.argv[3])
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
ids = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=count, do_sample=False)
print(tokenizer.decode(ids[0], skip_special_tokens=True))
"""


def turn_about(contenders, rounds):
    """Each one's median. Taking turns spreads the machine's changes of pace over all of them."""
    results = [{name: measure() for name, measure in contenders.items()} for _ in range(rounds)]
    for result in results:
        print(*(f"{name} {value:.4g}" for name, value in result.items()), sep="  ", file=sys.stderr)
    return {name: statistics.median(result[name] for result in results) for name in contenders}


def seconds(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def require_equal(what, ours, theirs):
    if ours != theirs:
        sys.exit(f"No result, as {what} differ: {ours!r} against {theirs!r}.")


def speed(name, rounds):
    import torch
    import transformers

    model = load(name, dtype="float32")
    peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    peer.generation_config.eos_token_id = None
    prompt = model.encode_prompt(PROMPT)
    run = partial(generate, model, max_new_tokens=1 + NEW_TOKENS, end_ids=())
    replies = {batch: run([prompt] * batch).completions for batch in BATCHES}

    def ours(batch):
        return run([prompt] * batch).tokens_per_second

    def theirs(batch):
        ticks, ids = [], torch.tensor([prompt] * batch)
        new = peer.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=1 + NEW_TOKENS,
            do_sample=False,
            logits_processor=[lambda _, scores: ticks.append(time.perf_counter()) or scores],
        )[:, len(prompt) :]
        require_equal("transformers' tokens", [list(reply.ids) for reply in replies[batch]], new.tolist())
        return batch * NEW_TOKENS / (ticks[-1] - ticks[0])

    results = {}
    weight_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(model.params))
    with TemporaryDirectory() as folder:
        export_gguf(model, path := Path(folder, "model.gguf"), dtype="float32")
        text = llama_cpp.greedy_text(path, THREADS, PROMPT, 8)
        require_equal(
            "llama.cpp's tokens", model.tokenizer.decode(replies[1][0].ids[:8]).strip(), text.strip()
        )
        for batch in BATCHES:
            contenders = {
                "jaxlm": partial(ours, batch),
                "transformers": partial(theirs, batch),
                "llama.cpp": partial(
                    llama_cpp.tokens_per_second, path, THREADS, batch, len(prompt), NEW_TOKENS
                ),
                "bandwidth": memory_bandwidth(weight_bytes),
            }
            rates = turn_about(contenders, rounds)
            bandwidth = rates.pop("bandwidth")
            results[f"batch_{batch}"] = {
                "tokens_per_second": rates,
                "over_transformers": rates["jaxlm"] / rates["transformers"],
                "over_llama_cpp": rates["jaxlm"] / rates["llama.cpp"],
                "bandwidth_gb_per_second": bandwidth / 1e9,
                "share_of_bandwidth": weight_bytes * rates["jaxlm"] / batch / bandwidth,
            }
    return results


def memory_bandwidth(size):
    """A function that gives the bytes read a second by the fastest of several single passes over an array."""
    matrix = np.ones((size // 4096, 1024), np.float32)
    on_device, product, total = (
        jax.device_put(matrix),
        jax.jit(lambda m: m @ m[0]),
        jax.jit(lambda m: m.sum()),
    )
    passes = (
        lambda: product(on_device).block_until_ready(),
        lambda: total(on_device).block_until_ready(),
        lambda: matrix @ matrix[0],
    )
    return lambda: matrix.nbytes / min(seconds(read) for read in passes for _ in range(3))


def drafts(name, rounds):
    model, results = load(name, dtype="float32"), {}
    for task, (prompt, settings) in DRAFTED.items():
        run = partial(generate, model, prompt, **{"max_new_tokens": 56, "end_ids": ()} | settings)
        runs = {"plain": run, "drafted": partial(run, drafter=Drafter())}
        plain, drafted = (each().completions[0] for each in runs.values())
        require_equal("the tokens with and without drafts", drafted.ids, plain.ids)
        rates = turn_about({label: partial(decoding_rate, each) for label, each in runs.items()}, rounds)
        results[task] = {
            "tokens_per_second": rates,
            "speedup": rates["drafted"] / rates["plain"],
            "tokens_per_pass": len(drafted.ids) / drafted.forward_passes,
        }
    return results


def decoding_rate(run):
    return run().tokens_per_second


def reuse(name, rounds):
    model = load(name, dtype="float32")
    ids = np.random.default_rng(0).integers(model.tokenizer.vocab_size, size=HISTORY_TOKENS + TURN_TOKENS)
    history, tokens = remember(model, ids[:HISTORY_TOKENS]), {}

    def first_token(label, prefix):
        generation = generate(model, ids, max_new_tokens=1, prefix=prefix)
        tokens[label] = generation.completions[0].ids
        return generation.seconds_to_first_token

    def short_reply(context):
        return seconds(generate, model, PROMPT, max_new_tokens=17, end_ids=(), context=context)

    first_token("kept", history), short_reply(256), short_reply(8192)  # compiles
    contenders = {
        "first_token_cold": partial(first_token, "cold", None),
        "first_token_kept": partial(first_token, "kept", history),
        "reply_under_256": partial(short_reply, 256),
        "reply_under_8192": partial(short_reply, 8192),
    }
    times = turn_about(contenders, rounds)
    require_equal("the first tokens with and without the cache", tokens["kept"], tokens["cold"])
    return {
        "seconds": times,
        "cold_over_kept": times["first_token_cold"] / times["first_token_kept"],
        "8192_over_256": times["reply_under_8192"] / times["reply_under_256"],
    }


def command(name, _):
    ours = ["-m", "jaxlm", "generate", name, PROMPT, "--max-new-tokens", str(COMMAND_TOKENS)]
    theirs = ["-c", TRANSFORMERS_JOB, name, PROMPT, str(COMMAND_TOKENS)]
    times, compilations, texts = {}, {}, {}
    with TemporaryDirectory() as folder:
        logged = {"JAX_COMPILATION_CACHE_DIR": folder, "JAX_EXPLAIN_CACHE_MISSES": "1"}
        for label, arguments in {"first": ours, "second": ours, "transformers": theirs}.items():
            start = time.perf_counter()
            process = subprocess.run(
                [sys.executable, *arguments],
                env=os.environ | logged,
                capture_output=True,
                text=True,
                check=True,
            )
            times[label], texts[label] = time.perf_counter() - start, process.stdout.strip()
            compilations[label] = process.stderr.count("COMPILATION CACHE MISS")
    require_equal("the printed texts", texts["second"], texts["transformers"])
    assert compilations["first"], "JAX's log no longer names its compilations"
    del compilations["transformers"]
    return {"seconds": times, "compilations": compilations}


def main():
    parts = {"speed": speed, "drafts": drafts, "reuse": reuse, "command": command}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help="all if none is named")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a SmolLM2 of any size"
    )
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no part is called {unknown.pop()}; choose from {', '.join(parts)}")
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
    results = {name: parts[name](arguments.model, arguments.rounds) for name in arguments.parts or parts}
    print(json.dumps({"cores": THREADS, "jax": jax.__version__, **results}))


if __name__ == "__main__":
    main()
