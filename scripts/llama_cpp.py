"""llama.cpp as a peer for benchmark_decoding.py: its greedy text and its speed, given a GGUF file."""

import json
import subprocess


def run(program, path, threads, options, *more):
    command = [program, "-m", str(path), "-t", str(threads), *options.split(), *more]
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True
    ).stdout


def greedy_text(path, threads, prompt, tokens):
    options = f"-n {tokens} -c 256 --temp 0 -no-cnv --no-display-prompt"
    # It prints from a thread of its own, and on a busy machine may exit first.
    texts = (run("llama-completion", path, threads, options, "-p", prompt) for _ in range(3))
    return next(filter(str.strip, texts), "")


def tokens_per_second(path, threads, batch, prompt_tokens, new_tokens):
    """Of decoding alone, by its own clock. It picks no tokens, and keeps its default float16 cache."""
    options = f"-c {256 * batch} -npl {batch} -npp {prompt_tokens} -ntg {new_tokens} --output-format jsonl"
    lines = run("llama-batched-bench", path, threads, options).splitlines()
    return next(json.loads(line)["speed_tg"] for line in lines if line.startswith("{"))
