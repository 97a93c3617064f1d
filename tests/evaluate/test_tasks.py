"""Pairs, users' questions, XCOPA, SIB-200 and the tasks from parallel text. All text is model-written."""

import csv
import json
from itertools import chain
from types import SimpleNamespace

import pytest
from sacrebleu import corpus_chrf

from jaxlm.corpus import load_parallel
from jaxlm.errors import UserError
from jaxlm.evaluate import EvaluationConfig, Score, read_tasks, run_task
from jaxlm.hub import export

PAIRS = [
    (f"The cat {verb}s.", f"The cat {verb}.") for verb in ("sleep", "run", "eat", "purr", "jump", "hide")
]
PAIRS += [("貓在睡覺。", "貓睡在覺。"), ("same", "same")]


def write(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding=options.pop("encoding", "utf-8")) as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            csv.writer(file, **options).writerows(rows)
    return str(path)


def tasks(**settings):
    return read_tasks(EvaluationConfig(**settings))


@pytest.mark.slow
def test_pairs_equal_a_plain_loop_over_transformers(model, transformers, tmp_path):
    import torch

    export(model, tmp_path / "peer")
    peer = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "peer")

    def log_prob(text):
        ids = torch.tensor([model.encode_prompt(text)])
        return -peer(ids, labels=ids).loss.item() * (ids.shape[1] - 1)

    expected = [[log_prob(text) for text in pair] for pair in PAIRS]
    (row,) = run_task(model, *tasks(pairs=write(tmp_path / "pairs.csv", [("good", "bad"), *PAIRS])))
    assert row["log_probs"] == [pytest.approx(pair, abs=1e-3) for pair in expected]
    assert row["value"] == sum(good > bad for good, bad in expected) / len(PAIRS)


def test_every_layout_of_pairs_asks_the_same(tmp_path):
    blimp = [{"sentence_good": good, "sentence_bad": bad, "UID": "agreement"} for good, bad in PAIRS]
    write(tmp_path / "blimp/first.jsonl", blimp[:3]), write(tmp_path / "blimp/second.jsonl", blimp[3:])
    excel = [("My pairs",), (), ("Bad ", "GOOD"), *((f" {bad}", good) for good, bad in PAIRS), ("", "")]
    paths = [
        str(tmp_path / "blimp"),
        write(tmp_path / "data.tsv", [("sen", "wrong_sen"), *PAIRS], delimiter="\t"),
        write(tmp_path / "excel.csv", excel, delimiter=";", encoding="utf-8-sig"),
    ]
    for task in tasks(pairs=paths):
        assert [question.choices for question in task.questions] == PAIRS


def test_a_context_is_read_and_not_scored_and_groups_get_rows(model, plain_log_prob, tmp_path):
    rows = [
        ("context", "good", "bad", "group"),
        ("The cats", "are", "is", "en"),
        ("一", "隻貓", "條貓", "zh"),
    ]
    every, *groups = run_task(model, *tasks(pairs=write(tmp_path / "pairs.csv", rows)))
    texts = [("The cats", " are"), ("The cats", " is"), ("一", "隻貓"), ("一", "條貓")]
    assert [*chain(*every["log_probs"])] == pytest.approx([plain_log_prob(model, *each) for each in texts])
    assert [(row["group"], row["count"]) for row in groups] == [("en", 1), ("zh", 1)]


def test_pairs_that_spoil_one_sentence_count_as_one(uniform, tmp_path):
    rows = [("good", "bad"), *((good, bad + "!" * extra) for good, bad in PAIRS for extra in (2, 3, 4))]
    (row,) = run_task(uniform, *tasks(pairs=write(tmp_path / "pairs.csv", rows)))
    assert (row["count"], len(row["items"]["totals"]), row["above_chance"]) == (24, 8, None)


@pytest.mark.parametrize(
    ("rows", "message"),
    [([("good", "worse"), ("a", "b")], "no column 'bad'"), ([("good", "bad"), ("a", "b"), ("c", "")], "3")],
)
def test_a_broken_table_of_pairs_is_refused_by_place(rows, message, tmp_path):
    with pytest.raises(UserError, match=message):
        tasks(pairs=write(tmp_path / "pairs.csv", rows))


@pytest.mark.parametrize("answers", [("A", "C"), ("a", "(Ｃ)"), ("1", "3"), ("0", "2"), ("red", "sky")])
def test_answers_may_be_letters_numbers_or_text(answers, tmp_path):
    rows = [("Question", "A", "B", "C", "Answer"), ("Blood?", "red", "blue", "", answers[0])]
    (task,) = tasks(tasks=write(tmp_path / "quiz.csv", [*rows, ("Blue?", "mud", "ash", "sky", answers[1])]))
    assert [question.solved for question in task.questions] == ["Blood? red", "Blue? sky"]


@pytest.mark.parametrize(
    "row",
    [
        {"Passage": "Look up.", "題目": "Blue?", "A": "mud", "B": "", "C": "sky", "答案": "3"},
        {"context": "Look up.", "question": "Blue?", "choices": {"text": ["mud", "sky"]}, "answerKey": "B"},
        {"context": "Look up.", "question": "Blue?", "options": ["mud", "sky"], "Correct Answer": "sky"},
    ],
)
def test_other_layouts_of_a_question_ask_the_same(row, tmp_path):
    ((question,),) = (task.questions for task in tasks(tasks=write(tmp_path / "quiz.jsonl", [row])))
    assert (question.solved, question.choices) == ("Look up.\nBlue? sky", (" mud", " sky"))


@pytest.mark.parametrize(
    ("answer", "message"), [("1", "from 0 or as numbers from 1"), ("E", "names no choice")]
)
def test_an_answer_that_is_unclear_is_refused(answer, message, tmp_path):
    rows = [{"question": "Blood?", "choices": ["red", "blue"], "answer": answer}]
    with pytest.raises(UserError, match=message):
        tasks(tasks=write(tmp_path / "quiz.jsonl", rows))


def test_choices_are_compared_per_byte_and_the_commonest_answer_must_be_beaten(model, monkeypatch, tmp_path):
    rows = [{"question": f"Q{n}:", "choices": ["貓貓", "ab", "abc"], "answer": "A"} for n in range(12)]
    costs = {" 貓貓": -5.0, " ab": -2.0, " abc": -3.0}  # per byte, the first is the likeliest
    monkeypatch.setattr(
        "jaxlm.evaluate.choices.score",
        lambda _, pairs, *rest: [Score(costs[" " + bytes(ids).decode().strip()], False) for _, ids in pairs],
    )
    (row,) = run_task(model, *tasks(tasks=write(tmp_path / "quiz.jsonl", rows), shots=2))
    assert (row["value"], row["unnormalised"], row["count"], row["chance"]) == (
        1,
        0,
        10,
        pytest.approx(1 / 3),
    )
    assert (row["majority"], row["above_chance"]) == (1, False)


def test_xcopa_takes_cause_or_effect_from_a_language_that_has_it_right(shared_data):
    chinese, thai, turkish = tasks(
        tasks=f"xcopa:{shared_data('xcopa')}", languages=["zh", "th", "tr"], shots=5
    )
    causes = [question.context.endswith("因为") for question in chinese.questions]
    assert sum(causes) == 250
    assert [question.context.endswith("เพราะ") for question in thai.questions] == causes
    assert [each.context.endswith("çünkü") for each in turkish.shots] == [
        each.context.endswith("因为") for each in chinese.shots
    ]


def test_sib200_asks_the_same_in_every_language_and_shows_each_topic(shared_data):
    english, chinese = tasks(
        tasks=f"sib200:{shared_data('sib200')}", languages=["en", "zh-TW"], shots=7, limit=50
    )
    assert english.has_labels
    assert [each.answer for each in english.questions] == [each.answer for each in chinese.questions]
    assert (
        {each.answer for each in english.questions}
        == {each.answer for each in chinese.shots}
        == set(range(7))
    )


@pytest.mark.parametrize("kind", ["true-translation", "next-sentence"])
def test_parallel_choices_are_won_by_knowing_the_pairing_and_not_by_fluency(kind, model, monkeypatch):
    (task,) = tasks(tasks=f"{kind}:sample", languages="zh-TW", limit=40)
    lines = load_parallel("sample").lines
    cues = lines["eng_Latn"] if kind == "true-translation" else ["\0", *lines["zho_Hant"]]

    def scorer(knows):
        def score(_, pairs, *rest):
            texts = [(model.tokenizer.decode(given), bytes(ids).decode().strip()) for given, ids in pairs]
            fits = [cues[lines["zho_Hant"].index(text)] in context for context, text in texts]
            return [
                Score(knows * fit - ord(text[0]), False) for fit, (_, text) in zip(fits, texts, strict=True)
            ]

        return score

    for knows, expected in (1, 1), (0, 0.25):
        monkeypatch.setattr("jaxlm.evaluate.choices.score", scorer(knows))
        (row,) = run_task(model, task)
        assert (row["value"], row["chance"], row["items"]["unit"]) == (
            pytest.approx(expected),
            0.25,
            "articles",
        )


def test_translation_is_scored_by_sacrebleus_chrf(make_model, monkeypatch):
    (task,), model = tasks(tasks="translate:sample", languages="es", limit=22), make_model(4096)
    lines = load_parallel("sample").lines
    references = dict(zip(lines["eng_Latn"], lines["spa_Latn"], strict=True))

    def generate(_, prompts, **settings):
        asked = [model.tokenizer.decode(ids).rpartition("English: ")[2].partition("\n")[0] for ids in prompts]
        return SimpleNamespace(completions=[SimpleNamespace(text=references[each][:30]) for each in asked])

    monkeypatch.setattr("jaxlm.evaluate.parallel.generate", generate)
    monkeypatch.setattr("jaxlm.evaluate.parallel.remember", lambda *_: None)
    (row,) = run_task(model, task)
    truth = [line.text.strip() for line in task.lines]
    assert row["value"] == pytest.approx(corpus_chrf([text[:30] for text in truth], [truth]).score)
    assert row["chance"] < row["interval"][0] < row["value"] < row["interval"][1]
    originals = {text: original for original, text in references.items()}
    assert row["chance"] >= corpus_chrf([originals[text] for text in truth], [truth]).score
    assert not {line.article for line in task.lines} & {line.article for line in task.shots}


@pytest.mark.slow
def test_translation_says_when_its_prompts_do_not_fit(model):
    (row,) = run_task(model, *tasks(tasks="translate:sample", languages="es", limit=2))
    assert (row["cut_prompts"], len(row["outputs"]), row["interval"]) == (2, 2, None)
