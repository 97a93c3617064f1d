"""Text that was trained on is left out of scores, repeats count once, and models are ranked."""

import json
import math
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import jax
import pytest

import jaxlm
from jaxlm.corpus import CorpusConfig, Document
from jaxlm.evaluate import EvaluationConfig, bits_per_byte, log_probs, read_sources, read_tasks, run_task
from jaxlm.evaluate.bits import documents_to_score, searched_texts, text_row
from jaxlm.evaluate.held_out import read_held_out
from jaxlm.evaluate.journal import Journal
from jaxlm.evaluate.log_probs import Reach
from jaxlm.evaluate.measure import find_seen, measure
from jaxlm.evaluate.seen import seen_in_training, stretches_of
from jaxlm.evaluate.suite import read_suite
from jaxlm.evaluate.tasks import task_rows
from jaxlm.generate import GenerationConfig
from jaxlm.intervals import compare_rows, is_contaminated
from jaxlm.prepare import PrepareConfig, prepare
from jaxlm.prepare.letters import without_spans
from jaxlm.run.report_card import names_model
from jaxlm.tokenizers import TokenizerConfig, build_tokenizer, load_tokenizer

BYTES = load_tokenizer("bytes")
MENU, FOOTER = "Home | News | 聯絡我們\n", "\nAll rights reserved."
DRAW = random.Random(0)
SENTENCES = [
    " ".join("".join(DRAW.choices("abcdefghij", k=5)) for _ in range(8)).capitalize() + "."
    for _ in range(1100)
]
PAGES = [MENU + sentence + FOOTER for sentence in SENTENCES[:200]]
SAMPLE = jaxlm.load_parallel("sample").lines


@pytest.fixture
def store_of(tmp_path):
    def make(records, name="store", **settings):
        lines = (json.dumps({"text": each} if isinstance(each, str) else each) + "\n" for each in records)
        (tmp_path / f"{name}.jsonl").write_text("".join(lines))
        corpus = CorpusConfig(files=tmp_path / f"{name}.jsonl", language="en")
        return prepare(corpus, PrepareConfig(filter=False, **settings), BYTES, tmp_path / name, 1)

    return make


def row_of(model, texts, trained):
    seen, _ = seen_in_training(texts, [trained])
    return text_row(model, "text", list(map(Document, texts)), Reach(256, 256), seen, seen)


def test_boilerplate_is_read_but_not_scored(model, plain_log_prob, store_of):
    row = row_of(model, PAGES[100:112], [(store_of(PAGES[:100]), BYTES)])
    own = [f"{sentence}\n" for sentence in SENTENCES[100:112]]
    size = len("".join(own))
    nats = -sum(plain_log_prob(model, MENU, text) for text in own)
    assert (row["bytes"], row["tokens"]) == (size, size)
    assert row["bits_per_byte"] == pytest.approx(nats / math.log(2) / size, rel=1e-5)
    share = 1 - size / len("".join(PAGES[100:112]).encode())
    assert row["left_out"] == row["trained_on"] == pytest.approx(share)
    assert not is_contaminated(row)


def test_the_same_bytes_are_left_out_whatever_the_tokenizer(uniform, store_of):
    merges = build_tokenizer(
        TokenizerConfig(kind="bpe", vocab_size=264), {"en": lambda: ["ll", "ts", "rv", "om", "ws", "ll"] * 9}
    )
    trained = [(store_of(PAGES[:100]), BYTES)]
    one, other = (
        row_of(each, PAGES[100:112], trained) for each in (uniform, replace(uniform, tokenizer=merges))
    )
    # The merges shorten only the footer, which does not count.
    assert compare_rows(one, other)["difference_interval"] == pytest.approx([0, 0], abs=1e-6)


def test_text_that_was_all_trained_on_is_marked_and_what_is_unknown_is_null(model, store_of):
    trained = [(store_of(SENTENCES[:20], validation_fraction=0), BYTES)]
    whole = row_of(model, SENTENCES[:12], trained)
    assert (whole["trained_on"], whole["left_out"], is_contaminated(whole)) == (1, 0, True)
    found = [row_of(model, SENTENCES[20:32], each)["trained_on"] for each in (trained, [*trained, None])]
    assert found == [0, None]


def write_quiz(path, questions):
    path.write_text("question,A,B,answer\n" + "".join(f"{each},Yes.,No.,A\n" for each in questions))
    return read_tasks(EvaluationConfig(tasks=str(path)))[0]


def test_questions_that_were_trained_on_are_not_asked(model, store_of, tmp_path):
    instruction = "Here is a statement from the examination. Is it true? "
    task = write_quiz(tmp_path / "quiz.csv", [instruction + each for each in SENTENCES[:16]])
    chats = [{"prompt": instruction + each, "response": "Yes."} for each in SENTENCES[12:40]]
    seen, _ = seen_in_training(task.texts(), [[(store_of(chats, validation_fraction=0), BYTES)]])
    (row,) = task_rows(model, task, None, Journal(), seen, seen)
    assert (row["count"], row["left_out"], row["trained_on"]) == (12, 0.25, 0.25)


def test_a_repeated_question_or_document_counts_once(model, tmp_path):
    questions = SENTENCES[:12]
    repeated = [*questions, *[questions[0]] * 30, *(each.replace(" ", "  ") for each in questions)]
    once, often = (
        run_task(model, write_quiz(tmp_path / "quiz.csv", each))[0] for each in (questions, repeated)
    )
    assert (often["count"], often["value"], often["interval"]) == (12, once["value"], once["interval"])
    retyped = [*questions, *(each.replace("a", "\u0430\u200b").replace(".", "?") for each in questions)]
    assert len(run_task(model, write_quiz(tmp_path / "quiz.csv", retyped))[0]["items"]["totals"]) == 12
    once, often = bits_per_byte(model, {"once": questions, "often": repeated})
    assert (often.bits_per_byte, often.interval) == (once.bits_per_byte, once.interval)


def test_near_copies_are_one_item_but_pages_that_share_a_trained_on_menu_are_not(model, store_of):
    articles = [" ".join(SENTENCES[first : first + 4]) for first in (0, 4, 8)]
    row = row_of(model, [f"{each}\nRead {count} times" for each in articles for count in range(8)], [])
    assert (row["documents"], len(row["items"]["totals"]), row["interval"]) == (24, 3, None)
    menu = "\n".join(SENTENCES[20:25])
    row = row_of(
        model,
        [f"{menu}\n{each[:32]}" for each in SENTENCES[:12]],
        [(store_of([menu], validation_fraction=0), BYTES)],
    )
    assert row["left_out"] > 0.8 and len(row["items"]["totals"]) == 12


@pytest.mark.parametrize(
    ("frame", "scored"),
    [
        ("{title} Home News Sport Weather Contact us {text}", "{title}{text}"),
        (
            "Posted {day}/{count} by the editor in News with {count} comments\n{text}",
            "{day}{count}{count}{text}",
        ),
        ("發表於{day}日 分類 本地新聞 瀏覽{count}次 {text}", "{day}{count}{text}"),
        ("{text} " + "★ ☆ 🔥 " * 8 + "{title}", "{text}{title}"),
        ("{count} + {day} = {count}", "{count}+{day}={count}"),
    ],
)
def test_a_template_is_left_out_wherever_it_stands_but_its_numbers_are_scored(store_of, frame, scored):
    fields = [
        {"title": SENTENCES[-n][:17], "day": 1 + n % 28, "count": 37 * n, "text": SENTENCES[n][:-1]}
        for n in range(1, 73)
    ]
    pages = [frame.format(**each) for each in fields]
    store = store_of(pages[12:], validation_fraction=0, deduplicate=False)
    seen, _ = seen_in_training(pages[:12], [[(store, BYTES)]])
    for page, each in zip(pages[:12], fields, strict=False):
        left = "".join(without_spans(page, stretches_of(page, seen)).split())
        own = "".join(scored.format(**each).split())
        # Several texts may share the letter beside the template by chance.
        assert not Counter(left) - Counter(own) and len(left) >= len(own) - 2
        assert list(filter(str.isdigit, left)) == list(filter(str.isdigit, own))


def test_texts_without_letters_differ_by_their_characters():
    kept = documents_to_score(["Go on!", "go  on", "🙂", "🙁", "🙂"], None)
    assert [each.text for each in kept] == ["Go on!", "🙂", "🙁"]


def test_a_label_is_seen_only_with_its_prompt(model, store_of):
    labels = ["positive", "negative", "I am sorry, but I cannot help with that."]
    chats = [{"prompt": text, "response": labels[n % 3]} for n, text in enumerate(SENTENCES[:240])]
    store = store_of(chats)
    suite = read_suite(EvaluationConfig(), {}, has_base=False).with_held_out(store, BYTES, None, False)
    ancestor = store_of(chats, "ancestor", validation_fraction=0)
    for trained, share in (store, 0), (ancestor, 1):
        seen = find_seen(suite, [(trained, BYTES)])
        (row,) = measure(model, suite, seen, 256, None, GenerationConfig())["replies"]
        assert (row["trained_on"], row["left_out"], is_contaminated(row)) == (share, 0, bool(share))

    tests = [Document("", prompt=text, response="positive") for text in SENTENCES[236:252]]
    texts = [text for each in tests for text in searched_texts(BYTES, each)]
    seen, _ = seen_in_training(texts, [[(ancestor, BYTES)]])
    row = text_row(model, "labels", tests, Reach(256, 256), seen, seen)
    assert (row["left_out"], row["bytes"]) == (0.25, 12 * len("positive"))


def test_samples_and_replies_are_as_deterministic_as_training(model, store_of, tmp_path, monkeypatch):
    asked = []

    def generate(model, prompts, *_, deterministic=False, **settings):
        asked.append(deterministic)
        return SimpleNamespace(completions=[SimpleNamespace(text="Yes.", finish_reason="end")] * len(prompts))

    for module in "measure", "replies":
        monkeypatch.setattr(f"jaxlm.evaluate.{module}.generate", generate)
    (tmp_path / "prompts.txt").write_text(SAMPLE["eng_Latn"][0][:60])
    config = EvaluationConfig(prompts=["Once"], replies=str(tmp_path / "prompts.txt"))
    store = store_of(SENTENCES[:5], validation_fraction=0)
    suite = read_suite(config, {}, has_base=False).with_held_out(store, BYTES, None, False)
    measure(model, suite, find_seen(suite, []), 256, None, GenerationConfig(), deterministic=True)
    assert asked == [True, True]


@pytest.mark.parametrize("documents", [1, 12, 25, 200])
def test_fifty_kilobytes_give_a_selection_and_a_verdict_on_other_text(store_of, documents):
    per_document = 1000 // documents
    store = store_of([" ".join(SENTENCES[n : n + per_document]) for n in range(0, 996, per_document)])
    held_out = read_held_out(store, BYTES, divided=True)
    selection, verdict = held_out.selection_texts["eng_Latn"], held_out.texts["eng_Latn"]
    whole = store.validation_texts("eng_Latn")
    assert sorted("".join(selection + verdict)) == sorted("".join(whole))
    assert len(verdict) >= min(10, len(whole)) and len(selection) >= 5 and len("".join(selection)) > 1000
    assert not any(text in "".join(verdict) for text in selection)
    assert read_held_out(store, BYTES, divided=False).texts == {"eng_Latn": whole}


def test_the_selection_loses_what_was_trained_on(store_of):
    store = store_of(PAGES)
    held_out = read_held_out(store, BYTES, divided=True)
    seen, _ = seen_in_training(held_out.scored_texts(), [[(store, BYTES)]])
    selection = held_out.selection(seen)["eng_Latn"]
    text = bytes(selection.tokens[selection.tokens < 256].tolist()).decode()
    assert len(text.splitlines()) == 6 and set(text.splitlines()) <= set(SENTENCES)


def test_a_base_and_its_model_share_programs_and_replies_are_masked_too(make_model, store_of, caplog):
    chats = [{"prompt": f"{n}?", "response": f"{text}{FOOTER}"} for n, text in enumerate(SENTENCES[200:300])]
    store = store_of([*PAGES[:60], *({**chat, "language": "fr"} for chat in chats)])
    suite = read_suite(EvaluationConfig(max_bytes=3000), {}, has_base=True).with_held_out(
        store, BYTES, None, True
    )
    seen = json.loads(json.dumps(find_seen(suite, [(store, BYTES)])))
    models = make_model(context=250), make_model(context=250, seed=1, dropout=0.1, remat=True)
    base, model = (replace(each, params=jax.device_put(each.params, jax.devices()[0])) for each in models)
    with jax.log_compiles():
        log_probs.compile_scoring(base, 128)
        ahead = caplog.text.count("Finished XLA compilation")
        for each in base, model:
            found = measure(each, suite, seen, 128, None, GenerationConfig())
    assert caplog.text.count("Finished XLA compilation") == ahead == 2
    (replies,) = found["replies"]
    assert replies["bytes"] == replies["documents"] * len(f"{SENTENCES[0]}\n")


def test_named_files_keep_the_check_on_forgetting_and_get_their_language(tmp_path):
    (tmp_path / "posts").mkdir()
    for number, line in enumerate(SAMPLE["tur_Latn"][:30]):
        (tmp_path / f"posts/post{number}.txt").write_text(line)
    (tmp_path / "news.txt").write_text("\n".join(SAMPLE["zho_Hant"]))
    suite = read_suite(EvaluationConfig(files=str(tmp_path / "news.txt")), {}, has_base=True)
    languages = [own[0].language for sources in suite.files.values() for own in sources.values()]
    assert languages == ["zho_Hant", "eng_Latn"] and SAMPLE["eng_Latn"][0] not in "".join(suite.test_texts)
    assert {name: len(own) for name, own in read_sources([str(tmp_path / "posts")]).items()} == {
        "tur_Latn": 30
    }


def test_a_named_file_drops_no_other_language_from_the_check_on_forgetting(tmp_path):
    (tmp_path / "news.txt").write_text("\n".join(SAMPLE["zho_Hant"]))
    config = EvaluationConfig(files=str(tmp_path / "news.txt"), languages=("zh-TW", "tr"))
    assert set(read_suite(config, {}, has_base=True).files["sample"]) == {"eng_Latn", "tur_Latn"}


def test_models_are_ranked(model, uniform, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    halved = replace(model, params=jax.tree.map(lambda leaf: leaf / 2, model.params))
    models = {"org/wild-1.5B": model, "flat": uniform, "org/mild": halved}
    monkeypatch.setattr("jaxlm.cli.eval.load_model", lambda name, *_: models[name])
    for name, texts in ("a.txt", SENTENCES[:12]), ("b.txt", SENTENCES[12:24]):
        (tmp_path / name).write_text("\n".join(texts))
    card = json.loads(cli("eval", *models, "a.txt", "b.txt", "--unit", "lines", "--json")[1])
    scores = {
        name: bits_per_byte(each, {"": SENTENCES[:24]})[0].bits_per_byte for name, each in models.items()
    }
    best, *others = [row for row in card["ranking"] if row["source"] == "all"]
    assert [row["model"] for row in (best, *others)] == sorted(scores, key=scores.get)
    assert [row["difference"] for row in others] == pytest.approx(
        [scores[row["model"]] - min(scores.values()) for row in others], abs=1e-4
    )
    assert (len(card["ranking"]), best["tokens"], others[-1]["verdict"]) == (9, 24 * 48, "worse")
    assert best["decode_seconds"] > 0 and "items" not in card["others"]["org/mild"][0]


def test_a_report_card_takes_a_model(model, uniform, tmp_path):
    (tmp_path / "a.txt").write_text(SENTENCES[0])
    (row,) = jaxlm.report_card(uniform, EvaluationConfig(files=str(tmp_path / "a.txt")), model)["rows"]
    assert (row["bits_per_byte"], row["trained_on"]) == (pytest.approx(math.log2(264)), None)


def test_a_mistyped_file_is_not_taken_for_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    words = ["gpt2", "Qwen/Qwen2.5-0.5B", "small.gguf", "nwes.txt", "data/tset", "data", "ntrex128", "*.txt"]
    assert list(filter(names_model, words)) == words[:3]
