"""`jaxlm eval --replies`, and a run on a chat model, with a tiny model that has learnt to reply."""

import json
from dataclasses import replace
from pathlib import Path

import jax
import pytest

import jaxlm
from jaxlm.evaluate import EvaluationConfig, read_tasks, run_task
from jaxlm.evaluate.replies import run_reply_test
from jaxlm.generate import generate
from jaxlm.prepare import PrepareConfig, prepare
from jaxlm.tokenizers.chat_setup import with_template
from jaxlm.tokenizers.chat_template import PLAIN_TEMPLATE

QUESTIONS = [f"第{number}課說什麼？" for number in range(40)]
SETTINGS = """
optimizer = {learning_rate = 0.02, warmup_steps = 2}
train = {steps = 60, batch_size = 4}
data = {length = 96}
"""
SCRATCH = 'tokenizer.name = "bytes"\nmodel = {context = 160, layers = 1, width = 32, heads = 2}'


def write_chats(path, reply):
    chats = (
        [{"role": "user", "content": each}, {"role": "assistant", "content": reply}] for each in QUESTIONS
    )
    Path(path).write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))


def values(rows, language):
    return {row["metric"]: row["value"] for row in rows if row["language"] == language}


@pytest.fixture(scope="module")
def chat_model():
    config = jaxlm.ModelConfig(vocab_size=258, context=160, layers=1, width=16, dtype="float32")
    tokenizer = with_template(jaxlm.load_tokenizer("bytes"), PLAIN_TEMPLATE)
    return jaxlm.LanguageModel(config, jaxlm.init_params(config, jax.random.key(0)), tokenizer)


@pytest.mark.slow
def test_a_run_that_makes_a_chat_model_loop_is_not_called_better(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_chats("good.zh-TW.jsonl", "這課說貓。")
    Path("base.toml").write_text(f'corpus.files = "good.zh-TW.jsonl"\n{SCRATCH}{SETTINGS}')
    assert jaxlm.run_config("base.toml", "base")["tasks"] == []

    Path("prompts.txt").write_text("\n".join(QUESTIONS[:12]))
    error, out = cli("eval", "base", "--replies", "prompts.txt", "--json")
    rows = json.loads(out)["rows"]
    found = values(rows, "zho_Hant")
    assert not error and all(row["interval"][0] <= row["value"] <= row["interval"][1] for row in rows)
    assert [found[name] for name in ("right_language", "ends", "loops", "echoes")] == [1, 1, 0, 0]
    assert found["belongs"] == pytest.approx(0.5)

    write_chats("bad.zh-TW.jsonl", "們" * 15)
    tuning = 'base = "base"\ncorpus.files = "bad.zh-TW.jsonl"\nprepare.validation_fraction = 0.4'
    evaluate = 'evaluate = {max_bytes = 20, prompts = ["第41課說什麼？"]}'
    Path("tune.toml").write_text(f"{tuning}\n{evaluate}{SETTINGS}")
    error, out = cli("run", "tune.toml", "--out", "tuned")
    result = json.loads(Path("tuned/result.json").read_text())
    before, after = (values(each["tasks"], "zho_Hant") for each in (result["before"], result))
    assert (error, before["loops"], after["loops"]) == (None, 0, 1)
    assert "loops" in values(result["tasks"], "eng_Latn")
    (replies,) = (row for row in result["verdict"] if row["corpus"] == "held-out replies")
    assert replies["after"] < replies["before"] and replies["verdict"] != "better"
    assert result["samples"][0]["text"].startswith("們們們")
    page = Path("tuned/report.html").read_text()
    assert "這課說貓。" in page and "們們們們" in page


def test_a_run_makes_its_prompts_from_held_out_text_and_questions(chat_model, tmp_path):
    lines = jaxlm.load_parallel("sample").lines["tur_Latn"]
    (tmp_path / "text.tr.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))
    write_chats(tmp_path / "chats.zh-TW.jsonl", "這課說貓。")
    corpus, tokenizer = jaxlm.CorpusConfig(files=str(tmp_path / "*.jsonl")), chat_model.tokenizer
    store = prepare(corpus, PrepareConfig(validation_fraction=0.3), tokenizer, tmp_path / "store", workers=1)

    def prompts(context):
        test = run_reply_test(
            EvaluationConfig(), None, store, [tokenizer], context, jaxlm.corpus.Identifier()
        )
        return {language: [each.text for each in own] for language, own in test.prompts.items()}

    made = prompts(1024)
    assert set(made) == {"tur_Latn", "zho_Hant", "eng_Latn"} and min(map(len, made.values())) >= 10
    assert all(any(text in held for held in store.validation_texts("tur_Latn")) for text in made["tur_Latn"])
    assert set(made["zho_Hant"]) == {text.split("\n")[0] for text in store.validation_texts("zho_Hant")}
    assert prompts(32) == {}


def test_replies_are_those_of_a_chat_and_a_base_model_continues(chat_model, tmp_path):
    (tmp_path / "prompts.en.txt").write_text("Why?\nWho is that?\nWhy?\n")
    base = replace(chat_model, tokenizer=jaxlm.load_tokenizer("bytes"))
    chat = jaxlm.Chat(chat_model, jaxlm.GenerationConfig(max_new_tokens=6))
    prompts = ["Why?", "Who is that?"]
    continued = generate(base, prompts, max_new_tokens=6).completions
    for model, as_chat, form, expected in [
        (chat_model, None, "chat", [chat.send(prompt).turns[0] for prompt in prompts]),
        (base, None, "continuation", continued),
        (chat_model, False, "continuation", continued),
    ]:
        path = str(tmp_path / "prompts.en.txt")
        (test,) = read_tasks(EvaluationConfig(replies=path, reply_tokens=6, chat_template=as_chat))
        row = run_task(model, test)[0]
        assert row["form"] == form
        assert [each["reply"] for each in row["outputs"]] == [each.text.strip() for each in expected]


@pytest.mark.parametrize("as_chat", [None, False])
def test_a_table_of_questions_goes_through_the_template(chat_model, tmp_path, as_chat):
    (tmp_path / "q.csv").write_text("question,A,B,answer\nSky?,blue,red,A\nGrass?,tan,green,B\n")
    (task,) = read_tasks(EvaluationConfig(tasks=str(tmp_path / "q.csv"), shots=1, chat_template=as_chat))
    turns = [256, *b"user:\nSky?", 257, *b"assistant:\nblue", 257, *b"user:\nGrass?", 257, *b"assistant:\n"]
    context, space = (turns, b"") if as_chat is None else ([256, *b"Sky? blue\n\nGrass?"], b" ")
    expected = jaxlm.score(chat_model, [(context, list(space + choice)) for choice in (b"tan", b"green")])
    assert run_task(chat_model, task)[0]["log_probs"] == [pytest.approx([e.log_prob for e in expected])]
