"""Through the real harness, on task files and data made here, beside plain transformers."""

import dataclasses
import json

import jax
import numpy as np
import pytest

from jaxlm.errors import UserError
from jaxlm.evaluate import EvaluationConfig, read_tasks, run_task
from jaxlm.evaluate.journal import Journal
from jaxlm.evaluate.seen import Seen
from jaxlm.evaluate.tasks import task_rows
from jaxlm.generate import generate
from jaxlm.hub import export
from jaxlm.hub.tensors import abstract_params
from jaxlm.model import LanguageModel, ModelConfig
from jaxlm.storage import fingerprint
from jaxlm.tokenizers import encode_chat, load_tokenizer

lm_eval = pytest.importorskip("lm_eval", reason="needs the harness extra")

from lm_eval.api.instance import Instance  # noqa: E402

from jaxlm.evaluate.harness import HarnessModel  # noqa: E402

CONTEXT, START = 32, 256
DOCUMENTS = [
    {"question": "Two and two", "choices": ["four", "五"], "text": "Short."},
    {
        "question": "A question far longer than the context of this model",
        "choices": ["a", "b"],
        "text": "貓" * 25,
    },
]
TASKS = {
    "choose": "output_type: multiple_choice\ndoc_to_text: question\ndoc_to_choice: choices\ndoc_to_target: 0",
    "read": "output_type: loglikelihood_rolling\ndoc_to_text: ''\ndoc_to_target: text",
    "write": "output_type: generate_until\ndoc_to_text: question\ndoc_to_target: text\n"
    "generation_kwargs: {until: [END], max_gen_toks: 8, do_sample: false}",
}


@pytest.fixture(scope="module")
def model():
    config = ModelConfig(
        vocab_size=258, context=CONTEXT, layers=1, width=32, tied_head=False, dtype="float32"
    )
    random = np.random.default_rng(0)
    params = jax.tree.map(lambda leaf: random.normal(0, 0.5, leaf.shape).astype("f"), abstract_params(config))
    params["head"][128:] = 0  # so that it writes ASCII
    return LanguageModel(config, jax.device_put(params), load_tokenizer("bytes"), (257,))


@pytest.fixture(scope="module")
def peer(model, transformers, tmp_path_factory):
    export(model, folder := tmp_path_factory.mktemp("peer"))
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture(scope="module")
def task_folder(tmp_path_factory):
    import datasets

    folder = tmp_path_factory.mktemp("tasks")
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, DOCUMENTS)))
    source = json.dumps(
        {"data_files": {"test": str(folder / "data.jsonl")}, "cache_dir": str(folder / "cache")}
    )
    for name, body in TASKS.items():
        head = f"task: {name}\ndataset_path: json\ndataset_kwargs: {source}\ntest_split: test\n"
        (folder / f"{name}.yaml").write_text(head + body)
    group = "group: both\ntask: [choose, again]\naggregate_metric_list: [{metric: acc, weight_by_size: true}]"
    (folder / "both.yaml").write_text(group)
    (folder / "again.yaml").write_text("include: choose.yaml\ntask: again\ndoc_to_target: 1")
    (folder / "several.yaml").write_text("include: choose.yaml\ntask: several\ndoc_to_target: '{{[0, 1]}}'")
    (folder / "yes.yaml").write_text("include: choose.yaml\ntask: 'yes'\ndoc_to_choice: ['yes', 'no']")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        yield folder


@pytest.fixture(scope="module")
def evaluate(model, task_folder):
    from lm_eval.tasks import TaskManager

    def run(tasks, **options):
        manager = TaskManager(include_path=str(task_folder), include_defaults=False)
        report = lm_eval.simple_evaluate(
            HarnessModel(model), tasks=tasks, task_manager=manager, bootstrap_iters=0, **options
        )
        return {task: [sample["filtered_resps"] for sample in report["samples"][task]] for task in tasks}

    return run


@pytest.fixture(scope="module")
def responses(evaluate):
    return evaluate(list(TASKS))


def log_prob(peer, ids, scored):
    """Of the last `scored` ids, given as much before them as fits."""
    import torch

    ids = torch.tensor(ids[-CONTEXT - 1 :])
    with torch.no_grad():
        log_probs = peer(ids[None, :-1]).logits[0].log_softmax(-1)
    return pytest.approx(log_probs.gather(1, ids[1:, None])[-scored:].sum().item(), abs=1e-3)


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, 0) for each in arguments]


@pytest.mark.slow
def test_choices_score_as_in_transformers_even_when_cut_to_the_context(responses, peer):
    for document, found in zip(DOCUMENTS, responses["choose"], strict=True):
        for choice, (value, _) in zip(document["choices"], found, strict=True):
            ids = [START, *f"{document['question']} {choice}".encode()]
            assert value == log_prob(peer, ids, len(choice.encode()) + 1)


@pytest.mark.slow
def test_rolling_scores_each_token_once_in_the_harness_windows(responses, peer):
    short, long = ([START, *document["text"].encode()] for document in DOCUMENTS)
    windows = [log_prob(peer, long[:end], count).expected for end, count in [(33, 32), (65, 32), (76, 11)]]
    assert responses["read"] == [[log_prob(peer, short, 6)], [pytest.approx(sum(windows), abs=1e-3)]]


@pytest.mark.slow
def test_generation_is_transformers_greedy_text_in_the_order_asked(responses, peer):
    import torch

    for document, (text,) in zip(DOCUMENTS, responses["write"], strict=True):
        prompt = [START, *document["question"].encode()][8 - CONTEXT :]
        expected = peer.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0, len(prompt) :]
        assert list(text.encode()) == expected.tolist()


def test_generation_stops_before_a_stop_string_and_its_text_is_greedy(model, responses):
    (text,), harness, prompt = responses["write"][0], HarnessModel(model), DOCUMENTS[0]["question"]
    stopped = harness.generate_until(requests((prompt, {"until": text[3:5], "max_gen_toks": 8})))
    assert stopped == [text.partition(text[3:5])[0]]
    scores = harness.loglikelihood(requests((prompt, text), (prompt, text[:-1] + "é")))
    assert [is_greedy for _, is_greedy in scores] == [True, False]


@pytest.mark.parametrize(("control", "length"), [(START, 7), (257, 0)], ids=["left out", "ends the text"])
def test_a_control_token_never_reaches_an_answer(control, length, model):
    """The tokenizer's end token ends an answer even where the model does not list it."""
    prompt = DOCUMENTS[0]["question"]
    first = generate(model, [prompt], max_new_tokens=1).completions[0].ids[0]
    head = np.array(model.params["head"])
    head[[first, control]] = head[[control, first]]
    swapped = dataclasses.replace(model, params=model.params | {"head": jax.device_put(head)}, end_ids=())
    (ids,) = (done.ids for done in generate(swapped, [prompt], max_new_tokens=8).completions)
    assert ids[0] == control
    (text,) = HarnessModel(swapped).generate_until(requests((prompt, {"max_gen_toks": 8})))
    assert list(text.encode()) == [id for id in ids[1 : 1 + length] if id != control]


def test_repeats_of_a_prompt_draw_different_samples(model):
    asked = requests(*[("Hello", {"do_sample": True, "max_gen_toks": 8})] * 4)
    texts = HarnessModel(model, batch_size=2).generate_until(asked)
    assert len(set(texts)) == 4
    assert texts == HarnessModel(model, batch_size=2).generate_until(asked)


@pytest.mark.slow
def test_a_chat_gets_the_templates_control_tokens(evaluate, model, peer):
    found = evaluate(["choose"], apply_chat_template=True)["choose"][0][0][0]
    messages = [{"role": "user", "content": DOCUMENTS[0]["question"]}]
    chat = encode_chat(model.tokenizer, messages, add_generation_prompt=True).ids
    assert found == log_prob(peer, [*chat, *b"four"], 4)


@pytest.mark.slow
@pytest.mark.parametrize("adds_start", [True, False])
def test_an_empty_or_blank_context_loses_no_token(adds_start, model, peer):
    harness = HarnessModel(dataclasses.replace(model, adds_start=adds_start))
    scores = harness.loglikelihood(requests(("", " hi"), (" ", "hi"), ("a ", "hi")))
    alone, after_a = log_prob(peer, [START, *b" hi"], 3), log_prob(peer, [START] * adds_start + [*b"a hi"], 3)
    assert [value for value, _ in scores] == [alone, alone, after_a]


def test_a_stopped_run_resumes_from_the_harness_cache(model, tmp_path, monkeypatch):
    from lm_eval.api.model import CachingLM

    from jaxlm.evaluate import harness, score

    asked, scored = requests(("a", "b"), ("c", "d"), ("e", "f")), []
    expected = HarnessModel(model).loglikelihood(asked)

    def fail_once(model, pairs, context, journal):
        scored.append(len(pairs))
        if len(scored) == 2:
            raise KeyboardInterrupt
        return score(model, pairs, context)

    monkeypatch.setattr(harness, "score", fail_once)
    monkeypatch.setattr(harness, "REQUESTS_PER_SAVE", 2)
    cached = CachingLM(HarnessModel(model), str(tmp_path / "scores.db"))
    with pytest.raises(KeyboardInterrupt):
        cached.loglikelihood(asked)
    np.testing.assert_allclose(cached.loglikelihood(asked), expected, atol=1e-4)
    assert scored == [2, 1, 1]


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"max_gen_toks": 32}, "max_gen_toks"), ({"num_beams": 4}, "beam"), ({"typical_p": 0.5}, "typical_p")],
)
def test_generation_settings_that_cannot_be_followed_are_refused(settings, named, model):
    with pytest.raises(UserError, match=named):
        HarnessModel(model).generate_until(requests(("Hello", settings)))


@pytest.mark.slow
def test_tasks_and_groups_give_the_harness_figures(model, task_folder):
    from lm_eval.tasks import TaskManager

    names = ["both", "read", "write", "several", "yes"]
    (tasks,) = read_tasks(EvaluationConfig(tasks=names, include_path=str(task_folder)))
    rows = run_task(model, tasks)
    manager = TaskManager(include_path=str(task_folder), include_defaults=False)
    theirs = lm_eval.simple_evaluate(
        HarnessModel(model), tasks=names, task_manager=manager, bootstrap_iters=0
    )
    assert {row["task"] for row in rows} == {*names, "choose", "again"}
    for row in rows:
        assert row["value"] == pytest.approx(
            theirs["results"][row["task"]][f"{row['metric']},none"], rel=1e-4
        )
    assert (rows[0]["task"], rows[0]["count"], rows[0]["value"], rows[0]["chance"]) == ("both", 4, 0.5, 0.5)
    assert rows[0]["items"]["is_share"]
    assert {row["task"]: row["chance"] for row in rows}["several"] is None
    assert {row["task"]: row["majority"] for row in rows}["yes"] == 1
    assert {"Two and two", "貓" * 25} <= set(tasks.texts())
    assert "五" not in set(tasks.texts()), "a bare label gives nothing away"


@pytest.mark.slow
def test_a_question_that_was_trained_on_is_left_out_of_its_own_task(model, task_folder):
    (tasks,) = read_tasks(EvaluationConfig(tasks=["choose", "read"], include_path=str(task_folder)))
    seen = Seen(stretches={}, leaked={fingerprint(DOCUMENTS[0]["question"]): True}, unchecked=False)
    rows = task_rows(model, tasks, None, Journal(), seen, seen)
    found = {(row["task"], row["count"], row["left_out"], row["trained_on"]) for row in rows}
    assert found == {("choose", 1, 0.5, 0.5), ("read", 2, 0, 0)}


def test_a_template_without_a_system_role_loses_only_that(model, with_template):
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
        "{{ m.content }}{% endfor %}{% if enable_thinking is false %}!{% endif %}"
    )
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    for thinking, expected in (None, "Hi"), (False, "Hi!"):
        harness = HarnessModel(with_template(model, template), thinking=thinking)
        assert harness.model.tokenizer.decode(harness._encode(harness.apply_chat_template(chat))) == expected


def test_an_answer_is_what_follows_the_thought_and_stop_strings_wait_for_it(model, responses):
    (text,), prompt = responses["write"][0], DOCUMENTS[0]["question"]
    thought, end, answer = text.rpartition(text[3])
    asked = requests((prompt, {"until": [text[:2]], "max_gen_toks": 8}))
    assert HarnessModel(model).generate_until(asked) == [""]
    assert thought and HarnessModel(model, think_end=end).generate_until(asked) == [answer.lstrip()] != [""]
    with pytest.raises(UserError, match="think"):
        HarnessModel(model, thinking=True).loglikelihood(requests(("a", "b")))
