"""Preparation beside the tokenizer's own batch speed: from files, from cleaned text, and with test text.

python scripts/benchmark_prepare.py FOLDER_OF_JSON_LINES -t cl100k_base [--test-text PARALLEL] [--scale 10]
"""

import argparse
import json
import os
import resource
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import loky
import tiktoken
import zstandard

from jaxlm.corpus import CorpusConfig, load_parallel, read_documents
from jaxlm.prepare import PrepareConfig, prepare
from jaxlm.tokenizers import load_tokenizer

BATCH = 1000


def time_tokenizer(files, name):
    """The library's fastest batch call on every core, from text that is already in memory to lists of ids."""
    texts = [document.text for document in read_documents(CorpusConfig(files=files))]
    if name in tiktoken.list_encoding_names():
        encoding = tiktoken.get_encoding(name)

        def encode(batch):
            return encoding.encode_ordinary_batch(batch, num_threads=loky.cpu_count())
    else:
        pipeline = load_tokenizer(name).to_hugging_face().pipeline

        def encode(batch):
            return [each.ids for each in pipeline.encode_batch_fast(batch, add_special_tokens=False)]

    start, processor_start = time.perf_counter(), time.process_time()
    tokens = sum(len(ids) for at in range(0, len(texts), BATCH) for ids in encode(texts[at : at + BATCH]))
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - processor_start
    return {"seconds": seconds, "cpu_seconds": cpu_seconds, "tokens": tokens}


def time_preparation(files, name, test_texts=(), cleaned=None):
    """From the files to a finished store, with the start of the workers."""
    tokenizer, corpus = load_tokenizer(name), CorpusConfig(files=files)
    with TemporaryDirectory() as folder:
        options = {"test_texts": test_texts, "cleaned": cleaned or f"{folder}/cleaned"}
        start, processor_start = time.perf_counter(), sum(os.times()[:4])
        report = prepare(corpus, PrepareConfig(), tokenizer, f"{folder}/store", **options).report
        seconds, cpu_seconds = time.perf_counter() - start, sum(os.times()[:4]) - processor_start
    return {
        "seconds": seconds,
        "cpu_seconds": cpu_seconds,
        "main_peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6,
        "documents_with_test_text": report["test_text"]["documents"] + report["test_text"]["trimmed"],
        **{key: report[key] for key in ("documents_read", "documents_kept", "bytes_read", "tokens")},
    }


def write_remixes(files, folder, copies):
    """Copies of the corpus that are not duplicates: each document joins thirds of three others."""
    languages = defaultdict(list)
    for document in read_documents(CorpusConfig(files=files)):
        languages[document.language].append(document.text)
    for language, texts in languages.items():
        texts.sort(key=len)
        thirds = [[text[len(text) * n // 3 : len(text) * (n + 1) // 3] for text in texts] for n in range(3)]
        for copy in range(copies):
            with zstandard.open(Path(folder, f"{copy}.{language}.jsonl.zst"), "wt", encoding="utf-8") as file:
                for index in range(len(texts)):
                    text = "".join(third[(index + n * copy) % len(texts)] for n, third in enumerate(thirds))
                    file.write(json.dumps({"text": text, "lang": language}, ensure_ascii=False) + "\n")


def in_new_process(function, *arguments):
    """So that no measurement inherits another's caches or peak memory."""
    with loky.ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def compare(files, name, test_texts, rounds):
    """The timings take turns, and each ratio is the median over rounds."""
    timings = defaultdict(list)
    for _ in range(rounds):
        with TemporaryDirectory() as cleaned:
            timings["own"].append(in_new_process(time_tokenizer, files, name))
            timings["first"].append(in_new_process(time_preparation, files, name, (), cleaned))
            timings["second"].append(in_new_process(time_preparation, files, name, (), cleaned))
        if test_texts:
            timings["with_test_text"].append(in_new_process(time_preparation, files, name, test_texts))

    def ratio(above, below, key="seconds"):
        return median(a[key] / b[key] for a, b in zip(timings[above], timings[below], strict=True))

    megabytes = timings["first"][0]["bytes_read"] / 1e6
    result = {
        "tokenizer_mb_per_second": median(megabytes / each["seconds"] for each in timings["own"]),
        "first_store_speed": ratio("own", "first"),
        "second_store_speed": ratio("own", "second"),
    }
    if test_texts:
        result["time_with_test_text"] = ratio("with_test_text", "first")
        result["cpu_time_with_test_text"] = ratio("with_test_text", "first", "cpu_seconds")
    for kind, each in timings.items():
        result[f"{kind}_cpu_seconds"] = median(one["cpu_seconds"] for one in each)
        # Well under the number of cores, this shows a busy machine, or a peer that leaves cores idle.
        result[f"{kind}_cores_used"] = median(one["cpu_seconds"] / one["seconds"] for one in each)
    print(name, *(f"{key} {value:.2f}" for key, value in result.items()), sep="\n  ", flush=True)
    return result


def scale(files, name, test_texts, copies):
    with TemporaryDirectory() as folder:
        in_new_process(write_remixes, files, folder, copies)
        small, large = (
            in_new_process(time_preparation, f"{folder}/{each}", name, test_texts) for each in ("0.*", "*")
        )
    ratios = {f"{key}_ratio": large[key] / small[key] for key in ("seconds", "cpu_seconds")}
    return {"small": small, "large": large, **ratios}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("-t", "--tokenizer", action="append", required=True)
    parser.add_argument("--test-text", metavar="PARALLEL", help="also time keeping this corpus out")
    parser.add_argument("--languages", default="eng_Latn,zho_Hant,arb_Arab", help="of the test text")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=int, help="instead, compare one copy of the corpus with this many")
    arguments, test_texts = parser.parse_args(), []
    if arguments.test_text:
        parallel = load_parallel(arguments.test_text, arguments.languages.split(","))
        test_texts = [text for language in parallel.lines for text in parallel.documents(language)]
    results = {
        name: scale(arguments.files, name, test_texts, arguments.scale)
        if arguments.scale
        else compare(arguments.files, name, test_texts, arguments.rounds)
        for name in arguments.tokenizer
    }
    print(json.dumps({"cores": loky.cpu_count(), "tokenizers": results}))


if __name__ == "__main__":
    main()
