"""The time to a result of `jaxlm run adapt`, from a cold cache and a warm one, beside plain transformers.

python scripts/benchmark_startup.py TEXT.jsonl[.gz] [KEY=VALUE ...] [--tokens N] [--base ID] [--layers N]

Each is a whole process, from its start to its end; the base is downloaded first. The peer scores, trains
on as many tokens, scores and saves, with no replay, cleaning or intervals. `--layers` takes a narrow model
of that depth with random weights, to show how compile time grows. `--checkout` times another checkout.
"""

import argparse
import atexit
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

LENGTH, ROWS, HELD_OUT_BYTES = 256, 8, 100_000
EVENTS = {
    "/jax/core/compile/jaxpr_to_mlir_module_duration": "lowering_seconds",
    "/jax/core/compile/backend_compile_duration": "compile_seconds",
}


def run_jaxlm(report, *arguments):
    """The command, in this process, which writes what JAX compiled to `report` as it ends."""
    from jax import monitoring

    from jaxlm.cli import main

    totals, programs = Counter(), Counter()

    def on_duration(event, seconds, fun_name=None, **_):
        if event in EVENTS:
            totals[EVENTS[event]] += seconds
        if EVENTS.get(event) == "compile_seconds":
            totals["programs_compiled"] += 1
            programs[fun_name] += seconds

    def on_event(event, **_):
        totals["programs_compiled"] -= event == "/jax/compilation_cache/cache_hits"

    monitoring.register_event_duration_secs_listener(on_duration)
    monitoring.register_event_listener(on_event)
    atexit.register(lambda: Path(report).write_text(json.dumps({**totals, "seconds_by_program": programs})))
    sys.argv = ["jaxlm", *arguments]
    main()


def run_transformers(base, text, tokens, out):
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32).to(device)
    with (gzip.open if text.endswith(".gz") else open)(text, "rt", encoding="utf-8") as lines:
        texts = [json.loads(line)["text"] for line in lines]
    held_out, size = [], 0
    while size < HELD_OUT_BYTES and len(held_out) < len(texts) // 10:
        held_out.append(texts.pop())
        size += len(held_out[-1].encode())

    def batches(texts):
        ids = [id for each in tokenizer(texts)["input_ids"] for id in (*each, tokenizer.eos_token_id)]
        return torch.tensor(ids[: len(ids) // LENGTH * LENGTH], device=device).view(-1, LENGTH).split(ROWS)

    @torch.no_grad()
    def score():
        losses = [model.eval()(rows, labels=rows).loss * len(rows) for rows in scored]
        return float(sum(losses) / sum(map(len, scored)))

    scored, trained = batches(held_out), batches(texts)
    before, optimizer = score(), torch.optim.AdamW(model.parameters(), 6e-5, fused=True)
    for step in range(int(tokens) // (ROWS * LENGTH)):
        rows = trained[step % len(trained)]
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model.train()(rows, labels=rows, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(out)
    print(json.dumps({"loss_before": before, "loss_after": score()}))


def make_narrow_base(base, layers, out):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=int(layers), tie_word_embeddings=True, **sizes, **ends
    )
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(out)
    tokenizer.save_pretrained(out)


CHILDREN = {each.__name__: each for each in (run_jaxlm, run_transformers, make_narrow_base)}


def timed(child, *arguments, **environment):
    """Its seconds and its output. Its messages are shown with the time at which they came."""
    command = [sys.executable, __file__, child.__name__, *map(str, arguments)]
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        with subprocess.Popen(
            command, env=os.environ | environment, stdout=output, stderr=subprocess.PIPE, text=True
        ) as process:
            for line in process.stderr:
                print(f"{time.perf_counter() - started:7.1f}  {line}", end="", file=sys.stderr)
        if process.returncode:
            sys.exit(f"{child.__name__} failed.")
        output.seek(0)
        return time.perf_counter() - started, output.read()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=lambda path: Path(path).resolve(), help="records with a `text` field")
    parser.add_argument("settings", nargs="*", help="for jaxlm")
    parser.add_argument("--tokens", type=int, default=1_000_000)
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--layers", type=int)
    parser.add_argument(
        "--checkout", type=lambda path: Path(path).resolve(), default=Path(__file__).resolve().parents[1]
    )
    parser.add_argument("--skip", action="append", choices=["warm", "transformers"], default=[])
    given = parser.parse_intermixed_args()

    from huggingface_hub import snapshot_download

    base, found = given.base, {}
    if not Path(base).exists():
        base = snapshot_download(base, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if given.layers:
            timed(make_narrow_base, base, given.layers, scratch / "base")
            base = scratch / "base"
        settings = f"base={base}", f"corpus.files={given.text}", f"train.tokens={given.tokens}"
        caches = {"XDG_CACHE_HOME": f"{name}/cache", "JAX_COMPILATION_CACHE_DIR": f"{name}/cache/compiled"}
        for state in [each for each in ("cold", "warm") if each not in given.skip]:
            command = "run", "adapt", *settings, *given.settings, "--out", scratch / state, "--json"
            report = scratch / f"{state}.json"
            seconds, result = timed(run_jaxlm, report, *command, PYTHONPATH=str(given.checkout), **caches)
            stages = json.loads(result).get("stage_seconds")
            found[state] = {"seconds": seconds, "stage_seconds": stages, **json.loads(report.read_text())}
        if "transformers" not in given.skip:
            seconds, result = timed(run_transformers, base, given.text, given.tokens, scratch / "peer")
            found["transformers"] = {"seconds": seconds, **json.loads(result)}
            found["cold_over_transformers"] = found["cold"]["seconds"] / seconds
    print(json.dumps(found))


if __name__ == "__main__":
    if len(sys.argv) > 1 and sys.argv[1] in CHILDREN:
        CHILDREN[sys.argv[1]](*sys.argv[2:])
    else:
        main()
