"""Time the default metrics beside a bare tiktoken loop over the same lines, and watch memory.

python scripts/benchmark_fertility.py [--corpus flores200] [--encoding o200k_base]
"""

import argparse
import json
import resource
import sys
import time

import loky

from jaxlm.corpus import ParallelCorpus, load_parallel
from jaxlm.fertility import measure_fertility
from jaxlm.tokenizers import load_tokenizer


def peak_megabytes(who: int) -> float:
    return resource.getrusage(who).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", default="flores200")
    parser.add_argument("--encoding", default="o200k_base")
    parser.add_argument("--workers", type=int, default=loky.cpu_count())
    options = parser.parse_args()
    corpus, tokenizer = load_parallel(options.corpus), load_tokenizer(options.encoding)

    def measured(corpus: ParallelCorpus) -> tuple[float, int]:
        start = time.perf_counter()
        result = measure_fertility(corpus, {options.encoding: tokenizer}, workers=options.workers)
        return time.perf_counter() - start, sum(row.tokens for row in result.rows)

    seconds, tokens = measured(corpus)
    # The peaks need not coincide, so their sum is an upper bound.
    helpers = options.workers - 1
    memory = peak_megabytes(resource.RUSAGE_SELF) + helpers * peak_megabytes(resource.RUSAGE_CHILDREN)

    encode, start = tokenizer.encoding.encode_ordinary, time.perf_counter()
    bare_tokens = sum(len(encode(line)) for lines in corpus.lines.values() for line in lines)
    bare_seconds = time.perf_counter() - start
    if tokens != bare_tokens:
        sys.exit(f"jaxlm counted {tokens:,} tokens, and the bare loop {bare_tokens:,}.")

    every_other = {language: lines[::2] for language, lines in corpus.lines.items()}
    half_seconds, _ = measured(ParallelCorpus("half", every_other, corpus.document_ids[::2]))
    figures = {
        "seconds": seconds,
        "bare_seconds": bare_seconds,
        "ratio": seconds / bare_seconds,
        "half_text_seconds": half_seconds,
        "peak_megabytes": memory,
    }
    print(json.dumps(vars(options) | {"tokens": tokens} | {key: round(figures[key], 2) for key in figures}))


if __name__ == "__main__":
    main()
