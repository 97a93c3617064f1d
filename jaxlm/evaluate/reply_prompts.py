"""The prompts on which replies are measured: the user's, ones made from held-out text, and English ones."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from icu4py.breakers import SentenceBreaker

from jaxlm.corpus import CorpusConfig, Document, Identifier, find_files, parse_record, read_records
from jaxlm.corpus.documents import read_fields
from jaxlm.errors import UserError
from jaxlm.evaluate.reply_checks import CONFUSED_SHARE, ENGLISH
from jaxlm.evaluate.task import spread
from jaxlm.languages import UNKNOWN_LANGUAGE, find_language
from jaxlm.prepare import TokenStore
from jaxlm.tokenizers import Tokenizer
from jaxlm.tokenizers.chat import last_user_text
from jaxlm.tokenizers.chat_template import Message
from jaxlm.unicode import CJK, NO_SCRIPT, script_of

PROMPT_FIELDS = ("text", "question", "inputs", "input", "query")
"""Tried in turn. `text` also reads every kind of dialogue record."""
HELD_OUT_PROMPTS, HELD_OUT_LANGUAGES = 32, 3
HELD_OUT_BYTES = range(12, 400)
SENTENCE_BYTES = range(40, 160)
FEWEST_PROMPTS = 3
"""Of one language in an unlabelled file. Fewer are taken for the identifier's mistakes."""

MODEL_WRITTEN_ENGLISH = (
    "In one sentence, why do leaves turn yellow in autumn?",
    "Name three fruits that grow on trees.",
    "Write a short thank-you note to a neighbour who watered my plants.",
    "Which ocean lies between Africa and Australia?",
    "Give me one tip for falling asleep faster.",
    "Rewrite this more politely: Send me the report now.",
    "What does a thermometer measure?",
    "Suggest a name for a small bakery.",
    "Briefly, how is a violin different from a cello?",
    "I have a job interview tomorrow and feel nervous. Say something encouraging.",
    "Correct the grammar: She don't like cold weather.",
    "List four things to pack for a beach trip.",
    "What is the opposite of generous?",
    "Write a two-line poem about the moon.",
    "Explain in a sentence what a password manager does.",
    "How many legs does a spider have?",
)


class Prompt(NamedTuple):
    messages: tuple[Message, ...]
    """A chat that ends with the user's turn."""
    language: str = UNKNOWN_LANGUAGE

    @classmethod
    def of(cls, text: str, language: str = UNKNOWN_LANGUAGE) -> "Prompt":
        return cls(({"role": "user", "content": text.strip()},), language)

    @property
    def text(self) -> str:
        return self.messages[-1]["content"]


def english_prompts() -> list[Prompt]:
    return [Prompt.of(text, ENGLISH) for text in MODEL_WRITTEN_ENGLISH]


def read_prompts(path: str, encoding: str = "utf-8") -> list[Prompt]:
    """A prompt from each line of a text file, or from each record. A chat ends at its last user turn."""
    errors = []
    for field in PROMPT_FIELDS:
        config = CorpusConfig.parse(
            {"files": path, "encoding": encoding, "unit": "lines", "text_field": field}
        )
        try:
            prompts = [prompt for prompt in map(_as_prompt, _documents(config)) if prompt.text.strip()]
        except UserError as error:
            errors.append(error)
            continue
        if not prompts:
            raise UserError(f"{path} holds no prompts. Write one on each line.")
        return prompts
    other_causes = [error for error in errors if "text_field" not in str(error)]
    raise (
        other_causes[0]
        if other_causes
        else UserError(f'{path} has no field or column "prompt". Name one so.')
    )


def held_out_prompts(store: TokenStore, tokenizer: Tokenizer) -> list[Prompt]:
    """From the store's largest languages: the questions of held-out chats, or sentences of held-out text."""
    largest = sorted(store.validation, key=lambda name: -store.validation[name].text_bytes)
    names, prompts = largest[:HELD_OUT_LANGUAGES], []
    for name in names:
        texts = list(dict.fromkeys(_held_out_texts(store, name, tokenizer)))
        language = name if find_language(name) == name else UNKNOWN_LANGUAGE
        prompts += [
            Prompt.of(text, language) for text in spread(texts, HELD_OUT_PROMPTS // min(2, len(names)))
        ]
    return prompts


def with_languages(prompts: Sequence[Prompt], identifier: Identifier) -> list[Prompt]:
    """Label the prompts that have no language. One that is too short to tell joins others of its script."""
    unlabelled = [index for index, prompt in enumerate(prompts) if prompt.language == UNKNOWN_LANGUAGE]
    texts = [prompts[index].text for index in unlabelled]
    scripts = [script_of(text) for text in texts]
    open_scripts = {
        "Hani": script_of(" ".join(t for t, script in zip(texts, scripts, strict=True) if script in CJK)),
        NO_SCRIPT: script_of(" ".join(texts)),
    }
    by_script: dict[str, dict[int, str]] = defaultdict(dict)
    for index, script, guess in zip(unlabelled, scripts, identifier.identify(texts), strict=True):
        by_script[open_scripts.get(script, script)][index] = guess

    labelled = list(prompts)
    for script, guesses in by_script.items():
        counts = Counter(guess for guess in guesses.values() if guess != UNKNOWN_LANGUAGE)
        fewest = min(FEWEST_PROMPTS, CONFUSED_SHARE * len(guesses))
        known = [label for label, count in counts.most_common() if count >= fewest]
        if 2 * sum(counts[label] for label in known) < len(guesses):  # guesses scatter over what it lacks
            known = [f"{UNKNOWN_LANGUAGE}_{script or 'Zyyy'}", *({ENGLISH} & set(known))]
        for index, guess in guesses.items():
            labelled[index] = prompts[index]._replace(language=guess if guess in known else known[0])
    return labelled


def _documents(config: CorpusConfig) -> Iterator[Document]:
    for file in find_files(config):
        for record in read_records(file, config):
            if record.kind in ("json", "row"):  # a prompt needs no response here
                try:
                    record = record._replace(kind="row", value=read_fields(record) | {"response": ""})
                except ValueError as error:
                    raise UserError(f"{record.place}: {error}.") from error
            yield parse_record(record, config)


def _as_prompt(document: Document) -> Prompt:
    if document.messages is None:
        return Prompt.of(document.prompt or document.text, document.language)
    asked = [number for number, turn in enumerate(document.messages, 1) if turn["role"] == "user"]
    if not asked:
        raise UserError(f"{document.source}, line {document.line}: the chat has no user turn. Add one.")
    return Prompt(document.messages[: asked[-1]], document.language)


def _held_out_texts(store: TokenStore, name: str, tokenizer: Tokenizer) -> list[str]:
    held_out = store.validation[name]
    if held_out.scored is None:
        texts = spread(store.validation_texts(name), 10 * HELD_OUT_PROMPTS)
        sentences = (each.strip() for text in texts for each in SentenceBreaker(text[:100_000], ""))
        return [each for each in sentences if len(each.encode()) in SENTENCE_BYTES]
    spans = spread(list(pairwise(held_out.offsets)), 10 * HELD_OUT_PROMPTS)
    prompts = (held_out.tokens[start : start + held_out.scored[start:end].argmax()] for start, end in spans)
    questions = (last_user_text(tokenizer, ids.tolist()).strip() for ids in prompts)
    return [each for each in questions if len(each.encode()) in HELD_OUT_BYTES]
