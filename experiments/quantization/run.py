"""What do 8, 5 and 4 bits cost each language, and whose text should the importance matrix come from?"""

import csv
import re
import subprocess
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxlm
from jaxlm.hub.gguf.quantize import importance_matrix, quantize
from jaxlm.intervals import Items

HERE, MODEL = Path(__file__).parent, "HuggingFaceTB/SmolLM2-135M"
LANGUAGES = ["eng_Latn", "spa_Latn", "tur_Latn", "swh_Latn", "rus_Cyrl", "arb_Arab", "hin_Deva", "zho_Hant"]
ENGLISH = LANGUAGES[0]
TYPES = ["q4_0", "q5_0"]  # the K types need a width that is a multiple of 256
PASSAGES, PASSAGE_TOKENS, CALIBRATION_TOKENS, CHUNK = 16, 32, 512, 48


@jax.jit(static_argnums=0)
def log_probs(config, params, ids):
    return jax.nn.log_softmax(jaxlm.forward(config, params, ids[:, :-1])[0])


@jax.jit
def nats(base, quantised, ids):
    """For each passage: the base's loss, the rise in it, and the KL divergence from the base."""
    before, after = (
        -jnp.take_along_axis(each, ids[:, 1:, None], -1).sum((1, 2)) for each in (base, quantised)
    )
    return before, after - before, (jnp.exp(base) * (base - quantised)).sum((1, 2))


def passages(model, lines):
    """Spread over the first half of the corpus. The calibration text comes from the second."""
    starts = np.linspace(0, 950, PASSAGES).astype(int)
    return np.array(
        [
            model.encode_prompt("") + model.tokenizer.encode(" ".join(lines[n : n + 8]))[:PASSAGE_TOKENS]
            for n in starts
        ]
    )


def calibration(tokenizer, lines):
    ids = [id for line in lines[1000::10] for id in tokenizer.encode(line + "\n")[:64]]
    return tokenizer.decode(ids[: CALIBRATION_TOKENS + 32]).replace("\ufffd", "")


def cost_row(name, per_passage, sizes):
    """Bits per byte with 95% intervals. `name` is the language, the type and the matrix."""
    row = dict(zip(["language", "type", "matrix"], name, strict=True))
    for key, totals in zip(["base", "change", "kl"], per_passage, strict=True):
        items = Items((totals / np.log(2)).tolist(), sizes, higher_is_better=False)
        row |= dict(
            zip([key, f"{key}_low", f"{key}_high"], np.round([items.value, *items.interval], 4), strict=True)
        )
    return row


def cost_rows(costs, sizes):
    """A row for each measurement, and for each type and matrix over all languages but English."""
    others = LANGUAGES[1:]
    pooled = {name[1:]: np.hstack([costs[language, *name[1:]] for language in others]) for name in costs}
    for dtype in [dtype for dtype in TYPES if (dtype, "own") in pooled]:
        pooled[dtype, "own - English"] = pooled[dtype, "own"] - pooled[dtype, "English"]
    all_sizes = [size for language in others for size in sizes[language]]
    rows = [cost_row(name, found, sizes[name[0]]) for name, found in sorted(costs.items())]
    return rows + [cost_row(("not English", *name), found, all_sizes) for name, found in pooled.items()]


def beside_llama_cpp(path, model, text):
    """Nats a token by llama-perplexity, which scores the second half of each chunk, and the same by jaxlm."""
    (file := path.with_name("scored.txt")).write_text(text, encoding="utf-8")
    # In batches as small as this, it uses its own quantised kernels and not BLAS.
    options = [
        "-c",
        str(CHUNK),
        "-b",
        str(CHUNK),
        "-ub",
        "16",
        "--chunks",
        str(len(LANGUAGES)),
        "--no-escape",
    ]
    done = subprocess.run(
        ["llama-perplexity", "-m", path, "-f", file, *options], capture_output=True, check=True
    )
    theirs = np.log(float(re.findall(rb"\[\d+\]([\d.]+),", done.stdout)[len(LANGUAGES) - 1]))
    chunks = np.reshape(model.tokenizer.encode(text)[: len(LANGUAGES) * CHUNK], (-1, CHUNK)).tolist()
    scores = jaxlm.score(model, [(ids[: CHUNK // 2 + 1], ids[CHUNK // 2 + 1 :]) for ids in chunks])
    ours = -sum(each.log_prob for each in scores) / (len(chunks) * (CHUNK // 2 - 1))
    return {"llama_cpp": round(theirs, 4), "jaxlm": round(ours, 4), "ratio": round(ours / theirs, 4)}


def write(name, rows):
    with (HERE / name).open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def main(folder):
    base, lines = jaxlm.load(MODEL, dtype="float32"), jaxlm.load_parallel("ntrex128", LANGUAGES).lines
    tokenizer, whole, small = base.tokenizer, folder / "whole.gguf", folder / "small.gguf"
    jaxlm.export_gguf(base, whole, "bfloat16")  # which it is published in
    ids = {language: passages(base, lines[language]) for language in LANGUAGES}
    sizes = {
        key: [sum(len(tokenizer.token_bytes(id)) for id in one[1:]) for one in each]
        for key, each in ids.items()
    }
    mixed = "".join(
        tokenizer.decode(tokenizer.encode(" ".join(lines[each][:20]))[: CHUNK + 4]) for each in LANGUAGES
    )
    for language in LANGUAGES:
        np.save(folder / language, log_probs(base.config, base.params, ids[language]))
        importance_matrix(whole, calibration(tokenizer, lines[language]), folder / f"{language}.gguf", 256)

    def quantised(dtype, matrix):
        print(f"{dtype}, with the matrix of {matrix}", flush=True)
        quantize(whole, small, dtype, matrix and folder / f"{matrix}.gguf")
        return jaxlm.load(small, dtype="float32")

    costs = {}
    for dtype in ["q8_0", *TYPES]:
        for matrix in [None, *LANGUAGES] if dtype in TYPES else [None]:
            params = quantised(dtype, matrix).params
            for language in LANGUAGES if matrix in (None, ENGLISH) else [matrix]:
                after = log_probs(base.config, params, ids[language])
                kind = {None: "none", ENGLISH: "English"}.get(matrix, "own")
                costs[language, dtype, kind] = np.array(
                    nats(np.load(folder / f"{language}.npy"), after, ids[language])
                )
        write("costs.csv", cost_rows(costs, sizes))
    write("agreement.csv", [beside_llama_cpp(small, quantised("q4_k_m", ENGLISH), mixed)])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
