"""Can a small decoder with a classifier head tell languages apart, close varieties included?"""

import argparse
import json
import random
from collections import Counter, defaultdict
from pathlib import Path

import jax
import numpy as np

import jaxlm
from jaxlm.corpus import language_name
from jaxlm.model.heads import class_logits
from jaxlm.report.figures import paper_figure, save_figure
from jaxlm.storage import write_text

HERE = Path(__file__).parent
CHARACTERS, TOKENS, TRAIN_EACH, TEST_EACH = 200, 64, 1500, 200


def passages(files: str) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """(text, language) from random places in the documents. No document gives to both splits."""
    by_language, chance = defaultdict(list), random.Random(0)
    for document in jaxlm.read_documents(jaxlm.CorpusConfig(files=files)):
        by_language[document.language].append(document.text)

    def draw(texts: list[str], language: str, count: int) -> list[tuple[str, str]]:
        chosen = [texts[index % len(texts)] for index in range(count)]
        starts = [chance.randrange(max(1, len(text) - CHARACTERS)) for text in chosen]
        return [(text[at : at + CHARACTERS], language) for text, at in zip(chosen, starts, strict=True)]

    train, test = [], []
    for language, texts in by_language.items():
        chance.shuffle(texts)
        test += draw(texts[: len(texts) // 5], language, TEST_EACH)
        train += draw(texts[len(texts) // 5 :], language, TRAIN_EACH)
    return train, test


def change_from_padding(model: jaxlm.LanguageModel, texts: tuple[str, ...]) -> float:
    """In any probability, when the first 16 tokens of each passage get padding on both sides."""
    ids = np.array([ids[:16] for ids in map(model.encode_prompt, texts) if len(ids) >= 16])
    real, margins = np.ones(ids.shape, bool), ((0, 0), (20, 28))
    probabilities = jax.jit(lambda *batch: jax.nn.softmax(class_logits(model.config, model.params, *batch)))
    padded = probabilities(np.pad(ids, margins, constant_values=7), np.pad(real, margins))
    return float(np.abs(padded - probabilities(ids, real)).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", help="a folder with a file for each language")
    parser.add_argument("--out", type=Path, default=HERE)
    arguments = parser.parse_args()

    (texts, labels), (test_texts, truth) = (zip(*split, strict=True) for split in passages(arguments.files))
    tokenizer = jaxlm.build_tokenizer(
        jaxlm.TokenizerConfig(kind="bpe", vocab_size=4096, pattern="joiners"), {"all": lambda: texts}
    )
    config = jaxlm.ModelConfig(vocab_size=tokenizer.vocab_size, context=TOKENS, layers=1, width=64, heads=2)
    model = jaxlm.LanguageModel(config, jaxlm.init_params(config, jax.random.key(0)), tokenizer)
    classifier = jaxlm.train_classifier(model, texts, labels, steps=600, learning_rate=2e-3)

    counts, classes = Counter(zip(truth, classifier.predict(test_texts), strict=True)), classifier.classes
    summary = {
        "accuracy": sum(counts[name, name] for name in classes) / len(truth),
        "by_language": {name: counts[name, name] / TEST_EACH for name in classes},
        "largest_change_from_padding": change_from_padding(classifier.model, test_texts),
    }
    with paper_figure(5.5, 4.6) as figure:
        axes, names = figure.subplots(), [language_name(name) for name in classes]
        grid = np.array([[counts[true, given] for given in classes] for true in classes])
        axes.imshow(grid, cmap="Blues")
        for (row, column), count in np.ndenumerate(grid):
            color = "white" if count > TEST_EACH / 2 else "black"
            axes.text(column, row, count or "", ha="center", va="center", color=color)
        axes.set_xticks(range(len(names)), names, rotation=40, ha="right")
        axes.set_yticks(range(len(names)), names)
        axes.set(xlabel="Predicted", ylabel="True")
        rows = [{"true": true, "predicted": given, "count": n} for (true, given), n in sorted(counts.items())]
        save_figure(figure, arguments.out / "confusion", rows)
    write_text(arguments.out / "results.json", json.dumps(summary, indent=1) + "\n")
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
