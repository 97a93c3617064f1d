"""Clean a crawl with planted junk, count what goes and what stays, and train a model on each version."""

import argparse
import html
import json
import os
import re
import sys
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

import jaxlm
from jaxlm.corpus import CorpusConfig, read_documents
from jaxlm.intervals import paired_difference
from jaxlm.prepare import PrepareConfig, train_tokenizer, write_cleaned
from jaxlm.tokenizers import TokenizerConfig

HERE = Path(__file__).parent
sys.path.append(str(HERE))
from crawl import KNOWN, UNSEEN, make_crawl  # noqa: E402

STAGES = ("clean", "train", "score")


def texts_in(files):
    return [document.text for document in read_documents(CorpusConfig(files=files))]


def write_records(path, records):
    path.write_text(
        "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records), encoding="utf-8"
    )
    return path


def sentences(text):
    """By their letters and digits, so that a repair or a change of spacing does not count as a loss."""
    return list(
        filter(None, (re.sub(r"[\W_]", "", each) for each in re.split(r"[。\n]", html.unescape(text))))
    )


def count(pages, cleaned):
    """By kind, the share of the planted bytes that went, and the share of the prose's bytes that stayed."""
    kept = defaultdict(str)
    for record in map(json.loads, cleaned.open(encoding="utf-8")):
        kept[record["url"].replace("_", ".")] += record["text"] + "\n"
    planted, gone = Counter(), Counter()
    for page in pages:
        text = kept[page.url]
        for kind, piece in page.junk:
            is_repaired = (
                kind == "mojibake" and re.search("[，。]", text) and not re.search("[\ufffdåæ]", text)
            )
            is_body = not page.prose and kind != "menus and footers"  # of which any remnant counts
            is_gone = is_repaired or (not text if is_body else piece not in text)
            planted[kind] += len(piece.encode())
            gone[kind] += len(piece.encode()) * bool(is_gone)
    present = {sentence for text in kept.values() for sentence in sentences(text)}
    sizes = [(len(each.encode()), each in present) for page in pages for each in sentences(page.prose)]

    def share(kinds):
        return round(sum(gone[kind] for kind in kinds) / sum(planted[kind] for kind in kinds), 4)

    return {
        "prose_kept": round(sum(size for size, stays in sizes if stays) / sum(size for size, _ in sizes), 4),
        "junk_gone": {"all": share(planted), "known": share(KNOWN), "unseen": share(UNSEEN)},
        "kinds": {kind: {"bytes": planted[kind], "gone": share([kind])} for kind in KNOWN + UNSEEN},
    }


def compare_models(runs, test, seeds):
    """Both arms have the tokenizer of the raw crawl, and are scored on prose that was never in the crawl."""
    for arm in "raw", "cleaned":  # the same tenth of the pages is more than these models read
        records = map(json.loads, (runs / f"{arm}.jsonl").open(encoding="utf-8"))
        write_records(
            runs / f"{arm}-tenth.jsonl",
            ({"text": each["text"]} for each in records if each["url"].endswith("0")),
        )
    if not (runs / "tokenizer").exists():
        as_it_is = PrepareConfig(clean=False, filter=False, deduplicate=False, skip="language")
        training = TokenizerConfig(kind="bpe", vocab_size=2048)
        train_tokenizer(CorpusConfig(files=runs / "raw-tenth.jsonl"), as_it_is, training, runs / "tokenizer")
    results = []
    for seed in range(seeds):
        scores = {}
        for arm in "raw", "cleaned":
            settings = [
                f"corpus.files={runs / arm}-tenth.jsonl",
                "corpus.language=mixed",
                f"train.seed={seed}",
            ]
            settings.append(f"tokenizer.name={runs / 'tokenizer'}")
            jaxlm.run_config(
                HERE / "config.toml", runs / f"{arm}-{seed}", settings, prepared=runs / "prepared"
            )
            (scores[arm],) = jaxlm.bits_per_byte(jaxlm.load(runs / f"{arm}-{seed}"), {"test": test})
        difference = paired_difference(scores["cleaned"].items, scores["raw"].items)
        bits = {arm: round(score.bits_per_byte, 4) for arm, score in scores.items()}
        results.append({"seed": seed, **bits, "interval": np.round(difference.interval, 4).tolist()})
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("JAXLM_DATA"))
    parser.add_argument("--runs", type=Path, default=Path("runs") / HERE.name)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    runs, path = arguments.runs, HERE / "results.json"
    runs.mkdir(parents=True, exist_ok=True)
    results = json.loads(path.read_text()) if path.exists() else {}

    sites = [texts_in(file) for file in sorted(arguments.data.glob("taiwan/*.jsonl.gz"))]
    test = [text[:300] for texts in sites for text in texts[::20]]
    sites = [[text for number, text in enumerate(texts) if number % 20] for texts in sites]
    foreign = [
        texts_in(arguments.data / f"wikipedia/{code}.jsonl.gz")[:500] for code in ("eng_Latn", "zho_Hans")
    ]
    pages = make_crawl(sites, foreign[0] + foreign[1])
    write_records(runs / "raw.jsonl", ({"text": page.text, "url": page.url} for page in pages))

    def clean(name, pages, dot=".", **settings):
        records = ({"text": page.text, "url": page.url.replace(".", dot)} for page in pages)
        corpus = CorpusConfig(files=write_records(runs / f"{name}-in.jsonl", records))
        write_cleaned(corpus, PrepareConfig(keep="zh-TW", **settings), runs / f"{name}.jsonl")
        return count(pages, runs / f"{name}.jsonl")

    if "clean" in arguments.stages:
        results["with_addresses"] = clean("cleaned", pages)
        # An address without a host still traces its page, and names no site.
        results["without_addresses"] = clean("bare", pages, dot="_")
    if "train" in arguments.stages:
        results["bits_per_byte"] = compare_models(runs, test, arguments.seeds)
    if "score" in arguments.stages:
        os.environ["SCORER"] = str(runs / "cleaned-0")
        tenth = [page for page in pages if page.url.endswith("1")]  # not the one that it trained on
        results["tenth"] = clean("unscored", tenth)
        results["tenth_with_a_model"] = clean("scored", tenth, filters="surprise:drop_surprising")
    path.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
