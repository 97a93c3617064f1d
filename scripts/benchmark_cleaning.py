"""`jaxlm clean` beside datatrove, and `jaxlm prepare` on one long file.

python scripts/benchmark_cleaning.py datatrove FOLDER_OF_JSON_LINES    (needs datatrove, orjson and xxhash<4)
python scripts/benchmark_cleaning.py long-file FOLDER_OF_JSON_LINES -t TOKENIZER
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

CORES = len(os.sched_getaffinity(0))
JAXLM = [sys.executable, "-c", "from jaxlm.cli import main; main()"]


def measure(*command):
    """In a new process, with its start-up. The peak is that of the largest process."""
    start, process = time.perf_counter(), subprocess.Popen(map(str, command), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return {
        "seconds": round(time.perf_counter() - start, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_mb": round(usage.ru_maxrss * 1024 / 1e6),
    }


def run_datatrove(folder, work):
    """Mojibake, tags, e-mail addresses, error pages, spam, quality and MinHash, each in its cheapest form."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.dedup import minhash
    from datatrove.pipeline.filters import LambdaFilter, RegexFilter
    from datatrove.pipeline.formatters import FTFYFormatter, PIIFormatter
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter
    from datatrove.utils.word_tokenizers import WordTokenizer

    class Words(WordTokenizer):
        """Far faster than the spaCy or Stanza tokenizer that datatrove would choose."""

        def word_tokenize(self, text):
            return re.findall(r"[\u4e00-\u9fff]|[^\s\u4e00-\u9fff]+", text)

        sent_tokenize = span_tokenize = None

    def strip_tags(documents, rank, tasks):
        for document in documents:
            document.text = re.sub(r"</?[a-z][^<>]*>", "", document.text)
            yield document

    def is_sound(document):
        text, lines = document.text, document.text.split("\n")
        return sum(map(str.isalpha, text)) > len(text) / 4 and len(set(lines)) > 0.4 * len(lines)

    config = minhash.MinhashConfig(num_buckets=16, hashes_per_bucket=8)
    filters = [FTFYFormatter(), strip_tags, PIIFormatter(remove_ips=False)]
    filters += [RegexFilter("404 Not Found|online casino"), LambdaFilter(is_sound)]
    signatures = minhash.MinhashDedupSignature(f"{work}/signatures", config, Words())
    filtered, removal = JsonlWriter(f"{work}/filtered", compression=None), f"{work}/removed"
    out = JsonlWriter(f"{work}/out", compression=None)
    stages = [
        (CORES, [JsonlReader(folder), *filters, filtered, signatures]),
        (16, [minhash.MinhashDedupBuckets(f"{work}/signatures", f"{work}/buckets", config=config)]),
        (1, [minhash.MinhashDedupCluster(f"{work}/buckets", removal, config)]),
        (CORES, [JsonlReader(f"{work}/filtered"), minhash.MinhashDedupFilter(removal), out]),
    ]
    for number, (tasks, pipeline) in enumerate(stages):
        logs = f"{work}/logs/{number}"
        LocalPipelineExecutor(pipeline, tasks, min(tasks, CORES), logs, start_method="fork").run()


def beside_datatrove(files, work):
    """Both read the same labelled files, one a core. jaxlm also looks for boilerplate and wrong scripts."""
    from jaxlm.corpus import CorpusConfig, read_documents

    records = [
        {"text": each.text, "lang": each.language} for each in read_documents(CorpusConfig(files=files))
    ]
    (work / "in").mkdir()
    for number in range(CORES):
        lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in records[number::CORES])
        (work / f"in/{number}.jsonl").write_text("".join(lines), encoding="utf-8")
    ours = measure(*JAXLM, "clean", work / "in", "--out", work / "out.jsonl", "--mask", "email")
    peer = measure(sys.executable, __file__, "datatrove-alone", work / "in", "--work", work / "peer")
    ours["kept"] = (work / "out.jsonl").read_bytes().count(b"\n")
    peer["kept"] = sum(path.read_bytes().count(b"\n") for path in work.glob("peer/out/*"))
    megabytes = sum(len(record["text"].encode()) for record in records) / 1e6
    ratios = {f"{key}_ratio": round(peer[key] / ours[key], 2) for key in ("seconds", "cpu_seconds")}
    return {
        "megabytes": round(megabytes, 1),
        "documents": len(records),
        "jaxlm": ours,
        "datatrove": peer,
    } | ratios


def long_file(files, tokenizer, work):
    """One unlabelled text file of 10 MB, and one of 100, of English sentences drawn at random."""
    from jaxlm.corpus import CorpusConfig, read_documents

    texts = (each.text for each in read_documents(CorpusConfig(files=files)) if each.language == "eng_Latn")
    sentences, draw, results = re.split(r"(?<=\.)\s+", " ".join(texts)), random.Random(0), {}
    for megabytes in 10, 100:
        with (book := work / f"book{megabytes}.txt").open("wb") as file:
            while file.tell() < megabytes * 1e6:
                file.write(" ".join(draw.choices(sentences, k=5)).encode() + b"\n")
        # One worker, so that the peak of one process is the peak of all.
        options = "-t", tokenizer, "--out", work / f"store{megabytes}", "--workers", 1
        results[f"{megabytes} MB"] = measure(*JAXLM, "prepare", book, *options)
    return results | {"time_ratio": round(results["100 MB"]["seconds"] / results["10 MB"]["seconds"], 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["datatrove", "datatrove-alone", "long-file"])
    parser.add_argument("files", nargs="+")
    parser.add_argument("-t", "--tokenizer", default="cl100k_base")
    parser.add_argument("--work", help="where datatrove-alone writes")
    arguments = parser.parse_args()
    if arguments.what == "datatrove-alone":
        return run_datatrove(arguments.files[0], arguments.work)
    with TemporaryDirectory() as folder:
        if arguments.what == "datatrove":
            result = beside_datatrove(arguments.files, Path(folder))
        else:
            result = long_file(arguments.files, arguments.tokenizer, Path(folder))
    print(json.dumps({"cores": CORES, **result}, ensure_ascii=False))


if __name__ == "__main__":
    main()
