"""How often does the 95% interval of a few documents hold the whole corpus's bits per byte?"""

import argparse
from pathlib import Path

import numpy as np

import jaxlm
from jaxlm.evaluate import read_sources
from jaxlm.intervals import Items, paired_difference
from jaxlm.report.tables import write_csv

DRAWS, SIZES, MOST_DOCUMENTS = 2000, (50, 200), 5000


def count_model_bits(texts: list[bytes], history: int) -> np.ndarray:
    """Each document's bits under a byte n-gram model, which can score a whole corpus in seconds."""
    padded = [np.frombuffer(bytes(history) + text, np.uint8).astype(np.int32) for text in texts]
    grams = [np.convolve(each, 256 ** np.arange(history + 1), "valid") for each in padded]
    counts = np.bincount(np.concatenate(grams), minlength=256 ** (history + 1))
    contexts = counts.reshape(-1, 256).sum(axis=1)
    return np.array([-np.log2((counts[each] + 0.01) / (contexts[each >> 8] + 2.56)).sum() for each in grams])


def coverage(bits: np.ndarray, other: np.ndarray, sizes: np.ndarray, count: int) -> dict[str, float]:
    truths = np.array([bits.sum(), bits.sum() - other.sum()]) / sizes.sum()
    intervals = []
    for drawn in np.random.default_rng(0).integers(len(sizes), size=(DRAWS, count)):
        items, against = Items(bits[drawn], sizes[drawn]), Items(other[drawn], sizes[drawn])
        intervals.append([items.interval, paired_difference(items, against).interval])
    low, high = np.moveaxis(np.array(intervals), -1, 0)
    return dict(zip(("value", "difference"), ((low <= truths) & (truths <= high)).mean(axis=0), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--models", nargs=2, help="two MODELs, in place of the trigram and bigram models")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("coverage.csv"))
    arguments = parser.parse_args()
    rows = []
    for name, documents in read_sources([arguments.corpus]).items():
        texts = [document.text for document in documents[:MOST_DOCUMENTS] if document.text]
        data = [text.encode() for text in texts]
        if arguments.models:
            scores = [jaxlm.bits_per_byte(jaxlm.load(each), {name: texts})[0] for each in arguments.models]
            bits, other = (np.array(score.items.totals) for score in scores)
        else:
            bits, other = count_model_bits(data, 2), count_model_bits(data, 1)
        for count in SIZES:
            found = coverage(bits, other, np.array(list(map(len, data))), count)
            rows.append({"source": Path(name).name, "documents": len(texts), "drawn": count, **found})
            print(*rows[-1].values())
    write_csv(arguments.out, rows)


if __name__ == "__main__":
    main()
