"""XCOPA (Ponti et al., 2020) and SIB-200 (Adelani et al., 2023), read in their authors' own layouts."""

import random
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, zip_longest
from pathlib import Path

from jaxlm.corpus import Row, language_code, read_rows
from jaxlm.corpus.named import local_copy
from jaxlm.errors import UserError
from jaxlm.evaluate.choices import ChoiceTask, Question
from jaxlm.evaluate.config import EvaluationConfig
from jaxlm.evaluate.task import choose_languages
from jaxlm.storage import atomic, cache_folder

ORIGINS = {
    "xcopa": "https://raw.githubusercontent.com/cambridgeltl/xcopa/e2e9d7f105a758ee869cd13e0fe251ef93a29840",
    "sib200": "https://raw.githubusercontent.com/dadelani/sib-200/593cea88519930f776c1a4a1980b6a35b39dca57",
}
# "Because" and "so", as lm-evaluation-harness words them, so that figures compare.
CONNECTIVES = {
    "et": ("sest", "seetõttu"),
    "ht": ("poukisa", "donk sa"),
    "id": ("karena", "maka"),
    "it": ("perché", "quindi"),
    "qu": ("imataq", "chaymi"),
    "sw": ("kwa sababu", "kwa hiyo"),
    "ta": ("காரணமாக", "எனவே"),
    "th": ("เพราะ", "ดังนั้น"),
    "tr": ("çünkü", "bu yüzden"),
    "vi": ("bởi vì", "vì vậy"),
    "zh": ("因为", "所以"),
}
# The others mark some items wrongly as asking for a cause or an effect: Thai, half of them.
SOUND_QUESTIONS = ("et", "ht", "qu", "ta", "vi", "zh")
# "science" stands for "science/technology", so that every label is one word.
TOPICS = ("science", "travel", "politics", "sports", "health", "entertainment", "geography")


def xcopa(folder: str | None, config: EvaluationConfig) -> list[ChoiceTask]:
    root, shots = _local("xcopa", folder), config.shots or 0
    present = [code for code in CONNECTIVES if not root or (root / "data" / code).is_dir()]
    codes = {language_code(code): code for code in present}

    def rows(code: str, split: str) -> list[Row]:
        return list(read_rows(_file("xcopa", root, f"data/{code}/{split}.{code}.jsonl"), ()))

    def questions(code: str, split: str) -> list[Question]:
        sound = next((each for each in (code, *present) if each in SOUND_QUESTIONS), SOUND_QUESTIONS[0])
        asks = {row.cells["idx"]: row.text("question") for row in rows(sound, split)}
        return [
            _copa(row, CONNECTIVES[code][asks[row.cells["idx"]] == "effect"]) for row in rows(code, split)
        ]

    return [
        ChoiceTask(
            "xcopa",
            language,
            questions(codes[language], "test")[: config.limit],
            _first(questions(codes[language], "val"), shots) if shots else (),
        )
        for language in choose_languages("xcopa", config.languages, list(codes))
    ]


def _copa(row: Row, connective: str) -> Question:
    choices = (row.text(name) for name in ("choice1", "choice2"))
    context = f"{row.text('premise').strip().rstrip('.。')} {connective}"
    return Question(context, tuple(f" {text[0].lower()}{text[1:]}" for text in choices), row.cells["label"])


def sib200(folder: str | None, config: EvaluationConfig) -> list[ChoiceTask]:
    root, languages = _local("sib200", folder), list(map(language_code, config.languages))
    if root:
        present = sorted(path.parent.name for path in root.glob("data/annotated/*/test.tsv"))
        languages = choose_languages("sib200", config.languages, present)
    elif not languages:
        raise UserError("sib200 has over 200 languages to download. Name some, as in --languages en,zh-TW.")

    def questions(language: str, split: str) -> list[Question]:
        rows = read_rows(
            _file("sib200", root, f"data/annotated/{language}/{split}.tsv"), ("text", "category")
        )
        found = [_topic(row) for row in rows]
        random.Random(0).shuffle(found)  # the files are sorted by topic, and alike in every language
        return found

    return [
        ChoiceTask(
            "sib200",
            language,
            questions(language, "test")[: config.limit],
            _first(_answers_in_turn(questions(language, "train")), config.shots) if config.shots else (),
            has_labels=True,
        )
        for language in languages
    ]


def _topic(row: Row) -> Question:
    topic = row.text("category").partition("/")[0]
    if topic not in TOPICS:
        raise UserError(f"{row.place}: {topic!r} is not a topic of SIB-200. Use its files unchanged.")
    return Question(f"{row.text('text')}\nTopic:", tuple(f" {each}" for each in TOPICS), TOPICS.index(topic))


def _answers_in_turn(questions: Sequence[Question]) -> list[Question]:
    by_answer = defaultdict(list)
    for question in questions:
        by_answer[question.answer].append(question)
    return list(filter(None, chain(*zip_longest(*by_answer.values()))))


def _first(questions: Sequence[Question], shots: int) -> Sequence[Question]:
    if shots > len(questions):
        raise UserError(f"The task has {len(questions)} examples to show, not {shots}. Use fewer shots.")
    return questions[:shots]


def _local(name: str, folder: str | None) -> Path | None:
    """A copy of the authors' repository: the folder given, or else `$JAXLM_DATA/<name>` if that exists."""
    if folder and not (Path(folder).expanduser() / "data").is_dir():
        raise UserError(f"{folder} is not a copy of {name}. Give the folder that holds its `data` folder.")
    return Path(folder).expanduser() if folder else local_copy(name)


def _file(name: str, root: Path | None, file: str) -> str:
    if root:
        return str(root / file)
    import fsspec

    path = cache_folder() / name / file
    if not path.exists():
        try:
            with fsspec.open(f"{ORIGINS[name]}/{file}") as source, atomic(path) as scratch:
                scratch.write_bytes(source.read())
        except OSError as error:
            raise UserError(
                f"Cannot download {ORIGINS[name]}/{file}. Check the language, or give {name}:FOLDER."
            ) from error
    return str(path)
